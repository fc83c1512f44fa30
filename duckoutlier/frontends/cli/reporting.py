"""What the commands share for the option --report."""

from pathlib import Path

from duckoutlier.errors import InputError
from duckoutlier.io import writing


def require_report_support() -> None:
    """Raise InputError unless the report's optional dependencies are installed."""
    try:
        import duckoutlier.frontends.report  # noqa: F401
    except ModuleNotFoundError as error:
        raise InputError(f'--report needs duckoutlier\'s extra "plot". {error}') from error


def write_report(path: Path, html: str) -> None:
    with writing.write_atomically(path) as temp_path:
        temp_path.write_text(html, encoding="utf-8")
