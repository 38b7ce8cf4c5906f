"""Recipes that take existing weights instead of training a stage."""

import os
from functools import partial
from pathlib import Path

from svckit_train._runs.directory import SETTINGS_FILE, WEIGHTS_FILE, load_tensors, read_settings
from svckit_train._runs.fingerprint import digest_rows
from svckit_train._runtime.devices import run_on_rank_zero
from svckit_train.recipes.registry import change_last, clear_logit_prior, register_recipe
from svckit_train.stages import Stage
from svckit_train.training import Training


@register_recipe("pretrained")
def keep_weights(stages: list[Stage]) -> list[Stage]:
    """Use the model's current weights instead of training the stage."""
    return change_last(stages, length=0, finish=[clear_logit_prior])


@register_recipe("from_run")
def from_run(stages: list[Stage], folder: str | os.PathLike, transfer: bool = False) -> list[Stage]:
    """Load the final weights of the run in `folder` instead of training the stage.

    That run must have trained on the same rows, since a different split of one data set leaks
    calibration rows into the weights. `transfer` declares that it trained on another data set.
    """
    if not isinstance(folder, str | os.PathLike):
        raise ValueError(f"folder must be the path of a run directory; got {folder!r}.")
    load = partial(_load_weights, run_directory=Path(folder), transfer=transfer)
    return change_last(keep_weights(stages), finish=[load])


def _load_weights(training: Training, run_directory: Path, transfer: bool) -> None:
    def read_weights() -> dict:
        if not (run_directory / WEIGHTS_FILE).is_file():
            raise FileNotFoundError(
                f"{run_directory} holds no finished run: {WEIGHTS_FILE} is missing."
            )
        is_verifiable = not transfer and (run_directory / SETTINGS_FILE).is_file()
        if is_verifiable and read_settings(run_directory)["data"] != digest_rows(training.config):
            raise ValueError(
                f"The run in {run_directory} trained on other rows than this one. If any of them "
                "is a calibration row, the coverage guarantee does not hold. Reuse that run's seed "
                "(--seed) and fractions to get its split, or pass transfer=True to from_run if it "
                "trained on a separate data set."
            )
        return load_tensors(run_directory / WEIGHTS_FILE)

    try:
        training.model.load_state_dict(run_on_rank_zero(read_weights))
    except RuntimeError as error:
        raise ValueError(
            f"The weights in {run_directory} do not fit this model. Use that run's model and, if "
            f"its recipe changed the head, name it first, as in 'ldam + from_run(...)'. {error}"
        ) from None
