"""Estimate the class prior in a model's logits, and detect recipes that correct it twice."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor, nn
from torch.nn import functional as F

from svckit.validation import compute_class_prior
from svckit_train._inference import predict_batches
from svckit_train._runtime import devices
from svckit_train.data.datasets import take
from svckit_train.losses import Loss, make_loss
from svckit_train.samplers import make_sampler
from svckit_train.stages import Stage
from svckit_train.training import RunConfig

# Upper bounds on the expected size of the sample that `measure_prior` reads.
_MAX_ROWS, _MAX_LOGITS = 10_000, 2**24
# A correction of less than this fraction of the log imbalance ratio is ignored.
_MIN_CORRECTION = 0.01


class PriorCorrectionWarning(UserWarning):
    """Issued when a recipe combines two corrections of the class prior."""


def measure_prior(model: nn.Module, setup: RunConfig) -> np.ndarray:
    """Estimate the class prior that a model's logits reflect, as a power of the training prior.

    Logits that reflect ``prior ** t`` have the lowest cross-entropy on the training rows after
    ``(1 - t) * log(prior)`` is added. Only ``t`` is fitted, and no calibration row is read.

    Parameters
    ----------
    model : nn.Module
    setup : RunConfig
        The run's data and settings, as in ``training.config``.

    Returns
    -------
    ndarray of shape (n_classes,)
    """
    counts = np.bincount(setup.labels, minlength=setup.n_classes)
    log_prior = np.log(compute_class_prior(counts))
    if np.ptp(counts[counts > 0]) == 0:
        return compute_class_prior(counts)
    # Large classes are subsampled, and their rows weighted by the inverse inclusion probability.
    rows_per_class = min(_MAX_ROWS, _MAX_LOGITS // len(counts)) / len(counts)
    inclusion = np.minimum(1, rows_per_class / counts[setup.labels])
    rows = np.flatnonzero(np.random.default_rng(0).random(len(inclusion)) < inclusion)
    with devices.seed_generators(setup.device, setup.seed):
        sample = take(setup.data, rows)
        batches = predict_batches(model, sample, setup.batch_size, workers=setup.workers)
        logits = [batch.logits.cpu() for batch in batches]
    labels = torch.from_numpy(setup.labels[rows]).split(setup.batch_size)

    def compute_loss(power: float) -> float:
        offsets = torch.from_numpy((1 - power) * log_prior)
        pairs = zip(logits, labels, strict=True)
        losses = [F.cross_entropy(z + offsets, y, reduction="none") for z, y in pairs]
        return float(torch.cat(losses).numpy() @ (1 / inclusion[rows]))

    result = minimize_scalar(
        compute_loss, bounds=(-1, 1), method="bounded", options={"xatol": 1e-3}
    )
    return compute_class_prior(np.exp(result.x * log_prior))


def warn_if_corrected_twice(stages: Sequence[Stage], setup: RunConfig) -> None:
    """Issue one :class:`PriorCorrectionWarning` that lists every double correction in `stages`.

    Parameters
    ----------
    stages : sequence of Stage
    setup : RunConfig
        The run's data and settings, as in ``training.config``.
    """
    with devices.fork_torch_generators(setup.device):
        reasons = list(dict.fromkeys(_find_double_corrections(stages, setup)))
    if reasons and devices.get_rank() == 0:
        message = f"This recipe corrects the class prior twice: {'; '.join(reasons)}. Keep one."
        warnings.warn(message, PriorCorrectionWarning, stacklevel=3)


def _find_double_corrections(stages: Sequence[Stage], config: RunConfig) -> Iterator[str]:
    counts = np.bincount(config.labels, minlength=config.n_classes)
    rarest, largest = np.where(counts > 0, counts, np.inf).argmin(), counts.argmax()
    if counts[rarest] == counts[largest]:
        return

    def compute_correction(log_factors: np.ndarray | Tensor) -> float:
        """Return the fraction of the log imbalance ratio that per-class `log_factors` cancel."""
        log_ratio = np.log(counts[largest] / counts[rarest])
        return float(log_factors[rarest] - log_factors[largest]) / log_ratio

    for index, stage in enumerate(stages):
        if (loss := _make_stage_loss(stage, counts)) is None:
            continue
        later_stages = stages[index + 1 :]
        if loss.margins is not None and compute_correction(loss.margins) > 0:
            for name in (later.name for later in later_stages if later.rebalances):
                yield f"class-dependent margins followed by {name}"
        has_equal_norms = loss.scale or any(later.equalizes_norms for later in later_stages)
        if loss.temperatures is not None and has_equal_norms:
            yield "class temperatures and weights of equal norm"
        sampled_prior = compute_class_prior(_get_final_class_probabilities(stage, loss, config))
        by_sampler = compute_correction(np.log(sampled_prior / compute_class_prior(counts)))
        by_loss = {}
        if loss.class_weights is not None:
            by_loss["class weights"] = compute_correction(loss.class_weights.log())
        if loss.offsets is not None:
            by_loss["logit adjustment"] = -compute_correction(loss.offsets)
        if (
            by_sampler > _MIN_CORRECTION
            and by_sampler + sum(by_loss.values()) > 1 + _MIN_CORRECTION
        ):
            for name, correction in by_loss.items():
                if correction > _MIN_CORRECTION:
                    yield f"balanced sampling and {name}"


def _make_stage_loss(stage: Stage, counts: np.ndarray) -> Loss | None:
    if stage.loss is None or isinstance(stage.loss, str):
        return make_loss(stage.loss or "cross_entropy", counts, **stage.loss_options)
    if isinstance(stage.loss, nn.Module):
        return stage.loss if isinstance(stage.loss, Loss) else None
    # A loss factory needs the model, but the options of the base class determine the correction.
    names = Loss._get_option_names()
    return Loss(counts, **{name: v for name, v in stage.loss_options.items() if name in names})


def _get_final_class_probabilities(stage: Stage, loss: Loss, config: RunConfig) -> np.ndarray:
    """Return the class probabilities of the sampler in the stage's last epoch."""
    by_precedence = [
        (stage.final_sampler, {}),
        loss.sampler or (None, {}),
        (stage.sampler, stage.sampler_options),
        ("instance_balanced", {}),
    ]
    name, options = next(
        (name, options) for name, options in by_precedence if isinstance(name, str)
    )
    options = {"n_classes": config.n_classes, **options}
    sampler = make_sampler(name, config.labels, config.batch_size, **options)
    sampler.set_epoch(1, 2)
    return sampler.class_probabilities
