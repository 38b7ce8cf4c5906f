"""Compare the prediction sets of cross-entropy and odd-k-out models on long-tailed digits.

    python examples/cross_entropy_against_oko.py

All models train on the same rows. Each exported file holds the training counts and the prior that
its logits reflect, which `fit` reads. One seed on a small data set cannot rank the recipes.
"""

import tempfile
from pathlib import Path

import torch
from sklearn.datasets import load_digits

from svckit import SetPredictor, load_logits
from svckit_train import make_model, split_dataset, train
from svckit_train.data import exponential_profile, make_long_tailed


def main() -> None:
    images, digits = load_digits(return_X_y=True)
    parts = split_dataset((images / 16, digits), validation=0, calibration=0.25, test=0.25)
    train_set = make_long_tailed(parts.train, exponential_profile(10, n_max=70, imbalance=35))

    print(f"{'recipe':15}{'macro coverage':>16}{'mean size':>11}")
    for recipe in ("cross_entropy", "oko_hard", "ib_oko_mb"):
        torch.manual_seed(0)
        model = make_model("mlp", 10, input_shape=(64,), hidden=(64,))
        run = train(model, train_set, recipe, epochs=40, batch_size=32)
        with tempfile.TemporaryDirectory() as directory:
            cal = load_logits(run.export(parts.calibration, Path(directory, "cal.npz")))
            test = load_logits(run.export(parts.test, Path(directory, "test.npz")))
        report = SetPredictor(coverage="macro").fit(cal).evaluate(test)
        print(f"{recipe:15}{report.macro_coverage:16.3f}{report.mean_size:11.2f}")


if __name__ == "__main__":
    main()
