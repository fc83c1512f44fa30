"""The aggregate query of each kind of out-of-core pass.

Every query returns one row for each group, with three columns: `gid`, `number_lists` (a list of
lists of numbers) and `texts` (a list of lists of BLOBs).
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from duckoutlier.core import sampling
from duckoutlier.core.fit_context import Aggregate
from duckoutlier.engines.sql.key_hashes import write_key_hash
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import (
    NAN,
    join_commas,
    write_ascending,
    write_case,
    write_number,
)
from duckoutlier.engines.sql.renderer import CellSql, ExpressionRenderer, render_inline
from duckoutlier.engines.sql.stage import StageRenderer
from duckoutlier.engines.sql.table import SourceTable
from duckoutlier.expressions.nodes import Expression, Row

BROADCAST_ALIAS = "candidate_buckets"
"""The alias of a small subquery that should be broadcast, though optimizers estimate it large."""
TEXT_PREFIX = "."
"""The prefix of each sampled text."""
NULL_MARKER = "~"
"""Stands for NULL among sampled texts. As bytes, it sorts after every prefixed text."""


class PassScan(NamedTuple):
    """One scan of the source, with each row joined to its group's `gid` and parameters."""

    builder: QueryBuilder
    table: SourceTable
    stage_renderer: StageRenderer
    groups_from: str
    """A FROM item with `gid`, the keys, `all_usable`, `key_mask`, `numbers` and `program`."""
    is_usable_sql: str
    row_filter: Expression | None
    allows_missing: bool

    @property
    def renderer(self) -> ExpressionRenderer:
        return self.stage_renderer.renderer

    @property
    def grouping_columns(self) -> list[str]:
        return ["gid"] if self.table.key_aliases else []

    def render_vector(self, expression: Expression) -> list[str]:
        return self.renderer.render_elements(expression)

    def render_scalar(self, expression: Expression) -> str:
        return self.renderer.render_elements(expression)[0]

    def write_random_filter(self, rate: Expression) -> str:
        """Return a condition that holds with probability `rate`. It reads `position_hash`."""
        return f"{self.table.random_sql} < {self.render_scalar(rate)}"

    def filter_rows(self, condition: str = "TRUE") -> None:
        """Keep the usable rows that satisfy `row_filter` and `condition`. Call it exactly once."""
        conditions = [condition]
        if self.row_filter is not None:
            conditions += self.render_vector(self.row_filter)
        conditions.append(write_case("all_usable", "TRUE", self.is_usable_sql))
        # Pushed into the join, this filter would turn it into a slow range join.
        self.renderer.add_filter(self.table.add_optimization_barrier(" AND ".join(conditions)))

    def write_from(self, *extra_columns: str) -> str:
        """Return the FROM item over which all SQL rendered so far is valid."""
        projections = join_commas(
            "gid, all_usable, key_mask", self.table.key_aliases, self.stage_renderer.group_columns
        )
        select_sql = f"SELECT {projections} FROM {self.groups_from}"
        parameters_from = self.table.add_parameter_subquery(self.builder, select_sql)
        return self.renderer.wrap_source(
            self.builder, self.table.join_groups(parameters_from, *extra_columns)
        )

    def select_by_group(
        self,
        number_lists: Iterable[str],
        from_item: str | None = None,
        text_lists: Sequence[str] = (),
    ) -> str:
        """Return the SELECT of a pass, given the aggregates for `number_lists` and `texts`."""
        projections = join_commas(
            "gid" if self.grouping_columns else "0 AS gid",
            f"CAST([{join_commas(number_lists)}] AS DOUBLE[][]) AS number_lists",
            f"CAST([{join_commas(text_lists)}] AS BLOB[][]) AS texts",
        )
        group_by = " GROUP BY gid" if self.grouping_columns else ""
        return f"SELECT {projections} FROM {from_item or self.write_from()}{group_by}"


