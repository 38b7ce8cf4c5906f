"""Checks that reject a loss or sampler with which a method cannot work."""

from svckit_train.losses import PointwiseLoss
from svckit_train.samplers import EpochSampler
from svckit_train.training import Training


def require_pointwise_loss(training: Training, method: str) -> None:
    """Reject a loss that has no value per row."""
    if not isinstance(training.loss, PointwiseLoss):
        raise ValueError(
            f"{method} needs one loss value per row, which {_format_loss(training)} does not "
            "give. Use a per-row loss, such as 'cross_entropy' or 'focal'."
        )


def require_second_derivative(training: Training, method: str) -> None:
    """Reject a loss whose gradient cannot be differentiated."""
    if not getattr(training.loss, "has_second_derivative", True):
        raise ValueError(
            f"{method} needs the second derivative of the loss, and {_format_loss(training)} has "
            "none. Use another loss; for odd-k-out sets, 'oko_hard'."
        )


def reject_cosine_loss(training: Training, method: str) -> None:
    """Reject a loss whose cosine head would replace the method's own head."""
    if "cosine_head" in getattr(training.loss, "needs", ()):
        raise ValueError(
            f"{method} has a head of its own, which the cosine head of {_format_loss(training)} "
            "would replace. Use a loss without `scale`, or put it in another stage."
        )


def reject_view_loss(training: Training, method: str) -> None:
    """Reject a loss on augmented views, in a stage that trains on cached features."""
    if "views" in getattr(training.loss, "needs", ()):
        raise ValueError(
            f"{_format_loss(training)} compares augmented views of the inputs, but {method} trains "
            "on cached features. Use another loss in that stage, or a stage without `cache`."
        )


def require_plain_batches(training: Training, method: str) -> None:
    """Reject a change to batches whose layout the loss or the objective depends on."""
    if getattr(training.loss, "sampler", None) or not isinstance(training.sampler, EpochSampler):
        raise ValueError(
            f"{method} draws batches of its own, and so does another part of this recipe. Remove "
            "one of them."
        )


def _format_loss(training: Training) -> str:
    loss = training.stage.loss
    return repr(loss) if isinstance(loss, str) else type(training.loss).__name__
