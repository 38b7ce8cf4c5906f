"""Read a data set from a path in any supported format."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict, Unpack

import numpy as np

from svckit_train.data.datasets import ArrayDataset, MapDataset, take
from svckit_train.data.images import list_subdirectories, read_image_folder, read_split_file
from svckit_train.data.official import read_cifar, read_mnist
from svckit_train.data.tables import PART_CODES, PART_NAMES, is_table, read_text_table

INPUT_KEYS = ("images", "tokens", "features", "inputs", "data", "x", "X")
_LABEL_KEYS = ("labels", "targets", "target", "y", "Y")


class ReaderOptions(TypedDict, total=False):
    """Keyword arguments of :func:`load_parts`."""

    inputs: str | None
    root: str | os.PathLike | None
    size: int | None
    text_column: str
    label_column: str
    split_column: str | None
    class_names: Sequence[str] | None
    encoding: str


def load_parts(
    path: str | os.PathLike,
    *,
    inputs: str | None = None,
    root: str | os.PathLike | None = None,
    size: int | None = None,
    text_column: str = "text",
    label_column: str = "label",
    split_column: str | None = None,
    class_names: Sequence[str] | None = None,
    encoding: str = "utf-8",
) -> Mapping[str, MapDataset]:
    """Read every part of the data set at `path`.

    Parameters
    ----------
    path : path-like
        A table of texts, an ``.npz`` file, a directory of CIFAR or MNIST-format files, a directory
        of class directories (optionally under ``train``, ``val``, ``cal`` and ``test``), or a
        split file of ``path label`` lines.
    inputs : str, optional
        The name of the input array, if an ``.npz`` file has several candidates.
    root : path-like, optional
        The directory that a split file's paths start from.
    size : int, optional
        The side to which image files are cropped; by default the model's, or else 224.
    text_column, label_column, split_column : str, default="text", "label" and "split"
        The columns of a table; see :func:`read_text_table`.
    class_names : sequence of str, optional
        All classes in order, including those without a row. CIFAR and MNIST files ignore it.
    encoding : str, default="utf-8"
        The encoding of a table.

    Returns
    -------
    dict
        Data sets under "train", "validation", "calibration" and "test", for the parts that exist.
        Data that is not divided is under "train".
    """
    path = Path(path)
    if path.is_dir():
        return _read_directory(path, size, class_names)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if path.suffix.lower() == ".npz":
        return _read_npz(path, inputs, class_names)
    if is_table(path) and not _is_split_file(path):
        options = {"text_column": text_column, "label_column": label_column, "encoding": encoding}
        return read_text_table(path, split_column=split_column, class_names=class_names, **options)
    if path.suffix.lower() in (".gz", ".tgz", ".tar", ".zip"):
        raise ValueError(f"{path} is an archive. Unpack it, and pass the directory.")
    if path.suffix.lower() in (".xls", ".xlsx", ".ods"):
        raise ValueError(f"{path} is a spreadsheet. Save it as a UTF-8 CSV file.")
    return {"train": read_split_file(path, root, class_names, size=size)}


def _is_split_file(path: Path) -> bool:
    """Return whether a TSV file starts with an image path and a class index, and not a header."""
    if path.suffix.lower() != ".tsv":
        return False
    with path.open("rb") as file:
        fields = file.readline().split(b"\t")
    return len(fields) == 2 and fields[1].strip().isdigit()


def load_dataset(
    path: str | os.PathLike, part: str = "train", **options: Unpack[ReaderOptions]
) -> MapDataset:
    """Read one part of the data set at `path`.

    Parameters
    ----------
    path : path-like
        Any format of :func:`svckit_train.data.load_parts`.
    part : {"train", "validation", "calibration", "test"}, default="train"
    **options
        The options of :func:`svckit_train.data.load_parts`.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "titles.csv")
    ...     _ = path.write_text("text,label\\nnight nurse,nurse\\nline cook,cook")
    ...     load_dataset(path).class_names
    ['cook', 'nurse']
    """
    parts = load_parts(path, **options)
    if part not in parts:
        raise ValueError(f"{path} has no {part!r} part, only {', '.join(map(repr, parts))}.")
    return parts[part]


def _read_directory(
    directory: Path, size: int | None, class_names: Sequence[str] | None
) -> Mapping[str, MapDataset]:
    # Archives unpack into a subdirectory, and torchvision stores MNIST two levels down.
    names = list_subdirectories(directory)
    nested = [directory / name for name in names if name.startswith("cifar-") or name == "raw"]
    official = {
        path: parts
        for path in (directory, *nested, *sorted(directory.glob("*MNIST/raw")))
        if (parts := read_cifar(path) or read_mnist(path))
    }
    if len(official) > 1:
        paths = " or ".join(map(str, official))
        raise ValueError(f"{directory} contains several data sets. Pass {paths}.")
    if official:
        return official.popitem()[1]
    roots = {part: directory / name for name in names if (part := PART_NAMES.get(name.lower()))}
    # A "train" directory without subdirectories is a class of that name.
    if "train" not in roots or not list_subdirectories(roots["train"]):
        roots = {"train": directory}
    if class_names is None:
        class_names = sorted(
            {name for root in roots.values() for name in list_subdirectories(root)}
        )
    return {part: read_image_folder(root, class_names, size=size) for part, root in roots.items()}


def open_npz(path: Path) -> np.lib.npyio.NpzFile:
    """Open an ``.npz`` file without allowing pickled arrays."""
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is truncated or not an .npz file. Write it with numpy.savez.")
    return np.load(path, allow_pickle=False)


def _read_npz(
    path: Path, inputs: str | None, class_names: Sequence[str] | None
) -> Mapping[str, MapDataset]:
    with open_npz(path) as arrays:
        try:
            return _read_npz_parts(arrays, INPUT_KEYS if inputs is None else (inputs,), class_names)
        except (TypeError, ValueError, zipfile.BadZipFile) as error:
            hint = " Save text with .astype(str)." if "allow_pickle" in str(error) else ""
            raise ValueError(f"Cannot read {path}. {error}{hint}") from error


def _read_npz_parts(
    arrays: Mapping[str, np.ndarray], input_keys: Sequence[str], class_names: Sequence[str] | None
) -> Mapping[str, MapDataset]:
    def find_keys(keys: Sequence[str], patterns: list[str]) -> list[str]:
        return [name for key in keys for form in patterns if (name := form.format(key)) in arrays]

    # Either one array of inputs, or one per part as in x_train (Keras) and train_images.
    patterns = {"train": ["{}"]}
    if not find_keys(input_keys, ["{}"]):
        patterns = {}
        for name, part in PART_NAMES.items():
            patterns.setdefault(part, []).extend([f"{{}}_{name}", f"{name}_{{}}"])
    pairs = {}
    for part, part_patterns in patterns.items():
        x_keys, y_keys = find_keys(input_keys, part_patterns), find_keys(_LABEL_KEYS, part_patterns)
        if len(x_keys) == len(y_keys) == 1:
            pairs[part] = arrays[x_keys[0]], arrays[y_keys[0]]
        elif x_keys or part == "train":
            raise ValueError(
                f"It contains {', '.join(arrays)}, and needs one array of labels named `labels` "
                "or `y` and one of inputs. Name the inputs with `inputs` (--inputs)."
            )
    if class_names is None and "class_names" in arrays:
        class_names = arrays["class_names"].tolist()
    if class_names is None and pairs["train"][1].dtype.kind in "US":
        class_names = np.unique(np.concatenate([labels for _, labels in pairs.values()])).tolist()
    parts = {part: ArrayDataset(*pair, class_names) for part, pair in pairs.items()}
    if "split" not in arrays or len(parts) > 1:
        return parts
    return _apply_split_array(parts["train"], arrays["split"])


def _apply_split_array(data: ArrayDataset, split: np.ndarray) -> dict[str, MapDataset]:
    part_by_code = {int(code): part for code, part in PART_CODES.items()} | PART_NAMES
    if split.shape != (len(data),) or not set(split.tolist()) <= set(part_by_code):
        raise ValueError("`split` must give each row 0 (train), 1 (calibration) or 2 (test).")
    parts = np.array([part_by_code[code] for code in split.tolist()])
    return {part: take(data, np.flatnonzero(parts == part)) for part in np.unique(parts).tolist()}
