"""Imports between the package's layers point one way."""

import ast
import re
from pathlib import Path

import pytest

import duckoutlier

PACKAGE = Path(duckoutlier.__file__).parent
# A module may import from its own layer and from those listed before it.
LAYERS = [
    ["errors"],
    ["numerics"],
    ["texts"],
    ["expressions"],
    ["core"],
    ["explanations"],
    ["models"],
    ["methods"],
    ["arrow"],
    ["parsing"],
    ["engines.compiled"],
    ["engines.numpy"],
    ["engines.sql"],
    ["io"],
    ["accepted"],
    ["engines.duckdb", "engines.spark"],
    ["frontends", "dbt", "sklearn", "spark"],
    ["plot"],
    ["frontends.report"],
    ["frontends.cli"],
]
LAYER_INDICES = {part: index for index, layer in enumerate(LAYERS) for part in layer}
INDEPENDENT_PARTS = {"engines.duckdb", "engines.spark"}


def find_part(module):
    return max((part for part in LAYER_INDICES if f"{module}.".startswith(f"{part}.")), key=len)


def find_imported_parts(path):
    nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    modules = (
        f"{node.module}.{alias.name}"
        for node in nodes
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    )
    prefix = "duckoutlier."
    return {find_part(name.removeprefix(prefix)) for name in modules if name.startswith(prefix)}


@pytest.mark.slow
def test_module_imports_only_from_its_own_and_lower_layers():
    for path in PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
        if module.startswith(("__", "engines.__")):
            continue
        part, imported_parts = find_part(module), find_imported_parts(path)
        assert all(LAYER_INDICES[other] <= LAYER_INDICES[part] for other in imported_parts), path
        if part in INDEPENDENT_PARTS:
            assert imported_parts & INDEPENDENT_PARTS <= {part}, path


def test_methods_seed_their_random_numbers():
    unseeded = r"default_rng\(\)|np\.random\.(?!default_rng|Generator)|import random"
    for path in [*PACKAGE.glob("methods/**/*.py"), *PACKAGE.glob("numerics/*.py")]:
        assert not re.search(unseeded, path.read_text(encoding="utf-8")), path
