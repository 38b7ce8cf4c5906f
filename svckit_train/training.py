"""The state of the stage in progress, which objectives, updates and hooks read and modify."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Subset

from svckit.validation import compute_class_prior
from svckit_train._inference import predict_batches
from svckit_train._optim.optimization import Optimization
from svckit_train._runtime import devices
from svckit_train._runtime.ranks import get_world_size
from svckit_train._steps.cuda_graph import GraphedStep, is_capturable, supports_graphs
from svckit_train._steps.device_data import copy_to_device, fits_on_device, move_indices
from svckit_train._steps.runner import StepRunner, make_autocast
from svckit_train.augment import Augment
from svckit_train.data.batches import Batch, load_batches, load_first_batch
from svckit_train.data.datasets import MapDataset
from svckit_train.heads import find_classifier, replace_module
from svckit_train.losses import Loss
from svckit_train.samplers import EpochSampler, make_sampler


@dataclass(frozen=True)
class RunConfig:
    """The data and settings that all stages of a run share."""

    data: MapDataset
    labels: np.ndarray
    n_classes: int
    epochs: int
    batch_size: int
    seed: int
    augment: Augment | None
    optimization: Optimization
    device: torch.device
    precision: torch.dtype
    workers: int
    out: Path | None = None
    cuda_graph: bool = True
    progress: bool | None = None


class StageDefinition(Protocol):
    """The interface of :class:`svckit_train.Stage` that :class:`Training` depends on."""

    @property
    def name(self) -> str: ...
    @property
    def length(self) -> float: ...
    @property
    def loss(self) -> object: ...
    @property
    def optimization(self) -> Mapping[str, Any]: ...
    @property
    def finish(self) -> Sequence[Callable[[Training], None]]: ...
    def check(self, training: Training) -> None: ...
    def build(self, training: Training) -> None: ...


class Training:
    """The state of one stage in progress. :func:`svckit_train.train` creates one per stage.

    Parameters
    ----------
    setup : RunConfig
        The data and settings that all stages of the run share.
    stage : Stage
    model : nn.Module
        The model that the previous stage left, or the one passed to `train`.
    seed : int
        The seed of this stage's samplers.
    is_last_stage : bool, default=True

    Attributes
    ----------
    config : RunConfig
        As passed. It holds the run's `n_classes`, `epochs`, `batch_size` and `precision`.
    model : nn.Module
        The module that predicts, and that the next stage receives.
    network : nn.Module
        The module that receives the batches: `model`, unless the stage trains a submodule on
        precomputed inputs.
    data, labels, augment
        The stage's data set, its class indices of shape (n_rows,), and the augmentation. Replace
        `data` and `labels` together.
    loss, sampler, objective, update, hooks, optimizer, scaler
        Built in that order, after the stage's `prepare` functions.
    epoch, n_epochs : int
        The zero-based current epoch, and the number of epochs of the stage.
    progress : float
        The completed fraction of the stage's steps.
    is_last_stage : bool
    logit_prior : ndarray of shape (n_classes,) or None
        The class prior that the logits reflect, set before the stage's `finish` functions run.
        If the last stage leaves it None, it is estimated from the training rows.
    """

    loss: Any
    sampler: Any
    objective: Any
    update: nn.Module
    hooks: list[Any]

    def __init__(
        self,
        setup: RunConfig,
        stage: StageDefinition,
        model: nn.Module,
        seed: int,
        is_last_stage: bool = True,
    ) -> None:
        self.config, self.stage, self.seed, self.device = setup, stage, seed, setup.device
        self.data, self.labels, self.augment = setup.data, setup.labels, setup.augment
        self.model, self.is_last_stage = model, is_last_stage
        self.optimization = replace(setup.optimization, **stage.optimization)
        self.n_epochs = max(1, round(stage.length * setup.epochs)) if stage.length else 0
        self.epoch, self.progress = 0, 0.0
        self.logit_prior: np.ndarray | None = None
        self._network: nn.Module | None = None
        self._trainable_modules: Sequence[nn.Module] = ()
        self._frozen_parameters: list[Tensor] = []
        self._graphed_step: GraphedStep | None = None

    @property
    def network(self) -> nn.Module:
        return self.model if self._network is None else self._network

    @network.setter
    def network(self, module: nn.Module) -> None:
        self._network = module

    @property
    def class_counts(self) -> np.ndarray:
        """The number of rows per class in this stage, of shape (n_classes,)."""
        return np.bincount(self.labels, minlength=self.config.n_classes)

    def classifier(self) -> nn.Linear:
        """Return the final linear layer of `network`."""
        return find_classifier(self.network, load_first_batch(self.data, self.device).x)

    def replace_classifier(self, head: nn.Module) -> None:
        """Replace the final linear layer with `head`, in both `model` and `network`."""
        classifier, head = self.classifier(), head.to(self.device)
        self.model = replace_module(self.model, classifier, head)
        if self._network is not None:
            self._network = replace_module(self._network, classifier, head)

    def features(self) -> Tensor:
        """Return the classifier's unaugmented inputs, of shape (n_rows, n_features), on the CPU."""
        options: dict[str, Any] = {"classifier": self.classifier(), "workers": self.config.workers}
        batches = predict_batches(self.network, self.data, self.config.batch_size, **options)
        return torch.cat([batch.features.cpu() for batch in batches if batch.features is not None])

    def keep_rows(self, rows: np.ndarray) -> None:
        """Restrict this stage to the row indices `rows`."""
        self.data = Subset(self.data, rows.tolist())  # type: ignore[arg-type]
        self.labels = self.labels[rows]

    def train_only(self, *modules: nn.Module) -> None:
        """Freeze the parameters and normalization statistics outside `modules`, for this stage."""
        self._trainable_modules = modules
        trainable = {parameter for module in modules for parameter in module.parameters()}
        for parameter in self.model.parameters():
            if parameter.requires_grad and parameter not in trainable:
                self._frozen_parameters.append(parameter.requires_grad_(False))

    def require_one_process(self, method: str) -> None:
        """Raise a ValueError that names `method` if the run has more than one process."""
        if get_world_size() > 1:
            raise ValueError(f"{method} runs on one process only. Start it without torchrun.")

    def make_sampler(self, name: str, **options: object) -> EpochSampler:
        """Return this rank's sampler of the stage's rows.

        `name` and `options` are those of :func:`svckit_train.make_sampler`.
        """
        defaults = {"seed": self.seed, "rank": devices.get_rank(), "world_size": get_world_size()}
        options = {"n_classes": self.config.n_classes, **defaults, **options}
        return make_sampler(name, self.labels, self.config.batch_size, **options)

    def load(self, batch_rows: Sequence[Tensor]) -> Iterator[Batch]:
        """Yield one batch of the stage's data per tensor of row indices in `batch_rows`."""
        return load_batches(
            self.data, batch_rows, self.device, self.config.workers, is_training=True
        )

    def autocast(self) -> AbstractContextManager:
        """Return the context manager for a forward pass in the run's precision."""
        return make_autocast(self.device, self.config.precision)

    def backward(self, batches: Sequence[Batch]) -> Tensor:
        """Accumulate the gradient of the mean loss of `batches`, and return that loss, detached.

        Gradients are averaged over ranks. In float16 they include the factor of `scaler`, which
        the optimizer step removes.
        """
        return self._runner.backward(batches)

    # The epoch loop calls the remaining methods, in this order.

    def check(self) -> None:
        """Build the loss, and raise an error if a requirement of the stage is not met."""
        self.stage.check(self)

    def build(self) -> None:
        """Run the stage's `prepare` functions, and build its components and optimizer."""
        self.stage.build(self)
        self._components = nn.Module()
        for name in ("model", "objective", "update"):
            self._components.add_module(name, getattr(self, name))
        self._components.add_module("hooks", nn.ModuleList(self.hooks))
        self._components.to(self.device)
        if not self.n_epochs:
            return
        self._runner = StepRunner(
            self.objective, self.optimization, self.device, self.config.precision
        )
        self.optimizer, self.scaler = self._runner.optimizer, self._runner.scaler
        if supports_graphs(self.device) and self._allows_capture():
            self._graphed_step = GraphedStep(self._compute_gradients, self._components, self.device)

    def _allows_capture(self) -> bool:
        components = [self.loss, self.objective, self.update, self.optimizer, *self.hooks]
        components += [self.augment] if self.augment else []
        return (
            self.config.cuda_graph and get_world_size() == 1 and all(map(is_capturable, components))
        )

    def start_epoch(self) -> int:
        """Run the `before_epoch` methods, and return the number of steps of `epoch`."""
        self._set_progress(self.epoch / self.n_epochs)
        for component in (self.objective, *self.hooks):
            component.before_epoch(self)
        self.sampler.set_epoch(self.epoch, self.n_epochs)
        self._components.train()
        if self._trainable_modules:
            self.model.eval()
            for module in self._trainable_modules:
                module.train()
        if not len(self.sampler):
            raise ValueError("The sampler yields no batch. Lower batch_size, or unset drop_last.")
        return math.ceil(len(self.sampler) / self.optimization.accumulate)

    def steps(self, n_steps: int) -> Iterator[Tensor]:
        """Run the `n_steps` optimizer steps of the epoch, and yield the loss of each."""
        batches, total_steps = self._load_epoch(), n_steps * self.n_epochs
        if self._graphed_step:
            self._graphed_step.start_epoch(n_steps)
        compute_gradients = self._graphed_step or self._compute_gradients
        for step in range(self.epoch * n_steps, (self.epoch + 1) * n_steps):
            self._set_progress(step / total_steps)
            self._runner.set_lr_factor(self.optimization.compute_lr_factor(step, total_steps))
            loss = compute_gradients(list(islice(batches, self.optimization.accumulate)))
            self._runner.apply_gradients(self.optimization.clip)
            for hook in self.hooks:
                hook.after_step(self)
            yield loss

    def _compute_gradients(self, batches: Sequence[Batch]) -> Tensor:
        self._runner.clear_gradients()
        return self.update(self, batches)

    def _load_epoch(self) -> Iterator[Batch]:
        host_rows = self.sampler.batches()
        if self.device.type != "cuda":
            yield from self.load(host_rows)
            return
        device_rows = move_indices(host_rows, self.device)
        if fits_on_device(self.data, self.device):
            # Copied in every epoch, since a hook may modify the data.
            batches = load_batches(copy_to_device(self.data, self.device), device_rows, self.device)
        else:
            batches = self.load(host_rows)
        for batch, rows in zip(
            batches, device_rows if self._graphed_step else host_rows, strict=True
        ):
            yield batch._replace(rows=rows)

    def _set_progress(self, progress: float) -> None:
        self.progress = progress
        if hasattr(self.loss, "progress"):
            self.loss.progress = progress
        self.objective.set_progress(progress)

    def end_epoch(self) -> dict[str, float]:
        """Run the `after_epoch` methods, synchronize the buffers, and return the hooks' metrics."""
        reports = [hook.after_epoch(self) or {} for hook in self.hooks]
        devices.broadcast_buffers(self._components)
        self.logit_prior = self._derive_logit_prior()
        return {name: float(value) for report in reports for name, value in report.items()}

    def _derive_logit_prior(self) -> np.ndarray | None:
        """Combine the effects of the loss and the sampler on the prior of the training rows."""
        counts = self.class_counts
        sampled_counts = np.asarray(self.sampler.class_probabilities) * counts.sum()
        prior = getattr(self.loss, "logit_prior", None)
        prior = None if prior is None else np.array(prior.tolist())
        if getattr(self.loss, "sampler", None) or np.allclose(sampled_counts, counts):
            return prior
        sampled_prior = compute_class_prior(sampled_counts)
        if not isinstance(self.loss, Loss):
            return sampled_prior
        if prior is None:
            return None
        assumed_prior = np.array(self.loss.target_mix().tolist())
        prior = prior * (sampled_prior / assumed_prior) ** (1 / self.loss.set_size)
        return prior / prior.sum()

    def finish(self) -> None:
        """Set `logit_prior`, and run the stage's `finish` functions."""
        self.sampler.set_epoch(max(self.n_epochs - 1, 0), max(self.n_epochs, 1))
        self.logit_prior = self._derive_logit_prior()
        for finish in self.stage.finish:
            finish(self)

    def close(self) -> None:
        """Undo `train_only`, and release the gradients, their reduction hooks and the graph."""
        vars(self).pop("_runner", None)
        self._graphed_step = None
        for parameter in self._frozen_parameters:
            parameter.requires_grad_(True)
        self.model.zero_grad()

    def state_dict(self) -> dict[str, dict]:
        """Return the state of the model, objective, update, hooks, optimizer and scaler."""
        state = {name: module.state_dict() for name, module in self._components.named_children()}
        return state | self._runner.state_dict()

    def load_state_dict(self, state: dict[str, dict]) -> None:
        """Restore a `state` that `state_dict` returned. Call it after `build`."""
        for name, module in self._components.named_children():
            module.load_state_dict(state[name])
        self._runner.load_state_dict(state)
