"""`HierarchicalPredictor`: calibrated answers of a few nodes of a class tree."""

from collections.abc import Hashable
from copy import copy
from typing import Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from svckit._blocks.rows import Rows
from svckit._inputs import InputSchema
from svckit._inputs.containers import ModelOutputs
from svckit._storage import SavableEstimator, storable
from svckit._utils.arrays import to_numpy
from svckit._utils.typing import Array
from svckit.calibration import Calibration, Guarantee, Macro, Marginal, make_calibration
from svckit.evaluation import Report
from svckit.hierarchy._score import TreeScore
from svckit.hierarchy._tree import HierarchyLike
from svckit.predictor import SetPredictor
from svckit.validation import (
    ClassesLike,
    CountsLike,
    LabelsLike,
    ParameterError,
    RandomStateLike,
    check_count,
    check_rate,
)


@storable("estimator.hierarchical_predictor", "predictor_")
class HierarchicalPredictor(SavableEstimator):
    """Answer with at most `max_nodes` nodes of a class tree that contain the true class.

    Among such answers it looks for those with the fewest leaves. The temperature and the price of
    a leaf are fitted on rows that do not calibrate.

    Parameters
    ----------
    hierarchy : DataFrame or mapping
        A table with the class in its first column and one further column per level, finest first,
        or a mapping from child to parent. Several top nodes get a root named "any class".
    max_nodes : int, default=5
        The largest number of nodes in an answer.
    alpha : float, default=0.1
        The error rate.
    coverage : {"marginal", "macro"} or Macro, default="marginal"
    confidence, train_counts, logit_prior, classes, allow_empty
        As in `SetPredictor`.
    input_type, check_columns, random_state, n_jobs
        As in `SetPredictor`.

    Attributes
    ----------
    classes_ : ndarray of shape (K,)
    guarantee_ : Guarantee
    predictor_ : SetPredictor
        The predictor of the leaves.

    References
    ----------
    Mortier, Javanmardi, Sale, Hüllermeier and Waegeman (2025). Conformal prediction in
    hierarchical classification with constrained representation complexity. arXiv:2501.19038.

    Examples
    --------
    >>> from svckit.datasets import load_long_tailed_digits
    >>> data = load_long_tailed_digits()
    >>> parents = {digit: "odd" if digit % 2 else "even" for digit in range(10)}
    >>> tree = HierarchicalPredictor(parents, max_nodes=2).fit(data.logits[:400], data.labels[:400])
    >>> max(map(len, tree.predict_labels(data.logits[400:])))
    2
    """

    fit_only = ("hierarchy",)

    def __init__(
        self,
        hierarchy: HierarchyLike,
        max_nodes: int = 5,
        *,
        alpha: float = 0.1,
        coverage: str | Calibration = "marginal",
        confidence: float | None = None,
        train_counts: CountsLike | None = None,
        logit_prior: CountsLike | None = None,
        classes: ClassesLike | None = None,
        allow_empty: bool = True,
        input_type: str = "auto",
        check_columns: bool = True,
        random_state: RandomStateLike = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.hierarchy = hierarchy
        self.max_nodes = max_nodes
        self.alpha = alpha
        self.coverage = coverage
        self.confidence = confidence
        self.train_counts = train_counts
        self.logit_prior = logit_prior
        self.classes = classes
        self.allow_empty = allow_empty
        self.input_type = input_type
        self.check_columns = check_columns
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(self, X: ModelOutputs, y: LabelsLike | None = None) -> Self:
        """Calibrate on rows that the model was neither trained nor selected on.

        Parameters
        ----------
        X : array-like of shape (n, K), table or LogitsData
            Logits or probabilities, in any form that `SetPredictor` takes.
        y : array-like of shape (n,), optional
            The true classes. By default the labels within `X`.

        Returns
        -------
        self
        """
        check_rate("alpha", self.alpha)
        calibration = make_calibration(self.coverage)
        if (
            type(calibration) not in (Marginal, Macro)
            or getattr(calibration, "unseen", "") == "include"
        ):
            raise ParameterError(
                f"coverage={self.coverage!r} can give classes different thresholds, which would "
                "exceed max_nodes. Pass coverage='marginal' or coverage='macro'.",
                parameter="coverage",
            )
        options = self.get_params(deep=False)
        score = TreeScore(
            options.pop("hierarchy"), check_count("max_nodes", options.pop("max_nodes"))
        )
        self.predictor_ = SetPredictor(score, adjust="temperature", **options).fit(X, y)
        return self

    def predict(self, X: ModelOutputs, alpha: float | None = None) -> Array:
        """Return the leaves under each row's nodes.

        Parameters
        ----------
        X : array-like of shape (n, K), table or LogitsData
            Model outputs, as in `fit`.
        alpha : float, optional
            Another error rate. It keeps the guarantee, but a refit gives smaller answers.

        Returns
        -------
        bool array of shape (n, K)
        """
        return self._get_predictor().predict(X, alpha)

    def predict_labels(self, X: ModelOutputs, alpha: float | None = None) -> list[list[Hashable]]:
        """Return at most `max_nodes` node names for each row, the most probable first.

        Parameters
        ----------
        X : array-like of shape (n, K), table or LogitsData
            Model outputs, as in `fit`.
        alpha : float, optional
            Another error rate. It keeps the guarantee, but a refit gives smaller answers.

        Returns
        -------
        list of n lists
        """
        predictor = self._get_predictor()
        selector = predictor.selector_
        if alpha is not None:
            selector = selector.with_alpha(check_rate("alpha", alpha))

        def list_nodes(rows: Rows, _: slice) -> list[list[Hashable]]:
            sets, probabilities = to_numpy(selector.select(rows)), to_numpy(rows.probabilities)
            return predictor.score_.tree_.list_nodes(sets, probabilities)

        return [names for block in selector.read(X).map(list_nodes) for names in block]

    def evaluate(self, X: ModelOutputs, y: LabelsLike | None = None) -> Report:
        """Measure the coverage and the leaf count on labeled rows that `fit` has not seen.

        Parameters
        ----------
        X : array-like of shape (n, K), table or LogitsData
            Model outputs, as in `fit`.
        y : array-like of shape (n,), optional
            The true classes. By default the labels within `X`.

        Returns
        -------
        Report
        """
        return self._get_predictor().evaluate(X, y)

    @property
    def classes_(self) -> np.ndarray:
        return self._get_predictor().classes_

    @property
    def schema_(self) -> InputSchema:
        return self._get_predictor().schema_

    @property
    def guarantee_(self) -> Guarantee:
        return self._get_predictor().guarantee_

    def _get_predictor(self) -> SetPredictor:
        check_is_fitted(self, "predictor_")
        return self.predictor_

    def _prepare_save(self) -> Self:
        stored = copy(self)
        stored.predictor_ = inner = self.predictor_._prepare_save()
        stored.random_state, stored.classes = inner.random_state, inner.classes
        return stored

    def _finish_load(self) -> None:
        self.predictor_._finish_load()
