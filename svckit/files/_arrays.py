"""Read files of named arrays: .npz, .npy, .pt, .safetensors and .mat.

Each reader returns one function per array, so that unused arrays are never read.
"""

__lazy_modules__ = ["json", "pickle", "safetensors", "scipy.io", "shutil", "tempfile"]

import json
import math
import pickle
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import safetensors
from scipy.io import loadmat, matlab, whosmat

from svckit._utils.typing import Array, ArrayLike
from svckit.files._errors import ReadError
from svckit.files._options import ReadOptions
from svckit.files._write import to_array

type LazyArrays = dict[str, Callable[[], np.ndarray]]

MAP_ABOVE_BYTES = 2**28
_PICKLE_MESSAGE = (
    "it holds pickled Python objects, which are never loaded because they can run code. Save "
    "plain arrays or tensors (numpy.asarray(names, dtype=str) for text), or use save_logits."
)
_LEGACY_TORCH_SIGNATURE = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_SAFETENSORS_TYPES = {"BOOL": "?", "BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)
}


def _read_header(file: IO[bytes], stored_bytes: int, options: ReadOptions) -> dict:
    """Read an .npy header, check it against the bytes present, and return its layout."""
    npy = np.lib.format
    try:
        is_v1 = npy.read_magic(file) == (1, 0)
        read = npy.read_array_header_1_0 if is_v1 else npy.read_array_header_2_0
        shape, is_fortran, dtype = read(file)
    except ValueError as error:
        raise EOFError("no valid array header") from error
    if dtype.hasobject:
        raise ReadError(_PICKLE_MESSAGE)
    byte_count = math.prod(shape) * dtype.itemsize
    options.check_size(byte_count)
    if file.tell() + byte_count > stored_bytes:
        raise ReadError(f"it is truncated: an array of shape {shape} is incomplete. Copy it again.")
    return {"shape": shape, "dtype": dtype, "order": "F" if is_fortran else "C"}


def _read_member(path: Path, name: str, options: ReadOptions) -> np.ndarray:
    with zipfile.ZipFile(path) as archive, archive.open(name) as member:
        entry = archive.getinfo(name)
        options.check_size(entry.file_size)
        layout = _read_header(member, entry.file_size, options)
        if entry.file_size <= MAP_ABOVE_BYTES:
            member.seek(0)
            return np.lib.format.read_array(member, allow_pickle=False)
        if entry.compress_type != zipfile.ZIP_STORED:
            with tempfile.TemporaryFile() as unpacked:
                shutil.copyfileobj(member, unpacked, 1 << 22)
                unpacked.flush()
                return np.memmap(unpacked, mode="r", **layout)
        with path.open("rb") as file:
            # A member's bytes follow its 30-byte header, which ends with two field lengths.
            file.seek(entry.header_offset + 26)
            start = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
            return np.memmap(file, mode="r", offset=start + member.tell(), **layout)


def read_npz(path: Path, options: ReadOptions) -> LazyArrays:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
    return {name[:-4]: partial(_read_member, path, name, options) for name in names}


def read_npy(path: Path, options: ReadOptions) -> LazyArrays:
    with path.open("rb") as file:
        layout = _read_header(file, path.stat().st_size, options)
        array = np.memmap(file, mode="r", offset=file.tell(), **layout)
    return {"arr_0": lambda: array}


def read_torch(path: Path, options: ReadOptions) -> LazyArrays:
    try:
        import torch
    except ImportError as error:
        raise ReadError(
            'reading .pt needs PyTorch. Run `pip install ".[train]"` in a clone of svckit, or '
            "save the tensors with svckit.files.save_logits."
        ) from error

    with path.open("rb") as file:
        if _LEGACY_TORCH_SIGNATURE in file.read(32):
            raise ReadError(
                "it is in PyTorch's legacy format, which cannot be loaded without running code. "
                "If you trust it, load it yourself and save it again with torch.save."
            )
    with zipfile.ZipFile(path) as archive:
        options.check_size(sum(entry.file_size for entry in archive.infolist()))
    try:
        with torch.serialization.safe_globals(_list_numpy_globals()):
            stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise ReadError(_PICKLE_MESSAGE) from error

    def convert(value: ArrayLike) -> np.ndarray:
        if isinstance(value, torch.Tensor):  # a view can declare far more than is stored
            options.check_size(value.numel() * value.element_size())
        if isinstance(value, list | tuple) and value and all(hasattr(v, "shape") for v in value):
            parts = [convert(item) for item in value]
            # Vectors of floats are rows of logits. Other items are batches.
            are_rows = parts[0].ndim == 0 or (parts[0].ndim == 1 and parts[0].dtype.kind == "f")
            return np.stack(parts) if are_rows else np.concatenate(parts)
        return to_array(value)

    return {str(name): partial(convert, value) for name, value in _name_fields(stored).items()}


