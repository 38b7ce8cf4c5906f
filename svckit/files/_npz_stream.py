"""Write an .npz from batches of rows, in bounded memory."""

import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from svckit._utils.atomic import StrPath, atomic_write
from svckit._utils.spool import RowSpool


def write_npz(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write arrays as `numpy.savez` does, under exactly this name and never pickled."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


@contextmanager
def stream_npz(
    path: StrPath, constants: Mapping[str, np.ndarray]
) -> Iterator[Callable[[dict[str, np.ndarray]], None]]:
    """Yield a function that appends a batch of rows to each named array; save on success."""
    spools: dict[str, RowSpool] = {}
    vectors: dict[str, list[np.ndarray]] = {}  # in memory, as text may widen from batch to batch

    with atomic_write(path) as temporary, ExitStack() as files:

        def append(batch: dict[str, np.ndarray]) -> None:
            if not spools and not vectors:
                for name, first in batch.items():
                    if first.ndim == 1:
                        vectors[name] = []
                    else:
                        spools[name] = files.enter_context(RowSpool(name, temporary.parent))
            if sorted(batch) != (names := sorted([*spools, *vectors])):
                raise ValueError(f"this batch has {sorted(batch)}, but the first had {names}.")
            for name, spool in spools.items():
                spool.check_batch(batch[name])
            for name, spool in spools.items():
                spool.append(batch[name])
            for name, parts in vectors.items():
                parts.append(batch[name].copy())

        yield append
        if not spools and not vectors:
            raise ValueError(f"No batch was written, so {path} was not saved.")
        mapped = {name: spool.to_array() for name, spool in spools.items()}
        joined = {name: np.concatenate(parts) for name, parts in vectors.items()}
        write_npz(temporary, {**mapped, **joined, **constants})
