"""The dbt package, in real builds. dbt starts slowly, so each build serves many assertions."""

import json
import shutil
import subprocess
import sys
from datetime import date

import duckdb
import pytest
import yaml

import duckoutlier
from benchmarks.harness import get_required_options
from duckoutlier.methods import METHODS
from tests.frontend_helpers import MISTYPED_ORDER_IDS, ROOT, SUBPROCESS_ENVIRONMENT


@pytest.fixture
def project(tmp_path):
    build_artifacts = shutil.ignore_patterns(
        "target", "dbt_packages", "shop.duckdb*", "package-lock.yml"
    )
    shutil.copytree(ROOT / "sql", tmp_path / "sql")
    path = shutil.copytree(
        ROOT / "examples" / "dbt", tmp_path / "examples" / "dbt", ignore=build_artifacts
    )
    subprocess.run([sys.executable, path / "load.py"], check=True, timeout=60)
    run_dbt(path, "deps")
    return path


def run_dbt(project, *arguments, expected_status=0):
    """Run dbt in `project`, check its exit status, and return the results by node name."""
    process = subprocess.run(
        ["dbt", *arguments],
        cwd=project,
        env=SUBPROCESS_ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert process.returncode == expected_status, process.stdout + process.stderr
    (project / "console.txt").write_text(process.stdout)
    assert "Deprecat" not in process.stdout
    if arguments[0] == "deps":
        return None
    results = json.loads((project / "target" / "run_results.json").read_text())["results"]
    return {node["unique_id"].split(".")[2]: node for node in results}


def fetch_rows(project, sql):
    with duckoutlier.connect(project / "shop.duckdb") as con:
        return con.execute(sql).fetchall()


@pytest.mark.newest_only
@pytest.mark.slow
def test_example_project_reuses_its_stored_model_and_data_tests_fail_faulty_loads(project):
    add_data_tests(project)
    selector = "resource_type:model resource_type:seed few_odd_orders stored missing_day"
    empty_results = run_dbt(
        project, "build", "--empty", "--indirect-selection=empty", "-s", selector
    )
    assert {node["status"] for node in empty_results.values()} == {"success", "pass"}
    assert fetch_rows(project, "SELECT store, n_rows FROM order_fit") == []
    results = run_dbt(project, "build")
    assert_data_test_failures(project)
    assert "payments: row count " in (project / "console.txt").read_text()
    assert results["odd_orders_are_checked"]["status"] == "pass"
    assert results["new_payments_are_usual"]["status"] == "pass"
    period_failures_query = (
        "SELECT current_date - period, metric FROM main_dbt_test__audit.recent_loads_are_usual"
    )
    assert fetch_rows(project, period_failures_query) == [(2, "row_count")]
    assert results["few_odd_orders"]["status"] == results["plausible_prices"]["status"] == "pass"
    assert results["recent_odd_orders"]["status"] == "warn"
    failures_query = "SELECT order_id, outlier_reason FROM main_dbt_test__audit.recent_odd_orders"
    ((order_id, reason),) = fetch_rows(project, failures_query)
    assert (order_id, reason[:8]) == (8022, "shipping")
    flagged_query = "SELECT list(order_id ORDER BY order_id) FROM scored_orders WHERE is_outlier"
    assert fetch_rows(project, flagged_query) == [(MISTYPED_ORDER_IDS,)]

    initial_models = fetch_rows(project, "FROM order_fit ORDER BY store")
    with duckdb.connect(project / "shop.duckdb") as con:
        con.execute("""
            UPDATE orders SET price = price * 1000 WHERE order_id <= 6000;
            INSERT INTO orders VALUES
                (10001, 'west', 5, 50, 4, 9.3), (10002, 'west', 5, 50000, 4, 9.3)
        """)
    run_dbt(project, "run", "--select", "order_fit+")
    assert fetch_rows(project, "FROM order_fit ORDER BY store") == initial_models
    assert fetch_rows(project, flagged_query) == [([*MISTYPED_ORDER_IDS, 10002],)]
    assert fetch_rows(project, "SELECT count(*) FROM scored_orders") == [(10_002,)]


# Days n = 41 to 44 each have a different fault. Day n = 40 has none.
LOADS_SQL = """
select
    i as load_id, date '2024-01-01' + (i // 100)::integer as day, i // 100 as n,
    'sale' as kind, if(n = 43, 'new', 'old') as "it's a shop",
    if(n = 41, 1000, 1) * (10 + md5_number_lower(i::varchar) % 1000 / 100) as price,
    if(n = 42, null, 5 + i % 7) as qty
from range(4500) as ids(i)
where n <> 44 or i % 2 = 0
"""
ROW_ARGUMENTS = {"columns": ["price", "qty"], "method": "boxplot"}
PERIOD_ARGUMENTS = {"time": "day", "columns": ["price", "qty"], "segments": []}
STATIC_ARGUMENTS = PERIOD_ARGUMENTS | {"static": True}
STORED_MODEL_ARGUMENTS = {"models": "ref('load_fit')"}
# Each case is (test arguments, expected failure count, text that every reason contains).
ROW_TEST_CASES = {
    "clean": (ROW_ARGUMENTS | {"new_rows": "n = 40 -- a comment"}, 0, ""),
    "unit": (ROW_ARGUMENTS | {"new_rows": "n = 41", "tolerance": 0.5}, 100, "price"),
    "exponents": (
        ROW_ARGUMENTS | {"new_rows": "n = 41", "tolerance": "1e-3", "whisker": "3e0"},
        100,
        "price",
    ),
    "unit_accepted": (
        ROW_ARGUMENTS | {"new_rows": "n = 41", "accepted": "load_id > 4102"},
        3,
        "price",
    ),
    "unit_in_seed": (ROW_ARGUMENTS | {"new_rows": "n = 41", "accepted": "ref('days')"}, 0, ""),
    "empty_seed": (
        ROW_ARGUMENTS | {"new_rows": "n = 41", "accepted": "ref('no_days')"},
        100,
        "price",
    ),
    "cell_in_seed": (
        ROW_ARGUMENTS | {"new_rows": "n = 41", "accepted": "ref('cells')"},
        98,
        "price",
    ),
    "cell_refit": (ROW_ARGUMENTS | {"accepted": "ref('cells')"}, 98, "price"),
    "empty_cell_seed": (
        STORED_MODEL_ARGUMENTS | {"new_rows": "n = 41", "accepted": "ref('no_cells')"},
        100,
        "price",
    ),
    "refit_accepted": (ROW_ARGUMENTS | {"accepted": "ref('days')"}, 0, ""),
    "nothing": (ROW_ARGUMENTS | {"new_rows": "day = '2030-01-01'"}, 1, "no new rows"),
    "emptied": (ROW_ARGUMENTS | {"new_rows": "n = 42"}, 1, "qty is empty in all 100 new rows"),
    "emptied_excluded": ({"new_rows": "n = 42", "method": "boxplot", "exclude": "QTY"}, 0, ""),
    "unseen": (
        ROW_ARGUMENTS | {"new_rows": "n = 43", "group_by": "it's a shop"},
        1,
        "100 of 100 new rows",
    ),
    "stored": (
        STORED_MODEL_ARGUMENTS | {"new_rows": "n in (40, 41)", "prefix": "x_"},
        100,
        "price",
    ),
    "newest": (STORED_MODEL_ARGUMENTS | {"new_rows": "day = max(day) over ()"}, 0, ""),
}
PERIOD_TEST_CASES = {
    "usual_day": (PERIOD_ARGUMENTS | {"through": "2024-02-10"}, 0, ""),
    "unit_day": (PERIOD_ARGUMENTS | {"through": "2024-02-11"}, 1, "median price"),
    "date_object": (
        PERIOD_ARGUMENTS | {"through": date(2024, 2, 11), "latest": "1e0"},
        1,
        "median price",
    ),
    "null_day": (
        PERIOD_ARGUMENTS | {"through": "date '2024-02-13' - 1"},
        1,
        "qty is always NULL",
    ),
    "half_day": (STATIC_ARGUMENTS, 1, "row count 50% below the usual since 14 February 2024"),
    "stale": (PERIOD_ARGUMENTS, 1, "in a period); began on 14 February 2024"),
    "stale_after_holiday": (PERIOD_ARGUMENTS | {"accepted": "period = '2024-02-15'"}, 1, "no rows"),
    "stale_accepted": (PERIOD_ARGUMENTS | {"accepted": "started_at = '2024-02-14'"}, 0, ""),
    "accepted_option": (STATIC_ARGUMENTS | {"accepted_at": "2024-02-14", "prefix": "x_"}, 0, ""),
    "segment": (
        {"time": "day", "through": "2024-02-13", "segments": "it's a shop", "columns": "price"},
        1,
        "'old' vanished and 'new' is new: renamed?",
    ),
    "missing_day": (PERIOD_ARGUMENTS | {"through": "2024-02-15"}, 1, "no rows"),
    "seeded_days": (STATIC_ARGUMENTS | {"latest": 4, "accepted": "ref('days')"}, 2, ""),
    "named_metrics": (
        STATIC_ARGUMENTS | {"latest": 4, "accepted": "metric <> 'row_count'"},
        1,
        "row count",
    ),
    "group_named_kind": (STATIC_ARGUMENTS | {"group_by": "kind"}, 1, "row count 50% below"),
    "young_groups": (
        PERIOD_ARGUMENTS | {"through": "2024-01-03", "group_by": "it's a shop"},
        1,
        "too short",
    ),
}
# With the example's models, these call every macro.
OTHER_CALLS = {
    "load_cells": "cells(ref('loads'), ref('load_fit'), accepted=ref('cells'))",
    "load_problems": "summary(ref('loads'), ref('load_fit'), accepted=ref('cells'))",
    "load_repairs": "repair(ref('loads'), ref('load_fit'))",
    "load_columns": "columns(ref('loads'), roles={'load_id': 'number', 'n': 'category'})",
    "load_terms": "coefficients(ref('loads'), response='price', columns='qty', estimator='ols')",
    "load_incidents": "detect(ref('loads'), 'period_incidents', columns='qty', segments=[])",
    "load_periods": "detect(ref('loads'), 'periods', through=modules.datetime.date(2024, 2, 9))",
}


def add_data_tests(project):
    models_directory, seeds_directory = project / "models", project / "seeds"
    table_config = "{{ config(materialized='table') }} "
    (models_directory / "loads.sql").write_text(table_config + LOADS_SQL)
    (models_directory / "load_fit.sql").write_text(
        table_config + "with early as (from {{ ref('loads') }} where n < 30) "
        "from {{ duckoutlier.fit('early', method='boxplot', columns=['price', 'qty']) }}"
    )
    for name, macro_call in OTHER_CALLS.items():
        (models_directory / f"{name}.sql").write_text(
            table_config + "from {{ duckoutlier." + macro_call + " }}"
        )
    (seeds_directory / "days.csv").write_text("day,period,note\n2024-02-11,2024-02-11,in cents\n")
    (seeds_directory / "no_days.csv").write_text("day\n")
    header = "load_id,outlier_column,outlier_value\n"
    (seeds_directory / "no_cells.csv").write_text(header)
    prices = duckdb.sql(f"SELECT load_id, price FROM ({LOADS_SQL}) WHERE n = 41 LIMIT 2").fetchall()
    cells = [f"{load_id},price,{price}\n" for load_id, price in prices]
    (seeds_directory / "cells.csv").write_text("".join([header, *cells, "4102,price,1\n"]))
    config = {"store_failures": True, "severity": "warn"}
    tests = [
        {f"duckoutlier.{test}": {"name": name, "arguments": arguments, "config": config}}
        for test, cases in (
            ("no_outliers", ROW_TEST_CASES),
            ("no_period_outliers", PERIOD_TEST_CASES),
        )
        for name, (arguments, _, _) in cases.items()
    ]
    schema = {"models": [{"name": "loads", "data_tests": tests}]}
    (models_directory / "gates.yml").write_text(yaml.safe_dump(schema))


def assert_data_test_failures(project):
    assert fetch_rows(project, "SELECT count(*) FROM load_cells WHERE n = 41") == [(98,)]
    cell_counts = fetch_rows(project, "SELECT count(*) FROM load_cells")
    assert fetch_rows(project, "SELECT sum(row_count) FROM load_problems") == cell_counts
    roles = dict(fetch_rows(project, "SELECT column_name, role FROM load_columns"))
    assert (roles["load_id"], roles["n"], roles["day"]) == ("number", "category", "time")
    assert fetch_rows(project, "SELECT max(period) FROM load_periods") == [(date(2024, 2, 9),)]
    assert fetch_rows(project, "SELECT kind FROM load_incidents") == [("empty_column",), ("dip",)]
    with duckdb.connect(project / "shop.duckdb") as con:
        for name, (_, expected_count, expected_text) in (
            ROW_TEST_CASES | PERIOD_TEST_CASES
        ).items():
            failures_query = f"SELECT columns('outlier_reason') FROM main_dbt_test__audit.{name}"
            reasons = con.execute(failures_query).fetchall()
            assert [expected_text in reason for (reason,) in reasons] == [True] * expected_count, (
                name,
                reasons,
            )


MATERIALIZATIONS = ("table", "view", "incremental", "ephemeral")
SCHEMA_YAML = """
models:
  - name: few
    data_tests:
      - duckoutlier.no_outliers:
          name: strict
          arguments: {method: mlrsb}
      - duckoutlier.no_outliers:
          name: tolerant
          arguments: {method: mlrsb, tolerance: 0.005}
      - duckoutlier.no_outliers:
          name: not_tolerant_enough
          arguments: {method: mlrsb, tolerance: 0.004}
      - duckoutlier.no_outliers:
          name: other_rows
          arguments: {method: boxplot, columns: price, group_by: [store]}
          config: {where: order_id <> 1207}
      - duckoutlier.no_outliers:
          name: no_rows
          config: {where: "false"}
      - duckoutlier.no_outliers:
          name: misspelt
          arguments: {columns: ["pri'ce"]}
      - duckoutlier.no_outliers:
          name: no_method
          arguments: {method: mdc}
      - duckoutlier.no_outliers:
          name: no_option
          arguments: {method: MCD, alfa: 0.1}
  - name: mlrsb_view
    data_tests:
      - duckoutlier.no_outliers:
          name: of_a_detectors_view
          arguments: {method: mlrsb, prefix: again_, columns: [qty, price, weight, shipping]}
          config: {severity: warn}
unit_tests:
  - name: flags_the_large_price
    model: unit
    given:
      - input: ref('few')
        rows: [{price: 3}, {price: 4}, {price: 5}, {price: 4}, {price: 3}, {price: 90}]
    expect:
      rows: [{price: 90}]
"""


@pytest.mark.slow
def test_every_function_runs_in_every_materialization_and_data_test(project):
    models_directory = project / "models"
    for example in models_directory.glob("*.sql"):
        example.unlink()
    (models_directory / "schema.yml").write_text(SCHEMA_YAML)
    with (project / "profiles.yml").open("a") as profile:
        profile.write("      settings: {integer_division: true, default_order: DESC}\n")
    (models_directory / "few.sql").write_text(
        "{{ config(materialized='table') }} from orders where order_id between 1101 and 1300"
    )
    (models_directory / "unit.sql").write_text(
        "select price from {{ duckoutlier.detect(ref('few'), 'boxplot', columns=['price']) }} "
        "where is_outlier"
    )
    calls = {
        name: f"detect(ref('few'), '{name}', **{get_required_options(name, 'price')})"
        for name in METHODS
    }
    calls["fit"] = "fit(ref('few'), method='mcd', raw=true)"
    calls["apply"] = "apply(ref('few'), ref('fit_ephemeral'))"
    calls["repair"] = "repair(ref('few'), ref('fit_view'), fill='expected', only=['price'])"
    (models_directory / "cells.sql").write_text("select * from {{ duckoutlier.cells(ref('few')) }}")
    (models_directory / "terms.sql").write_text(
        "select * from {{ duckoutlier.coefficients(ref('few'), response='shipping', "
        "columns=['weight'], estimator='ols') }}"
    )
    calls["turned"] = "apply(ref('reversed'), ref('refit'))"
    (models_directory / "reversed.sql").write_text(
        "select shipping, weight, price, qty from {{ ref('few') }}"
    )
    (models_directory / "refit.sql").write_text(
        "select * from {{ duckoutlier.fit(ref('plain'), method='mlrsb') }}"
    )
    (models_directory / "plain.sql").write_text(
        "select qty, price, weight, shipping from {{ ref('few') }}"
    )
    format_model = "{{{{ config(materialized='{}') }}}} select * from {{{{ {} }}}}".format
    for name, macro_call in calls.items():
        for materialization in MATERIALIZATIONS:
            (models_directory / f"{name}_{materialization}.sql").write_text(
                format_model(materialization, f"duckoutlier.{macro_call}")
            )
        (models_directory / f"{name}_reader.sql").write_text(
            format_model("table", f"ref('{name}_ephemeral')")
        )

    run_dbt(project, "run", "--empty", "--select", "few", "outliers_table", "mcd_table")
    run_dbt(project, "run")
    for name in calls:
        expected_rows = [(1 if name == "fit" else 200,)]
        for materialization in (*MATERIALIZATIONS[:3], "reader"):
            assert (
                fetch_rows(project, f"SELECT count(*) FROM {name}_{materialization}")
                == expected_rows
            )
    for materialization in (*MATERIALIZATIONS[:3], "reader"):
        assert fetch_rows(
            project, f"SELECT order_id FROM mlrsb_{materialization} WHERE is_outlier"
        ) == [(1207,)]
    assert fetch_rows(project, "SELECT order_id, outlier_column FROM cells") == [(1207, "price")]
    ((slope,),) = fetch_rows(project, "SELECT regr_slope(shipping, weight) FROM few")
    assert fetch_rows(project, "SELECT term, estimate FROM terms")[1] == (
        "weight",
        pytest.approx(slope),
    )
    assert fetch_rows(project, "SELECT price < 100 FROM repair_table WHERE order_id = 1207") == [
        (True,)
    ]
    assert fetch_rows(project, "SELECT qty, price FROM turned_table") == fetch_rows(
        project, "SELECT qty, price FROM few"
    )

    results = run_dbt(project, "test", expected_status=1)
    assert {name: (node["status"], node["failures"]) for name, node in results.items()} == {
        "strict": ("fail", 1),
        "tolerant": ("pass", 0),
        "not_tolerant_enough": ("fail", 1),
        "other_rows": ("pass", 0),
        "no_rows": ("pass", 0),
        "misspelt": ("error", None),
        "no_method": ("error", None),
        "no_option": ("error", None),
        "of_a_detectors_view": ("warn", 1),
        "unit": ("pass", 0),
    }
    assert 'Did you mean "price"?' in results["misspelt"]["message"]
    assert 'no method "mdc". There are auto, mlrsb' in results["no_method"]["message"]
    assert 'no option "alfa"' in results["no_option"]["message"]
