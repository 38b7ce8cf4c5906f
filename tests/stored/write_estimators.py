"""Write the other estimators, and their outputs: ``python -m tests.stored.write_estimators v2``.

Existing files are never replaced, because they represent the files that users have.
"""

import sys
import warnings
from pathlib import Path

import numpy as np

from svckit import (
    CoverageWarning,
    HierarchicalPredictor,
    SelectivePredictor,
    SetClassifier,
    SetPredictor,
)
from svckit.heads import EmbeddingClassifier
from svckit.monitoring import DriftMonitor
from tests.simulated import draw
from tests.stored.write import NAMES, PRIOR

#: The class of each file, and the methods whose outputs are stored beside it.
CASES = {
    "selective": (SelectivePredictor, ["predict", "score_samples"]),
    "hierarchical": (HierarchicalPredictor, ["predict"]),
    "head": (EmbeddingClassifier, ["decision_function"]),
    "classifier": (SetClassifier, ["predict_set", "predict_proba"]),
    "cross_conformal": (SetClassifier, ["predict_set", "predict_proba"]),
    "monitor": (DriftMonitor, []),
}


def compute_outputs(name, estimator, rows, labels):
    if isinstance(estimator, DriftMonitor):
        return {"history": estimator.update(rows, labels).history_}
    return {method: getattr(estimator, method)(rows) for method in CASES[name][1]}


def fit_estimators():
    """The classifiers wrap our own head, since skops files depend on the scikit-learn version."""
    rows, labels = draw(120, 4, 0, 1.5, PRIOR)
    names, head = np.array(NAMES)[labels], EmbeddingClassifier()
    parents = dict(zip(NAMES, ["bird", "insect", "bird", "mammal"], strict=True))
    predictor = SetPredictor("lac", classes=NAMES).fit(rows, labels)
    with_new_class = np.append(names[:-3], ["bee", "cod", "elk"])
    return {
        "selective": SelectivePredictor(0.7, classes=NAMES).fit(rows, labels),
        "hierarchical": HierarchicalPredictor(parents, 2, classes=NAMES).fit(rows, labels),
        "head": EmbeddingClassifier(NAMES, np.eye(4)).fit(rows[:40], names[:40]),
        "classifier": SetClassifier(
            head, "lac", coverage="macro", alpha=0.45, calibration_size=0.7
        ).fit(rows, with_new_class),
        "cross_conformal": SetClassifier(head, "lac", cv=2).fit(rows[:60], names[:60]),
        "monitor": DriftMonitor(predictor=predictor).fit(rows, labels).update(*draw(30, 4, 2, 1.5)),
    }


def main(output_directory):
    warnings.simplefilter("ignore", CoverageWarning)
    output_directory.mkdir(parents=True, exist_ok=True)
    rows, labels = draw(16, 4, 1, 1.5, PRIOR)
    for name, estimator in fit_estimators().items():
        if not (path := output_directory / f"{name}.npz").exists():
            estimator.save(path)
            outputs = compute_outputs(name, estimator, rows, labels)
            np.savez(path.with_suffix(".expected.npz"), rows=rows, labels=labels, **outputs)


if __name__ == "__main__":
    main(Path(__file__).parent / sys.argv[1] / "estimators")
