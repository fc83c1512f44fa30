"""Plant the errors that texts and codes have in real tables."""

import string

import numpy as np
import pandas as pd

# This fraction of the columns gets no error. The others get a rate from a log-uniform distribution.
CLEAN_COLUMN_FRACTION = 0.5
MIN_ERROR_RATE, MAX_ERROR_RATE = 0.001, 0.1
# In this fraction of the columns, a wrong valid value is always the same, as a form's default is.
DEFAULT_VALUE_FRACTION = 0.3
# This fraction of the errors is a copy of an earlier one in its column, as a habit would make.
REPEATED_ERROR_FRACTION = 0.15
KEYBOARD_ROWS = ("1234567890", "qwertyuiop", "asdfghjkl", "zxcvbnm")
SEPARATORS = " -/._,:"


def draw_character(neighbor, rng):
    """Return a key beside `neighbor`, or any key."""
    rows = [row for row in KEYBOARD_ROWS if neighbor.lower() in row]
    if rows and rng.random() < 0.6:
        index = rows[0].index(neighbor.lower()) + rng.choice([-1, 0, 1])
        character = rows[0][index % len(rows[0])]
    else:
        character = rng.choice(list(string.ascii_lowercase * 2 + string.digits + SEPARATORS))
    return character.upper() if neighbor.isupper() and rng.random() < 0.8 else character


def mistype(text, rng):
    """Insert, delete, substitute or transpose a character, and sometimes go on."""
    index = rng.integers(len(text))
    before, character, after = text[:index], text[index], text[index + 1 :]
    edited = rng.choice(
        [
            before + character + draw_character(character, rng) + after,
            before + draw_character(character, rng) + character + after,
            before + after,
            before + after,
            before + draw_character(character, rng) + after,
            before + draw_character(character, rng) + after,
            before + after[:1] + character + after[1:],
        ]
    )
    continues = edited and rng.random() < min(len(text) / 50, 0.5)
    return mistype(str(edited), rng) if continues else str(edited)


def reformat(text, rng):
    """Change a separator, cut the text short, add a suffix, or change its case."""
    separator = rng.choice([character for character in text if character in SEPARATORS] or [" "])
    return str(
        rng.choice(
            [
                text.replace(separator, rng.choice(["", *SEPARATORS])),
                text[: -rng.integers(1, 4)],
                text + rng.choice(["*", ".", " (old)", "?", " 2", ".0"]),
                rng.choice([text.lower(), text.upper()]),
            ]
        )
    )


def plant_text_errors(table, rng):
    """Return `table` with wrong cells, and a frame that has the kind of each, or an empty text.

    A text cell gets a typo, another format, or another row's value. An integer gets only the last.
    """
    corrupted = table.copy()
    kinds = pd.DataFrame("", table.index, table.columns)
    for name, column in table.items():
        is_text = not pd.api.types.is_numeric_dtype(column)
        rows = column.dropna().index
        has_codes = is_text or (column[rows] % 1 == 0).all()
        if rows.empty or not has_codes or rng.random() < CLEAN_COLUMN_FRACTION:
            continue
        rate = np.exp(rng.uniform(np.log(MIN_ERROR_RATE), np.log(MAX_ERROR_RATE)))
        kind_weights = rng.dirichlet([1.0, 0.4, 0.6]) if is_text else [0, 0, 1]
        copied_rows = rng.choice(rows, 1) if rng.random() < DEFAULT_VALUE_FRACTION else rows
        values, column_kinds = column.to_numpy(copy=True), kinds[name].to_numpy(copy=True)
        originals, earlier_errors = values.copy(), {}
        for row in rows[rng.random(len(rows)) < rate]:
            original = originals[row]
            kind = str(rng.choice(["typo", "format", "copy"], p=kind_weights))
            if kind == "copy":
                value = originals[rng.choice(copied_rows)]
            elif (kind, original) in earlier_errors and rng.random() < REPEATED_ERROR_FRACTION:
                value = earlier_errors[kind, original]
            else:
                value = (mistype if kind == "typo" else reformat)(original or " ", rng)
                earlier_errors.setdefault((kind, original), value)
            if value not in (original, ""):
                values[row], column_kinds[row] = value, kind
        corrupted[name], kinds[name] = values, column_kinds
    return corrupted, kinds