def _list_numpy_globals() -> list:
    """Return the constructors of NumPy arrays that hold numbers or text, and no objects."""
    functions = np.zeros(1).__reduce__()[0], np.float64().__reduce__()[0]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefdUS"}
    return [*functions, np.ndarray, np.dtype, *dtypes]


def _name_fields(stored: object) -> dict:
    """Return the fields of a dict, a tensor, a (logits, labels) pair or a list of batches."""
    if isinstance(stored, dict):
        return stored
    if not isinstance(stored, list | tuple) or not stored:
        return {"arr_0": stored}
    if all(isinstance(batch, dict) for batch in stored):
        return {name: [batch[name] for batch in stored] for name in stored[0]}
    if all(isinstance(b, list | tuple) and len(b) == 2 and _is_pair(*b) for b in stored):
        stored = list(zip(*stored, strict=True))
    elif _is_float_list(stored[0]) or (
        all(hasattr(batch, "shape") for batch in stored) and not _is_pair(*stored[:2])
    ):
        return {"arr_0": stored}
    return {f"arr_{index}": item for index, item in enumerate(stored)}


def _is_float_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, float) for item in value)


def _is_pair(logits: Array, labels: Array | None = None) -> bool:
    """Tell logits and their labels from two batches of logits."""
    if labels is None or not (hasattr(logits, "shape") and hasattr(labels, "shape")):
        return False
    if logits.shape[1:] != labels.shape[1:] or logits.dtype != labels.dtype:
        return True
    return logits.shape == labels.shape and bool(np.isin(to_array(labels), (0, 1)).all())


def read_matlab(path: Path, options: ReadOptions) -> LazyArrays:
    try:
        if matlab.matfile_version(path)[0] == 2:
            raise ReadError("it is a MATLAB 7.3 (HDF5) file. Save it with the option '-v7'.")
        variables = whosmat(path)
    except (matlab.MatReadError, IndexError) as error:
        raise EOFError(str(error)) from error

    def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
        options.check_size(4 * math.prod(shape))
        array = to_array(loadmat(path, variable_names=[name], squeeze_me=True)[name])
        if array.dtype.kind == "U":  # MATLAB pads a char matrix
            return np.strings.rstrip(array)
        return array

    return {name: partial(read, name, shape) for name, shape, _ in variables}


def read_safetensors(path: Path, options: ReadOptions) -> LazyArrays:
    options.check_size(path.stat().st_size)
    try:
        file = safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise EOFError(str(error)) from error

    # The library validates the header, but copies whole arrays and lacks bfloat16.
    with path.open("rb") as raw:
        header = json.loads(raw.read(int.from_bytes(raw.read(8), "little")))
        start = raw.tell()

    def read(name: str) -> np.ndarray:
        dtype, shape = header[name]["dtype"], tuple(header[name]["shape"])
        if dtype not in _SAFETENSORS_TYPES:
            raise ReadError(f"{name!r} is {dtype}. Save it as float16, bfloat16 or float32.")
        offset = start + header[name]["data_offsets"][0]
        array = np.memmap(path, _SAFETENSORS_TYPES[dtype], "r", offset, shape)
        return _upcast_bfloat16(array) if dtype == "BF16" else array

    arrays: LazyArrays = {name: partial(read, name) for name in file.keys()}  # noqa: SIM118
    if names := (file.metadata() or {}).get("class_names"):
        arrays["class_names"] = lambda: to_array(json.loads(names))
    return arrays


def _upcast_bfloat16(bits: np.ndarray) -> np.ndarray:
    """Make each value the upper half of a float32, in a temporary file if the array is large."""
    if 2 * bits.nbytes <= MAP_ABOVE_BYTES:
        upcast = np.empty(bits.shape, np.uint32)
    else:
        with tempfile.TemporaryFile() as file:
            upcast = np.memmap(file, np.uint32, "w+", shape=bits.shape)
    return np.left_shift(bits, 16, out=upcast, dtype=np.uint32).view(np.float32)


def _reject_pickle(path: Path, options: ReadOptions) -> LazyArrays:
    raise ReadError(_PICKLE_MESSAGE)


ARRAY_READERS: dict[str, Callable[[Path, ReadOptions], LazyArrays]] = {
    ".npz": read_npz,
    ".npy": read_npy,
    ".pt": read_torch,
    ".pth": read_torch,
    ".mat": read_matlab,
    ".safetensors": read_safetensors,
    ".pkl": _reject_pickle,
    ".pickle": _reject_pickle,
    ".joblib": _reject_pickle,
}
