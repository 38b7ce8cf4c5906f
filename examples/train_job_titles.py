"""Train on vacancy titles in 843 occupations, and report sets that cover the rare ones too.

    python examples/train_job_titles.py DATA_DIRECTORY --out runs/job_titles
    svckit evaluate runs/job_titles/test.npz --coverage macro

DATA_DIRECTORY holds long_tail/job_titles.npz (Decorte, Van Hautte, Demeester and Develder 2021).
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from svckit import SetPredictor, load_logits
from svckit_train import make_model, train
from svckit_train.data import load_parts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the data directory")
    parser.add_argument("--recipe", default="default")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--out", type=Path, default=Path("runs/job_titles"))
    args = parser.parse_args()

    parts = load_parts(args.data / "long_tail" / "job_titles.npz", inputs="tokens")
    n_classes = 1 + np.max([part.labels.max() for part in parts.values()])
    n_tokens = 1 + np.max([part.inputs.max() for part in parts.values()])
    torch.manual_seed(0)
    model = make_model("bag_of_tokens", int(n_classes), n_tokens=int(n_tokens))
    run = train(model, parts["train"], args.recipe, epochs=args.epochs, out=args.out, resume=True)

    cal = load_logits(run.export(parts["calibration"], args.out / "cal.npz"))
    test = load_logits(run.export(parts["test"], args.out / "test.npz"))
    predictor = SetPredictor(coverage="macro").fit(cal)
    print(predictor.guarantee_, predictor.evaluate(test), sep="\n\n")


if __name__ == "__main__":
    main()
