"""Batch samplers for long-tailed data. Each epoch is a function of the seed and its number."""

__lazy_modules__ = ["sklearn.neighbors"]

from collections.abc import Callable, Iterator
from typing import Self, TypedDict, Unpack

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.neighbors import NearestNeighbors
from torch import Tensor
from torch.utils.data import Sampler

from svckit.validation import (
    LabelsLike,
    check_count,
    check_number,
    check_positive,
    factorize_labels,
    make_unknown_name_error,
    to_numpy,
)
from svckit_train._registry import Registry, check_parameter, get_option_types

__all__ = ["EpochSampler", "make_sampler", "sampler_names", "smote"]

# The epoch at which a progressive sampler is half balanced, if the number of epochs is unknown.
_HALF_BALANCED_EPOCH = 10


class SamplerOptions(TypedDict, total=False):
    """The keyword parameters of :class:`EpochSampler`."""

    n_classes: int | None
    n_epochs: int | None
    seed: int
    rank: int
    world_size: int
    drop_last: bool


class EpochSampler(Sampler[list[int]]):
    """A random permutation, and the base of all samplers. Pass it as ``batch_sampler=``.

    Every rank draws the same epoch and takes its own part, so all ranks get batches of equal
    number and size; up to ``world_size - 1`` draws are repeated for that. A last batch of one row
    joins the previous batch, since batch normalization cannot train on one row.

    Parameters
    ----------
    labels : array-like of shape (n_rows,)
        The class of each training row.
    batch_size : int
        Draws per batch on each rank.
    n_classes : int, default=None
        By default the largest class index plus one.
    n_epochs : int, default=None
        The length of the run, for a sampler with a schedule. `set_epoch` can also give it.
    seed : int, default=0
        Must be the same on all ranks.
    rank : int, default=0
    world_size : int, default=1
    drop_last : bool, default=False
        Omit an incomplete last batch.
    """

    def __init__(
        self,
        labels: LabelsLike,
        batch_size: int,
        *,
        n_classes: int | None = None,
        n_epochs: int | None = None,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        drop_last: bool = False,
        **unknown: object,
    ) -> None:
        for option in unknown:
            known = get_option_types(type(self)).keys() - {"self", "labels", "batch_size"}
            raise make_unknown_name_error("sampler option", option, known)
        check_count("batch_size", batch_size)
        check_number("rank", rank, 0, world_size - 1)
        y = factorize_labels(labels)[0]
        check_parameter(len(y) > 0, "labels", labels, "non-empty")
        if n_classes is not None and y.max() >= n_classes:
            raise ValueError(f"labels must be below n_classes={n_classes}; got {y.max()}.")
        self.class_counts = np.bincount(y, minlength=n_classes or 0)
        self.batch_size, self.seed, self.drop_last = batch_size, seed, drop_last
        self.rank, self.world_size = rank, world_size
        self.epoch, self.n_epochs, self.n_draws = 0, n_epochs, len(y)
        self._is_epoch_explicit, self._iteration_count = False, 0
        self._sorted_rows = np.argsort(y, kind="stable")
        self._class_starts = self.class_counts.cumsum() - self.class_counts
        self._nonempty_classes = np.flatnonzero(self.class_counts)

    def set_epoch(self, epoch: int, n_epochs: int | None = None) -> None:
        """Select the zero-based epoch. Until this is called, each iteration advances by one."""
        self.epoch, self._is_epoch_explicit = epoch, True
        if n_epochs is not None:
            self.n_epochs = n_epochs

    @property
    def sampler(self) -> Self:
        """This sampler: Lightning and Accelerate call ``batch_sampler.sampler.set_epoch``."""
        return self

    @property
    def class_probabilities(self) -> np.ndarray:
        """The class distribution of the current epoch's draws, of shape (K,)."""
        frequencies = self.class_mix()
        return frequencies / frequencies.sum()

    def class_mix(self) -> np.ndarray:
        """Return the unnormalized frequency with which each class is drawn, of shape (K,)."""
        return self.class_counts

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """Return the epoch's ``n_draws`` row indices (or sets of them), for all ranks together."""
        return rng.permutation(self.n_draws)

    def rows_of(self, classes: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return row indices, given their classes and their positions within those classes."""
        return self._sorted_rows[self._class_starts[classes] + positions]

    def shuffled_by_class(self, rng: np.random.Generator) -> np.ndarray:
        """Return all row indices, sorted by class and in random order within each class."""
        classes = np.arange(len(self.class_counts)).repeat(self.class_counts)
        return self._sorted_rows[np.lexsort((rng.random(len(classes)), classes))]

    def batches(self) -> list[Tensor]:
        """Return this rank's batches for the current epoch, as tensors of row indices."""
        draws = self.draw(np.random.default_rng([self.seed, self.epoch]))
        sizes = self._get_batch_sizes()
        local_indices = self.rank + self.world_size * np.arange(sum(sizes))
        rows = torch.from_numpy(draws.take(local_indices, axis=0, mode="wrap"))
        return [batch.flatten() for batch in rows.split(sizes)] if sizes else []

    def _get_batch_sizes(self) -> list[int]:
        if self.drop_last:
            return [self.batch_size] * (self.n_draws // self.world_size // self.batch_size)
        full_count, remainder = divmod(-(-self.n_draws // self.world_size), self.batch_size)
        if remainder == 1 and full_count:
            return [self.batch_size] * (full_count - 1) + [self.batch_size + 1]
        return [self.batch_size] * full_count + [remainder] * (remainder > 0)

    def __len__(self) -> int:
        return len(self._get_batch_sizes())

    def __iter__(self) -> Iterator[list[int]]:
        if not self._is_epoch_explicit:
            self.epoch, self._iteration_count = self._iteration_count, self._iteration_count + 1
        for batch in self.batches():
            yield batch.tolist()


_SAMPLERS = Registry[EpochSampler]("sampler")
_SAMPLERS.register("instance_balanced")(EpochSampler)


@_SAMPLERS.register("reversed", power=-1.0)
@_SAMPLERS.register("class_balanced", power=0.0)
@_SAMPLERS.register("square_root", power=0.5)
class PowerSampler(EpochSampler):
    """Draw a class in proportion to ``count ** power``, then one of its rows (Kang et al. 2020)."""

    def __init__(
        self,
        labels: LabelsLike,
        batch_size: int,
        *,
        power: float,
        **options: Unpack[SamplerOptions],
    ) -> None:
        super().__init__(labels, batch_size, **options)
        self.power = power

    def class_mix(self) -> np.ndarray:
        return np.maximum(self.class_counts, 1.0) ** self.power * (self.class_counts > 0)

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        classes = rng.choice(len(self.class_counts), self.n_draws, p=self.class_probabilities)
        return self.rows_of(classes, rng.integers(self.class_counts[classes]))


@_SAMPLERS.register("progressively_balanced", power=0.0)
class ProgressiveSampler(PowerSampler):
    """Interpolate from the data's class distribution to that of `power`.

    The fraction is ``epoch / (n_epochs - 1)``, or ``epoch / (epoch + 10)`` without `n_epochs`.
    """

    def class_mix(self) -> np.ndarray:
        last_epoch = self.n_epochs - 1 if self.n_epochs else self.epoch + _HALF_BALANCED_EPOCH
        fraction = min(1.0, self.epoch / max(last_epoch, 1))
        initial, final = self.class_counts, super().class_mix()
        return (1 - fraction) * initial / initial.sum() + fraction * final / final.sum()


@_SAMPLERS.register("random_undersample", quota=np.min)
@_SAMPLERS.register("random_oversample", quota=np.max)
class QuotaSampler(EpochSampler):
    """Draw ``quota(counts)`` rows of each class: each row once, then with replacement."""

    def __init__(
        self,
        labels: LabelsLike,
        batch_size: int,
        *,
        quota: Callable[[np.ndarray], int],
        **options: Unpack[SamplerOptions],
    ) -> None:
        super().__init__(labels, batch_size, **options)
        self.quota = int(quota(self.class_counts[self._nonempty_classes]))
        self.n_draws = self.quota * len(self._nonempty_classes)

    def class_mix(self) -> np.ndarray:
        return np.sign(self.class_counts)

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        shuffled = self.shuffled_by_class(rng)
        slots, classes = np.arange(self.quota), self._nonempty_classes[:, None]
        counts = self.class_counts[classes]
        repeats = rng.integers(counts, size=(len(classes), self.quota))
        rows = shuffled[self._class_starts[classes] + np.where(slots < counts, slots, repeats)]
        return rng.permutation(rows.ravel())


@_SAMPLERS.register("oko_sets")
class SetSampler(EpochSampler):
    """Draw odd-k-out sets: two rows of one class, then one row from each of `k` other classes.

    Classes are drawn uniformly. A batch concatenates `batch_size` sets, so it has
    ``batch_size * (k + 2)`` rows. The row of a one-row class is paired with itself, and random
    augmentation then gives two views. An epoch has `share` sets per training row.
    """

    def __init__(
        self,
        labels: LabelsLike,
        batch_size: int,
        *,
        k: int = 1,
        share: float = 1.0,
        **options: Unpack[SamplerOptions],
    ) -> None:
        super().__init__(labels, batch_size, **options)
        class_count = len(self._nonempty_classes)
        requirement = f"between 0 and {class_count - 1}: a set needs k + 1 classes with rows"
        check_parameter(0 <= k < class_count, "k", k, requirement)
        self.k = k
        self.n_draws = max(1, round(self.n_draws * check_positive("share", share)))

    def class_mix(self) -> np.ndarray:
        return np.sign(self.class_counts)

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        bounds = len(self._nonempty_classes) - np.arange(self.k + 1)
        selected = rng.integers(bounds, size=(self.n_draws, self.k + 1))
        # Each column indexes the classes not yet selected, so skip those of earlier columns.
        for column in range(1, self.k + 1):
            for earlier in np.sort(selected[:, :column], axis=1).T:
                selected[:, column] += selected[:, column] >= earlier
        classes = self._nonempty_classes[selected[:, [0, *range(self.k + 1)]]]
        counts = self.class_counts[classes]
        positions = rng.integers(counts)
        offsets = 1 + rng.integers(np.maximum(counts[:, 0] - 1, 1))
        positions[:, 1] = (positions[:, 0] + offsets) % counts[:, 0]
        return self.rows_of(classes, positions)


@_SAMPLERS.register("held_out")
class HeldOutSampler(EpochSampler):
    """Fill each `every`-th position of a batch from rows that appear in no other position.

    One in `every` rows of each class is held out, the same rows in all epochs.
    """

    def __init__(
        self,
        labels: LabelsLike,
        batch_size: int,
        *,
        every: int = 5,
        **options: Unpack[SamplerOptions],
    ) -> None:
        super().__init__(labels, batch_size, **options)
        max_count = int(self.class_counts.max())
        requirement = (
            f"at least 2, and at most batch_size ({batch_size}) and the largest class count "
            f"({max_count})"
        )
        check_parameter(2 <= every <= min(batch_size, max_count), "every", every, requirement)
        rows = self.shuffled_by_class(np.random.default_rng(self.seed))
        positions = np.arange(1, len(rows) + 1) - self._class_starts.repeat(self.class_counts)
        self.held_out, self.fitted = rows[positions % every == 0], rows[positions % every > 0]
        self.every = every
        self.batch_size //= every
        self.n_draws = -(-len(self.fitted) // (every - 1))

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        fitted = np.resize(rng.permutation(self.fitted), (self.n_draws, self.every - 1))
        return np.column_stack([fitted, np.resize(rng.permutation(self.held_out), self.n_draws)])


def sampler_names() -> list[str]:
    """Return the names that :func:`make_sampler` accepts."""
    return list(_SAMPLERS.builders)


def make_sampler(name: str, labels: LabelsLike, batch_size: int, **options: object) -> EpochSampler:
    """Build a batch sampler by name.

    Parameters
    ----------
    name : str
        One of :func:`sampler_names`.
    labels : array-like of shape (n_rows,)
        The class of each training row.
    batch_size : int
        Rows per batch on each rank; for ``"oko_sets"``, sets per batch.
    **options
        The parameters of :class:`~svckit_train.samplers.EpochSampler`; for ``"oko_sets"`` also
        ``k=1`` and ``share=1``, and for ``"held_out"`` also ``every=5``.

    Returns
    -------
    EpochSampler

    Examples
    --------
    >>> sampler = make_sampler("class_balanced", [0, 0, 0, 0, 0, 1], batch_size=3)
    >>> len(sampler), sampler.class_probabilities
    (2, array([0.5, 0.5]))
    """
    return _SAMPLERS.create(name, labels, batch_size, **options)


def smote(
    features: ArrayLike | Tensor,
    labels: LabelsLike,
    *,
    n_neighbors: int = 5,
    n_per_class: int | None = None,
    seed: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Oversample each class with random points between its rows and their nearest neighbors.

    Use it on the features or the table of the training rows, after splitting, and not on pixels.

    Parameters
    ----------
    features : array-like of shape (n_rows, n_features)
    labels : array-like of shape (n_rows,)
    n_neighbors : int, default=5
        A smaller class uses all its other rows, and the row of a one-row class is repeated.
    n_per_class : int, default=None
        The row count that each class reaches; by default the largest. No row is removed.
    seed : int, default=0

    Returns
    -------
    features : ndarray of shape (n_resampled, n_features)
        The given rows, followed by the synthetic ones.
    labels : ndarray of shape (n_resampled,)

    References
    ----------
    Chawla, Bowyer, Hall and Kegelmeyer (2002). SMOTE: Synthetic Minority Over-sampling Technique.
    Journal of Artificial Intelligence Research 16, 321-357.

    Examples
    --------
    >>> smote([[0.0], [1.0], [2.0], [8.0], [9.0]], [0, 0, 0, 1, 1])[1]
    array([0, 0, 0, 1, 1, 1])
    """
    X, (y, class_names) = to_numpy(features), factorize_labels(labels)
    if X.ndim != 2 or len(X) != len(y):
        raise ValueError(f"features must have shape ({len(y)}, n_features); got {X.shape}.")
    X, counts = X.astype(np.result_type(X.dtype, np.float32), copy=False), np.bincount(y)
    target_count = counts.max() if n_per_class is None else check_count("n_per_class", n_per_class)
    neighbor_counts = np.minimum(counts - 1, check_count("n_neighbors", n_neighbors))
    # A resumed run draws its synthetic rows again, so the generator and class order are fixed.
    rng, feature_parts, label_parts = np.random.RandomState(seed), [X], [y]
    keys, is_single = np.arange(len(counts)), counts[y] == 1
    keys[y[is_single]] = np.flatnonzero(is_single)
    for label in np.lexsort((keys, neighbor_counts)):
        if not 0 < counts[label] < target_count:
            continue
        rows, size = X[y == label], target_count - counts[label]
        if neighbor_count := neighbor_counts[label]:
            search = NearestNeighbors(n_neighbors=neighbor_count + 1).fit(rows)
            neighbors = search.kneighbors(rows, return_distance=False)[:, 1:]
            starts, columns = np.divmod(rng.randint(neighbors.size, size=size), neighbor_count)
            differences = rows[neighbors[starts, columns]] - rows[starts]
            rows = rows[starts] + rng.uniform(size=(size, 1)) * differences
        feature_parts.append(np.broadcast_to(rows, (size, X.shape[1])))
        label_parts.append(np.full(size, label))
    X, y = np.concatenate(feature_parts, dtype=X.dtype), np.concatenate(label_parts)
    return X, y if class_names is None else class_names[y]