def write_totals_sql(
    scan: PassScan, kinds: Sequence[Aggregate], expressions: Sequence[Expression]
) -> str:
    """Select a list for each expression, with the aggregate in `kinds` of each of its elements."""
    scan.filter_rows()
    number_lists = []
    for kind, expression in zip(kinds, expressions, strict=True):
        identity = write_number(kind.identity)
        elements = scan.render_vector(expression)
        calls = (f"coalesce({kind.sql_name}({element}), {identity})" for element in elements)
        number_lists.append(f"[{join_commas(calls)}]")
    return scan.select_by_group(number_lists)


def write_products_sql(scan: PassScan, values: Expression, weights: Expression | None) -> str:
    """Select the lower triangle of the weighted cross-product matrix of (1, values).

    The first list has its entries. If they are not in row-major order, a second list has the
    row-major index of each.
    """
    scan.filter_rows()
    if (values.width or 1) > scan.table.capabilities.max_product_columns:
        weight = write_number(1.0) if weights is None else scan.render_scalar(weights)
        elements = [weight, *scan.render_vector(values)]
        fields = join_commas(f"e{i} := {element}" for i, element in enumerate(elements))
        return _write_blas_products_sql(scan, f"struct_pack({fields})")

    aliases = scan.renderer.render_columns(values)
    if weights is None:
        weighted_values = aliases
        sums = ["count(*)"]
    else:
        (weight,) = scan.renderer.render_columns(weights)
        weighted_values = [f"{weight} * {alias}" for alias in aliases]
        sums = [f"coalesce(sum({weight}), 0)"]
    for i, weighted_value in enumerate(weighted_values):
        sums.append(f"sum({weighted_value})")
        sums += [f"sum({weighted_value} * {alias})" for alias in aliases[: i + 1]]
    return scan.select_by_group([f"[{join_commas(sums)}]"])


def write_ragged_products_sql(scan: PassScan, weighted_row: Expression) -> str:
    """Like `write_products_sql`, where the number of values depends on the group's levels.

    Args:
        weighted_row: A vector of the row's weight, followed by its values.
    """
    scan.filter_rows()
    return _write_blas_products_sql(scan, scan.stage_renderer.add_ragged_column(weighted_row))


def _write_blas_products_sql(scan: PassScan, weighted_row_sql: str) -> str:
    """Sum the partial cross products that a UDF computes for each batch of rows."""
    builder = scan.builder
    udf_call = scan.table.write_products_call(weighted_row_sql)
    batches = builder.make_subquery(
        "batches", f"SELECT gid, {udf_call} AS partial_sums FROM {scan.write_from()}"
    )
    entries = builder.make_subquery(
        "entries", f"SELECT gid, unnest(partial_sums) AS entry FROM {batches}"
    )
    sums = builder.make_subquery(
        "sums",
        "SELECT gid, entry.cell AS cell, sum(entry.amount) AS amount "
        f"FROM {entries} GROUP BY gid, entry.cell",
    )
    return scan.select_by_group(["list(amount)", "list(cell)"], sums)


def write_distinct_count_sql(scan: PassScan, column_index: int) -> str:
    """Select the approximate number of distinct values of a column, in constant memory."""
    scan.filter_rows()
    value_sql = scan.table.cells.values[column_index]
    return scan.select_by_group([f"[approx_count_distinct({value_sql})]"])


def write_level_counts_sql(scan: PassScan, column_index: int) -> str:
    """Select the row count of each distinct value of a column, and then those values."""
    scan.filter_rows()
    level_sql = scan.table.cells.values[column_index]
    is_text = column_index in scan.table.cells.texts
    if is_text:
        level_sql = f"encode({level_sql})"  # as bytes, so that no collation merges two levels
    group_by = join_commas(scan.grouping_columns, level_sql)
    level_counts = scan.builder.make_subquery(
        "levels",
        f"SELECT {group_by} AS label, count(*) AS row_count "
        f"FROM {scan.write_from()} GROUP BY {group_by}",
    )
    if is_text:
        return scan.select_by_group(["list(row_count)"], level_counts, ["list(label)"])
    return scan.select_by_group(["list(row_count)", "list(label)"], level_counts)


def write_random_sample_sql(scan: PassScan, values: Expression, rate: Expression) -> str:
    """Select a list for each element of `values`, from a Bernoulli sample of the rows at `rate`."""
    scan.filter_rows(scan.write_random_filter(rate))
    number_lists = [f"list(coalesce({element}, {NAN}))" for element in scan.render_vector(values)]
    return scan.select_by_group(number_lists, scan.write_from("position_hash"))


