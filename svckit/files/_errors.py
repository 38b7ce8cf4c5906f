"""The readers' exceptions, and helpers for their messages."""

__lazy_modules__ = ["json", "tokenize", "zipfile"]

import json
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from svckit.validation import ColumnMismatchError, InputError, StrPath


class ReadError(InputError):
    """A file or table cannot be read as logits, labels, class names or counts.

    Attributes
    ----------
    path : str or path-like or None
        The file, or None for a table in memory.
    """

    path: StrPath | None = None

    def __str__(self) -> str:
        return f"Cannot read {self.path or 'the table'}: {super().__str__()}"


class AmbiguousColumnError(ReadError):
    """Columns of a table could be either classes or metadata.

    Attributes
    ----------
    columns : tuple of str
        The names of those columns.
    """

    columns: tuple[str, ...] = ()


class ClassMismatchError(ReadError, ColumnMismatchError):
    """The classes of a file or table are not the expected ones."""


def format_option(name: str) -> str:
    """Return the keyword and the command-line flag of a reader option."""
    return f"{name}= (--{name.replace('_', '-')})"


def format_names(names: Iterable[object], limit: int = 8) -> str:
    """Quote the first `limit` names, and count the others."""
    quoted = [repr(str(name)[:80]) for name in names]
    remainder = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + remainder


@contextmanager
def wrap_read_errors(path: StrPath) -> Iterator[Path]:
    """Convert the exceptions raised while reading `path` to a `ReadError` that names it."""
    file = Path(path)
    if not file.exists():
        raise FileNotFoundError(f"Cannot read {path}: there is no such file.")
    try:
        with _convert_library_errors():
            if not file.is_file():
                raise ReadError("it is not a regular file.")
            if file.stat().st_size == 0:
                raise ReadError("it is empty.")
            yield file
    except ReadError as error:
        error.path = error.path or path
        raise


@contextmanager
def _convert_library_errors() -> Iterator[None]:
    try:
        yield
    except (ReadError, PermissionError):  # fmt: skip
        raise
    except UnicodeError as error:
        raise ReadError(
            "it is not text in the expected encoding. Save it as UTF-8, or pass "
            f"{format_option('encoding')}, such as cp1252 or utf-16."
        ) from error
    except json.JSONDecodeError as error:
        raise ReadError(f"it is not valid JSON ({error}).") from error
    except (ValueError, NotImplementedError) as error:
        raise ReadError(str(error)) from error
    except (
        EOFError,
        OSError,
        RuntimeError,
        SyntaxError,
        struct.error,
        tokenize.TokenError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise ReadError(
            f"it is truncated, corrupt or not in the format of its suffix ({error}). Copy or "
            "export it again."
        ) from error
