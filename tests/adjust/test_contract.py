"""What the predictor and scikit-learn rely on, for every adjuster."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline

from svckit.adjust import LogitAdjustment, TemperatureScaling, VectorScaling, make_adjuster

NAMES = ["oak", "ash", "yew", "elm", "fir"]
ignore_unreachable = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def test_blocks_keep_the_dtype_and_the_input_and_are_row_independent(adjuster, mixture):
    z, y = mixture(200)
    z = np.tile(z.astype(np.float32), adjuster.n_models)
    z.flags.writeable = False
    adjusted = clone(adjuster).fit(z, y).transform(z)
    assert adjusted.shape == (200, 5)
    block = adjuster.fit(z, y).adjust_block(z[7:8])
    assert adjusted.dtype == block.dtype == np.float32
    assert_allclose(block, adjusted[7:8], atol=1e-5)


def test_torch_blocks_match_numpy(adjuster, mixture):
    torch = pytest.importorskip("torch")
    z, y = mixture(200)
    z = np.tile(z.astype(np.float32), adjuster.n_models)
    adjuster.fit(z, y)
    z[::3, 1] = -np.inf
    adjusted = adjuster.adjust_block(torch.from_numpy(z))
    assert adjusted.dtype == torch.float32
    assert_allclose(adjusted.numpy(), adjuster.transform(z), atol=1e-5)


@pytest.mark.parametrize("mask", [-np.inf, -1e9, np.finfo(np.float32).min])
def test_masks_are_preserved_and_their_value_does_not_affect_the_fit(adjuster, mixture, mask):
    z, y = mixture(300)
    masked = np.zeros(z.shape, dtype=bool)
    masked[:, 4] = masked[::4, 0] = True
    results = []
    for value in (-np.inf, mask):
        logits = np.tile(np.where(masked, value, z).astype(np.float32), adjuster.n_models)
        results.append(adjuster.fit_transform(logits, y))
    assert_array_equal(np.isneginf(results[0]), masked)
    assert np.isfinite(results[0][~masked]).all()
    assert results[1][masked].max() < -1e6
    assert_allclose(results[1][~masked], results[0][~masked], atol=1e-2)


@ignore_unreachable
@pytest.mark.parametrize("case", ["one row", "saturated", "one-hot", "constant", "all wrong"])
def test_degenerate_rows_give_usable_logits(adjuster, mixture, case):
    z, y = mixture(30)
    z, y = {
        "one row": (z[:1], y[:1]),
        "saturated": (z * 300, z.argmax(axis=1)),
        "one-hot": (np.eye(5)[z.argmax(axis=1)], y),
        "constant": (np.full_like(z, -1.0), y),
        "all wrong": (z, z.argmin(axis=1)),
    }[case]
    z = np.tile(z, adjuster.n_models)
    if "view_1" in adjuster.fit_only:
        adjuster.set_params(view_1=z, view_2=z)
    adjusted = adjuster.fit_transform(z, y)
    assert np.isfinite(adjusted.max(axis=1)).all()


def test_fit_does_not_depend_on_the_row_order(adjuster, mixture, prior):
    z, y = mixture(500)
    z, order = np.tile(z * [2, 1, 0.5, 3, 1.5], adjuster.n_models), np.argsort(y)
    reordered = clone(adjuster).fit(z[order], y[order])
    assert_allclose(reordered.transform(z), adjuster.fit_transform(z, y), atol=1e-4)
    if adjuster.output_prior(prior) is not None:
        assert_allclose(reordered.output_prior(prior), adjuster.output_prior(prior), atol=1e-5)


def test_learns_from_matches_what_fit_reads(adjuster, mixture):
    (z, y), (other, _) = mixture(100), mixture(60, seed=1)
    z, other = np.tile(z, adjuster.n_models), np.tile(other, adjuster.n_models)
    expected = adjuster.fit_transform(z, y)
    if adjuster.learns_from == "labels":
        with pytest.raises(ValueError, match="requires y"):
            adjuster.fit(z)
    else:
        assert np.isfinite(adjuster.fit(z).transform(z)).all()
    if adjuster.learns_from == "nothing":
        assert_array_equal(adjuster.fit(other[:2]).transform(z), expected)


def test_state_needs_no_pickle_and_the_output_prior_is_a_distribution(adjuster, mixture, prior):
    z, y = mixture(100)
    frame = pd.DataFrame(np.tile(z, adjuster.n_models), columns=NAMES * adjuster.n_models)
    for value in vars(adjuster.fit(frame, y)).values():
        for item in value if isinstance(value, list | tuple) else [value]:
            assert isinstance(item, bool | int | float | str | np.ndarray | None)
            assert item is None or np.asarray(item).dtype != object
    for input_prior in (prior, None):
        output = adjuster.output_prior(input_prior)
        assert output is None or (output.min() > 0 and output.sum() == pytest.approx(1))


def test_columns_are_matched_by_name_even_if_a_class_has_no_row(mixture, prior):
    z, y = mixture(200)
    z, y = z[y != 2], y[y != 2]
    expected = VectorScaling().fit_transform(z, y)
    names, frame = np.array(NAMES)[y], pd.DataFrame(z, columns=NAMES)
    assert_allclose(VectorScaling(classes=NAMES).fit_transform(z, names), expected)
    scaling = VectorScaling().set_output(transform="pandas").fit(frame, names)
    pd.testing.assert_frame_equal(scaling.transform(frame), pd.DataFrame(expected, columns=NAMES))
    assert_allclose(scaling.transform(frame[sorted(NAMES)]), expected)
    assert_allclose(VectorScaling().fit(frame.assign(label=names)).transform(frame), expected)
    by_name = dict(sorted(zip(NAMES, prior, strict=True)))
    assert_allclose(LogitAdjustment(by_name).fit(frame).prior_, prior)


def test_a_single_row_no_rows_and_a_binary_column_are_transformed():
    scaling = TemperatureScaling(2.0).fit([[4.0, -2.0, 1.0]])
    assert_array_equal(scaling.transform([2.0, 4.0, 6.0]), [[1, 2, 3]])
    assert scaling.transform(np.empty((0, 3))).shape == (0, 3)
    assert_array_equal(scaling.fit_transform([[4.0], [-2.0]]), [[0, 2], [0, -1]])
    with pytest.raises(ValueError, match="no rows"):
        scaling.fit(np.empty((0, 3)))


def test_adjusters_chain_in_a_pipeline(mixture, prior):
    z, y = mixture(50)
    pipeline = make_pipeline(TemperatureScaling(2.0), LogitAdjustment(prior))
    assert_allclose(pipeline.fit_transform(z, y), z / 2 - np.log(5 * prior))


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("temprature", {}, "temperature"),
        ("temperature", {"temperature": 0}, "temperature"),
        ("temperature", {"temperature": np.nan}, "got nan"),
        ("temperature", {"classes": ["a"]}, "1 names"),
        ("confts", {"alpha": 90}, "between 0 and 1"),
        ("vector", {"class_weight": "balance"}, "class_weight"),
        ("vector", {"penalty": -1}, "penalty"),
        ("matrix", {"max_classes": 4}, "vector_scaling"),
        ("otlm", {"diagonal": False, "max_classes": 4}, "diagonal=True"),
        ("logit_adjustment", {}, "Pass prior="),
        ("em", {}, "Pass prior="),
        ("rescale_weights", {}, "Pass train_counts="),
        ("tau_normalize", {}, "weight=layer.weight"),
        ("tau_normalize", {"weight": np.ones((8, 5))}, "Transpose"),
        ("sinkhorn", {"unlabeled": -np.ones((9, 4))}, "unlabeled has 4 features"),
        ("sinkhorn", {"unlabeled": -np.ones((9, 5))}, "target_prior="),
        ("otlm", {"unlabeled": -np.ones((9, 5))}, "target_prior="),
        ("gla", {}, "side by side"),
        ("ensemble", {"n_models": 1, "weights": (1, 2)}, "one number for each"),
        ("sade", {"n_models": 1}, "view_1="),
    ],
)
def test_bad_parameters_are_named(mixture, name, params, message):
    with pytest.raises(ValueError, match=message):
        make_adjuster(name, **params).fit(*mixture(20))


def test_a_failed_fit_leaves_the_adjuster_unfitted(mixture):
    z, y = mixture(20)
    scaling = TemperatureScaling().fit(z, y)
    with pytest.raises(ValueError, match="requires y"):
        scaling.fit(z[:, :3])
    with pytest.raises(NotFittedError):
        scaling.transform(z)
