"""Run the stages of a recipe, with a checkpoint after each epoch."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from svckit_train._engine.validation import compute_validation_metrics
from svckit_train._runs.directory import RunDirectory
from svckit_train._runtime import devices
from svckit_train._runtime.ranks import get_world_size
from svckit_train.data.datasets import MapDataset
from svckit_train.stages import Stage
from svckit_train.training import RunConfig, Training

type Record = dict[str, Any]

# Reading the loss synchronizes the device and the ranks, so it is not done in every step.
_LOSS_CHECK_INTERVAL = 100


def check_later_stages(config: RunConfig, stages: Sequence[Stage], model: nn.Module) -> None:
    """Raise the errors that would otherwise occur only after the first stage has trained."""
    for stage in stages[1:]:
        # A loss factory may depend on the results of earlier stages.
        if isinstance(stage.loss, str | nn.Module | None):
            with devices.seed_generators(config.device, config.seed):
                Training(config, stage, model, config.seed).check()


@dataclass
class EpochLoop:
    """Train stage by stage, skipping the epochs that `directory` holds checkpoints of."""

    config: RunConfig
    directory: RunDirectory | None
    validation_data: MapDataset | None
    class_names: Sequence[str] | None
    callback: Callable[[Record], object] | None
    history: list[Record] = field(default_factory=list)

    def run_stages(
        self, stages: Sequence[Stage], model: nn.Module
    ) -> tuple[nn.Module, np.ndarray | None]:
        """Return the trained model, and its logit prior if the last stage determines it."""
        seed, device = self.config.seed, self.config.device
        for number, stage in enumerate(stages, start=1):
            training = Training(self.config, stage, model, seed + number - 1, number == len(stages))
            try:
                with devices.seed_generators(device, seed, number):
                    training.build()
                self._run_epochs(number, training, self._restore_checkpoint(number, training))
                with devices.seed_generators(device, seed, number):
                    training.finish()
            finally:
                training.close()
            model = training.model
        return model, training.logit_prior

    def _restore_checkpoint(self, stage_number: int, training: Training) -> int:
        """Load the stage's checkpoint, if any, and return its number of completed epochs."""
        if not self.directory or not (checkpoint := self.directory.load_checkpoint(stage_number)):
            return 0
        try:
            training.load_state_dict(checkpoint)
        except (LookupError, RuntimeError, ValueError) as error:  # fmt: skip
            raise FileExistsError(
                f"{self.directory.path} holds another run: the checkpoint of stage {stage_number} "
                f"does not match this model and recipe. Restore them, or change `out`. {error}"
            ) from error
        self.history = checkpoint["history"]
        self.directory.save_log(self.history)
        return checkpoint["epochs_done"]

    def _run_epochs(self, stage_number: int, training: Training, first_epoch: int) -> None:
        if first_epoch == training.n_epochs:
            return
        # None makes tqdm disable itself unless it writes to a terminal or a notebook.
        disable = None if self.config.progress is None else not self.config.progress
        with tqdm(
            desc=training.stage.name, unit="step", disable=devices.get_rank() > 0 or disable
        ) as bar:
            for epoch in range(first_epoch, training.n_epochs):
                training.epoch = epoch
                seed_key = (self.config.seed, stage_number, epoch + 1, devices.get_rank())
                with devices.seed_generators(self.config.device, *seed_key):
                    record = self._run_epoch(training, bar)
                self.history.append(record)
                if self.directory:
                    position = {"epochs_done": epoch + 1, "history": self.history}
                    self.directory.save_checkpoint(stage_number, training.state_dict() | position)
                    self.directory.save_log(self.history)
                names = [name for name in ("epoch", "loss", "balanced_accuracy") if name in record]
                bar.set_postfix({name: record[name] for name in names}, refresh=False)
                if self.callback and devices.get_rank() == 0:
                    self.callback(dict(record))

    def _run_epoch(self, training: Training, bar: tqdm) -> Record:
        start_time = time.perf_counter()
        record: Record = {"stage": training.stage.name, "epoch": len(self.history) + 1}
        try:
            record["loss"] = _run_steps(training, bar)
            record["lr"] = float(training.optimizer.param_groups[0]["lr"])
            record |= training.end_epoch()
            if self.validation_data is not None:
                options = self.config.batch_size, self.class_names, self.config.workers
                record |= compute_validation_metrics(training.model, self.validation_data, *options)
        except FloatingPointError as error:
            note = ""
            if self.directory and self.history:
                note = f" The checkpoint of epoch {len(self.history)} is in {self.directory.path}."
            raise FloatingPointError(
                f"{error} in epoch {record['epoch']}, so training stopped.{note} Check the inputs "
                "for NaN, lower `lr`, or set `clip`."
            ) from None
        return record | {"seconds": time.perf_counter() - start_time}


def _run_steps(training: Training, bar: tqdm) -> float:
    """Train for one epoch, and return its mean loss."""
    step_count = training.start_epoch()
    if bar.total is None:
        bar.reset(step_count * (training.n_epochs - training.epoch))
    pending_losses: list[Tensor] = []
    total_loss = 0.0
    for step, loss in enumerate(training.steps(step_count), start=1):
        pending_losses.append(loss)
        bar.update()
        if len(pending_losses) == _LOSS_CHECK_INTERVAL or step == step_count:
            total_loss += sum(
                devices.gather_objects(torch.stack(pending_losses).float().sum().item())
            )
            pending_losses.clear()
            if not math.isfinite(total_loss):
                raise FloatingPointError("The loss became NaN or infinite")
    # No loss reflects the weights after the last step.
    sums = [p.detach().sum(dtype=torch.float32) for p in training.objective.parameters()]
    if not torch.stack(sums).isfinite().all():
        raise FloatingPointError("The weights became NaN or infinite")
    return total_loss / (step_count * get_world_size())
