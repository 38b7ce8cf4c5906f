"""Read logits, labels and class counts from files and tables, and write logits and sets."""

__lazy_modules__ = [
    "svckit.files._class_names",
    "svckit.files._counts",
    "svckit.files._frames",
    "svckit.files._in_memory",
    "svckit.files._load",
    "svckit.files._sets",
    "svckit.files._write",
]

from svckit._utils.atomic import atomic_write
from svckit.files._class_names import load_class_names
from svckit.files._counts import load_counts
from svckit.files._data import LogitsData
from svckit.files._errors import AmbiguousColumnError, ReadError
from svckit.files._frames import read_table
from svckit.files._in_memory import as_logits_data, is_table
from svckit.files._load import load_logits, stream_logits
from svckit.files._sets import write_sets
from svckit.files._write import LogitsWriter, save_logits

__all__ = [
    "AmbiguousColumnError",
    "LogitsData",
    "LogitsWriter",
    "ReadError",
    "as_logits_data",
    "atomic_write",
    "is_table",
    "load_class_names",
    "load_counts",
    "load_logits",
    "read_table",
    "save_logits",
    "stream_logits",
    "write_sets",
]
