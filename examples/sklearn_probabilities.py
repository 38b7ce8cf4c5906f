"""Prediction sets from a scikit-learn model's probabilities, on digits with a long tail.

    python examples/sklearn_probabilities.py

Marginal coverage is a mean over rows, so frequent digits dominate it. Macro coverage weights all
digits equally. The figures come from one small split, so they have a large sampling error.
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

from svckit import SetPredictor

NAMES = np.array(["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"])


def main() -> None:
    images, digits = load_digits(return_X_y=True)
    kept = np.random.default_rng(0).random(len(digits)) < 0.8**digits
    X, y = images[kept] / 16, NAMES[digits[kept]]
    # Three parts: the rows that trained the model can neither calibrate nor test it.
    X_train, X_rest, y_train, y_rest = train_test_split(X, y, train_size=0.2, random_state=0)
    X_cal, X_test, y_cal, y_test = train_test_split(X_rest, y_rest, test_size=0.5, random_state=0)

    model = LogisticRegression().fit(X_train, y_train)
    train_counts = dict(zip(*np.unique(y_train, return_counts=True), strict=True))
    cal, test = model.predict_proba(X_cal), model.predict_proba(X_test)

    for coverage in ("marginal", "macro"):
        # The columns of predict_proba follow model.classes_, which here is alphabetical.
        predictor = SetPredictor(
            alpha=0.05, coverage=coverage, classes=model.classes_, train_counts=train_counts
        ).fit(cal, y_cal)
        report = predictor.evaluate(test, y_test)
        print(
            f"{coverage:9} coverage {report.coverage:.2f}, macro coverage "
            f"{report.macro_coverage:.2f}, {report.mean_size:.2f} labels per set"
        )

    print(f"\n{predictor.guarantee_}\n")
    for true_label, labels in zip(y_test[:5], predictor.predict_labels(test[:5]), strict=True):
        print(f"{true_label:6} {labels}")


if __name__ == "__main__":
    main()
