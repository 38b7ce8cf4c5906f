"""Read labeled rows, and split them into calibration and test rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from svckit._blocks.dataset import RowDataset
from svckit._blocks.identity import RowIdentity, identify_rows
from svckit._blocks.rows import Rows
from svckit._fitting.splitting import draw_class_quantiles, split_rows
from svckit._inputs import InputSchema
from svckit._utils.typing import Array
from svckit.files import LogitsData
from svckit.validation import InputError, LabelsLike, LogitsLike
from svckit.validation._logits import LogitMatrix

#: Calibration rows and test rows.
type Split = tuple[RowDataset, RowDataset]


@dataclass
class ModelData:
    """The labeled rows of one model, and its separate test rows if there are any."""

    schema: InputSchema
    rows: RowDataset
    test: RowDataset | None = None

    @cached_property
    def identity(self) -> RowIdentity:
        return identify_rows(self.rows)

    def has_same_rows(self, other: ModelData) -> bool:
        """Return whether both have the same labels in the same order, in any column order."""
        parts = [(self.rows, other.rows), (self.test, other.test)]
        classes, other_classes = self.schema.output_classes, other.schema.output_classes
        return all(
            np.array_equal(part.labels, other_part.labels)  # type: ignore[arg-type]
            or np.array_equal(classes[part.labels], other_classes[other_part.labels])
            for part, other_part in parts
            if part is not None and other_part is not None
        )

    def count_duplicate_rows(self) -> int:
        return len(self.rows) - self.identity.observation_count

    def count_shared_rows(self) -> int:
        """Count the test rows that are duplicates of one of `rows`."""
        if self.test is None:
            return 0
        keys, test_keys = (part.compute_column(_compute_range) for part in (self.rows, self.test))
        candidates = self.rows.take(np.flatnonzero(np.isin(keys, test_keys)))
        if not len(candidates):
            return 0
        test_candidates = self.test.take(np.flatnonzero(np.isin(test_keys, keys)))
        ids = identify_rows(_concatenate(candidates, test_candidates)).ids
        return int(np.isin(ids[len(candidates) :], ids[: len(candidates)]).sum())


def read_model_data(
    logits: LogitsLike | LogitsData,
    y: LabelsLike | LogitsData | None,
    test_logits: LogitsLike | LogitsData | None,
    y_test: LabelsLike | None,
    **schema_options: Any,
) -> ModelData:
    """Validate the inputs. The options are those of `InputSchema.infer`."""
    if isinstance(y, LogitsData):
        if test_logits is not None:
            raise InputError("The test rows are given twice: as y and as test_logits.")
        y, test_logits = None, y
    if test_logits is None and y_test is not None:
        raise InputError("y_test requires test_logits. Give both, or neither.")
    schema, rows = InputSchema.infer(logits, y, **schema_options)
    if rows.labels is None:
        raise InputError("The true labels are required. Pass them after the logits.", parameter="y")
    if test_logits is None:
        return ModelData(schema, rows)
    test = schema.read(test_logits, y_test, read_labels=True)
    if test.labels is None or not len(test):
        raise InputError(
            "The test rows need labels, and at least one row. Give both test_logits and y_test.",
            parameter="y_test",
        )
    return ModelData(schema, rows, test)


def generate_splits(models: Sequence[ModelData], n_splits: int, seed: int) -> Iterator[list[Split]]:
    """Yield each split, as one pair of datasets per model."""
    first = models[0]
    if first.test is None:
        if first.identity.observation_count < 2:
            raise InputError("At least two distinct rows are required: to calibrate and to test.")
        for index in range(n_splits):
            is_test = split_rows(first.identity, [1, 1], seed + index) == 1
            yield [_partition(data.rows, is_test) for data in models]
        return
    first_split = [(data.rows, data.test) for data in models if data.test is not None]
    yield first_split
    if n_splits > 1:
        pools = [_concatenate(*split) for split in first_split]
        identity, is_test = identify_rows(pools[0]), np.arange(len(pools[0])) >= len(first.rows)
        for index in range(1, n_splits):
            exchanged = _exchange_within_classes(pools[0], identity, is_test, seed + index)
            yield [_partition(pool, exchanged) for pool in pools]


def _exchange_within_classes(
    pool: RowDataset, identity: RowIdentity, is_test: np.ndarray, seed: int
) -> np.ndarray:
    """Draw another test mask, with the same fraction of each class."""
    assert pool.labels is not None
    generator, labels = identity.make_generator(seed), np.empty(identity.observation_count, int)
    labels[identity.ids] = pool.labels
    quantiles = draw_class_quantiles(labels, generator.permutation(len(labels)), generator)
    weights = 1 / np.bincount(identity.ids)[identity.ids]
    test_counts = np.bincount(pool.labels, weights * is_test)
    return (quantiles < test_counts[labels] / np.bincount(labels)[labels])[identity.ids]


def _partition(dataset: RowDataset, is_test: np.ndarray) -> Split:
    return dataset.take(np.flatnonzero(~is_test)), dataset.take(np.flatnonzero(is_test))


def _concatenate(first: RowDataset, second: RowDataset) -> RowDataset:
    """Copy the rows of both into memory."""
    assert first.labels is not None
    assert second.labels is not None
    outputs = LogitMatrix(np.concatenate([first.read_logits(), second.read_logits()]), False)
    return replace(first, outputs=outputs, labels=np.concatenate([first.labels, second.labels]))


def _compute_range(rows: Rows) -> Array:
    unmasked = rows.xp.where(rows.logits > -np.inf, rows.logits, rows.top)
    return rows.top - rows.xp.min(unmasked, axis=1, keepdims=True)
