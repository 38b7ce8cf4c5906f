"""TorchCP as an oracle, and its score objects as methods."""

import numpy as np
import pytest
import torch

from svckit import SetPredictor, load_logits, scores
from tests.simulated import coverage, draw

torchcp_scores = pytest.importorskip("torchcp.classification.score")
torchcp_predictors = pytest.importorskip("torchcp.classification.predictor")

Z, Y = draw(600, 7, signal=1.5)


@pytest.mark.parametrize(
    "name",
    [
        *("20news_cleanlab", "cifar100_lt_small_cnn", "cifar100_resnet20", "cifar10_resnet20"),
        *("labelshift_demo_shifted_test", "labelshift_demo_valid"),
        *("mnist_random_forest", "pathmnist_resnet50"),
    ],
)
@pytest.mark.parametrize("method", ["lac", "aps", "raps"])
def test_sets_equal_torchcps_on_real_logits(data_dir, name, method):
    data = load_logits(data_dir / f"logits/{name}.npz")
    rows = np.arange(len(data.labels))
    if name.startswith("labelshift"):  # resampled, and TorchCP would count each copy
        rows = np.sort(np.unique(data.logits, axis=0, return_index=True)[1])
    # In float64, since in float32 TorchCP's sums round to 1 and tie labels that are not tied.
    z, y = torch.tensor(data.logits[rows]).double(), torch.tensor(data.labels[rows]).long()
    score_type = "identity" if z.min() >= 0 else "softmax"
    score, peer = {
        "lac": (scores.LAC(), torchcp_scores.LAC(score_type)),
        "aps": (scores.APS(), torchcp_scores.APS(score_type, randomized=False)),
        "raps": (
            scores.RAPS(0.01, 5),
            torchcp_scores.RAPS(score_type, randomized=False, penalty=0.01, kreg=5),
        ),
    }[method]
    # These two files are so confident that at 0.1 TorchCP's APS threshold is 1 even in float64,
    # where rounding decides its sets.
    is_saturated = method != "lac" and name in ("mnist_random_forest", "pathmnist_resnet50")
    alpha = 0.6 if is_saturated else 0.1
    oracle = torchcp_predictors.SplitPredictor(peer)
    oracle.calculate_threshold(z[::2], y[::2], alpha)
    expected = oracle.predict_with_logits(z[1::2]).bool()
    sets = SetPredictor(score, alpha=alpha, randomized=False).fit(z[::2], y[::2]).predict(z[1::2])
    # Compare the members' values, as TorchCP's sort orders equal logits arbitrarily.
    members = [z[1::2].where(mask, -torch.inf).sort().values for mask in (sets, expected)]
    assert torch.equal(*members)


class APSSubclass(torchcp_scores.APS):
    """A subclass, which has no built-in equivalent."""


@pytest.mark.parametrize(
    "score",
    [
        torchcp_scores.LAC(),
        torchcp_scores.LAC("identity"),
        torchcp_scores.LAC("log_softmax"),
        torchcp_scores.APS(),
        torchcp_scores.RAPS(penalty=0.1, kreg=2),
        torchcp_scores.SAPS(randomized=False),
        torchcp_scores.TOPK(),
        torchcp_scores.Margin(),
        torchcp_scores.EntmaxScore(),
        torchcp_scores.KNN(
            torch.tensor(draw(99, 7, 1, 1.5)[0]), torch.tensor(draw(99, 7, 1)[1]), 7
        ),
        APSSubclass(),
    ],
    ids=lambda score: type(score).__name__,
)
def test_any_torchcp_score_is_a_method(score):
    state = torch.get_rng_state()
    predictor = SetPredictor(score).fit(Z[:300], Y[:300])
    sets = predictor.predict(Z[300:])
    assert 0.84 < coverage(sets, Y[300:]) < 0.97
    assert np.array_equal(predictor.predict(Z[310:330]), sets[10:30])
    assert torch.equal(torch.get_rng_state(), state)


def test_converted_scores_keep_their_parameters_and_can_be_saved(tmp_path):
    SetPredictor(torchcp_scores.RAPS(randomized=False, penalty=0.1, kreg=2)).fit(Z, Y).save(
        tmp_path / "p"
    )
    expected = SetPredictor(scores.RAPS(0.1, 2), randomized=False).fit(Z, Y).predict(Z)
    loaded = SetPredictor.load(tmp_path / "p")
    assert np.array_equal(loaded.predict(Z), expected)
    assert np.array_equal(loaded.fit(Z, Y).predict(Z), expected)
