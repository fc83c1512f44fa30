"""Record some methods' models, with some rows and their scores.

    python -m tests.released_models.record format_N[_TOPIC] [--factors | --digests] [METHOD ...]

Run it once for each new format or method. A file that exists is never written again.
"""

import argparse
from pathlib import Path

import duckoutlier
from tests.helpers import STORABLE_METHODS, create_edge_case_orders, store_models


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("methods", nargs="*", default=STORABLE_METHODS)
    parser.add_argument("--factors", action="store_true", help="add a text and a code")
    parser.add_argument("--digests", action="store_true", help="add two identifiers")
    arguments = parser.parse_intermixed_args()
    path = Path(__file__).with_name(f"{arguments.name}.parquet")
    if path.exists():
        parser.error(f"{path.name} is recorded already")
    con = duckoutlier.connect()
    options = {}
    create_edge_case_orders(con)
    if arguments.factors:
        con.execute("""
            CREATE OR REPLACE TABLE t AS
            SELECT *, ['a', 'b', 'c'][rowid % 3 + 1] AS xtext, rowid % 4 * 5 AS xcode FROM t
        """)
        options = {"categorical": ["xtext", "xcode"]}
    if arguments.digests:
        con.execute("""
            CREATE OR REPLACE TABLE t AS
            SELECT * REPLACE (x6 + 9 * (rowid % 3) + 7 * (rowid * rowid % 11) AS x6),
                rowid % 3 || '@example.org' AS x_email, 5550100000 + rowid % 11 AS x_phone
            FROM t
        """)
        options = {"categorical": ["x_email", "x_phone"]}
    for method in arguments.methods:
        store_models(con, method, group_by="key", **({} if method == "outliers" else options))
        con.execute(f"""
            CREATE TABLE {method} AS
            WITH some_rows AS (FROM t WHERE rowid % 300 < 12 OR rowid > 896 OR x2 > 1000)
            SELECT m.*, '{method}' AS function, scored FROM m JOIN (
                SELECT key, list(struct_pack(*COLUMNS('^x|is_outlier|score'))) AS scored
                FROM outlier_apply('some_rows', 'm') GROUP BY key
            ) s ON m.key IS NOT DISTINCT FROM s.key
        """)
    union_sql = " UNION ALL ".join(f"FROM {method}" for method in arguments.methods)
    con.execute(f"COPY ({union_sql}) TO '{path}' (COMPRESSION zstd)")


if __name__ == "__main__":
    main()
