"""The hash of a row's identifiers, times and texts, by which a large group is sampled.

Unlike a hash of the measured values, it does not depend on their units. It is used only if those
columns distinguish most rows of a group. A group's `key_mask` has one bit for each of the table's
`identifying_columns` that the hash includes. It is 0 if the measured values are hashed instead.
"""

from collections.abc import Sequence

from duckoutlier.core.columns import ColumnKind
from duckoutlier.core.sampling import HASH_MODULUS
from duckoutlier.engines.sql.quoting import join_commas, write_case
from duckoutlier.engines.sql.table import SourceTable

# Among rows with the same hash, an appended row can displace a sampled one. With at least this
# many distinct keys for each row, few rows share a hash.
MIN_DISTINCT_FRACTION = 0.5
# Arbitrary numbers below the modulus, which spread consecutive keys over its range.
_MULTIPLIER = 1_327_217_885
_INCREMENT = 889_516_853


def write_key_mask(table: SourceTable, usable_count_sql: str, sample_size: int) -> str:
    """Return an aggregate for a group's `key_mask`, given one for its number of usable rows.

    Texts are slow to hash, so they are omitted if the other columns suffice. A constant column is
    omitted too, which makes a group's sample the same with and without its group columns.
    """
    all_indices = tuple(table.identifying_columns)
    numeric_indices = tuple(i for i in all_indices if _is_numeric(table, i))
    branches = [f"WHEN {usable_count_sql} <= {sample_size} THEN 0"]
    for column_indices in dict.fromkeys([numeric_indices, all_indices]):
        if not column_indices:
            continue
        aliases = join_commas(f"c{i}" for i in column_indices)
        distinct_count = f"approx_count_distinct(hash({aliases}))"
        mask = " + ".join(
            write_case(f"min(c{i}) <> max(c{i})", _get_bit(table, i), "0") for i in column_indices
        )
        branches.append(
            f"WHEN {distinct_count} >= {usable_count_sql} * {MIN_DISTINCT_FRACTION} THEN {mask}"
        )
    return f"CASE {' '.join(branches)} ELSE 0 END"


def write_key_hash(table: SourceTable) -> str:
    """Return SQL for a row's hash below `HASH_MODULUS`, which is NULL where `key_mask` is 0."""
    numeric_indices = [i for i in table.identifying_columns if _is_numeric(table, i)]
    text_indices = [i for i in table.identifying_columns if i not in numeric_indices]
    hashes = [
        write_case(_write_mask_test(table, [i]), _write_number_hash(table, i))
        for i in numeric_indices
    ]
    if text_indices:
        texts = join_commas(
            write_case(_write_mask_test(table, [i]), f"CAST(c{i} AS VARCHAR)") for i in text_indices
        )
        text_hash = table.write_text_hash(f"concat_ws('|', {texts})")
        hashes.append(write_case(_write_mask_test(table, text_indices), text_hash))
    total = " + ".join(f"coalesce({hash_sql}, 0)" for hash_sql in hashes)
    return write_case("key_mask > 0", f"({total}) % {HASH_MODULUS}")


def _is_numeric(table: SourceTable, column_index: int) -> bool:
    return table.columns[column_index].storage_kind in (ColumnKind.NUMBER, ColumnKind.TIME)


def _get_bit(table: SourceTable, column_index: int) -> str:
    return str(1 << table.identifying_columns.index(column_index))


def _write_mask_test(table: SourceTable, column_indices: Sequence[int]) -> str:
    """Return a condition that `key_mask` includes any of the columns."""
    bits = " + ".join(_get_bit(table, i) for i in column_indices)
    return f"(key_mask & ({bits})) > 0"


def _write_number_hash(table: SourceTable, column_index: int) -> str:
    """Return a quadratic hash. Linear hashes of two columns would sum to few distinct values."""
    value = f"c{column_index}"
    if table.columns[column_index].kind is ColumnKind.TIME:
        value = f"TRY_CAST(floor({table.write_epoch_seconds(column_index)} * 1e3) AS BIGINT)"
    residue = f"CAST({value} % {HASH_MODULUS} AS BIGINT)"
    factor = f"(({residue} * {_MULTIPLIER} + {_INCREMENT}) % {HASH_MODULUS})"
    return f"({factor} * {factor}) % {HASH_MODULUS}"
