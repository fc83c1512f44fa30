"""Writes reasons as UTF-8, given the records of `suspect_selection`.

These functions run in Python or compiled, as those of `suspect_selection` do. They format the
sentence for a numeric cell. Any other sentence is formatted by `sentences` and passed in as a text.
"""

import math
from typing import NamedTuple

from duckoutlier.core.explanation import CONDITIONAL
from duckoutlier.explanations.suspect_selection import (
    COLUMN,
    EXPECTED,
    NO_TEXT,
    OBSERVED,
    PREDICTOR,
    PREDICTOR_TEXT,
    PREDICTOR_VALUE,
    RECORD_LENGTH,
    ROW,
    SENTENCE,
    Buffer,
)
from duckoutlier.numerics import TINY

OBSERVED_DIGITS, EXPECTED_DIGITS, MAX_DIGITS = 6, 3, 15
# A hint names a power of ten if observed / expected is within this factor of it. The tolerance for
# a factor of 10 is tighter, since correct values are often ten times as large as expected.
POWER_TOLERANCE, TENFOLD_TOLERANCE = 1.6, 1.2
MAX_POWER = 6
# A number from 99 to this limit whose digits are all 9 is a common sentinel value.
MAX_ALL_NINES = 10.0**12 - 1
MAX_SENTENCE_BYTES = 160
"""An upper bound on a sentence's length, excluding its column names and passed-in texts."""

PHRASES: list[str] = []
"""The fixed phrases, which start the table of texts. The column names follow them."""


def _add_phrase(text: str) -> int:
    """Append `text` to `PHRASES` and return its index."""
    PHRASES.append(text)
    return len(PHRASES) - 1


_SPACE = _add_phrase(" ")
_SEPARATOR = _add_phrase("; ")
_IS_INFINITE = _add_phrase(" is infinite")
_FAR_FROM_OTHERS = _add_phrase(" (far from the other rows)")
_EXPECTED_ABOUT = _add_phrase(" (expected about ")
_GIVEN_OTHERS = _add_phrase(" given the other columns")
_FOR = _add_phrase(" for ")
_SENTINEL_HINT = _add_phrase("a placeholder?")
_WRONG_SIGN = _add_phrase("wrong sign?")
_TOO_LARGE = _add_phrase(" times too large?")
_TOO_SMALL = _add_phrase(" times too small?")
_CLOSING = _add_phrase(")")
_FIRST_NAME = len(PHRASES)


class ReasonWriter(NamedTuple):
    """The buffers of the `append_*` functions, which take and return the output's length."""

    output: Buffer
    texts: Buffer
    text_offsets: Buffer


def write_reasons(
    records: Buffer,
    record_count: int,
    row_count: int,
    texts: Buffer,
    text_offsets: Buffer,
    first_annotation: int,
    has_hints: int,
    output: Buffer,
    output_offsets: Buffer,
) -> int:
    """Write each row's sentences and annotation, joined by semicolons. Return the byte count.

    Args:
        records: The suspect cells, sorted by row.
        texts: `PHRASES`, the columns' names, and the texts to which the records refer.
        text_offsets: The byte offset of each text, followed by the end of the last one.
        first_annotation: The index in `texts` of row 0's annotation, which those of the other rows
            follow, or -1 if there are no annotations.
        has_hints: Whether to say how a number may have become wrong.
        output_offsets: Receives the `row_count + 1` byte offsets of the reasons in `output`.
    """
    writer = ReasonWriter(output, texts, text_offsets)
    record, length = 0, 0
    output_offsets[0] = 0
    for row in range(row_count):
        start = length
        while record < record_count * RECORD_LENGTH and records[record + ROW] == row:
            if length > start:
                length = append_text(writer, length, _SEPARATOR)
            length = _append_sentence(writer, length, records, record, has_hints)
            record += RECORD_LENGTH
        annotation = first_annotation + row
        if first_annotation >= 0 and text_offsets[annotation] < text_offsets[annotation + 1]:
            if length > start:
                length = append_text(writer, length, _SEPARATOR)
            length = append_text(writer, length, annotation)
        output_offsets[row + 1] = length
    return length


def append_text(writer: ReasonWriter, length: int, index: int) -> int:
    text = writer.texts[writer.text_offsets[index] : writer.text_offsets[index + 1]]
    writer.output[length : length + len(text)] = text
    return length + len(text)


