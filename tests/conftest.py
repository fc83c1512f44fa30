"""Fixtures and pytest hooks that all tests share."""

import os
from pathlib import Path

import pytest

import duckoutlier
from benchmarks.public_data import load_rdataset
from duckoutlier.engines.duckdb import binding
from duckoutlier.engines.sql import groups
from tests.reference import DATA_PACKAGES

pytest_plugins = ["tests.authoring"]

DEFAULT_SHARED_DIRECTORY = Path(__file__).parents[2] / "shared"


def skip_unavailable(requirement):
    """Skip the test because `requirement` is missing, or fail it if DUCKOUTLIER_NO_SKIPS is set."""
    if os.environ.get("DUCKOUTLIER_NO_SKIPS"):
        pytest.fail(f"needs {requirement}")
    pytest.skip(f"needs {requirement}")


def pytest_configure(config):
    config.addinivalue_line("markers", "shared_data: reads data that no package provides")


@pytest.hookimpl(tryfirst=True)  # before -m selects by marker
def pytest_collection_modifyitems(items):
    for item in items:
        if "shared" in getattr(item, "fixturenames", ()):
            item.add_marker("shared_data")


@pytest.fixture
def shared(request):
    """The directory of the data that no package provides: DUCKOUTLIER_SHARED, or else ../shared.

    Only a missing default directory skips the test. CI selects the tests that may have skipped by
    the marker `shared_data`, and runs them with DUCKOUTLIER_SHARED set.
    """
    if not request.node.get_closest_marker("shared_data"):
        pytest.fail("a test that reads the shared directory needs the marker shared_data")
    configured_directory = os.environ.get("DUCKOUTLIER_SHARED")
    directory = Path(configured_directory or DEFAULT_SHARED_DIRECTORY)
    if not (directory / "reference").is_dir():
        if configured_directory:
            pytest.fail(f"DUCKOUTLIER_SHARED={directory} has no subdirectory reference")
        pytest.skip("needs data that no package provides, in ../shared (tests/reference/README.md)")
    return directory


@pytest.fixture
def get_reference_path(request, tmp_path):
    """A function from the name of a reference data set to the path of a CSV file that holds it."""

    def get_path(name):
        if name not in DATA_PACKAGES:
            return str(request.getfixturevalue("shared") / "reference" / "data" / f"{name}.csv")
        path = tmp_path / f"{name}.csv"
        if not path.exists():
            load_rdataset(f"{DATA_PACKAGES[name]}/{name}").to_csv(path, index=False)
        return str(path)

    return get_path


@pytest.fixture(scope="session")
def session_connection():
    with duckoutlier.connect() as connection:
        yield connection


@pytest.fixture
def con(request):
    """A connection with the functions registered.

    Connecting takes longer than many tests do, so tests marked `tables_only` share a connection,
    on which each gets an empty database.
    """
    if not request.node.get_closest_marker("tables_only"):
        with duckoutlier.connect() as connection:
            yield connection
        return
    connection = request.getfixturevalue("session_connection")
    connection.execute("ATTACH ':memory:' AS test_database; USE test_database")
    yield connection
    connection.execute("USE memory; DETACH test_database; RESET threads")


@pytest.fixture
def out_of_core(monkeypatch):
    """Fit groups of any size out of core, with the SQL passes that large groups use."""
    monkeypatch.setattr(groups, "get_max_in_memory_rows", lambda _: 0)
    binding._write_query.cache_clear()
    yield
    binding._write_query.cache_clear()


@pytest.fixture(params=["in_memory", "out_of_core"])
def both_fit_modes(request):
    """Run the test twice: with in-memory fits and with out-of-core fits."""
    if request.param == "out_of_core":
        request.getfixturevalue("out_of_core")
