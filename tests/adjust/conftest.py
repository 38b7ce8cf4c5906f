import numpy as np
import pytest
from scipy.special import log_softmax

from svckit.adjust import adjuster_names, make_adjuster

PRIOR = np.array([0.5, 0.25, 0.12, 0.08, 0.05])


def draw_mixture(n_rows, distribution=PRIOR, *, prior=PRIOR, separation=1.5, seed=0):
    """Draw Gaussian classes from `distribution`, with their exact log-posterior under `prior`."""
    rng = np.random.default_rng(seed)
    y = rng.choice(len(distribution), size=n_rows, p=distribution)
    x = rng.normal(size=(n_rows, len(distribution)))
    x[np.arange(n_rows), y] += separation
    return log_softmax(separation * x + np.log(prior), axis=1), y


@pytest.fixture(scope="session")
def prior():
    return PRIOR


@pytest.fixture(scope="session")
def mixture():
    return draw_mixture


@pytest.fixture(params=[*adjuster_names(), "full_learned_cost"])
def adjuster(request):
    """Each adjuster in turn, unfitted, with what it needs for the five classes of `mixture`."""
    if request.param == "full_learned_cost":
        return make_adjuster("learned_cost_sinkhorn", diagonal=False)
    views = np.random.default_rng(0).normal(size=(2, 40, 15))
    parameters = {
        "posthoc_logit_adjustment": {"prior": PRIOR},
        "em_prior": {"prior": PRIOR},
        "tau_normalize": {"weight": PRIOR**0.2, "bias": PRIOR},
        "rescale_weights": {"train_counts": PRIOR * 1000},
        "sade_aggregate": {"view_1": views[0], "view_2": views[1]},
    }
    return make_adjuster(request.param, **parameters.get(request.param, {}))
