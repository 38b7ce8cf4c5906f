"""The base classes of all losses, and their shared formula ``w[y] * CE(z / D + a - m[y])``."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from numbers import Real
from typing import Self, TypedDict, Unpack

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from svckit.validation import (
    PSEUDO_COUNT,
    CountsLike,
    align_counts,
    check_number,
    encode_labels,
    make_unknown_name_error,
    smooth_counts,
    to_numpy,
)
from svckit_train._registry import check_parameter, get_option_types
from svckit_train._runtime import ranks
from svckit_train.losses._functional import upcast_half

WEIGHTINGS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "inverse_frequency": lambda counts, beta: counts.reciprocal(),
    "inverse_sqrt_frequency": lambda counts, beta: counts.rsqrt(),
    "effective_number": lambda counts, beta: (
        -1 / torch.expm1(counts * np.log(beta)) if beta else torch.ones_like(counts)
    ),
}
REDUCTIONS = ("weighted_mean", "mean", "sum", "none")
# A pairwise float32 matrix of this many rows takes 256 MiB.
_MAX_PAIRWISE_ROWS = 2**13


class LossOptions(TypedDict, total=False):
    """The keyword parameters of :class:`Loss`."""

    weights: str | CountsLike | None
    beta: float
    weights_from: float
    reduction: str
    tau: float
    offsets: CountsLike | None
    margin: float | CountsLike
    margin_power: float
    scale: float | None
    temperature_power: float
    count_decay: float | None
    across_ranks: bool
    ignore_index: int | None


class PenalizedOptions(LossOptions, total=False):
    """The keyword parameters of :class:`PenalizedLoss`."""

    strength: float
    fit_weight: float


class Loss(nn.Module):
    """The base class of every loss, called as ``loss(logits, y)``. A subclass defines `compute`.

    The parameters combine with each other and with any loss. They apply inside the loss only, so
    predict from the raw logits. Below, ``n`` is the counts and ``prior = n / n.sum()``. Each
    per-class array may also be a mapping or Series keyed by column index.

    Parameters
    ----------
    class_counts : array-like of shape (K,)
        Training rows per class. A zero is replaced by 0.5.
    weights : str or array-like of shape (K,), default=None
        Class weights. ``"inverse_frequency"``, ``"inverse_sqrt_frequency"`` and
        ``"effective_number"`` are scaled to sum to K.
    beta : float, default=0.9999
        The parameter of ``weights="effective_number"``.
    weights_from : float, default=0
        The value of `progress` from which the weights apply.
    reduction : {"weighted_mean", "mean", "sum", "none"}, default="weighted_mean"
        Divide by the sum of the batch's weights, as PyTorch does, or by its row count. Only a
        :class:`PointwiseLoss` accepts ``"sum"`` and ``"none"``.
    tau : float, default=0
        Add ``tau * log(prior)`` to the logits.
    offsets : array-like of shape (K,), default=None
        Add these to the logits.
    margin : float or array-like of shape (K,), default=0
        Subtract ``margin * (n.min() / n) ** margin_power`` from the label's logit. An array is
        subtracted unchanged.
    margin_power : float, default=0.25
    scale : float, default=None
        Declares that the logits are ``scale * cosine``. Margins are then in units of the cosine.
    temperature_power : float, default=0
        Divide the logits by ``(n.max() / n) ** temperature_power``.
    count_decay : float, default=None
        Estimate ``n`` from the labels seen so far, multiplied by this factor at each step.
    across_ranks : bool, default=True
        Under ``torch.distributed``, share sets and state between the ranks.
    ignore_index : int or None, default=-100
        Rows with this label contribute to neither the loss nor its state. None skips the check.

    Attributes
    ----------
    needs : frozenset of str
        The requirements besides logits and labels. ``"cosine_head"`` describes the logits; the
        others are keyword arguments of the call.
    sampler : (str, dict) or None
        The name and options of the batch sampler that the loss requires.
    """

    needs: frozenset[str] = frozenset()
    sampler: tuple[str, dict[str, float]] | None = None
    #: False if the loss shifts the class logits by an amount that no formula gives.
    keeps_prior = True
    #: False if PyTorch cannot differentiate the loss's gradient.
    has_second_derivative = True
    #: False if a training step cannot be captured in a CUDA graph.
    capturable = True
    #: Large buffers with one row per class, of which a step changes only the rows of its labels.
    per_class_buffers: tuple[str, ...] = ()
    #: ``compute(logits, y, **needed)`` returns the loss of a validated, full-precision batch. If
    #: it has a ``mask`` parameter, ignored rows are masked; otherwise they are removed first.
    compute: Callable[..., Tensor]
    _accepts_mask = False
    _uses_progress = False

    counts: Tensor
    has_rows: Tensor
    running_counts: Tensor
    device_progress: Tensor
    class_weights: Tensor | None
    fixed_offsets: Tensor | None
    offsets: Tensor | None
    margins: Tensor | None
    temperatures: Tensor | None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "compute" in vars(cls):
            cls._accepts_mask = "mask" in inspect.signature(cls.compute).parameters

    def __init__(
        self,
        class_counts: CountsLike,
        *,
        weights: str | CountsLike | None = None,
        beta: float = 0.9999,
        weights_from: float = 0.0,
        reduction: str = "weighted_mean",
        tau: float = 0.0,
        offsets: CountsLike | None = None,
        margin: float | CountsLike = 0.0,
        margin_power: float = 0.25,
        scale: float | None = None,
        temperature_power: float = 0.0,
        count_decay: float | None = None,
        across_ranks: bool = True,
        ignore_index: int | None = -100,
        **unknown: object,
    ) -> None:
        super().__init__()
        for option in unknown:
            raise make_unknown_name_error("loss option", option, self._get_option_names())
        if isinstance(weights, str) and weights not in WEIGHTINGS:
            raise make_unknown_name_error("weighting", weights, WEIGHTINGS)
        if reduction not in REDUCTIONS:
            raise make_unknown_name_error("reduction", reduction, REDUCTIONS)
        is_defined = reduction in REDUCTIONS[:2] or isinstance(self, PointwiseLoss)
        requirement = "'weighted_mean' or 'mean', since this loss has no value per row"
        check_parameter(is_defined, "reduction", reduction, requirement)
        check_number("beta", beta, 0, 1, closed="left")
        check_parameter(scale is None or scale > 0, "scale", scale, "positive")
        check_number("weights_from", weights_from, 0, 1)
        check_number("count_decay", count_decay or 0, 0, 1)
        counts = align_counts(class_counts, name="class_counts")
        is_scalar_margin = isinstance(margin, Real) or getattr(margin, "ndim", None) == 0
        self.n_classes = len(counts)
        self.weighting = weights if isinstance(weights, str) else None
        self.beta, self.weights_from, self.reduction = beta, weights_from, reduction
        self.tau, self.temperature_power, self.scale = tau, temperature_power, scale
        self.max_margin = float(to_numpy(margin)) if is_scalar_margin else 0.0
        self.margin_power, self.count_decay = margin_power, count_decay
        self.across_ranks, self.ignore_index = across_ranks, ignore_index
        self._progress = 0.0
        if scale is not None:
            self.needs = self.needs | {"cosine_head"}
        if count_decay is not None:
            self.register_buffer("running_counts", torch.zeros(self.n_classes))
        derived_buffers = {
            "counts": None,
            "has_rows": torch.from_numpy(counts > 0),
            "device_progress": torch.zeros(()),
            "class_weights": None if self.weighting else self._to_class_vector("weights", weights),
            "fixed_offsets": self._to_class_vector("offsets", offsets),
            "offsets": None,
            "margins": None if is_scalar_margin else self._to_class_vector("margin", margin),
            "temperatures": None,
        }
        for name, values in derived_buffers.items():
            self.register_buffer(name, values, persistent=False)
        if self.class_weights is not None:
            check_parameter(bool(self.class_weights.min() >= 0), "weights", weights, "0 or more")
        self._set_counts(torch.from_numpy(smooth_counts(counts)))

    @classmethod
    def _get_option_names(cls) -> list[str]:
        return [name for name in get_option_types(cls) if name not in ("self", "class_counts")]

    def _to_class_vector(self, name: str, values: CountsLike | None) -> Tensor | None:
        if values is None:
            return None
        columns = None
        if hasattr(values, "items"):
            keyed = dict(values.items())
            try:
                columns = encode_labels(list(keyed), self.n_classes)
            except ValueError as error:
                raise ValueError(f"The keys of {name} must be column indices. {error}") from None
            values = list(keyed.values())
        array = to_numpy(values)
        is_numeric = array.shape == (self.n_classes,) and array.dtype.kind in "biuf"
        if not (is_numeric and np.isfinite(array).all()):
            raise ValueError(f"{name} must hold {self.n_classes} finite numbers, one per class.")
        ordered = array if columns is None else array[np.argsort(columns)]
        return torch.tensor(ordered.tolist(), dtype=torch.float32)

    def _set_counts(self, counts: Tensor) -> None:
        """Derive the per-class vectors, computing in the dtype of `counts`."""
        self.counts = counts.float()
        self.offsets = self.fixed_offsets
        if self.weighting:
            weights = WEIGHTINGS[self.weighting](counts, self.beta)
            self.class_weights = (weights / weights.mean()).float()
        if self.tau:
            shift = self.tau * (counts / counts.sum()).log().float()
            self.offsets = shift if self.offsets is None else self.offsets + shift
        if self.max_margin:
            min_count = counts.where(self.has_rows, torch.inf).min()
            ratios = (min_count / counts).clamp(max=1)
            self.margins = (self.max_margin * ratios**self.margin_power).float()
        if self.temperature_power:
            self.temperatures = ((counts.max() / counts) ** self.temperature_power).float()

    def _refresh_counts(self) -> None:
        if self.count_decay is not None:
            self._set_counts(self.running_counts + PSEUDO_COUNT)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Buffers change device but not dtype: `.half()` on a parent would overflow the counts.
        originals = dict(self.named_buffers(recurse=False, remove_duplicate=False))
        super()._apply(fn, recurse)
        for name, original in originals.items():
            if (converted := getattr(self, name)).dtype != original.dtype:
                setattr(self, name, original.to(converted.device))
        return self

    @property
    def progress(self) -> float:
        """The completed fraction of the run. Set it from your loop if the loss has a schedule."""
        return self._progress

    @progress.setter
    def progress(self, value: float) -> None:
        self._progress = value
        # Schedules read the device copy, so that a captured CUDA graph follows them.
        if self._uses_progress or self.weights_from:
            self.device_progress.fill_(value)

    @property
    def prior(self) -> Tensor:
        """The relative frequency of each class in the training rows, of shape (K,)."""
        return self.counts / self.counts.sum()

    @property
    def logit_prior(self) -> Tensor | None:
        """The class prior that a trained model's raw logits reflect, or None if it is unknown.

        It assumes shuffled batches, or the loss's own sampler if it has one.
        """
        self._refresh_counts()
        has_unequal_margins = self.margins is not None and bool(self.margins.diff().any())
        if not self.keeps_prior or has_unequal_margins or self.temperatures is not None:
            return None
        log_prior = self.target_mix().log()
        if self.class_weights is not None and self.weights_from < 1:
            log_prior = log_prior + self.class_weights.log()
        if self.offsets is not None:
            log_prior = log_prior - self.offsets
        return (log_prior.cpu().double() / self.set_size).softmax(0)

    @property
    def set_size(self) -> int:
        """The number of rows whose logits are summed before the softmax."""
        return 1

    def target_mix(self) -> Tensor:
        """Return the unnormalized frequency of each class as the target, of shape (K,)."""
        return self.counts

    @property
    def shared(self) -> bool:
        """Whether this call spans all ranks. Validation does not: ranks may run it unevenly."""
        is_training_step = self.training or torch.is_grad_enabled()
        return self.across_ranks and is_training_step and ranks.get_world_size() > 1

    def tally(self, indices: Tensor, length: int, mask: Tensor | None = None) -> Tensor:
        """Count the indices of all ranks where `mask` is True, without a host synchronization."""
        rows = torch.atleast_2d(indices)
        ones = torch.ones(1, device=rows.device) if mask is None else mask.float()
        counts = ones.new_zeros(len(rows), length).scatter_add_(1, rows, ones.expand(rows.shape))
        return ranks.sum_over_ranks(counts.sum(0)) if self.shared else counts.sum(0)

    def forward(self, logits: Tensor, y: Tensor, **needed: Tensor) -> Tensor:
        """Return the loss of a batch, computed in float32 even under autocast.

        Parameters
        ----------
        logits : Tensor of shape (N, K) or (N, K, d1, ...)
            Each position along the trailing dimensions counts as a row.
        y : Tensor
            Column indices of shape (N,) or (N, d1, ...), or class probabilities with the shape
            of `logits`.
        **needed : Tensor
            The inputs that `needs` names.

        Returns
        -------
        Tensor of shape ()
            Zero if every row is ignored.
        """
        if missing := sorted(self.needs - {"cosine_head", *needed}):
            keywords = ", ".join(f"{name}=..." for name in missing)
            raise TypeError(f"This loss needs more than logits: call loss(logits, y, {keywords}).")
        needed = {name: upcast_half(needed[name]) for name in self.needs & needed.keys()}
        logits, y = self._flatten_positions(logits, y)
        is_soft = y.is_floating_point()
        mask = None if is_soft or self.ignore_index is None else y.long() != self.ignore_index
        if mask is not None and not self._accepts_mask:
            logits, y, needed = _select_rows(mask, logits, y, needed)
            if not len(y):
                return upcast_half(logits).sum()
            mask = None
        logits, y = self.prepare(logits, y, mask)
        if mask is not None:
            needed["mask"] = mask
        device = logits.device.type
        is_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False) if is_autocast else nullcontext():
            return self._compute_soft(logits, y) if is_soft else self.compute(logits, y, **needed)

    def _flatten_positions(self, logits: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Validate the shapes, and return one row for each position of the trailing dimensions."""
        if logits.ndim == 1:
            logits, y = logits[None], y[None]
        if logits.ndim < 2 or logits.shape[1] != self.n_classes:
            raise ValueError(
                f"The loss has {self.n_classes} class counts, so logits must have shape (N, "
                f"{self.n_classes}) or (N, {self.n_classes}, d1, ...); got {tuple(logits.shape)}."
            )
        label_shape = (len(logits), *logits.shape[2:])
        if y.shape != (logits.shape if y.is_floating_point() else label_shape):
            raise ValueError(
                f"y must hold integer class indices of shape {label_shape}, or floating-point "
                f"class probabilities of shape {tuple(logits.shape)}; got {y.dtype} of shape "
                f"{tuple(y.shape)}."
            )
        if logits.ndim == 2:
            return logits, y
        self._check_positions(logits)
        logits = logits.movedim(1, -1).flatten(0, -2)
        return logits, y.movedim(1, -1).flatten(0, -2) if y.is_floating_point() else y.flatten()

    def _check_positions(self, logits: Tensor) -> None:
        if self.sampler or self.needs - {"cosine_head"}:
            reason = "it needs features or a batch layout with one entry per sample"
        elif logits.numel() > _MAX_PAIRWISE_ROWS * self.n_classes:
            reason = f"it compares rows with each other, and takes {_MAX_PAIRWISE_ROWS} at most"
        else:
            return
        raise ValueError(
            f"{type(self).__name__} cannot take logits of shape {tuple(logits.shape)}: {reason}. "
            "Pass logits of shape (N, K), or use a per-row loss such as 'balanced_softmax'."
        )

    def _compute_soft(self, logits: Tensor, targets: Tensor) -> Tensor:
        raise ValueError(
            f"{type(self).__name__} cannot take soft targets: its formula is defined by one class "
            "index per row. Pass integer labels, or use a loss such as 'balanced_softmax', 'ldam' "
            "or 'focal'."
        )

    def prepare(
        self, logits: Tensor, y: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Validate a batch, update the running counts, and return it in full precision.

        Rows where `mask` is False are not counted, and their label becomes 0.
        """
        logits, y = self._flatten_positions(logits, y)
        if self.counts.device != logits.device:
            self.to(logits.device)
        logits, is_soft = upcast_half(logits), y.is_floating_point()
        y = y.to(logits.dtype) if is_soft else y.long() if mask is None else y.long() * mask
        if self.count_decay is not None and self.training:
            counts = y.detach().sum(0) if is_soft else self.tally(y, self.n_classes, mask)
            if is_soft and self.shared:
                counts = ranks.sum_over_ranks(counts)
            self.running_counts.mul_(self.count_decay).add_(counts)
        self._refresh_counts()
        return logits, y

    def adjust(self, logits: Tensor, y: Tensor | None) -> Tensor:
        """Apply the temperatures, the offsets and, if `y` is given, the margins."""
        if self.temperatures is not None:
            logits = logits / self.temperatures
        if self.offsets is not None:
            logits = logits + self.offsets
        if self.margins is not None and y is not None:
            margins = self.margins[y, None].to(logits.dtype) * -(self.scale or 1.0)
            logits = logits.scatter_add(1, y[:, None], margins)
        return logits

    def cross_entropy(self, logits: Tensor, y: Tensor) -> Tensor:
        """Return each row's unweighted cross-entropy on the adjusted logits."""
        return F.cross_entropy(self.adjust(logits, y), y, reduction="none")

    def row_weights(self, y: Tensor | slice) -> Tensor | None:
        """Return each row's class weight (1 before `weights_from`), or None without weights."""
        if self.class_weights is None:
            return None
        weights = self.class_weights[y]
        if self.weights_from:
            return weights.where(self.device_progress >= self.weights_from, 1.0)
        return weights

    def average(
        self, values: Tensor, y: Tensor, used: Tensor | None = None, *, shared: bool = False
    ) -> Tensor:
        """Reduce per-row `values` with the class weights, times the mask or factors `used`.

        The result is 0 if no row is used. With `shared`, the mean of the ranks' results is the
        average over the rows of all ranks.
        """
        weights = self.row_weights(y)
        if weights is None and used is None:
            return values.mean()
        if used is not None and used.dtype == torch.bool:
            values = values.where(used, 0.0)
        factors = torch.ones_like(values) if used is None else used.to(values.dtype)
        weights = factors if weights is None else weights * factors
        total = (factors if self.reduction == "mean" else weights).sum()
        if shared:
            total = ranks.sum_over_ranks(total) / ranks.get_world_size()
        return (values * weights).sum() / total.where(total > 0, 1.0)


def _select_rows(
    mask: Tensor, logits: Tensor, y: Tensor, needed: dict[str, Tensor]
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Remove the rows where `mask` is False. On an accelerator this copies `mask` to the host."""
    if mask.is_meta or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
        return logits, y, needed
    if all(mask.tolist()):
        return logits, y, needed
    selected = {
        name: values if name == "classifier_weight" else values[..., mask, :]
        for name, values in needed.items()
    }
    return logits[mask], y[mask], selected


class PointwiseLoss(Loss):
    """A loss that averages one value per row. A subclass defines `row_values`.

    To accept soft targets it also defines `class_values`. The parameters are those of
    :class:`Loss`.
    """

    def class_values(self, logits: Tensor, margins: Tensor | None) -> Tensor:
        """Return the (N, K) losses that each row would have with each class as its label.

        `logits` include the temperatures and offsets. `margins`, of shape (K,) or None, are still
        to be subtracted from the label's logit.
        """
        return super()._compute_soft(logits, logits)

    def row_values(self, logits: Tensor, y: Tensor) -> Tensor:
        """Return each row's unweighted loss, given the adjusted logits."""
        return F.cross_entropy(logits, y, reduction="none")

    def _compute_rows(self, logits: Tensor, y: Tensor, mask: Tensor | None) -> Tensor:
        return self.row_values(self.adjust(logits, y), y)

    def compute(self, logits: Tensor, y: Tensor, mask: Tensor | None = None) -> Tensor:
        return self.average(self._compute_rows(logits, y, mask), y, mask)

    def forward(self, logits: Tensor, y: Tensor, **needed: Tensor) -> Tensor:
        if self.reduction == "none":
            return self.per_row(logits, y)
        if self.reduction == "sum":
            return self.per_row(logits, y).sum()
        return super().forward(logits, y, **needed)

    def per_row(self, logits: Tensor, y: Tensor) -> Tensor:
        """Return each row's loss times its class weight, or 0 if ignored. State is updated."""
        shape = logits.shape[:1] + logits.shape[2:]
        logits, y = self._flatten_positions(logits, y)
        if y.is_floating_point():
            return self._compute_soft_rows(*self.prepare(logits, y)).reshape(shape)
        mask = None if self.ignore_index is None else y.long() != self.ignore_index
        logits, y = self.prepare(logits, y, mask)
        values, weights = self._compute_rows(logits, y, mask), self.row_weights(y)
        values = values if weights is None else values * weights
        return (values if mask is None else values.where(mask, 0.0)).reshape(shape)

    def _check_positions(self, logits: Tensor) -> None:
        if self.sampler or self.needs - {"cosine_head"}:
            super()._check_positions(logits)

    def _compute_soft_rows(self, logits: Tensor, targets: Tensor) -> Tensor:
        margins = None if self.margins is None else self.margins * (self.scale or 1.0)
        values = self.class_values(self.adjust(logits, None), margins) * targets
        weights = self.row_weights(slice(None))
        return (values if weights is None else values * weights).sum(1)

    def _compute_soft(self, logits: Tensor, targets: Tensor) -> Tensor:
        # As in PyTorch, soft targets divide by the row count even with class weights.
        return self._compute_soft_rows(logits, targets).mean()


class PenalizedLoss(Loss):
    """``fit_weight * cross_entropy + strength * penalty``. A subclass defines `penalty`.

    Parameters
    ----------
    class_counts : array-like of shape (K,)
    strength : float, default=1
        The weight of the penalty.
    fit_weight : float, default=1
        The weight of the classification term.
    **options
        The parameters of :class:`Loss`.
    """

    #: ``penalty(logits, y, **needed)`` returns the additional term.
    penalty: Callable[..., Tensor]

    def __init__(
        self,
        class_counts: CountsLike,
        *,
        strength: float = 1.0,
        fit_weight: float = 1.0,
        **options: Unpack[LossOptions],
    ) -> None:
        super().__init__(class_counts, **options)
        self.strength, self.fit_weight = strength, fit_weight
        self.keeps_prior = self.keeps_prior and fit_weight > 0

    def fit(self, logits: Tensor, y: Tensor) -> Tensor:
        """Return the classification term."""
        return self.average(self.cross_entropy(logits, y), y)

    def compute(self, logits: Tensor, y: Tensor, **needed: Tensor) -> Tensor:
        penalty = self.penalty(logits, y, **needed)
        return self.fit_weight * self.fit(logits, y) + self.strength * penalty
