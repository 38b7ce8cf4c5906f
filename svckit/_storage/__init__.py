"""Store fitted estimators as a JSON header and plain arrays in one ``.npz`` file, without pickle.

A file names each object by the tag given to `storable`, so classes can be renamed and moved.
"""

from svckit._storage.archive import SavableEstimator, load_estimator
from svckit._storage.registry import Field, Serializable, storable

__all__ = ["Field", "SavableEstimator", "Serializable", "load_estimator", "storable"]
