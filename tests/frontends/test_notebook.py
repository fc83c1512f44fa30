"""The example notebook, in a real kernel."""

import nbformat
import pytest
from nbclient import NotebookClient

from tests.frontend_helpers import MISTYPED_ORDER_IDS, ROOT, SUBPROCESS_ENVIRONMENT


@pytest.mark.slow
def test_notebook_flags_the_mistyped_orders_and_renders_its_plots(tmp_path):
    notebook = nbformat.read(ROOT / "examples" / "orders.ipynb", as_version=4)
    client = NotebookClient(notebook, timeout=120)
    client.execute(
        cwd=ROOT / "examples", env={**SUBPROCESS_ENVIRONMENT, "IPYTHONDIR": str(tmp_path)}
    )

    def get_outputs(source_text):
        cells = [
            cell for cell in notebook.cells if source_text in cell.source and "outputs" in cell
        ]
        return [cell.outputs[-1]["data"] for cell in cells]

    for (table,) in (get_outputs("duckoutlier.detect("), get_outputs("FROM outliers(")):
        assert all(str(order_id) in table["text/html"] for order_id in MISTYPED_ORDER_IDS)
        assert table["text/html"].count("expected about") == 3
    assert "cooks_distance" in get_outputs("outlier_methods()")[0]["text/html"]
    assert ["image/png" in output for output in get_outputs("plot.")] == [True] * 5
