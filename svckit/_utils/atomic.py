"""Atomic file replacement."""

import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

StrPath = str | os.PathLike[str]

# The default action of these signals ends the process without running `finally` blocks.
_TERMINATION_SIGNALS = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGHUP")]
# Temporary file -> ID of the writing process, so that a forked child leaves its parent's files.
_pending_files: dict[Path, int] = {}


@contextmanager
def atomic_write(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path in the directory of `path`, and rename it to `path` on success.

    If the block raises, an existing file at `path` is unchanged and the temporary file is removed.
    A write from the main thread also removes it on SIGTERM and SIGHUP. A replaced file keeps its
    mode, and a symbolic link is followed.

    Parameters
    ----------
    path : str or path-like
        The file to create or replace. Its directory must exist.

    Yields
    ------
    pathlib.Path
        The path to write. It has the suffixes of `path`, for libraries that infer a format.

    Examples
    --------
    >>> with atomic_write("sets.txt") as temporary:  # doctest: +SKIP
    ...     temporary.write_text("cat,dog")
    """
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot write {path}: its directory does not exist. Create it first."
        )
    if target.exists() and not target.is_file():
        raise FileExistsError(f"Cannot write {path}: it is not a regular file. Give a file name.")
    # The name is truncated from the left to stay under the file system's limit.
    temporary = target.with_name(f".{secrets.token_hex(4)}.{Path(path).name[-60:]}")
    with _remove_on_exit(temporary):
        if target.exists():
            # Created in advance, so that the data is never more widely readable than the target.
            temporary.touch(target.stat().st_mode & 0o777 | 0o600)
            os.utime(temporary, ns=(0, 0))
        yield temporary
        status = temporary.stat()
        if not status.st_size and not status.st_mtime_ns:
            raise FileNotFoundError(f"{path} was not replaced: nothing wrote to {temporary}.")
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(target, temporary)
        temporary.replace(target)


@contextmanager
def _remove_on_exit(path: Path) -> Iterator[None]:
    """Remove `path` when the block ends, or when a termination signal ends the process."""
    signals = []
    if threading.current_thread() is threading.main_thread():
        signals = [s for s in _TERMINATION_SIGNALS if signal.getsignal(s) is signal.SIG_DFL]
    _pending_files[path] = os.getpid()
    try:
        for number in signals:
            signal.signal(number, _handle_termination)
        yield
    finally:
        path.unlink(missing_ok=True)
        del _pending_files[path]
        for number in signals:
            if signal.getsignal(number) is _handle_termination:
                signal.signal(number, signal.SIG_DFL)


def _handle_termination(number: int, frame: FrameType | None) -> None:
    """Remove this process's temporary files, then take the signal's default action."""
    for path, process_id in list(_pending_files.items()):
        if process_id == os.getpid():
            path.unlink(missing_ok=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
