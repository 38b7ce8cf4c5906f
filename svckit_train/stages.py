"""Stages, and the components that a method can replace: objective, update and hooks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, cast

import torch
from torch import Tensor, nn

from svckit_train.augment import Augment
from svckit_train.data.batches import Batch
from svckit_train.heads import CosineHead, Inputs, evaluating, forward_with_features, logits_of
from svckit_train.losses import Loss, make_loss
from svckit_train.training import Training


class Objective(nn.Module):
    """Compute the loss of one batch: augment it, run the network, and call the loss.

    Subclass it for experts, branches or additional heads. It runs under autocast and
    DistributedDataParallel. Its parameters are trained, and its state is checkpointed.

    Parameters
    ----------
    training : Training

    Attributes
    ----------
    capturable : bool
        Whether `forward` may be replayed as a CUDA graph: within an epoch it runs the same tensor
        operations in every step, and has no other effect. A subclass outside svckit must set this
        itself. ``batch.rows`` is on the device if the stage is capturable, and else on the CPU.
    """

    #: The entries of a loss's `needs` that this objective can supply.
    serves = frozenset({"cosine_head", "features", "views", "classifier_weight"})
    capturable = True

    def __init__(self, training: Training) -> None:
        super().__init__()
        self.loss = training.loss
        self.needs: frozenset[str] = getattr(self.loss, "needs", frozenset())
        if missing := sorted(self.needs - self.serves):
            raise ValueError(
                f"The loss needs {' and '.join(missing)}, which this recipe does not supply. "
                "Use a Stage whose `objective` lists it in `serves`."
            )
        if "cosine_head" in self.needs:
            scale = getattr(self.loss, "scale", None) or 1.0
            training.replace_classifier(CosineHead(training.classifier(), scale))
        self.network, self.augment = training.network, training.augment
        self.classifier = training.classifier() if self.needs - {"cosine_head"} else None
        self._device_type = training.device.type

    def before_epoch(self, training: Training) -> None:
        """Recompute state that depends on the current weights, such as masks or prototypes."""

    def set_progress(self, progress: float) -> None:
        """Update schedules for `progress`, in [0, 1). Called before each step, outside graphs."""

    def view(self, x: Inputs) -> Any:
        """Return a new augmented copy of the inputs `x`, or `x` if there is no augmentation."""
        if self.augment is None:
            return x
        with torch.autocast(self._device_type, enabled=False):
            return self.augment(x)

    def forward(self, batch: Batch) -> Tensor:
        x = self.view(batch.x)
        if self.classifier is None:
            return self.loss(logits_of(self.network, x), batch.y)
        logits, features = forward_with_features(self.network, self.classifier, x)
        inputs = {"features": features, "classifier_weight": self.classifier.weight}
        if "views" in self.needs:
            views = [features]
            for _ in range(self.loss.n_views - 1):
                view = self.view(batch.x)
                views.append(forward_with_features(self.network, self.classifier, view)[1])
            inputs["views"] = torch.stack(views)
        return self.loss(logits, batch.y, **{name: inputs[name] for name in self.needs & {*inputs}})


class Update(nn.Module):
    """Compute the gradients of one optimizer step, and return the detached loss.

    Subclass it for several passes, as in SAM. Its state is checkpointed, but the stage's optimizer
    does not train its parameters.

    Parameters
    ----------
    training : Training

    Attributes
    ----------
    capturable : bool
        As in :class:`Objective`.
    """

    capturable = True

    def __init__(self, training: Training) -> None:
        super().__init__()

    def forward(self, training: Training, batches: Sequence[Batch]) -> Tensor:
        return training.backward(batches)


class Hook(nn.Module):
    """Run code between steps or epochs. Its state is checkpointed.

    Parameters
    ----------
    training : Training

    Attributes
    ----------
    capturable : bool
        Whether the stage may use a CUDA graph: `after_step` changes what a step reads only by
        in-place tensor operations. A subclass outside svckit must set this itself.
    """

    capturable = True

    def __init__(self, training: Training) -> None:
        super().__init__()

    def before_epoch(self, training: Training) -> None:
        """Called with `training.epoch` set, before the epoch's batches are drawn."""

    def after_step(self, training: Training) -> None:
        """Called after each optimizer step."""

    def after_epoch(self, training: Training) -> Mapping[str, float] | None:
        """Called before validation and the checkpoint. May return metrics for the log."""
        return None


