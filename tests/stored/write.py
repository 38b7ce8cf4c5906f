"""Write predictors in the current format, and their outputs: ``python -m tests.stored.write v2``.

Existing files are never replaced, because they represent the files that users have.
"""

import sys
import warnings
from pathlib import Path

import numpy as np

from svckit import CoverageWarning, SetPredictor, adjust, calibration, scores
from tests.simulated import draw, long_tail

NAMES = ["wren", "ant", "émeu", "cat"]
COUNTS = [400, 150, 50, 15]
PRIOR = long_tail(4, 5)


def compute_outputs(predictor, logits):
    logits, extras = _adapt_inputs(predictor, logits)
    return {
        "sets": predictor.predict(logits, **extras),
        "conformity": predictor.conformity(logits).astype(np.float32),
    }


def _adapt_inputs(predictor, logits):
    """Return the logits at the width that `predictor` expects, and its groups or weights."""
    extras = {
        "groups": np.array(["north", "south"])[np.arange(len(logits)) % 2],
        "weights": 1.0 + np.arange(len(logits)) % 3,
    }
    names = calibration.make_calibration(predictor.coverage).reads
    if predictor.adjust and getattr(predictor.adjust[0], "n_models", 1) == 2:
        logits = np.hstack([logits, logits + np.roll(logits, 1, axis=1) / 2])
    if predictor.unknown_label is not None or 0 in predictor.train_counts:
        logits = logits[:, :3]
    return logits, {name: extras[name] for name in names}


def make_cases():
    """Return the row count and options of predictors that together use every stored class."""
    other = draw(30, 4, 5, 1.5, PRIOR)[0]
    views = np.hstack([other, other / 2]), np.hstack([other[::-1], other / 2])
    scalings = ["temperature", "confts", "vector", "matrix", "logit_adjustment", "em", "sinkhorn"]
    scalings += ["otlm", "lws", adjust.TauNormalize([1.2, 1.1, 1, 0.9]), "rescale_weights"]
    nested = scores.Energy(scores.TACP(scores.ClassSimilarity(scores.APS())))
    small_cases = {
        "lac": {"method": "lac", "adjust": [adjust.Ensemble()]},
        "raps": {"method": "raps", "coverage": "class_wise", "allow_empty": False},
        "saps": {"method": "saps", "coverage": "rc3p", "alpha": 0.4},
        "top_k": {"method": "top_k", "coverage": "covariate_weighted"},
        "margin": {"method": "margin", "coverage": "mondrian", "adjust": ["temperature"]},
        "rank": {"method": "rank", "coverage": "clustered"},
        "entmax": {"method": "entmax", "coverage": "pac"},
        "knn": {"method": "knn", "coverage": "risk_control"},
        "socop": {"method": "socop", "coverage": "fuzzy"},
        "pas": {"method": "pas", "coverage": "interp_q"},
        "nested": {"method": nested, "coverage": "aci"},
        "hybrid_error": {
            "method": "hybrid_error",
            "coverage": calibration.LabelWeighted(unlabeled=other),
        },
        "hybrid_size": {"method": "hybrid_size", "size": 1.4},
        "fixed_top_k": {"method": "fixed_top_k", "size": 2},
        "pointwise_error": {"method": "pointwise_error"},
        "average_error": {"method": "average_error", "adjust": scalings},
        "penalized": {"method": "penalized", "adjust": [adjust.GeneralizedLogitAdjustment()]},
        "f_beta": {"method": "f_beta", "adjust": [adjust.SADEAggregate(*views, n_models=2)]},
        "utility": {"method": "utility"},
    }
    small_cases |= {
        "confidence": {"method": "lac", "alpha": dict.fromkeys(NAMES, 0.5), "confidence": 0.6},
        "missing_column": {"method": "lac", "alpha": 0.3, "train_counts": [*COUNTS[:3], 0]},
        "duplicates": {"method": "lac"},
    }
    unknown = {"unknown_label": "cat", "classes": NAMES[:3], "train_counts": COUNTS[:3]}
    return {name: (80, options) for name, options in small_cases.items()} | {
        "auto": (1800, {"method": "auto", "coverage": "macro"}),
        "unknown_label": (200, {"method": "lac", **unknown}),
    }


def write_predictor(path, row_count, options):
    z, y = draw(row_count, 4, 0, 1.5, PRIOR)
    if path.stem == "duplicates":
        z, y = np.vstack([z, z[:30]]), np.concatenate([y, y[:30]])
    predictor = SetPredictor(**{"classes": NAMES, "train_counts": COUNTS} | options)
    z, extras = _adapt_inputs(predictor, z)
    predictor.fit(z, y, **extras)
    logits = draw(16, 4, 1, 1.5, PRIOR)[0]
    expected = compute_outputs(predictor, logits)
    for seed in range(20):  # no score may be so close to its threshold that another CPU flips it
        noise = np.random.default_rng(seed).normal(0, 2e-6, logits.shape).astype(np.float32)
        sets = compute_outputs(predictor, logits + noise)["sets"]
        assert np.array_equal(sets, expected["sets"]), path
    predictor.save(path)
    expected |= {"logits": logits, "guarantee": predictor.guarantee_.kind}
    np.savez(path.with_suffix(".expected.npz"), **expected)


def main(output_directory):
    warnings.simplefilter("ignore", CoverageWarning)
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, case in make_cases().items():
        if not (path := output_directory / f"{name}.npz").exists():
            write_predictor(path, *case)


if __name__ == "__main__":
    main(Path(__file__).parent / sys.argv[1] / "predictors")
