"""Nonconformity scores. Pass one as ``method=`` to fix its parameters, or subclass `Score`."""

from svckit._blocks.context import FitContext
from svckit._blocks.dataset import RowDataset
from svckit._blocks.rows import Rows
from svckit.scores import _auto, _learned  # noqa: F401  (they register storage tags)
from svckit.scores._base import FunctionScore, Score
from svckit.scores._geometric import SOCOP, Entmax
from svckit.scores._knn import KNN
from svckit.scores._modifiers import TACP, ClassSimilarity, Energy
from svckit.scores._probability import LAC, PAS, Margin
from svckit.scores._ranked import APS, RAPS, SAPS, Rank, TopK
from svckit.scores._ranked_base import Place, RankedScore

__all__ = [
    "APS",
    "KNN",
    "LAC",
    "PAS",
    "RAPS",
    "SAPS",
    "SOCOP",
    "TACP",
    "ClassSimilarity",
    "Energy",
    "Entmax",
    "FitContext",
    "FunctionScore",
    "Margin",
    "Place",
    "Rank",
    "RankedScore",
    "RowDataset",
    "Rows",
    "Score",
    "TopK",
]
