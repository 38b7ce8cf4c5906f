"""Read and write the ``.npz`` file of an estimator."""

import json
import zipfile
import zlib
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from svckit._storage import version_1
from svckit._storage.codec import Decoder, Encoder, UnknownTagError
from svckit._storage.registry import Serializable
from svckit._utils.atomic import StrPath, atomic_write

FORMAT = "svckit.predictor"
VERSION = 2
_READ_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError)


class SavableEstimator(BaseEstimator, Serializable):
    """Base of the estimators that have a file of their own."""

    def save(self, path: StrPath) -> None:
        """Write the fitted estimator to one ``.npz`` file, atomically and without pickle.

        Parameters
        ----------
        path : str or path-like
            The file to create or replace.
        """
        check_is_fitted(self)
        encoder = Encoder()
        header = {
            "format": FORMAT,
            "version": VERSION,
            "class_name": type(self).__name__,  # for error messages only
            "predictor": encoder.encode(self._prepare_save()),
        }
        encoded = np.frombuffer(json.dumps(header).encode(), dtype=np.uint8)
        with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, header=encoded, **encoder.arrays)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read a file that `save` wrote, in this or any earlier release.

        Parameters
        ----------
        path : str or path-like
            The ``.npz`` file.

        Returns
        -------
        estimator
            The fitted estimator.
        """
        return load_estimator(path, cls)

    def _prepare_save(self) -> Self:
        """Return the object to encode: `self`, or a copy with storable parameter values."""
        return self

    def _finish_load(self) -> None:
        """Rebuild the private attributes, which are not stored."""


def load_estimator[T: SavableEstimator](path: StrPath, *classes: type[T]) -> T:
    """Load the estimator in `path`, which must be an instance of one of `classes`."""
    expected = " or ".join(cls.__name__ for cls in classes)
    try:
        with zipfile.ZipFile(path), np.load(path, allow_pickle=False) as arrays:
            header = json.loads(arrays["header"].tobytes())
            if header["format"] != FORMAT:
                raise ValueError(f"its format is {header['format']!r}")
            if header["version"] > VERSION:
                problem = f"has format {header['version']}, from a newer svckit. Upgrade to open it"
            else:
                decoder, root = Decoder(arrays), header["predictor"]
                tag = root["type"] if header["version"] > 1 else version_1.get_tag(root["class"])
                # The module of another built-in estimator may not have been imported.
                is_unimported = tag.startswith("estimator.") and tag not in decoder.classes
                if not is_unimported and issubclass(decoder.get_class(tag), classes):
                    estimator: T = decoder.decode(root)
                    estimator._finish_load()
                    return estimator
                name = header.get("class_name", "SetPredictor")
                problem = f"contains a {name}, not a {expected}. Open it with {name}.load"
    except UnknownTagError as error:
        problem = (
            f"uses the class {error}, which is not defined here. Import or define it before "
            "loading, or upgrade svckit"
        )
    except _READ_ERRORS as error:
        problem = (
            f"is not a predictor written by {expected}.save, or is damaged ({error}). Fit and "
            "save it again"
        )
    raise ValueError(f"{path} {problem}.")
