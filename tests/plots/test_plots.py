import io
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib import rc_context
from matplotlib.figure import Figure
from scipy.special import log_softmax

from svckit import metrics, plots
from svckit.evaluation import evaluate

NAMES = ["$x$", "_a", "<b>", r"$\bad{$"]


@cache
def make_plot_arguments(n_classes):
    """Return the arguments of every plot, on a shuffled long tail with an empty class."""
    rng = np.random.default_rng(0)
    counts = rng.permutation(np.geomspace(900, 0.9, n_classes).astype(int))
    y = rng.permutation(np.arange(400) % n_classes)
    weight = rng.normal(size=(n_classes, 6))
    features, other = weight[y] + rng.normal(size=(2, len(y), 6))
    logits = log_softmax(features @ weight.T, axis=1)
    classes = NAMES if n_classes == len(NAMES) else None
    reports = {
        name: evaluate(logits > threshold, y, train_counts=counts, classes=classes, alpha=0.1)
        for name, threshold in zip(NAMES, (-2, -4, -6, -9), strict=True)
    }
    options, recalls = {"classes": classes}, metrics.class_accuracy(logits, y)
    curve = metrics.threshold_curve(np.exp(logits[:, 0]), y == 0)
    history = np.column_stack([np.arange(1, 101), np.linspace(-2, 300, 100)])
    return {
        "plot_cutoffs": ([curve, 0.2], {}),
        "plot_answer_precision": ([curve, 0.2], {"precision": 0.5}),
        "plot_unknown_detection": ([curve, 0.2], {}),
        "plot_hierarchy_size": ([dict(enumerate(reports.values(), 1)), reports["_a"]], {}),
        "plot_drift": ([SimpleNamespace(history_=history, alarm_row_=1)], {}),
        "plot_class_coverage": ([reports], {}),
        "plot_class_size": ([reports], {}),
        "plot_set_sizes": ([reports], {}),
        "plot_coverage_size": ([dict.fromkeys(NAMES, metrics.coverage_size_curve(logits, y))], {}),
        "plot_coverage_by_alpha": (
            [[0.1, 0.2], dict.fromkeys(NAMES, (0.9, 0.8))],
            {"n_calibration": 50, "n_test": 50},
        ),
        "plot_reliability": ([logits, y], options),
        "plot_class_frequencies": ([counts], options),
        "plot_margins": ([logits, y, counts], options),
        "plot_confusion_matrix": ([logits, y, counts], options),
        "plot_roc": ([logits, y, counts], options),
        "plot_per_class": ([recalls, counts], options),
        "plot_balancedness": ([recalls, counts], {"sigma": 0.1, **options}),
        "plot_feature_variance": ([features, y, counts], options),
        "plot_feature_compactness": ([features, y, counts], options),
        "plot_prediction_consistency": ([features, other, y, counts], options),
        "plot_feature_deviation": ([features, y, other, y, counts], options),
        "plot_weight_norms": ([weight, counts], options),
        "plot_head_tail_embedding": ([features, y, counts], options),
    }


def make_axes():
    return Figure().subplots()


def draw_plot(name, n_classes):
    arguments, options = make_plot_arguments(n_classes)[name]
    return getattr(plots, name)(*arguments, **options, ax=make_axes())


def render_svg(plot):
    svg = io.StringIO()
    with rc_context({"svg.fonttype": "none"}):
        plot.figure.savefig(svg, format="svg")
    return svg.getvalue()


PLOT_NAMES = [name for name in plots.__all__ if name != "Plot"]
PLOTS_WITHOUT_NAMES = {
    *("plot_reliability", "plot_margins", "plot_cutoffs", "plot_answer_precision"),
    *("plot_unknown_detection", "plot_hierarchy_size", "plot_drift"),
}


@pytest.mark.parametrize("name", sorted({*PLOT_NAMES} - PLOTS_WITHOUT_NAMES))
def test_names_are_drawn_literally(name):
    svg = render_svg(draw_plot(name, len(NAMES)))
    for text in ("$x$", "_a", "&lt;b&gt;", r"$\bad{$"):
        assert f">{text}" in svg


@pytest.mark.parametrize("name", PLOT_NAMES)
def test_text_count_is_bounded_with_many_classes(name):
    plot = draw_plot(name, 300)
    assert plot.data
    assert 4 < render_svg(plot).count("<text") < 45


def test_pyplot_is_used_only_without_axes():
    from matplotlib import pyplot

    before = pyplot.get_fignums()
    draw_plot("plot_confusion_matrix", 4)
    assert pyplot.get_fignums() == before
    figure = plots.plot_class_frequencies([3, 1]).figure
    assert pyplot.get_fignums() == [*before, figure.number]
    pyplot.close(figure)


