"""Tables of texts and labels: CSV, TSV, JSON Lines and Parquet."""

import json
import os
import unicodedata
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

import numpy as np
import pandas as pd
from pyarrow import parquet

from svckit.files import read_table
from svckit_train.data.datasets import MapDataset, TextDataset

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".feather")
#: The part that each directory name, array suffix or value of a split column selects.
PART_NAMES = (
    dict.fromkeys(("train", "training"), "train")
    | dict.fromkeys(("cal", "calibration"), "calibration")
    | dict.fromkeys(("val", "valid", "validation"), "validation")
    | dict.fromkeys(("test", "testing"), "test")
)
PART_CODES = {"0": "train", "1": "calibration", "2": "test"}
_SPLIT_VALUES = PART_NAMES | PART_CODES | {"dev": "validation", "calib": "calibration"}


def is_table(path: Path) -> bool:
    """Return whether the suffix of `path`, before any ".gz", is that of a table."""
    return path.name.lower().removesuffix(".gz").endswith(TABLE_SUFFIXES)


class TextTable:
    """A table whose cells are read as text, and whose errors name the row and the file."""

    def __init__(self, source: str | os.PathLike | pd.DataFrame, encoding: str = "utf-8") -> None:
        is_frame = isinstance(source, pd.DataFrame)
        self.name = "the table" if is_frame else str(source)
        frame = source if is_frame else read_table(source, as_text=True, encoding=encoding)
        self.frame = frame.reset_index(drop=True)  # type: ignore[union-attr]
        if self.frame.empty:
            raise ValueError(f"{self.name} has no rows.")
        if self.name.lower().endswith(".parquet"):
            for column, names in _read_class_label_names(self.name).items():
                # Hugging Face marks an unlabeled row with -1, which becomes an empty cell.
                self.frame[column] = self.frame[column].map(dict(enumerate(names)))

    def has_column(self, name: str) -> bool:
        return self._find_column(name) is not None

    def _find_column(self, name: str) -> int | None:
        """Return the index of the column `name`, ignoring case and surrounding space."""
        keys = [str(column).strip().casefold() for column in self.frame.columns]
        if keys.count(key := name.strip().casefold()) > 1:
            raise ValueError(f"{self.name} has several columns named {name!r}. Rename all but one.")
        return keys.index(key) if key in keys else None

    def get_column(
        self, name: str, option: str, rows: np.ndarray | None = None, allow_empty: bool = False
    ) -> np.ndarray:
        """Return the stripped cells of a column; `option` is the parameter that names it."""
        if (index := self._find_column(name)) is None:
            raise ValueError(
                f"{self.name} has no column {name!r}; its first line names "
                f"{list(self.frame.columns[:12])}. Name the column with `{option}` "
                f"(--{option.replace('_', '-')})."
            )
        column = self.frame.iloc[slice(None) if rows is None else rows, index]
        cells = column.astype("string").fillna("").str.strip()
        if not allow_empty and (is_empty := cells == "").any():
            raise ValueError(
                f"{self.format_row(is_empty.idxmax())} has an empty {name!r}. Fill in or drop the "
                "row."
            )
        return cells.to_numpy(dtype=object)

    def get_labels(
        self, name: str, class_names: Sequence[str] | None, rows: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the label column, spelled as in `class_names` or else as in most rows."""
        labels = pd.Series(self.get_column(name, "label_column", rows))
        spellings = labels.value_counts().index if class_names is None else class_names
        name_by_key = {_normalize_label(spelling): spelling for spelling in reversed(spellings)}
        exact_names = set(class_names or ())
        matches = {
            label: label if label in exact_names else name_by_key.get(_normalize_label(label))
            for label in labels.unique()
        }
        names = labels.map(matches)
        if names.isna().any():
            index = int(names.isna().argmax())
            raise ValueError(
                f"{self.format_row(index if rows is None else rows[index])} has the label "
                f"{labels[index]!r}, which is not one of the {len(spellings)} classes. Correct "
                "it, or add the class to `class_names` (--classes) and train again."
            )
        return names.to_numpy(dtype=object)

    def format_row(self, row: int) -> str:
        """Return a row's location for an error message; the first row below the header is 1."""
        return f"Data row {row + 1} of {self.name}"


def _read_class_label_names(path: str) -> dict[str, list[str]]:
    """Return the names of each ``ClassLabel`` column that Hugging Face `datasets` has written."""
    metadata = json.loads((parquet.read_schema(path).metadata or {}).get(b"huggingface", "{}"))
    return {
        column: feature["names"]
        for column, feature in metadata.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def _normalize_label(label: str) -> str:
    """Return the key under which spellings of one class name are equal; letters keep their case."""
    return label if len(label) == 1 else unicodedata.normalize("NFKC", label).casefold()


def read_text_table(
    path: str | os.PathLike,
    *,
    text_column: str = "text",
    label_column: str = "label",
    split_column: str | None = None,
    class_names: Sequence[str] | None = None,
    encoding: str = "utf-8",
) -> dict[str, MapDataset]:
    """Read the texts and labels of a table, divided by its split column if it has one.

    Parameters
    ----------
    path : path-like
        A ``.csv``, ``.tsv`` or ``.jsonl`` file, optionally gzipped, or a ``.parquet`` file.
    text_column, label_column : str, default="text" and "label"
    split_column : str, optional
        By default "split", if the table has it. Its values are "train", "validation",
        "calibration" and "test". Rows with another value, such as "unknown_class", are returned
        under that value and add no class.
    class_names : sequence of str, optional
        The classes in order; by default the sorted labels of the four parts. Labels that
        differ only in case or Unicode form are one class, unless both are listed here.
    encoding : str, default="utf-8"
        The encoding of a text file.

    Returns
    -------
    dict of TextDataset
    """
    table = TextTable(path, encoding)
    parts = _read_parts(table, split_column)
    texts = table.get_column(text_column, "text_column")
    used_rows = np.flatnonzero(np.isin(parts, list(PART_NAMES.values())))
    labels = table.get_labels(label_column, class_names, used_rows)
    if class_names is None:
        is_numeric = all(label.isdecimal() for label in labels)
        class_names = sorted(set(labels), key=(lambda x: (int(x), x)) if is_numeric else None)
    datasets: dict[str, MapDataset] = {}
    for part in dict.fromkeys(parts):
        rows = np.flatnonzero(parts == part)
        names = class_names if part in PART_NAMES else None
        datasets[part] = TextDataset(
            texts[rows], table.get_labels(label_column, names, rows), names
        )
    return datasets


def _read_parts(table: TextTable, split_column: str | None) -> np.ndarray:
    if split_column is None and not table.has_column("split"):
        return np.full(len(table.frame), "train", dtype=object)
    values = pd.Series(table.get_column(split_column or "split", "split_column")).str.casefold()
    for row, value in values.drop_duplicates().items():
        if value not in _SPLIT_VALUES and (match := get_close_matches(value, PART_NAMES, 1, 0.75)):
            raise ValueError(
                f"{table.format_row(row)} has the split {value!r}. Did you mean {match[0]!r}?"
            )
    return values.replace(_SPLIT_VALUES).to_numpy(dtype=object)
