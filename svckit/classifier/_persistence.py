"""Store a scikit-learn estimator without pickle, in the format of skops."""

__lazy_modules__ = ["skops"]

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from sklearn.base import BaseEstimator
from skops import io

from svckit._storage import Serializable, storable
from svckit.heads import EmbeddingClassifier
from svckit.validation import InputError

_TRUSTED_TYPES = {"numpy.dtype", f"{EmbeddingClassifier.__module__}.{EmbeddingClassifier.__name__}"}


@storable("classifier.packed_estimator", "data")
@dataclass
class PackedEstimator(Serializable):
    data: np.ndarray


def pack_estimator(estimator: BaseEstimator) -> Serializable:
    if isinstance(estimator, EmbeddingClassifier):
        return estimator
    return PackedEstimator(np.frombuffer(io.dumps(estimator), dtype=np.uint8))


def unpack_estimator(packed: Serializable, trusted: Iterable[str]) -> BaseEstimator:
    if not isinstance(packed, PackedEstimator):
        return packed
    data, allowed = packed.data.tobytes(), _TRUSTED_TYPES.union(trusted)
    if untrusted := sorted(set(io.get_untrusted_types(data=data)) - allowed):
        raise InputError(
            f"The estimator in this file uses types that skops does not load by default. If you "
            f"trust the file, pass trusted={untrusted}.",
            parameter="trusted",
        )
    return io.loads(data, trusted=sorted(allowed))
