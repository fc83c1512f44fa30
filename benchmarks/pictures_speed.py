"""Time each plot from table to PNG, including its detector.

python -m benchmarks.pictures_speed [ROWS]
"""

import io
import sys
from functools import partial

from benchmarks import harness
from duckoutlier import plot

COLUMN_COUNT = 5


def render_png(draw_plot):
    draw_plot().savefig(io.BytesIO(), format="png")


def main(row_count=10_000_000):
    con = harness.connect()
    harness.store_columns(con, "t", harness.make_contaminated_columns(row_count, COLUMN_COUNT))
    con.execute("CREATE TABLE scored AS FROM outliers('t')")
    plots = {
        "scores": partial(plot.scores, "t", con=con),
        "scores, of a stored result": partial(plot.scores, con.table("scored")),
        "boxes": partial(plot.boxes, "t", con=con),
        "scatter_matrix": partial(plot.scatter_matrix, "t", con=con),
        "distances": partial(plot.distances, "t", con=con),
        "diagnostics": partial(plot.diagnostics, "t", "x0", con=con),
    }
    renderers = {name: partial(render_png, draw_plot) for name, draw_plot in plots.items()}
    times, _ = harness.measure_best_times(renderers, min_round_count=2)
    harness.print_environment()
    harness.print_header("plot", f"{row_count:,} rows x {COLUMN_COUNT} columns")
    for name, seconds in times.items():
        harness.print_row(name, harness.format_duration(seconds))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
