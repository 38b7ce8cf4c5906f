"""Load and validate the files that the arguments name."""

__lazy_modules__ = ["svckit.files", "svckit.hierarchy._tree"]

import argparse
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from svckit._blocks.dataset import RowDataset
from svckit._blocks.identity import RowIdentity, identify_rows
from svckit._fitting.splitting import split_rows
from svckit._inputs import InputSchema
from svckit._utils.threads import split_row_blocks
from svckit.cli._arguments import parse_list
from svckit.files import (
    LogitsData,
    ReadError,
    load_class_names,
    load_counts,
    load_logits,
    read_table,
)
from svckit.files._errors import ClassMismatchError, wrap_read_errors
from svckit.files._options import ReadOptions
from svckit.hierarchy._tree import HierarchyLike
from svckit.validation import ClassesLike, InputError


def get_reader_options(args: argparse.Namespace) -> dict:
    """Return the keywords of `load_logits` that were given, except `class_names`."""
    names = {field.name for field in fields(ReadOptions)} - {"class_names"}
    return {name: v for name, v in vars(args).items() if name in names and v is not None}


@contextmanager
def add_path_to_errors(path: str) -> Iterator[None]:
    """Add `path` to the errors about its rows or columns."""
    try:
        yield
    except InputError as error:
        if not isinstance(error, ReadError | TypeError):
            error.add_note(path)
        raise


@dataclass
class Inputs:
    """The validated rows of a file."""

    #: The logits, the class of each column, and the labels as classes of `schema`.
    data: LogitsData
    schema: InputSchema
    dataset: RowDataset

    @property
    def class_metadata(self) -> dict:
        """The class names, counts and prior, as estimator keywords."""
        schema = self.schema
        is_named = self.data.class_names is not None or schema.class_columns is not None
        return {
            "classes": schema.classes if is_named else None,
            "train_counts": schema.train_counts,
            "logit_prior": schema.logit_prior,
        }

    def split_in_half(self, seed: int) -> list[tuple]:
        """Return X and y of random calibration and test halves. Duplicated rows stay together."""
        data, halves = self.data, split_in_half(identify_rows(self.dataset), seed)
        labels = np.asarray(data.labels)
        if self.schema.class_columns is not None:
            return [(data.take(rows), labels[rows]) for rows in halves]
        # A selection instead of a copy, so that a memory-mapped file stays on disk.
        return [(self.dataset.outputs.take(rows), labels[rows]) for rows in halves]


def split_in_half(identity: RowIdentity, seed: int) -> list[np.ndarray]:
    if identity.observation_count < 2:
        raise ValueError("Calibrating and testing need at least 2 distinct rows; got 1.")
    parts = split_rows(identity, [1, 1], seed)
    return [np.flatnonzero(parts == part) for part in (0, 1)]


def validate_data(data: LogitsData, **options: Any) -> Inputs:
    """Check every row before any split, so that an error has the row index of the file."""
    schema, dataset = InputSchema.infer(data, **options)
    for rows in split_row_blocks(len(dataset), dataset.outputs.n_columns):
        dataset.outputs.read(rows)
    labels = None if dataset.labels is None else schema.output_classes[dataset.labels]
    class_names = None if data.class_names is None else schema.column_classes
    return Inputs(LogitsData(data.logits, labels, class_names), schema, dataset)


