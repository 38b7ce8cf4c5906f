"""Store interrupted runs in the current format: ``write_fixtures.py v2.zip RECIPE ...``.

Each case has a run directory, and the logits that the run reaches without the interruption. Never
rewrite an archive of a released version. ``v1.zip`` was written by commit c3b413e.
"""

import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from svckit_train import make_model, train

LABELS = np.repeat(np.arange(5), [7, 30, 0, 10, 1])
NOISE = np.random.default_rng(0).integers(0, 60, (len(LABELS), 16, 16, 3))
DATA = (NOISE + 40 * LABELS[:, None, None, None]).astype("uint8"), LABELS


def train_case(recipe, **options):
    torch.manual_seed(0)
    model = make_model("small_cnn", 5, (3, 16, 16), width=2)
    # The default recipe's default augmentation must be restored from the stored run.
    options |= {} if recipe == "default" else {"augment": "crop_flip"}
    return train(model, DATA, recipe, epochs=3, batch_size=24, device="cpu", **options)


def write_case(recipe, directory):
    run = train_case(recipe)

    def interrupt_before_last_epoch(record):
        if record["epoch"] == len(run.history) - 1:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        train_case(recipe, out=directory, callback=interrupt_before_last_epoch)
    (directory / ".svckit-run.lock").unlink(missing_ok=True)
    np.savez(directory / "expected.npz", logits=run.predict(DATA)[0], prior=run.logit_prior)


if __name__ == "__main__":
    archive, *recipes = sys.argv[1:]
    with tempfile.TemporaryDirectory() as root:
        for recipe in recipes:
            write_case(recipe, Path(root, recipe))
        shutil.make_archive(archive.removesuffix(".zip"), "zip", root)