def test_title_does_not_overlap_the_legend():
    plot = draw_plot("plot_margins", 4)
    title = plot.ax.set_title("Margins")
    plot.figure.draw_without_rendering()
    assert title.get_window_extent().y0 >= plot.ax.get_legend().get_window_extent().y1


def test_classes_are_drawn_in_order_of_count_under_their_own_names():
    plot = plots.plot_per_class([0.1, 0.2, 0.3], {"a": 50, "b": 5, "c": 500}, ax=make_axes())
    assert plot.ax.lines[0].get_ydata().tolist() == [0.2, 0.1, 0.3]
    assert [label.get_text()[0] for label in plot.ax.get_xticklabels()] == ["b", "a", "c"]


def test_balanced_classes_are_ranked_by_value():
    plot = plots.plot_per_class(np.arange(40)[::-1], [500] * 40, ax=make_axes())
    assert plot.ax.lines[0].get_ydata().tolist() == list(range(40))


@pytest.mark.parametrize(
    "sizes", [[0], [1, 1, 3], [0, 1, 2, 33, 64, 65], [3, 900], [700, 705], [600, 700, 843]]
)
def test_histogram_bars_count_every_set(sizes):
    data = plots.plot_set_sizes(np.arange(900) < np.c_[sizes], ax=make_axes()).data
    bars = np.searchsorted(data["edges"], sizes, side="right") - 1
    assert data["shares"] == pytest.approx(
        np.bincount(bars, minlength=len(data["shares"])) / len(sizes)
    )


def test_expected_band_matches_simulated_conformal_coverage():
    band = plots.plot_coverage_by_alpha(
        [0.1, 0.001], [0.9, 1], n_calibration=99, n_test=500, ax=make_axes()
    ).data
    rng = np.random.default_rng(0)
    coverages = rng.binomial(500, np.sort(rng.random((8000, 99)))[:, 89]) / 500
    assert band["coverages"].tolist() == [1, 0.9]
    assert band["low"] == pytest.approx([1, np.quantile(coverages, 0.025)], abs=0.005)
    assert band["high"] == pytest.approx([1, np.quantile(coverages, 0.975)], abs=0.005)


def test_confusion_matrix_puts_common_classes_first():
    data = plots.plot_confusion_matrix([1, 1, 0, 2], [0, 1, 0, 2], [5, 90, 30], ax=make_axes()).data
    assert data["order"].tolist() == [1, 2, 0]
    assert data["shares"].tolist() == [[1, 0, 0], [0, 1, 0], [0.5, 0, 0.5]]
    assert draw_plot("plot_confusion_matrix", 300).data["shares"].shape == (50, 50)


def test_margins_of_certain_probabilities_are_all_counted():
    shares = plots.plot_margins(np.eye(3)[[0, 0, 1, 0]], [0, 0, 1, 2], ax=make_axes()).data[
        "shares"
    ]
    assert (shares["head"][-1], shares["tail"][0]) == (1, 1)


def test_each_class_has_its_own_target_line():
    report = evaluate(
        np.eye(3), [0, 1, 2], train_counts=[50, 5, 500], alpha=np.array([0.1, 0.2, 0.3])
    )
    segments = plots.plot_class_coverage(report, ax=make_axes()).ax.collections[0].get_segments()
    assert [segment[0, 1] for segment in segments] == pytest.approx([0.8, 0.9, 0.7])


def test_marker_is_at_the_rates_of_the_threshold():
    curve = metrics.threshold_curve([4, 3, 2, 1], [1, 0, 1, 0])
    marker = plots.plot_answer_precision(curve, 1.5, ax=make_axes()).ax.lines[-1]
    assert marker.get_xydata().tolist() == [[0.75, 2 / 3]]
    assert len(plots.plot_answer_precision(curve, np.inf, ax=make_axes()).ax.lines) == 1


def test_invalid_input_raises():
    with pytest.raises(ValueError, match="curve of probabilities"):
        plots.plot_cutoffs(metrics.threshold_curve([4, 3], [1, 0]), ax=make_axes())
    with pytest.raises(ValueError, match="no history"):
        plots.plot_drift(SimpleNamespace(), ax=make_axes())
    with pytest.raises(TypeError, match="must be a Report"):
        plots.plot_class_coverage(np.eye(2), ax=make_axes())
    with pytest.raises(ValueError, match="counts for 3 classes"):
        plots.plot_per_class([1, 2], [3, 2, 1], ax=make_axes())
    with pytest.raises(ValueError, match="Lower min_coverage"):
        plots.plot_coverage_size(([1, 2], [0.1, 0.2]), ax=make_axes())
