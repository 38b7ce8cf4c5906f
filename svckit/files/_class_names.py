"""Load class names."""

__lazy_modules__ = ["svckit.files._schema.columns", "svckit.files._tables"]

import json
from pathlib import Path

import numpy as np

from svckit._utils.atomic import StrPath
from svckit.files._array_fields import find_array
from svckit.files._arrays import ARRAY_READERS
from svckit.files._errors import ReadError, format_names, wrap_read_errors
from svckit.files._options import ReadOptions
from svckit.files._schema.columns import get_filled_columns, has_header
from svckit.files._schema.names import is_count_name
from svckit.files._tables import read_tables


def load_class_names(path: StrPath, *, encoding: str = "utf-8") -> list[str]:
    """Load the names of the classes, in column order.

    Parameters
    ----------
    path : str or path-like
        A text file with a name per line, a CSV, TSV or Parquet table with a column of names, a
        JSON list, the ``config.json`` of a Hugging Face classifier, or an array file with
        ``class_names``.
    encoding : str, default="utf-8"
        The encoding of a text file.

    Returns
    -------
    list of str
    """
    options = ReadOptions(encoding=encoding, max_gib=1)
    with wrap_read_errors(path) as file:
        if reader := ARRAY_READERS.get(file.suffix.lower()):
            stored = reader(file, options)
            array = find_array(stored, "class_names", "arr_0" if "arr_0" in stored else None)
            names = None if array is None else array.astype(str).tolist()
        elif {".csv", ".tsv", ".parquet"} & {suffix.lower() for suffix in file.suffixes[-2:]}:
            names = _read_name_table(file, options)
        else:
            options.check_size(file.stat().st_size)
            text = file.read_text(encoding).removeprefix("\ufeff")
            is_json = file.suffix.lower() == ".json"
            names = json.loads(text) if is_json else [n for n in text.splitlines() if n.strip()]
        if isinstance(names, dict):
            by_index = names.get("id2label", names)
            names = [by_index.get(str(j)) for j in range(len(by_index))]
        if not isinstance(names, list) or not all(isinstance(n, str | int) for n in names):
            raise ReadError("it must list the class names in column order.")
        names = [str(name).strip() for name in names]
        if "" in names:
            raise ReadError(f"class {names.index('')} has an empty name. Name every class.")
        return names


def _read_name_table(path: Path, options: ReadOptions) -> list:
    """Return the column of names, ordered by the column of indices if there is one."""
    (table,) = read_tables(path, options, as_text=True)
    columns = get_filled_columns(table)
    if len(table) == 1 and not has_header(table):  # one row of names
        return [column.values[0].as_py() for column in columns]
    texts = [column for column in columns if column.kind == "text"] or columns
    texts = [column for column in texts if "name" in column.name.lower()] or texts
    if len(texts) != 1:
        raise ReadError(
            f"any of {format_names(c.name for c in texts)} could be the names. Keep one of these "
            "columns, or write a name per line in a .txt file."
        )
    names = [name or "" for name in texts[0].values.cast("string").to_pylist()]
    for column in columns:
        if column is not texts[0] and column.kind == "integer" and not is_count_name(column.name):
            numbers = np.asarray(column.numbers)
            if np.array_equal(np.sort(numbers - numbers.min()), np.arange(len(names))):
                return [names[row] for row in np.argsort(numbers)]
    return names