def append_number(writer: ReasonWriter, length: int, value: float, digit_count: int) -> int:
    text = format(value, f",.{digit_count}g").encode()
    writer.output[length : length + len(text)] = text
    return length + len(text)


def count_predictor_digits(value: float) -> int:
    """Return the significant digits to show. A large value may be a code, so it keeps all."""
    return OBSERVED_DIGITS if abs(value) < 10.0**OBSERVED_DIGITS else MAX_DIGITS


def _append_sentence(
    writer: ReasonWriter, length: int, records: Buffer, record: int, has_hints: int
) -> int:
    """Append "price 4,949 (expected about 41.3 for shipping 12.2; 100 times too large?)"."""
    if records[record + SENTENCE] != NO_TEXT:
        return append_text(writer, length, int(records[record + SENTENCE]))
    observed, expected = records[record + OBSERVED], records[record + EXPECTED]
    length = append_text(writer, length, _FIRST_NAME + int(records[record + COLUMN]))
    if math.isinf(observed):
        return append_text(writer, length, _IS_INFINITE)
    length = append_text(writer, length, _SPACE)
    if not math.isfinite(observed + expected):
        length = append_number(writer, length, observed, OBSERVED_DIGITS)
        return append_text(writer, length, _FAR_FROM_OTHERS)

    # Enough digits for the integer part of each number, and to distinguish the two.
    resolution = min(max(abs(observed - expected) / 10, TINY), 1.0)
    length = append_number(
        writer, length, observed, _count_digits(observed, resolution, OBSERVED_DIGITS)
    )
    length = append_text(writer, length, _EXPECTED_ABOUT)
    digit_count = _count_digits(expected, resolution, EXPECTED_DIGITS)
    length = append_number(writer, length, expected, digit_count)
    length = _append_predictor(writer, length, records, record)
    if has_hints:
        length = _append_hint(writer, length, observed, expected)
    return append_text(writer, length, _CLOSING)


def _count_digits(value: float, resolution: float, min_count: int) -> int:
    needed_count = min(math.log10(abs(value) / resolution + 1), MAX_DIGITS)
    return max(math.ceil(needed_count), min_count)


def _append_predictor(writer: ReasonWriter, length: int, records: Buffer, record: int) -> int:
    predictor, value = records[record + PREDICTOR], records[record + PREDICTOR_VALUE]
    if records[record + PREDICTOR_TEXT] != NO_TEXT:
        return append_text(writer, length, int(records[record + PREDICTOR_TEXT]))
    if predictor == CONDITIONAL:
        return append_text(writer, length, _GIVEN_OTHERS)
    if predictor >= 0:
        length = append_text(writer, length, _FOR)
        length = append_text(writer, length, _FIRST_NAME + int(predictor))
        length = append_text(writer, length, _SPACE)
        return append_number(writer, length, value, count_predictor_digits(value))
    return length


def _append_hint(writer: ReasonWriter, length: int, observed: float, expected: float) -> int:
    """Append the likely cause of the error, if the two values suggest one."""
    hint, power = -1, 0
    ratio = observed / expected if expected != 0 else 0.0
    if _is_all_nines(abs(observed)):
        hint = _SENTINEL_HINT
    elif 1 / POWER_TOLERANCE < -ratio < POWER_TOLERANCE:
        hint = _WRONG_SIGN
    elif observed == -1 and expected > 0:
        hint = _SENTINEL_HINT
    elif 0 < ratio < math.inf:
        log_ratio = abs(math.log10(ratio))
        nearest_power = math.floor(log_ratio + 0.5)
        tolerance = POWER_TOLERANCE if nearest_power > 1 else TENFOLD_TOLERANCE
        if 0 < nearest_power <= MAX_POWER and abs(log_ratio - nearest_power) < math.log10(
            tolerance
        ):
            hint, power = (_TOO_LARGE if ratio > 1 else _TOO_SMALL), nearest_power
    if hint < 0:
        return length
    length = append_text(writer, length, _SEPARATOR)
    if power > 0:
        length = append_number(writer, length, math.pow(10.0, float(power)), MAX_DIGITS)
    return append_text(writer, length, hint)


def _is_all_nines(magnitude: float) -> bool:
    nines = 99.0
    while nines < min(magnitude, MAX_ALL_NINES):
        nines = 10 * nines + 9
    return magnitude == nines
