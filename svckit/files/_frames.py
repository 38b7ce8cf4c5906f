"""Load any supported table as a pandas DataFrame."""

from collections.abc import Collection
from contextlib import suppress

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from svckit._utils.atomic import StrPath
from svckit.files._errors import wrap_read_errors
from svckit.files._options import MAX_GIB, ReadOptions
from svckit.files._schema.columns import Column, get_columns
from svckit.files._tables import is_text_file, read_tables


def read_table(
    path: StrPath,
    *,
    text_columns: Collection[str] = (),
    as_text: bool = False,
    header: bool | None = None,
    encoding: str = "utf-8",
    max_gib: float = MAX_GIB,
) -> pd.DataFrame:
    """Load a table of any content, in the formats and CSV dialects that `load_logits` reads.

    Parameters
    ----------
    path : str or path-like
        A .csv, .tsv, .txt, .jsonl, .json, .parquet or .feather file. Text may be gzipped.
    text_columns : collection of str, default=()
        Columns of a text file that stay text even if they hold numbers. Numbers with a leading
        zero, such as 007, always do.
    as_text : bool, default=False
        Read a table of free text: every cell of a text file stays a string, an empty cell is
        "", and the first row is the header, which alone determines the delimiter.
    header : bool, optional
        Whether a text file has a header. Without one, the columns are "1", "2" and so on.
    encoding : str, default="utf-8"
        The encoding of a text file.
    max_gib : float, default=64
        A file that declares more GiB than this is rejected before it is read.

    Returns
    -------
    pandas.DataFrame
    """
    options = ReadOptions(
        keep_columns=tuple(text_columns),
        header=as_text or header,
        encoding=encoding,
        max_gib=max_gib,
    )
    with wrap_read_errors(path) as file:
        (table,) = read_tables(file, options, as_text=as_text)
        if as_text and is_text_file(file):
            return table.to_pandas().fillna("")
        columns = get_columns(table)
        arrays = [c.values if c.name in text_columns else _parse_numbers(c) for c in columns]
        return pa.table(arrays, names=[column.name for column in columns]).to_pandas()


def _parse_numbers(column: Column) -> pa.ChunkedArray:
    values = column.values
    if values.type != pa.string() or column.numbers is None:
        return values
    if pc.any(pc.match_substring_regex(values, r"^0\d")).as_py():
        return values
    with suppress(pa.ArrowInvalid):
        return values.cast(pa.int64())
    return column.numbers