def write_bracket_sql(
    scan: PassScan,
    values: Expression,
    rate: Expression,
    lows: Sequence[Expression],
    highs: Sequence[Expression],
) -> str:
    """Select the ranks of the brackets around some quantiles, and the values inside them.

    The first list counts the values up to and including each lower bound, by bracket and then by
    element. If cells may be missing, it ends with each element's count of non-NULL values. Each
    further list has one element's values that are strictly inside any of its brackets.

    Args:
        rate: The fraction of those values to collect. If it is a literal, all are collected.
        lows: The lower bounds of each bracket, with the width of `values`.
        highs: The upper bounds, likewise.
    """
    scan.filter_rows()
    aliases = scan.renderer.render_columns(values)
    brackets = [
        (scan.render_vector(low), scan.render_vector(high))
        for low, high in zip(lows, highs, strict=True)
    ]
    counts = [
        f"coalesce(count_if({alias} <= {low[j]}), 0)"
        for low, _ in brackets
        for j, alias in enumerate(aliases)
    ]
    if scan.allows_missing:
        counts += [f"count({alias})" for alias in aliases]

    sample_filter, extra_columns = "", []
    if rate.op != "literal":
        (is_sampled,) = scan.renderer.add_columns([scan.write_random_filter(rate)])
        sample_filter, extra_columns = f" AND {is_sampled}", ["position_hash"]
    number_lists = [f"[{join_commas(counts)}]"]
    for j, alias in enumerate(aliases):
        # Since FALSE < TRUE, each test means low < value < high.
        is_inside = " OR ".join(
            f"({alias} <= {low[j]}) < ({alias} < {high[j]})" for low, high in brackets
        )
        number_lists.append(f"list({alias}) FILTER (({is_inside}){sample_filter})")
    return scan.select_by_group(number_lists, scan.write_from(*extra_columns))


def write_quantiles_sql(scan: PassScan, values: Expression, probabilities: Sequence[float]) -> str:
    """Select a list of exact quantiles for each element. The engine holds all values in memory."""
    scan.filter_rows()
    probabilities_sql = join_commas(map(write_number, probabilities))
    elements = scan.render_vector(values)
    return scan.select_by_group(
        [f"quantile_cont({element}, [{probabilities_sql}])" for element in elements]
    )


def write_hash_sample_sql(
    scan: PassScan, cells: Expression, rule: sampling.SamplingRule, bucket_count: Expression
) -> str:
    """Select the distinct rows of the sample that `core.sampling` defines.

    The lists of numbers have each row's multiplicity in the sample, its hash, and then one numeric
    column each. The lists of texts have one text column each.

    The rule needs the number of rows with each hash, and sorting all rows would be too slow. So a
    first scan bounds that number by the size of the hash's bucket, which excludes most rows.
    """
    scan.filter_rows()
    builder, texts = scan.builder, scan.table.cells.texts
    rows, aliases = _write_hashed_rows(scan, cells, rule, bucket_count)
    candidates = _write_candidate_rows(scan, rows)

    partition = join_commas(scan.grouping_columns, "row_hash, rate")
    group_by = join_commas(partition, aliases)
    distinct_rows = builder.make_subquery(
        "distinct_rows",
        f"SELECT {group_by}, max(hash_offset) AS hash_offset, count(*) AS row_count "
        f"FROM {candidates} WHERE is_candidate GROUP BY {group_by}",
    )
    order_by = write_ascending(*aliases)
    window = f"PARTITION BY {partition} ORDER BY {order_by} ROWS UNBOUNDED PRECEDING"
    ranked = builder.make_subquery(
        "ranked", f"SELECT *, sum(row_count) OVER ({window}) AS last_rank FROM {distinct_rows}"
    )
    count_after = _write_sampled_count("hash_offset", "rate", "last_rank")
    count_before = _write_sampled_count("hash_offset", "rate", "last_rank - row_count")
    counted = builder.make_subquery(
        "counted", f"SELECT *, {count_after} - {count_before} AS multiplicity FROM {ranked}"
    )
    sampled = builder.make_subquery("sampled", f"SELECT * FROM {counted} WHERE multiplicity > 0")

    number_lists = ["list(multiplicity)", "list(row_hash)"]
    number_lists += [
        f"list(coalesce({alias}, {NAN}))" for j, alias in enumerate(aliases) if j not in texts
    ]
    return scan.select_by_group(number_lists, sampled, [f"list({aliases[j]})" for j in texts])


