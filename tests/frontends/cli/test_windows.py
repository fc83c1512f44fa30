"""The command line under the conventions of Windows, simulated on any platform."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import click
import pytest
from click.testing import CliRunner

from duckoutlier.frontends.cli import main, terminal
from duckoutlier.io import writing


def invoke_with_cp1252(*arguments, stdin=None):
    runner = CliRunner(charset="cp1252")
    result = runner.invoke(main, list(map(str, arguments)), stdin, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout_bytes


def test_summary_escapes_characters_outside_the_code_page(tmp_path):
    source, output = tmp_path / "in.csv", tmp_path / "out.csv"
    source.write_text("Δt\n3\n4\n5\n4\n3\n90\n", encoding="utf-8")
    assert rb"\u0394t" in invoke_with_cp1252("detect", source, "--method", "boxplot", "-o", output)
    assert "Δt 90" in output.read_text(encoding="utf-8")


@pytest.mark.parametrize(("text", "encoding"), [("ā", "utf-8-sig"), ("é", "cp1252")])
def test_query_on_stdin_is_utf8_or_the_code_page(text, encoding):
    output = invoke_with_cp1252("sql", "-", stdin=f"SELECT '{text}' AS x".encode(encoding))
    assert output.decode().split() == ["x", text]


def test_table_has_ascii_borders_in_a_code_page():
    with CliRunner(charset="cp1252").isolation() as (stdout, *_):
        terminal.print_table("┌─┐│é│")
        assert stdout.getvalue() == "+-+|é|".encode("cp1252")


def test_arguments_are_not_expanded(monkeypatch, capsys):
    monkeypatch.setattr(click.core, "os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setenv("price", "expanded")
    monkeypatch.setattr(sys, "argv", ["duckoutlier", "sql", "SELECT $$ $price$$ AS x"])
    main(standalone_mode=False)
    assert capsys.readouterr().out.split() == ["x", "$price"]


@pytest.mark.parametrize(("platform", "expected_mode"), [("win32", 0o777), ("linux", 0o700)])
def test_temporary_directory_is_owner_only_except_on_windows(
    tmp_path, monkeypatch, platform, expected_mode
):
    modes, make_directory = [], Path.mkdir

    def record_mode(path, mode):
        modes.append(mode)
        make_directory(path, mode)

    monkeypatch.setattr(writing, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(Path, "mkdir", record_mode)
    with writing.write_atomically(tmp_path / "out.csv") as temporary_path:
        temporary_path.write_text("rows")
    assert modes == [expected_mode]
    assert [path.name for path in tmp_path.iterdir()] == ["out.csv"]
