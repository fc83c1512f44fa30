"""The user's options for reading a file. An option that is not set is inferred from the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

QUOTING_STYLES = ("double", "backslash", "none")


@dataclass(frozen=True)
class ReadOptions:
    delimiter: str | None = None
    quoting: str | None = None
    """One of `QUOTING_STYLES`: how a quote inside a quoted cell is written."""
    decimal_separator: str | None = None
    thousands: str | None = None
    date_order: str | None = None
    encoding: str | None = None
    skip: int | None = None
    header: bool | None = None
    missing: tuple[str, ...] = ()
    on_command_line: bool = False
    for_file: bool = True

    @property
    def decimal_mark(self) -> str | None:
        return self.decimal_separator or {".": ",", ",": "."}.get(self.thousands or "")

    def describe_option(self, flag: str, argument: str) -> str:
        """Return how this user gives an option: by `flag`, or by read_csv's `argument`."""
        if not self.for_file:
            return "convert the column"
        if self.on_command_line:
            return f"pass {flag}"
        return f"read the file in a CTE, with read_csv's {argument}"


_DEFAULT_OPTIONS = ReadOptions()
current_options: ContextVar[ReadOptions] = ContextVar("read_options", default=_DEFAULT_OPTIONS)


@contextmanager
def use_read_options(options: ReadOptions) -> Iterator[None]:
    """Apply `options` to the files that this thread's statements name."""
    token = current_options.set(options)
    try:
        yield
    finally:
        current_options.reset(token)
