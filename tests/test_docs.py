"""Run the examples in README.md and docs/, and check the links and the generated reference.

A page's `sql`, `python` and `console` blocks run in order, on a connection `con` that has the table
`orders`. These conventions apply:

- A block that follows the comment `<!-- not run -->` is skipped.
- A table directly below a `sql` block is the expected result of the block's last statement.
- In a `console` block, a line that starts with `$` is a command. Any lines below it are its
  expected output.
"""

import re
import runpy
import shlex
from importlib.metadata import entry_points

import duckdb
import pytest
from click.testing import CliRunner

from tests.frontend_helpers import ORDERS_SQL, ROOT

PAGE_PATHS = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
LONG_PAGE_NAMES = ("tutorial.md", "first-table.md")
CODE_BLOCK_PATTERN = re.compile(
    r"^(?P<skip_marker><!-- not run -->\s*)?^```(?P<language>\w*)\n(?P<code>.*?)^```\n"
    r"(?:\n(?P<table>(?:\|[^\n]*\n)+))?",
    re.MULTILINE | re.DOTALL,
)
COMMAND_PATTERN = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


def find_examples(page_path):
    return [
        block
        for block in CODE_BLOCK_PATTERN.finditer(page_path.read_text(encoding="utf-8"))
        if block["language"] in ("sql", "python", "console") and not block["skip_marker"]
    ]


def get_page_id(page_path):
    return page_path.relative_to(ROOT).as_posix()


def format_cell(value):
    if value is None:
        return "NULL"
    return str(value).lower() if isinstance(value, bool) else str(value)


def run_sql_example(connection, code, expected_table):
    for statement in connection.extract_statements(code):
        rows = connection.execute(statement.query).fetchall()
    if expected_table:
        expected_header, _, *expected_rows = (
            [cell.strip() for cell in line.strip("|").split("|")]
            for line in expected_table.splitlines()
        )
        assert [column[0] for column in connection.description] == expected_header
        assert [list(map(format_cell, row)) for row in rows] == expected_rows


def run_console_example(code):
    for command, expected_output in COMMAND_PATTERN.findall(code):
        program, *arguments = shlex.split(command)
        (entry_point,) = entry_points(group="console_scripts", name=program)
        result = CliRunner().invoke(entry_point.load(), arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        if expected_output:
            assert result.stdout == expected_output


def write_example_files():
    """Write the table `orders` to shop.duckdb and orders.csv in the working directory."""
    with duckdb.connect("shop.duckdb") as connection:
        connection.execute(f"{ORDERS_SQL}; COPY orders TO 'orders.csv'")


def list_example_pages():
    return [
        pytest.param(path, marks=[pytest.mark.newest_only] if path.name in LONG_PAGE_NAMES else [])
        for path in filter(find_examples, PAGE_PATHS)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("page_path", list_example_pages(), ids=get_page_id)
def test_examples_run_and_give_the_documented_output(page_path, con, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    con.execute(ORDERS_SQL)
    examples = find_examples(page_path)
    if any(example["language"] == "console" for example in examples):
        write_example_files()
    namespace = {"con": con}
    for example in examples:
        if example["language"] == "python":
            exec(compile(example["code"], f"{page_path.name} (example)", "exec"), namespace)
        elif example["language"] == "sql":
            run_sql_example(namespace["con"], example["code"], example["table"])
        else:
            run_console_example(example["code"])


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=get_page_id)
def test_link_targets_exist(page_path):
    """`mkdocs build --strict` also checks the anchors, but it does not read README.md."""
    prose = re.sub(r"(?ms)^```.*?^```$", "", page_path.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!\w+:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page_path.parent / target).exists()] == []


def test_reference_pages_are_current():
    generator = runpy.run_path(str(ROOT / "docs" / "generate_reference.py"))
    for page_path, expected_markdown in generator["render_pages"]().items():
        assert page_path.read_text(encoding="utf-8") == expected_markdown, (
            f"{get_page_id(page_path)} is out of date: run python docs/generate_reference.py"
        )
