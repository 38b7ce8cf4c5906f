"""Read the command's data, and divide it into training, validation, calibration and test rows."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from svckit.files import load_class_names
from svckit_train.data import Splits, labels_of, load_parts, make_long_tailed, profiles
from svckit_train.data.datasets import MapDataset, get_class_names
from svckit_train.data.readers import ReaderOptions
from svckit_train.data.splits import split_dataset
from svckit_train.data.tables import TextTable, is_table

# Integer labels above this, and far above the number of classes, are identifiers.
_MAX_SPARSE_LABEL = 10_000
_MAX_VALIDATION_FRACTION = 0.6


def read_splits(args: Namespace, log: Callable[[str], None], groups_duplicates: bool) -> Splits:
    """Return the parts that the data defines, and draw the missing ones at random."""
    if not 0 <= args.validation < _MAX_VALIDATION_FRACTION:
        raise ValueError(f"--validation must be a fraction below 0.6; got {args.validation}.")
    parts = _read_parts(args)
    for name in set(parts) - set(Splits._fields):
        log(f"Ignoring {len(parts.pop(name)):,} rows whose split is {name!r}")

    def divide_part(name: str, fraction: float) -> None:
        """Move `fraction` of a part each to calibration and test, and some to validation."""
        data = parts.pop(name)
        pieces = split_dataset(
            data,
            validation=args.validation,
            calibration=fraction,
            test=fraction,
            groups=None if groups_duplicates else np.arange(len(data)),
            seed=args.seed,
        )
        parts.update({name: rows for name, rows in pieces._asdict().items() if rows is not None})

    held_out_names = [name for name in ("test", "calibration", "validation") if name in parts]
    if "calibration" in parts and "test" in parts:
        divide_part("train", 0.0)
    elif held_out_names:
        divide_part(held_out_names[0], (1 - args.validation) / 2)
    else:
        divide_part("train", 0.2)
    if missing := [name for name in ("train", "calibration", "test") if name not in parts]:
        raise ValueError(f"There are too few rows: none is left for the {missing[0]} part.")
    if args.imbalance is not None:
        available = np.bincount(labels_of(parts["train"]))
        profile = getattr(profiles, f"{args.profile}_profile")
        counts = np.minimum(profile(len(available), available.max(), args.imbalance), available)
        parts["train"] = make_long_tailed(parts["train"], counts, seed=args.seed)
    return Splits(*(parts.get(name) for name in Splits._fields))


def _read_parts(args: Namespace) -> dict[str, MapDataset]:
    options = ReaderOptions(
        inputs=args.inputs,
        root=args.root,
        size=args.image_size,
        text_column=args.text_column,
        label_column=args.label_column,
        split_column=args.split_column,
        class_names=args.classes and _read_class_names(args),
        encoding=args.encoding,
    )
    parts = dict(load_parts(args.data, **options))
    if "train" not in parts:
        raise ValueError(f"{args.data} has no training rows; its parts are {', '.join(parts)}.")
    _check_classes(parts["train"], args.data)
    if args.held_out is not None:
        if args.held_out.resolve() == args.data.resolve():
            raise ValueError("--held-out is the training data. Omit it to split that data.")
        if is_table(args.held_out):  # so that an unknown label is reported with its row
            options["class_names"], options["split_column"] = get_class_names(parts["train"]), None
        held_out = load_parts(args.held_out, **options)
        if not (names := [name for name in ("test", "train", "calibration") if name in held_out]):
            raise ValueError(f"{args.held_out} has no test rows.")
        parts.pop("calibration", None)
        parts["test"] = held_out[names[0]]
    return parts


def _read_class_names(args: Namespace) -> Sequence[str]:
    path, label_column = args.classes, args.label_column
    if is_table(path) and (table := TextTable(path, args.encoding)).has_column(label_column):
        return list(dict.fromkeys(table.get_column(label_column, "label_column")))
    return load_class_names(path, encoding=args.encoding)


def _check_classes(data: MapDataset, path: Path) -> None:
    labels, names = np.unique(labels_of(data)), get_class_names(data)
    if len(labels) < 2:
        raise ValueError(f"All training rows of {path} have one class. At least two are needed.")
    if not names and labels[-1] >= max(_MAX_SPARSE_LABEL, 10 * len(labels)):
        raise ValueError(
            f"{path} has {len(labels):,} classes but labels up to {labels[-1]:,}, and the model "
            "would get an output for every number. Number the classes from 0 or, in an .npz "
            "file, save the labels as text."
        )
