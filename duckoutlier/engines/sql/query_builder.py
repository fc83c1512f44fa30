"""Composition of a query from named subqueries and materialized CTEs.

>>> builder = QueryBuilder()
>>> sizes = builder.add_materialized_cte("sizes", "SELECT g, count(*) AS n FROM t GROUP BY g")
>>> large = builder.make_subquery("large", f"SELECT g FROM {sizes} WHERE n > 9")
>>> print(builder.build_query(f"SELECT count(*) FROM {large}"))
WITH duckoutlier_1_sizes AS MATERIALIZED (SELECT g, count(*) AS n FROM t GROUP BY g)
SELECT count(*) FROM (SELECT g FROM duckoutlier_1_sizes WHERE n > 9) AS large_2
"""

import itertools


class QueryBuilder:
    """Collects the CTEs of one query, and gives each CTE and subquery a unique name.

    Args:
        subquery_suffix: SQL appended to each subquery, to keep the database from inlining it.
    """

    def __init__(self, subquery_suffix: str = "") -> None:
        self._ctes: list[str] = []
        self._alias_counter = itertools.count(1)
        self._subquery_suffix = subquery_suffix

    def make_subquery(self, alias: str, select_sql: str) -> str:
        """Wrap `select_sql` in an aliased subquery for a FROM clause."""
        return f"({select_sql}{self._subquery_suffix}) AS {alias}_{next(self._alias_counter)}"

    def add_materialized_cte(self, name: str, select_sql: str) -> str:
        """Add `select_sql` as a MATERIALIZED CTE and return its unique name."""
        cte_name = f"duckoutlier_{next(self._alias_counter)}_{name}"
        self._ctes.append(f"{cte_name} AS MATERIALIZED ({select_sql})")
        return cte_name

    def enclose_ctes(self, from_item: str) -> str:
        """Return `from_item` as a subquery that contains all CTEs added so far.

        Those CTEs are out of scope for the rest of the query.
        """
        if not self._ctes:
            return from_item
        select_sql = self.build_query(f"SELECT * FROM {from_item}")
        self._ctes = []
        return self.make_subquery("enclosed", select_sql)

    def build_query(self, select_sql: str) -> str:
        """Return the complete query: a WITH clause for the CTEs, followed by `select_sql`."""
        if not self._ctes:
            return select_sql
        definitions = ",\n".join(self._ctes)
        return f"WITH {definitions}\n{select_sql}"