@dataclass(frozen=True, repr=False)
class Stage:
    """One phase of training, with its own optimizer and learning-rate schedule.

    Every callable takes the stage's :class:`~svckit_train.training.Training`. A resumed run
    rebuilds its stages from the same weights and seeds, and then loads their state.

    Parameters
    ----------
    name : str, default="train"
        The name in the log.
    length : float, default=1.0
        The number of epochs, as a fraction of the run's. With 0, no optimizer step is run.
    prepare : sequence of callables, default=()
        Run first. They may wrap the model, freeze or reset its layers, or replace the data.
    loss : str, nn.Module or callable, optional
        Cross-entropy by default.
    loss_options : mapping, optional
        Keyword arguments of the named loss, or of the callable.
    sampler : str or callable, optional
        By default the sampler that the loss requires, or else a random permutation.
    sampler_options : mapping, optional
    objective, update : callable, optional
        Build the :class:`Objective` and the :class:`Update`.
    hooks : sequence of callables, default=()
        Each builds a :class:`Hook`.
    optimizer : str, default="adamw"
        The run's default optimizer, if this is its first stage.
    optimization : mapping, optional
        Overrides of the run's optimizer settings, such as ``{"weight_decay": 0.1}``.
    finish : sequence of callables, default=()
        Run last. They may unwrap the model, fit it in closed form, or set the logit prior.
    checks : sequence of callables, default=()
        Raise an error if the stage cannot work with its loss or settings. They also run before
        the first stage trains, when the loss is the only component that exists.
    epochs : int, default=30
        The run's default number of epochs, if this is its first stage.
    augment : str or callable, optional
        The run's default augmentation of images, if this is its first stage. A callable takes the
        model, a batch of inputs and the number of epochs, and returns a policy or None.
    rebalances : bool, default=False
        Whether the stage refits the classifier to remove the class prior. This field and the next
        two declare the stage's prior correction, so that a double correction is reported.
    equalizes_norms : bool, default=False
        Whether the stage constrains the classifier's weight vectors to similar norms.
    final_sampler : str, optional
        The sampler of the last epoch, if a hook replaces `sampler`.

    Examples
    --------
    >>> Stage("head", length=0.1, sampler="class_balanced")
    Stage(name='head', length=0.1, sampler='class_balanced')
    """

    name: str = "train"
    length: float = 1.0
    prepare: Sequence[Callable[[Training], None]] = ()
    loss: str | nn.Module | Callable[..., nn.Module] | None = None
    loss_options: Mapping[str, Any] = field(default_factory=dict)
    sampler: str | Callable[..., Any] | None = None
    sampler_options: Mapping[str, Any] = field(default_factory=dict)
    objective: Callable[[Training], Objective] = Objective
    update: Callable[[Training], Update] = Update
    hooks: Sequence[Callable[[Training], Hook]] = ()
    optimizer: str = "adamw"
    optimization: Mapping[str, Any] = field(default_factory=dict)
    finish: Sequence[Callable[[Training], None]] = ()
    checks: Sequence[Callable[[Training], None]] = ()
    epochs: int = 30
    augment: str | Callable[[nn.Module, Inputs, int], str | Augment | None] | None = None
    rebalances: bool = False
    equalizes_norms: bool = False
    final_sampler: str | None = None

    def __repr__(self) -> str:
        # A run directory stores this text, so a field at its default must not appear in it.
        default, names = Stage(), [item.name for item in fields(Stage)]
        changed = [name for name in names if getattr(self, name) != getattr(default, name)]
        return f"Stage({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    def check(self, training: Training) -> None:
        """Build the loss as ``training.loss``, and run `checks`."""
        _StageBuilder(training).check()

    def build(self, training: Training) -> None:
        """Run `prepare`, and build every component as an attribute of `training`."""
        _StageBuilder(training).build()


@dataclass(frozen=True)
class _StageBuilder:
    """Instantiate the components that a stage declares, as attributes of `training`."""

    training: Training

    @property
    def stage(self) -> Stage:
        # A `prepare` function may replace the stage.
        return cast("Stage", self.training.stage)

    def check(self) -> None:
        training = self.training
        training.loss = self._make_loss()
        if isinstance(training.loss, Loss) and training.loss is not self.stage.loss:
            # `train` has validated the labels, and masking them can cost a device synchronization.
            training.loss.ignore_index = None
        if "views" in getattr(training.loss, "needs", ()) and training.augment is None:
            raise ValueError(
                "This recipe compares augmented views of each row, so it needs `augment`: "
                "'crop_flip' or 'autoaugment' for images, or a function of a batch."
            )
        for check in self.stage.checks:
            check(training)

    def build(self) -> None:
        training = self.training
        for prepare in self.stage.prepare:
            prepare(training)
        stage = self.stage
        training.model.to(training.device)
        self.check()
        training.sampler = self._make_sampler()
        training.objective = stage.objective(training).to(training.device)
        if any(map(nn.parameter.is_lazy, training.objective.parameters())):
            with evaluating(training.objective):
                training.objective(next(training.load(training.sampler.batches()[:1])))
        training.update = stage.update(training)
        training.hooks = [make_hook(training) for make_hook in stage.hooks]

    def _make_loss(self) -> nn.Module:
        loss, options = self.stage.loss, self.stage.loss_options
        if loss is None or isinstance(loss, str):
            return make_loss(loss or "cross_entropy", self.training.class_counts, **options)
        if not isinstance(loss, nn.Module):
            return loss(self.training, **options)
        if options:
            raise ValueError(f"A loss that is already built cannot take {', '.join(options)}.")
        return loss

    def _make_sampler(self) -> object:
        sampler, options = self.stage.sampler, self.stage.sampler_options
        if callable(sampler):
            return sampler(self.training, **options)
        required = getattr(self.training.loss, "sampler", None)
        name, defaults = required or (sampler or "instance_balanced", {})
        if sampler not in (None, name):
            raise ValueError(
                f"This loss draws its batches with {name!r}, so it cannot take {sampler!r}. Remove "
                "the sampler, or use a loss that accepts any batches, such as 'ib_oko_mb'."
            )
        return self.training.make_sampler(name, **{**defaults, **options})
