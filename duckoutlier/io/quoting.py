"""Quotes in a CSV file. pyarrow accepts a stray one, and would drop it or merge lines silently."""

import codecs
import csv
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from duckoutlier.io.options import ReadOptions

_QUOTE, _LINE_FEED = ord('"'), ord("\n")


def get_dialect(delimiter: str, options: ReadOptions) -> dict[str, Any]:
    """Return the keyword arguments of `csv.reader`."""
    has_quotes = options.quoting != "none"
    return {
        "delimiter": delimiter,
        "quotechar": '"' if has_quotes else None,
        "quoting": csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE,
        "escapechar": "\\" if options.quoting == "backslash" else None,
    }


class QuoteValidator:
    """Checks, as the bytes stream by, that every quote is where RFC 4180 allows one."""

    def __init__(self, dialect: Mapping[str, Any]) -> None:
        self._has_quotes = dialect["quotechar"] is not None
        self._is_boundary = np.zeros(256, bool)
        self._is_boundary[list(f'{dialect["delimiter"]}\r\n"'.encode())] = True
        self._quote_count, self._last_byte = 0, _LINE_FEED
        self._is_first_block, self._has_stray_quote = True, False

    @property
    def is_well_formed(self) -> bool:
        return not self._has_stray_quote and self._quote_count % 2 == 0

    def check_block(self, block: pa.Buffer) -> pa.Buffer:
        data = np.frombuffer(block, np.uint8)
        if self._is_first_block and data[:3].tobytes() == codecs.BOM_UTF8:
            data = data[3:]
        self._is_first_block = False
        if not (self._has_quotes and len(data)):
            return block
        if self._last_byte == _QUOTE and self._quote_count % 2 == 0:
            self._has_stray_quote |= not self._is_boundary[data[0]]

        # Quotes open and close in turn. A doubled one closes and opens again.
        quotes, parity = np.flatnonzero(data == _QUOTE), self._quote_count % 2
        opening, closing = quotes[parity::2], quotes[1 - parity :: 2]
        before = np.where(opening > 0, data[opening - 1], self._last_byte)
        after = data[closing[closing + 1 < len(data)] + 1]
        if not (self._is_boundary[before].all() and self._is_boundary[after].all()):
            self._has_stray_quote = True
        self._quote_count += len(quotes)
        self._last_byte = int(data[-1])
        return block
