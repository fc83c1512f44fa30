"""One local or downloaded file as a stream of bytes or of text."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TextIO

import pyarrow as pa

from duckoutlier.errors import InputError
from duckoutlier.io.options import ReadOptions
from duckoutlier.io.paths import get_compression


class InputFile(NamedTuple):
    name: str
    """A path or a URL."""
    content: bytes | None = None
    """The downloaded bytes, if `name` is a URL."""

    def open_bytes(self) -> pa.NativeFile:
        source = self.name if self.content is None else pa.py_buffer(self.content)
        return pa.input_stream(source, compression=get_compression(self.name))

    def open_utf8(self, options: ReadOptions) -> pa.NativeFile:
        encoding = codecs.lookup(options.encoding or "utf-8").name
        return pa.transcoding_input_stream(self.open_bytes(), encoding, "utf-8")

    @contextmanager
    def open_text(self, options: ReadOptions) -> Iterator[TextIO]:
        """Yield the decoded text. A decoding error in the block becomes an InputError."""
        encoding = options.encoding
        try:
            with io.TextIOWrapper(self.open_bytes(), encoding or "utf-8-sig", newline="") as text:
                yield text
        except UnicodeError as error:
            advice = options.describe_option("--encoding", "encoding")
            raise InputError(
                f"{self.name} is not {encoding or 'UTF-8'} text. "
                f"Spreadsheets often save cp1252 or utf-16: {advice}"
            ) from error


def check_encoding(encoding: str | None) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except LookupError as error:
        raise InputError(f'--encoding: there is no text encoding "{encoding}"') from error