def load_inputs(
    args: argparse.Namespace,
    path: str,
    label_path: str | None,
    *,
    reference: Inputs | None = None,
    needs_labels: bool = True,
) -> Inputs:
    """Read and validate a file, with its classes in the order of `reference`."""
    column_classes: ClassesLike | None
    if reference is None:
        classes = column_classes = load_classes(args)
    else:
        classes, column_classes = reference.class_metadata["classes"], reference.data.class_names
    options = get_reader_options(args)
    try:
        data = load_logits(path, label_path, class_names=column_classes, **options)
    except ClassMismatchError:
        data = load_logits(path, label_path, **options)
        if reference is not None or classes is None or len(classes) <= data.n_classes:
            raise
        # Otherwise the model has no column for some of the classes.
    if data.labels is None and needs_labels:
        flag = "--test-labels" if path in (getattr(args, "test", None) or ()) else "--labels"
        raise ValueError(
            f"{path} has no labels. Name their column with --label-column, or their file with "
            f"{flag}."
        )
    counts = None
    if reference is None and getattr(args, "counts", None) is not None:
        counts = load_counts(args.counts, column=args.counts_column, encoding=get_encoding(args))
    elif reference is not None and reference.schema.class_columns is not None:
        counts = reference.schema.train_counts
    with add_path_to_errors(path):
        inputs = validate_data(
            data,
            classes=classes,
            input_type=args.input_type,
            train_counts=counts,
            unknown_label=getattr(args, "unknown_label", None),
            check_columns=not args.no_check_columns,
        )
    if reference is not None and classes is None and inputs.dataset.labels is not None:
        if data.n_classes != reference.data.n_classes:
            raise ValueError(
                f"{path} has {data.n_classes} classes, but {reference.data.n_classes} are expected."
            )
        inputs.data = LogitsData(
            data.logits, reference.schema.output_classes[inputs.dataset.labels]
        )
    return inputs


def check_test_paths(args: argparse.Namespace, paths: list[str]) -> list[str]:
    """Return the --test file of each calibration file, if there are any."""
    test_paths = args.test or []
    if args.test_labels and not test_paths:
        raise ValueError("--test-labels needs --test. The labels of FILE are --labels.")
    if test_paths and len(test_paths) != len(paths):
        raise ValueError(f"Give one --test for each FILE: got {len(test_paths)} for {len(paths)}.")
    if any(_is_same_file(test_path, path) for test_path in test_paths for path in paths):
        raise ValueError("--test is the calibration file. Omit --test to split that file.")
    return test_paths


def load_test_inputs(args: argparse.Namespace, paths: list[str], reference: Inputs) -> list[Inputs]:
    test_paths = check_test_paths(args, paths)
    return [load_inputs(args, path, args.test_labels, reference=reference) for path in test_paths]


def get_encoding(args: argparse.Namespace) -> str:
    return args.encoding or "utf-8"


def is_name_list(text: str) -> bool:
    """Return whether --class-names lists the names, instead of naming a file."""
    return "," in text and not os.path.exists(text)  # noqa: PTH110 (Path rejects long names)


def load_classes(args: argparse.Namespace) -> list[str] | None:
    if args.class_names is None:
        return None
    if is_name_list(args.class_names):
        return parse_list(args.class_names)
    return load_class_names(args.class_names, encoding=get_encoding(args))


def load_hierarchy(args: argparse.Namespace) -> HierarchyLike:
    if Path(args.hierarchy).suffix.lower() == ".json":
        with wrap_read_errors(args.hierarchy) as file:
            content = json.loads(file.read_text(get_encoding(args)).removeprefix("\ufeff"))
        if isinstance(content, dict):
            return content
    return read_table(args.hierarchy, as_text=True, encoding=get_encoding(args))


def check_output_path(args: argparse.Namespace, output: str | None) -> None:
    """Reject, before any work, an output that is an input or has no directory."""
    if output is None:
        return
    names = ("predictor", "file", "labels", "counts", "class_names", "hierarchy", "test_labels")
    inputs = [
        getattr(args, name, None) for name in (*names, "reference", "reference_labels", "stream")
    ]
    inputs += [*(getattr(args, "test", None) or ()), *getattr(args, "files", ())]
    if any(path and _is_same_file(output, path) for path in inputs):
        raise ValueError(f"{output} is one of the inputs. Choose another name for the output.")
    if not Path(output).absolute().parent.is_dir():
        raise ValueError(f"Cannot write {output}: its directory does not exist.")


def _is_same_file(first: str, second: str) -> bool:
    return all(map(os.path.exists, (first, second))) and Path(first).samefile(second)
