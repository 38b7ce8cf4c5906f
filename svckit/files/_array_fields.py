"""Find the logits, labels and other fields among a file's named arrays."""

import numpy as np

from svckit.files._arrays import LazyArrays
from svckit.files._data import CLASS_FIELDS, FORMAT_VERSION, ROW_FIELDS, VERSION_KEY, LogitsData
from svckit.files._errors import ReadError, format_names, format_option
from svckit.files._options import ReadOptions
from svckit.files._schema import ranked

# The first name is the standard one. NumPy calls unnamed arrays arr_0, arr_1 and so on.
_SYNONYMS = {
    "logits": "logits probs probabilities log_probs scores softmax smx predictions preds outputs "
    "proba probas y_prob y_proba y_score score values arr_0",
    "labels": "labels label targets target label_ids y y_true arr_1",
    "class_names": "class_names classes classnames",
    "indices": "indices index topk_indices top_k_indices top_indices",
}


def find_array(stored: LazyArrays, field: str, requested: str | None = None) -> np.ndarray | None:
    """Read the array that holds `field`: the one named `requested`, or one with a usual name."""
    if requested is not None:
        if requested not in stored:
            raise ReadError(f"it has no array {requested!r}, only {format_names(stored)}.")
        return stored[requested]()
    synonyms = _SYNONYMS.get(field, field).split()
    found = [name for name in stored if name.lower() in synonyms]
    found = [name for name in found if name.lower() == field] or found
    if len(found) > 1 and field in ("logits", "labels"):
        hint = format_option("key" if field == "logits" else "label_column")
        raise ReadError(f"any of {format_names(found)} could be the {field}. Choose with {hint}.")
    return stored[found[0]]() if found else None


def read_array_fields(stored: LazyArrays, options: ReadOptions) -> LogitsData:
    """Assemble the fields, and apply `options.split`."""
    if VERSION_KEY in stored and (version := int(stored[VERSION_KEY]())) > FORMAT_VERSION:
        raise ReadError(f"a newer svckit wrote it (file version {version}). Upgrade svckit.")
    requested = {"logits": options.key, "labels": options.label_column, "ids": options.id_column}
    arrays: dict = {
        field: array
        for field in ROW_FIELDS + CLASS_FIELDS
        if (array := find_array(stored, field, requested.get(field))) is not None
    }
    for field, array in arrays.items():
        if array.dtype.kind == "S":
            arrays[field] = np.strings.decode(array, options.encoding)
    if (rows := _select_split(stored, options)) is not None:
        for field in arrays.keys() & ROW_FIELDS:
            if arrays[field].shape[:1] != rows.shape:
                raise ReadError(f"'split' has {len(rows)} rows, unlike {field!r}.")
            arrays[field] = arrays[field][rows]
    if "logits" not in arrays:
        arrays["logits"] = _apply_head(arrays, stored, options)
    if arrays["logits"].ndim == 1 and arrays["logits"].dtype.kind != "f":
        raise ReadError(
            "it holds one value per row, and they look like labels. Pass the file of logits "
            f"first, and this one as {format_option('labels')}."
        )
    if ranked.are_sorted_by_rank(arrays["logits"]):
        keys = find_array(stored, "indices")
        if keys is not None and keys.ndim == 2:
            keys = keys if rows is None else keys[rows]
            classes = np.arange(keys.shape[1])
            arrays["logits"] = ranked.scatter_ranked_scores(arrays["logits"], keys, classes)
    kept_columns: dict = {name: find_array(stored, name, name) for name in options.keep_columns}
    kept_columns = {name: a if rows is None else a[rows] for name, a in kept_columns.items()}
    return LogitsData(**arrays, kept_columns=kept_columns)


def _select_split(stored: LazyArrays, options: ReadOptions) -> np.ndarray | None:
    """Select rows by the array `split`. Training rows must never calibrate by accident."""
    if "split" not in stored:
        if options.split:
            raise ReadError(f"it has no array 'split' for {format_option('split')} to select from.")
        return None
    split = stored["split"]().astype(str)
    parts, requested = np.unique(split), [str(part) for part in options.split]
    if not requested and len(parts) <= 1:
        return None
    if not requested or not set(requested) <= set(parts):
        raise ReadError(
            f"its rows belong to the splits {format_names(parts)}. Choose those that the model "
            f"was not trained on with {format_option('split')}."
        )
    return np.isin(split, requested)


def _apply_head(arrays: dict, stored: LazyArrays, options: ReadOptions) -> np.ndarray:
    """Compute the logits of a file that stores a linear head and its inputs."""
    if not {"features", "weight"} <= arrays.keys():
        raise ReadError(
            f"it has no array named 'logits' or 'probs', only {format_names(stored) or 'others'}. "
            f"If one of these holds the model's outputs, name it with {format_option('key')}."
        )
    features, weight = arrays["features"], arrays["weight"]
    if features.ndim != 2 or features.shape[1:] != weight.shape[1:]:
        raise ReadError(f"features {features.shape} do not match weight {weight.shape}.")
    options.check_size(4 * len(features) * len(weight))
    logits = features.astype(np.float32) @ weight.T
    logits += arrays.get("bias", 0)
    return logits