def _write_hashed_rows(
    scan: PassScan, cells: Expression, rule: sampling.SamplingRule, bucket_count: Expression
) -> tuple[str, list[str]]:
    """Return a FROM item with each row's cells, `row_hash`, `rate`, `bucket` and `hash_offset`,
    and the aliases of the cells."""
    texts = scan.table.cells.texts
    aliases, projections = [], []
    for j, cell_sql in enumerate(scan.render_vector(cells)):
        if j in texts:
            cell_sql = f"encode(coalesce('{TEXT_PREFIX}' || {texts[j]}, '{NULL_MARKER}'))"
        # A plain column keeps its name. From a filter on all columns, Spark would derive a
        # constraint for every subset of the renamed ones.
        alias = cell_sql if cell_sql.isidentifier() else f"x{j}"
        aliases.append(alias)
        projections.append(alias if alias == cell_sql else f"{cell_sql} AS {alias}")

    hashes = [write_key_hash(scan.table)] if scan.table.identifying_columns else []
    hashes.append(f"CAST({scan.render_scalar(rule.row_hash)} AS BIGINT)")
    select_list = join_commas(
        f"gid, coalesce({join_commas(hashes)}, 0) AS row_hash",
        f"{scan.render_scalar(rule.rate)} AS rate",
        projections,
        f"CAST({scan.render_scalar(bucket_count)} AS BIGINT) AS bucket_count",
    )
    hashed = scan.builder.make_subquery("hashed", f"SELECT {select_list} FROM {scan.write_from()}")
    hash_offset = _render_call(sampling.compute_sampling_offset, "row_hash")
    # If a join key could be NULL, Spark would copy the entire hash expression into a filter.
    bucket = "coalesce(row_hash % bucket_count, 0)"
    select_sql = f"SELECT *, {bucket} AS bucket, {hash_offset} AS hash_offset FROM {hashed}"
    return scan.builder.make_subquery("buckets", select_sql), aliases


def _write_candidate_rows(scan: PassScan, rows: str) -> str:
    """Return a FROM item with those `rows` whose bucket may have a sampled row. Its column
    `is_candidate` is false for a row that cannot be sampled itself."""
    bucket_key = join_commas(scan.grouping_columns, "bucket")
    bucket_bound = _write_sampled_count("max(hash_offset)", "max(rate)", "count(*)")
    buckets = scan.builder.make_subquery(
        BROADCAST_ALIAS,
        f"SELECT {bucket_key}, count(*) AS bucket_size FROM {rows} "
        f"GROUP BY {bucket_key} HAVING {bucket_bound} > 0",
    )
    row_bound = _write_sampled_count("hash_offset", "rate", "bucket_size")
    # Pushed into the join, this filter would turn it into a slow range join.
    is_candidate = scan.table.add_optimization_barrier(f"coalesce({row_bound}, 0) > 0")
    join_sql = f"{rows} JOIN {buckets} USING ({bucket_key})"
    return scan.builder.make_subquery(
        "joined", f"SELECT *, {is_candidate} AS is_candidate FROM {join_sql}"
    )


def _write_sampled_count(hash_offset: str, rate: str, row_count: str) -> str:
    return _render_call(sampling.count_sampled_rows, hash_offset, rate, row_count)


def _render_call(function: Callable[..., Expression], *arguments: str) -> str:
    """Return SQL for a function of scalar expressions, given SQL for its arguments."""
    values = Row(len(arguments)).values
    cells = CellSql([f"CAST({argument} AS DOUBLE)" for argument in arguments])
    return render_inline(function(*(values[i] for i in range(len(arguments)))), cells)
