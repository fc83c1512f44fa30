"""The documented limits of the engines that models are exported to."""

from sqlglot import exp

from duckoutlier.errors import InputError

# "Maximum unresolved GoogleSQL query length" in BigQuery's quotas: 1 MB, or 1024K characters.
BIGQUERY_MAX_QUERY_LENGTH = 1024 * 1024
# "Columns in a result set" in PostgreSQL's limits. It applies to each subquery too.
POSTGRES_MAX_COLUMN_COUNT = 1664
# From the usage notes of Snowflake's VALUES clause.
SNOWFLAKE_MAX_VALUES_ROW_COUNT = 200_000

_FEWER_COLUMNS_HINT = "fit fewer columns (see the options columns and exclude)"
_FEWER_GROUPS_HINT = (
    "export a view with fewer rows of the model table, one query for each set of groups"
)


def check_query_structure(tree: exp.Expr, dialect: str) -> None:
    """Raise InputError if `tree` has more columns or VALUES rows than `dialect` allows."""
    if dialect == "postgres":
        column_count = max(len(select.expressions) for select in tree.find_all(exp.Select))
        if column_count > POSTGRES_MAX_COLUMN_COUNT:
            raise InputError(
                f"the query needs {column_count:,} columns in one SELECT, and PostgreSQL's limit "
                f"is {POSTGRES_MAX_COLUMN_COUNT:,}. To reduce it, {_FEWER_COLUMNS_HINT}"
            )
    elif dialect == "snowflake":
        row_count = max(len(table.expressions) for table in tree.find_all(exp.Values))
        if row_count > SNOWFLAKE_MAX_VALUES_ROW_COUNT:
            raise InputError(
                f"the query has {row_count:,} groups, and Snowflake's limit on a VALUES clause is "
                f"{SNOWFLAKE_MAX_VALUES_ROW_COUNT:,} rows. To reduce it, {_FEWER_GROUPS_HINT}"
            )


def check_query_length(sql: str, dialect: str) -> None:
    """Raise InputError if the text `sql` is longer than `dialect` allows."""
    if dialect == "bigquery" and len(sql) > BIGQUERY_MAX_QUERY_LENGTH:
        raise InputError(
            f"the query has {len(sql):,} characters, and BigQuery's limit on query length is "
            f"{BIGQUERY_MAX_QUERY_LENGTH:,} (1 MB). To shorten it, {_FEWER_COLUMNS_HINT}, "
            f"or {_FEWER_GROUPS_HINT}"
        )
