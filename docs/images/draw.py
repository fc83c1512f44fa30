"""Draw scores.png for README.md and docs/notebooks.md: python docs/images/draw.py"""

from pathlib import Path

import duckoutlier
from duckoutlier import plot

IMAGE_DIRECTORY = Path(__file__).resolve().parent
con = duckoutlier.connect()
con.execute((IMAGE_DIRECTORY.parents[1] / "sql" / "example_orders.sql").read_text())
figure = plot.scores("orders", con=con)
figure.suptitle("Three mistyped orders among 10,000", fontweight="bold")
figure.savefig(IMAGE_DIRECTORY / "scores.png", dpi=90)
