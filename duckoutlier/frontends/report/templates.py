"""The Jinja environment of the report. It escapes every value, so a user's text stays text."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup, escape

from duckoutlier.errors import format_count
from duckoutlier.frontends.problems import truncate_text
from duckoutlier.io.writing import FORMULA_START_PATTERN, HARMLESS_FORMULA_PATTERN

MAX_NAME_COUNT = 40
_SCRIPT_NAMES = ("csv.js", "accepted.js", "rows.js")


def render_template(template_name: str, **values: Any) -> str:
    return _create_environment().get_template(template_name).render(values)


@cache
def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_count": format_count,
        "format_names": _format_names,
        "format_number": "{:,}".format,
        "preserve_text": _preserve_text,
        "truncate_text": truncate_text,
    }
    script = "".join((files(__package__) / name).read_text("utf-8") for name in _SCRIPT_NAMES)
    environment.globals |= {
        "formula_pattern": FORMULA_START_PATTERN,
        "safe_pattern": HARMLESS_FORMULA_PATTERN,
        "script": script,
        # The page's content security policy allows only the script with this hash to run.
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    return environment


def _format_names(names: Sequence[str], max_count: int = MAX_NAME_COUNT) -> str:
    text = ", ".join(map(truncate_text, names[:max_count]))
    if len(names) > max_count:
        text += f" and {len(names) - max_count:,} more"
    return text


def _preserve_text(text: str) -> Markup:
    """Escape `text`, including the line breaks that a file or an HTML parser would convert."""
    return Markup(str(escape(text)).replace("\r", "&#13;").replace("\n", "&#10;"))
