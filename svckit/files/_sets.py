"""Predict batches of rows and write their sets."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from svckit._utils.atomic import StrPath
from svckit.files._data import LogitsData
from svckit.files._npz_stream import stream_npz
from svckit.files._output import JsonColumn, encode_json, open_table_writer
from svckit.files._write import to_array
from svckit.validation import InputError

_SETS_VERSION = 1


class Predictor(Protocol):
    """A fitted estimator of svckit. Its other methods are optional."""

    @property
    def classes_(self) -> np.ndarray: ...
    def predict_labels(self, X: np.ndarray, /) -> list: ...
    def __getattr__(self, name: str, /) -> Any: ...


def write_sets(
    path: StrPath | None,
    predictor: Predictor,
    batches: LogitsData | Iterable[LogitsData],
    *,
    alpha: float | Mapping | None = None,
    explain: bool = False,
    max_excluded: int | None = 0,
    as_json: bool = False,
) -> int:
    """Predict the set of each row and write it, in bounded memory, as ``svckit predict`` does.

    Parameters
    ----------
    path : str, path-like or None
        A .csv, .jsonl or .npz file, which appears only when it is complete. None writes to
        standard output.
    predictor : estimator
        A fitted `SetPredictor`, `SelectivePredictor`, `HierarchicalPredictor` or `SetClassifier`.
    batches : LogitsData or iterable of LogitsData
        The predictor's inputs, as ``logits``. The ``ids`` and ``kept_columns`` are copied to the
        output. Rows without ids are numbered from 0.
    alpha : float or mapping, optional
        An error rate other than the fitted one.
    explain : bool, default=False
        Write the table of ``predictor.explain``, with one line per label, instead of one per row.
    max_excluded : int or None, default=0
        With `explain`, how many labels outside each set to list; None lists all.
    as_json : bool, default=False
        Write JSON Lines instead of CSV to standard output.

    Returns
    -------
    int
        The number of input rows.

    Examples
    --------
    >>> from svckit import SetPredictor
    >>> from svckit.datasets import load_long_tailed_digits
    >>> data = load_long_tailed_digits()
    >>> predictor = SetPredictor("top_k", size=1, classes=data.class_names).fit(data.logits)
    >>> row_count = write_sets(None, predictor, LogitsData(np.eye(10)[:2] - 1))
    row,size,labels
    0,1,"[""zero""]"
    1,1,"[""one""]"
    """
    suffix = (".jsonl" if as_json else ".csv") if path is None else Path(path).suffix.lower()
    if suffix not in (".csv", ".jsonl", ".npz"):
        raise ValueError(f"Cannot write {path}: its name must end in .csv, .jsonl or .npz.")
    options: dict = {} if alpha is None else {"alpha": alpha}
    if explain:
        if suffix == ".npz" or not hasattr(predictor, "explain"):
            message = "explain needs a SetPredictor, and a .csv or .jsonl output."
            raise InputError(message, parameter="explain")
        options["max_excluded"] = max_excluded
    row_count = 0
    output: AbstractContextManager[Callable[[dict], None]]
    if path is not None and suffix == ".npz":
        version = {"svckit_sets_version": np.array(_SETS_VERSION)}
        output = stream_npz(path, {"class_names": to_array(predictor.classes_)} | version)
        make_columns = _make_arrays
    else:
        output = open_table_writer(path, as_json=suffix == ".jsonl")
        make_columns = _make_explanations if explain else _make_label_columns
    with output as write:
        for batch in [batches] if isinstance(batches, LogitsData) else batches:
            inputs = batch.logits[:, None] if batch.logits.ndim == 1 else batch.logits
            with _offset_errors(row_count):
                rows, results = make_columns(predictor, inputs, options)
            ids = row_count + np.arange(len(inputs)) if batch.ids is None else batch.ids
            id_name = "ids" if suffix == ".npz" else "row" if batch.ids is None else batch.id_name
            columns: dict = {}
            for name, values in ((id_name, ids), *batch.kept_columns.items()):
                selected = np.asarray(values)[rows]
                name = f"input_{name}" if name in results else name
                if suffix != ".npz":
                    columns.setdefault(name, selected.tolist())
                else:
                    columns.setdefault(
                        name, selected.astype(str) if selected.dtype == object else selected
                    )
            columns.update(results)
            write(columns)
            row_count += len(inputs)
    return row_count


@contextmanager
def _offset_errors(row_offset: int) -> Iterator[None]:
    """Count an error's row from the start of the input, not of its batch."""
    try:
        yield
    except InputError as error:
        if error.row_index is not None:
            error.row_index += row_offset
        raise


type _Columns = tuple[slice | np.ndarray, dict[str, Sequence | np.ndarray]]


def _make_arrays(predictor: Predictor, inputs: np.ndarray, options: dict) -> _Columns:
    sets = getattr(predictor, "predict_set", predictor.predict)(inputs, **options)
    if sets.ndim == 1:  # a class index, or -1 to abstain
        sets = sets[:, None] == np.arange(len(predictor.classes_))
    return slice(None), {"sizes": sets.sum(axis=1), "sets": sets}


def _make_label_columns(predictor: Predictor, inputs: np.ndarray, options: dict) -> _Columns:
    if hasattr(predictor, "predict_sparse"):  # avoids a Python list per row
        sparse_sets = predictor.predict_sparse(inputs, ranked=True, **options)
        classes = np.array(list(map(encode_json, predictor.classes_.tolist())), dtype=object)
        encoded = classes[sparse_sets.indices].tolist()
        sets = [encoded[start:stop] for start, stop in pairwise(sparse_sets.indptr.tolist())]
    else:
        sets = predictor.predict_labels(inputs, **options)
        if sets and not isinstance(sets[0], list):
            return slice(None), {"label": sets}
        sets = [list(map(encode_json, names)) for names in sets]
    # In a JSON list, no class name can be mistaken for a separator, a formula or a date.
    labels = JsonColumn(f"[{', '.join(names)}]" for names in sets)
    return slice(None), {"size": list(map(len, sets)), "labels": labels}


def _make_explanations(predictor: Predictor, inputs: np.ndarray, options: dict) -> _Columns:
    table = predictor.explain(inputs, **options)
    rows = table.pop("row").to_numpy()
    return rows, {name: values.tolist() for name, values in table.items()}
