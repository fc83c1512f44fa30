"""The plot functions, checked by the artists that they draw."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from matplotlib.text import Text
from scipy.stats import norm

from benchmarks.harness import get_required_options
from duckoutlier import detect, plot
from duckoutlier.errors import InputError
from duckoutlier.plot.robust import outlier_map
from tests.frontend_helpers import DETECTORS
from tests.helpers import (
    FACTOR_OPTIONS,
    compute_squared_distances,
    make_correlated_rows,
    make_factor_frame,
)
from tests.reference import load_results


def make_frame(x):
    return pd.DataFrame(x).add_prefix("x")


def get_scatter_points(axes):
    """Return the coordinates of the unflagged points and of the flagged points."""
    return [np.asarray(collection.get_offsets()) for collection in axes.collections]


def get_sorted_points(axes):
    points = np.vstack(get_scatter_points(axes))
    return points[np.argsort(points[:, 0])]


@pytest.mark.slow
@pytest.mark.parametrize("method", DETECTORS)
def test_score_plot_matches_the_result_of_every_detector(method):
    data, options = make_frame(make_correlated_rows(60)), get_required_options(method, "x0")
    result = detect(data, method, **options).df()
    (axes,) = plot.scores(data, method, **options).axes
    np.testing.assert_allclose(get_sorted_points(axes)[:, 1], result.outlier_score)
    assert (
        get_scatter_points(axes)[1][:, 0].tolist()
        == (np.flatnonzero(result.is_outlier) + 1).tolist()
    )
    assert axes.lines[0].get_ydata()[0] == pytest.approx(result.outlier_cutoff[0])


@pytest.mark.slow
def test_labels_set_colours_and_are_not_parsed_as_mathtext():
    names = [r"$\bad{$", "_under", None]
    data = (
        make_frame(make_correlated_rows(60)).rename(columns={"x0": "$^$"}).assign(kind=names * 20)
    )
    figure = plot.scores(detect(data, "mcd"), label="KIND")
    assert len(np.unique(figure.axes[0].collections[0].get_facecolors(), axis=0)) == 3
    legend = [text.get_text().strip() for text in figure.legends[0].get_texts()]
    assert legend[:3] == [r"\$\bad{\$", "NULL", "_under"]
    for other_figure in (
        plot.boxes(data),
        plot.scatter_matrix(data),
        plot.diagnostics(data, "$^$"),
    ):
        assert other_figure._repr_png_().startswith(b"\x89PNG")
        assert any(r"\$^\$" in text.get_text() for text in other_figure.findobj(Text))
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_boxes_show_the_values_beyond_the_fences():
    x = make_correlated_rows()
    for axes, column in zip(plot.boxes(make_frame(x), whisker=2).axes, x.T, strict=True):
        q1, q3 = np.quantile(column, [0.25, 0.75])
        outside_values = column[np.abs(column - (q1 + q3) / 2) > 2.5 * (q3 - q1)]
        np.testing.assert_allclose(get_scatter_points(axes)[1][:, 1], outside_values)
        assert axes.patches[0].get_path().get_extents().intervaly == pytest.approx([q1, q3])


def test_scatter_matrix_marks_the_flagged_rows():
    x = make_correlated_rows()
    figure = plot.scatter_matrix(detect(make_frame(x), "mcd", alpha=1e-9))
    assert len(figure.axes) == 6
    np.testing.assert_allclose(get_scatter_points(figure.axes[-1])[1], x[:5, 2:])


def test_distance_plot_shows_robust_against_classical_distances():
    x = make_correlated_rows()
    points = get_sorted_points(plot.distances(make_frame(x)).axes[0])
    classical = np.sqrt(compute_squared_distances(x))
    robust = detect(make_frame(x), "mcd").df().outlier_score
    np.testing.assert_allclose(points, np.column_stack([classical, robust])[np.argsort(classical)])


def test_diagnostics_equal_statsmodels():
    x = make_correlated_rows(61)
    fit = sm.OLS(x[:, 0], sm.add_constant(x[:, 1:])).fit()
    standardized = fit.get_influence().resid_studentized_internal
    expected = [
        (fit.fittedvalues, fit.resid),
        (norm.ppf((np.arange(61) + 0.5) / 61), np.sort(standardized)),
        (fit.fittedvalues, np.sqrt(np.abs(standardized))),
        (fit.get_influence().hat_matrix_diag, standardized),
    ]
    for axes, (expected_x, expected_y) in zip(
        plot.diagnostics(make_frame(x), "x0").axes, expected, strict=True
    ):
        np.testing.assert_allclose(
            get_sorted_points(axes),
            np.c_[expected_x, expected_y][np.argsort(expected_x)],
            atol=1e-9,
        )


@pytest.mark.slow
def test_large_table_is_sampled_and_keeps_its_extremes():
    x = make_correlated_rows(200_000, 2, outlier_count=0)
    x[123_456] = 40, -40
    data = make_frame(x)
    figures = [plot.scores(data, "mahalanobis"), plot.scatter_matrix(data, "mahalanobis")]
    figures += [plot.distances(data), plot.diagnostics(data, "x0")]
    for figure in figures:
        assert 9_000 < len(get_sorted_points(figure.axes[0])) < 13_000
        assert "of 200,000 rows" in figure.get_supxlabel()
    assert 123_457 in get_scatter_points(figures[0].axes[0])[1][:, 0]
    assert [40, -40] in get_scatter_points(figures[1].axes[0])[1].tolist()
    quantiles, residuals = get_sorted_points(figures[3].axes[1]).T
    assert np.nanmax(quantiles) == pytest.approx(norm.ppf(1 - 0.5 / 200_000))
    assert np.abs(residuals - quantiles)[np.abs(quantiles) < 2].max() < 0.1


def test_extreme_values_do_not_collapse_the_axis_range_of_inliers():
    x = make_correlated_rows(outlier_count=0)
    x[0, 0], x[1, 0], x[2, 1], x[:, 3] = 1e7, np.inf, np.nan, 5
    for figure in (plot.scores(make_frame(x), "boxplot"), plot.boxes(make_frame(x))):
        assert figure._repr_png_().startswith(b"\x89PNG")
        axes = figure.axes[0]
        assert get_scatter_points(axes)[1][:, 1].max() == axes.get_ylim()[1] > 1e6
    to_axes_fraction = axes.transData + axes.transAxes.inverted()
    low, high = to_axes_fraction.transform([(1, value) for value in np.quantile(x[3:, 0], [0, 1])])[
        :, 1
    ]
    assert high - low > 0.1


@pytest.mark.parametrize(
    ("draw_plot", "message"),
    [
        (lambda data: plot.scores(data, label="y0"), 'Did you mean "x0"'),
        (lambda data: plot.scores(data[:0]), "nothing to draw"),
        (lambda data: plot.scores(data, "influence", response="x0"), "flags no rows"),
        (lambda data: plot.scatter_matrix(data, columns="x0"), "needs two columns"),
    ],
)
def test_invalid_plot_arguments_raise_input_error(draw_plot, message):
    with pytest.raises(InputError, match=message):
        draw_plot(make_frame(make_correlated_rows()))


def test_outlier_map_of_hbk_matches_r(get_reference_path):
    data = pd.read_csv(get_reference_path("hbk")).assign(
        name=lambda rows: "$n" + rows.index.astype(str)
    )
    expected = load_results("hbk")["lts"]
    (axes,) = outlier_map(data.assign(Y=-data.Y), "Y", label="name").axes
    unflagged_points, flagged_points = get_scatter_points(axes)
    np.testing.assert_allclose(
        flagged_points[:, 1], -np.array(expected["residuals"][:10]) / expected["scale"]
    )
    assert (flagged_points[:, 0] > 20).all()
    assert np.flatnonzero(unflagged_points[:, 0] > 20).tolist() == [0, 1, 2, 3]
    texts = {text.get_text() for text in axes.texts}
    regions = {"regular", "vertical outliers", "good leverage points", "bad leverage points"}
    assert texts >= {*regions, r"\$n13"}
    with pytest.raises(InputError, match="needs a numeric predictor"):
        outlier_map(data.assign(odd=data.index % 2 == 1), "Y", "mm", columns="odd")


def test_diagnostics_show_labels_and_cooks_distance_contours():
    data = make_factor_frame()[1:].assign(name=lambda rows: "n" + rows.index.astype(str))
    axes = plot.diagnostics(data, label="name", **FACTOR_OPTIONS).axes[3]
    assert axes.texts[0].get_text() == "n1"
    for line, distance in zip(axes.lines[1:], [0.5, 0.5, 1, 1], strict=True):
        leverage, residual = line.get_data()
        np.testing.assert_allclose(residual**2 * leverage / (1 - leverage) / 7, distance)
