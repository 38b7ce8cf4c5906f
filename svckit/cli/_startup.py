"""Reduce the start-up and exit time of a process that runs one command."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module


@contextmanager
def reduce_startup_time() -> Iterator[None]:
    """Collect garbage less often, and make the imports of `sklearn.base` lazy (PEP 810).

    The estimators need only its base class. Its utilities load SciPy, joblib and narwhals, which
    takes longer than most commands.
    """
    gc.set_threshold(100_000)
    if sys.get_lazy_imports() == "normal":
        sys.set_lazy_imports_filter(_is_deferred)
        sys.set_lazy_imports("all")
        try:
            import_module("sklearn.base")
            import_module("sklearn.utils.validation")
        finally:
            sys.set_lazy_imports("normal")
            sys.set_lazy_imports_filter(None)
    try:
        yield
    finally:
        gc.freeze()  # skips the collection at interpreter exit


def _is_deferred(importer: str | None, *_: object) -> bool:
    return importer is not None and importer.startswith(("sklearn.base", "sklearn.utils"))
