"""Losses by name."""

from collections.abc import Callable

from svckit.validation import CountsLike
from svckit_train._registry import Registry
from svckit_train.losses.base import Loss

_LOSSES = Registry[Loss]("loss")


def register_loss[Builder: Callable[..., Loss]](
    name: str, **defaults: object
) -> Callable[[Builder], Builder]:
    """Return a decorator that registers a loss, which also makes it a recipe.

    Parameters
    ----------
    name : str
        The name for :func:`make_loss`. The decorated object is a :class:`Loss` subclass, or a
        function of ``(class_counts, **options)`` that returns a loss.
    **defaults
        Options that the name presets and that a caller may override.
    """
    return _LOSSES.register(name, **defaults)


def loss_names() -> list[str]:
    """Return the sorted names that :func:`make_loss` accepts."""
    return sorted(_LOSSES.builders)


def make_loss(name: str, class_counts: CountsLike, **options: object) -> Loss:
    """Build a loss by name, to be called as ``loss(logits, y)``.

    Parameters
    ----------
    name : str
        One of :func:`loss_names`.
    class_counts : array-like of shape (K,), mapping or Series
        Training rows per class, in column order or keyed by column index. Zeros are allowed.
    **options
        The loss's own parameters, and those of :class:`~svckit_train.losses.Loss`.

    Returns
    -------
    Loss

    Examples
    --------
    >>> import torch
    >>> loss = make_loss("ib_oko_mb", [900, 90, 9, 1], k=1)
    >>> loss(torch.zeros(3, 4), torch.tensor([0, 0, 2]))
    tensor(1.3863)
    """
    return _LOSSES.create(name, class_counts, **options)
