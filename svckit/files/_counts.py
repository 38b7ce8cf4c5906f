"""Load the number of training rows per class."""

__lazy_modules__ = ["svckit.files._schema.columns", "svckit.files._tables"]

import json
import re
from collections import Counter
from pathlib import Path

import numpy as np

from svckit._utils.atomic import StrPath
from svckit.files._arrays import ARRAY_READERS
from svckit.files._errors import ReadError, format_names, wrap_read_errors
from svckit.files._options import ReadOptions
from svckit.files._schema.columns import get_filled_columns, has_header
from svckit.files._schema.names import is_count_name, is_id_name, is_index_name, normalize_name
from svckit.files._tables import read_tables

type Counts = np.ndarray | dict

_FILE_PATH = re.compile(
    r".+\.(jpe?g|png|bmp|tiff?|webp|gif|wav|flac|mp[34]|txt|npy)", re.IGNORECASE
)
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")
_COLUMN_HINT = "Choose with column= (--counts-column)."


def load_counts(path: StrPath, *, column: str | None = None, encoding: str = "utf-8") -> Counts:
    """Load class counts, as a list or as a table keyed by class name.

    Parameters
    ----------
    path : str or path-like
        JSON (a list, an object, or a list of records), a text or Parquet table of one
        column or of names and counts, an array file with ``train_counts``, or a split
        file of ``image.jpg label`` lines, whose labels are counted.
    column : str, optional
        The column or array of counts, where there are several.
    encoding : str, default="utf-8"
        The encoding of a text file.

    Returns
    -------
    ndarray or dict
        The counts in column order or, if the file names its classes, by name.
        ``train_counts=`` takes either.
    """
    options = ReadOptions(encoding=encoding, max_gib=1)
    with wrap_read_errors(path) as file:
        if file.suffix.lower() in ARRAY_READERS:
            return _read_array_counts(file, options, column)
        if file.suffix.lower() == ".json":
            options.check_size(file.stat().st_size)
            return _select_counts(_read_json_columns(file, encoding), column)
        return _select_counts(_read_table_columns(file, options), column)


def _read_array_counts(path: Path, options: ReadOptions, column: str | None) -> Counts:
    stored = ARRAY_READERS[path.suffix.lower()](path, options)
    known = [name for name in ("train_counts", "counts", "class_counts") if name in stored]
    name = column or next(iter(known or (stored if len(stored) == 1 else ())), None)
    if name not in stored:
        raise ReadError(
            f"it has no {column or 'train_counts'!r}, only {format_names(stored)}. {_COLUMN_HINT}"
        )
    counts = _parse_counts(np.atleast_1d(stored[name]()).tolist())
    names = stored["class_names"]().tolist() if "class_names" in stored else []
    return _key_by_class(names, counts) if len(set(names)) == len(counts) else counts


def _read_json_columns(path: Path, encoding: str) -> dict[str, list]:
    content = json.loads(path.read_text(encoding).removeprefix("\ufeff"))
    if isinstance(content, dict):
        if all(isinstance(value, list) for value in content.values()):
            return content
        return {"name": list(content), "count": list(content.values())}
    if not isinstance(content, list):
        raise ReadError("it must hold a list of counts, or an object of names and counts.")
    if content and all(isinstance(record, dict) for record in content):
        return {key: [record.get(key) for record in content] for key in content[0]}
    return {"count": content}


def _read_table_columns(path: Path, options: ReadOptions) -> dict[str, list]:
    (table,) = read_tables(path, options, as_text=True)
    filled = get_filled_columns(table)
    columns = {column.name: column.values.to_pylist() for column in filled}
    if len(columns) < len(filled):
        raise ReadError("two of its columns have the same name. Rename one.")
    if len(table) > 1 or len(columns) < 2:
        return columns
    counts = [values[0] for values in columns.values()]  # one row, with a column per class
    return {"name": list(columns), "count": counts} if has_header(table) else {"count": counts}


def _select_counts(columns: dict[str, list], requested: str | None) -> Counts:
    if not columns or not all(columns.values()):
        raise ReadError("it holds no counts.")
    numeric = [name for name, values in columns.items() if _is_numeric(values)]
    if requested is not None and requested not in columns:
        raise ReadError(
            f"it has no column {requested!r}, only {format_names(columns)}. {_COLUMN_HINT}"
        )
    named = [name for name in numeric if is_count_name(name)]
    candidates = [requested] if requested is not None else named
    if not candidates:
        candidates = list(columns)[-1:] if len(columns) <= 2 else numeric
        candidates = [name for name in candidates if not is_id_name(name)] or candidates
    if len(candidates) != 1:
        raise ReadError(
            f"any of {format_names(candidates or columns)} could be the counts. {_COLUMN_HINT}"
        )
    values = columns[candidates[0]]
    others = [name for name in columns if name != candidates[0]]
    if not others:
        return _parse_counts(values)
    # Prefer text to numbers as keys, and a column called 'name' to any other.
    key = min(others, key=lambda name: (name in numeric, is_index_name(name), "name" not in name))
    if not named and all(_FILE_PATH.fullmatch(str(name)) for name in columns[key]):
        return _count_labels(values, candidates[0] in numeric)
    return _key_by_class(columns[key], _parse_counts(values))


def _is_numeric(values: list) -> bool:
    return 2 * sum(bool(re.fullmatch(r"[-+]?\d[\d\s.,e+-]*", str(v))) for v in values) > len(values)


def _count_labels(labels: list, is_numeric: bool) -> Counts:
    if not is_numeric:
        return dict(Counter(labels))
    indices = _parse_counts(labels)
    if indices.dtype.kind != "i" or indices.max() > 10**7:
        raise ReadError("its labels must be class indices: 0, 1, 2 and so on.")
    return np.bincount(indices)


def _parse_counts(values: list) -> np.ndarray:
    numbers = []
    for row, value in enumerate(values, 1):
        if isinstance(value, str) and _GROUPED_DIGITS.fullmatch(value):
            raise ReadError(
                f"count {row} is {value!r}, whose separator may be decimal or group thousands. "
                "Write counts as plain digits."
            )
        try:
            number = float("".join(str(value).split()).replace(",", "."))
        except ValueError:
            number = np.nan
        if not 0 <= number < 2**53:
            found = "missing" if value is None else repr(str(value)[:40])
            raise ReadError(f"count {row} is {found}, but must be a number of at least 0.")
        numbers.append(number)
    array = np.array(numbers)
    return array.astype(np.int64) if (array % 1 == 0).all() else array


def _key_by_class(names: list, counts: np.ndarray) -> Counts:
    if None in names or len(names) != len(counts):
        raise ReadError("some counts have no class name. Name them, or remove those rows.")
    names = [str(name) for name in names]
    if normalize_name(names[-1]) in ("total", "sum", "all") and counts[-1] == counts[:-1].sum():
        names, counts = names[:-1], counts[:-1]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ReadError(
            f"it lists {format_names(repeated)} more than once. Give one row per class."
        )
    by_name = dict(zip(names, counts.tolist(), strict=True))
    indices = [str(index) for index in range(len(names))]
    if by_name.keys() == set(indices):
        return np.array([by_name[index] for index in indices])
    if all(re.fullmatch(r"0|[1-9]\d*", name) for name in names):
        return {int(name): count for name, count in by_name.items()}
    return by_name
