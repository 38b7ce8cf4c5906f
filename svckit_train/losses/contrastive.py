"""Losses with a contrastive term on the features of augmented views."""

import math
from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from svckit.validation import CountsLike, check_number, check_positive
from svckit_train._registry import check_parameter
from svckit_train._runtime import ranks
from svckit_train.losses._functional import apply_head, find_positive_pairs, make_linear_head
from svckit_train.losses.base import PenalizedLoss, PenalizedOptions
from svckit_train.losses.registry import register_loss

# Lower bound on 1 - R**2, which is 0 for a class whose embeddings are all equal.
_MIN_VARIANCE = 1e-3


class ContrastiveOptions(PenalizedOptions, total=False):
    """The keyword parameters of :class:`SupCon`."""

    temperature: float
    n_features: int | None
    n_hidden: int
    n_embedded: int
    batch_norm: bool


def compute_supcon_loss(
    embeddings: Tensor, y: Tensor, temperature: float, weights: Tensor | float = 1.0
) -> Tensor:
    """Return SupCon on unit embeddings (Khosla et al. 2020); one label per image gives SimCLR."""
    is_positive = find_positive_pairs(y)
    similarities = embeddings @ embeddings.T / temperature
    log_p = similarities.fill_diagonal_(torch.finfo(similarities.dtype).min).log_softmax(1)
    values = -log_p.where(is_positive, 0.0).sum(1) / is_positive.sum(1).clamp(min=1)
    total = (weights * is_positive.any(1)).sum()
    return (weights * values).sum() / total.where(total > 0, 1.0)


def compute_bcl_loss(
    embeddings: Tensor, y: Tensor, prototypes: Tensor, temperature: float
) -> Tensor:
    """Return SupCon in which every class, present or not, has equal weight (Zhu et al. 2022)."""
    labels = torch.cat([y, torch.arange(len(prototypes), device=y.device)])
    counts = prototypes.new_ones(len(prototypes)).index_add(0, y, prototypes.new_ones(len(y)))
    similarities = embeddings @ torch.cat([embeddings, prototypes]).T / temperature
    same_class = y[:, None] == labels
    averaged = similarities - (counts[labels] - same_class.to(counts.dtype)).log()
    averaged.diagonal().fill_(-math.inf)
    same_class.diagonal().fill_(False)
    positive_term = similarities.where(same_class, 0.0).sum(1) / (counts[y] - 1)
    return (averaged.logsumexp(1) - positive_term).mean()


def compute_vmf_logits(embeddings: Tensor, means: Tensor, temperature: float) -> Tensor:
    """Return ``log E[exp(u @ v / temperature)]`` for each unit embedding u and each class.

    v follows the von Mises-Fisher distribution with the class's mean. The expectation is a ratio
    of Bessel functions, computed from their uniform asymptotic expansion (DLMF 10.41.3), whose
    error in the logarithm is below ``1 / (6 * order)``.
    """
    dimension = means.shape[1]
    order, squared_lengths = dimension / 2 - 1, means.square().sum(1, keepdim=True)
    # The concentration times the mean direction (Banerjee et al. 2005).
    natural = means * (dimension - squared_lengths) / (1 - squared_lengths).clamp(min=_MIN_VARIANCE)
    squared_roots = order**2 + natural.square().sum(1)
    increments = embeddings @ natural.T * (2 / temperature) + temperature**-2
    roots = squared_roots.sqrt()
    # The difference of the two roots, in a form without cancellation.
    gaps = increments / ((squared_roots + increments).sqrt() + roots)
    return gaps - order * (gaps / (order + roots)).log1p() - (gaps / roots).log1p() / 2


@register_loss("supcon", strength=0.2)
class SupCon(PenalizedLoss):
    """Cross-entropy plus a contrastive term on `views`, of shape (n_views, N, n_features).

    The projection head belongs to the loss, so give ``loss.parameters()`` to the optimizer.
    Without `n_features` it infers its input size from the first batch.
    """

    needs = frozenset({"views"})
    n_views = 2

    def __init__(
        self,
        class_counts: CountsLike,
        *,
        temperature: float = 0.07,
        n_features: int | None = None,
        n_hidden: int = 512,
        n_embedded: int = 128,
        batch_norm: bool = False,
        **options: Unpack[PenalizedOptions],
    ) -> None:
        super().__init__(class_counts, **options)
        check_positive("temperature", temperature)
        self.temperature, self.batch_norm = temperature, batch_norm
        self.n_features, self.n_hidden, self.n_embedded = n_features, n_hidden, n_embedded
        self.projection = self._make_projection()

    def _make_projection(self) -> nn.Module:
        return nn.Sequential(
            make_linear_head(self.n_features, self.n_hidden),
            *([nn.BatchNorm1d(self.n_hidden)] if self.batch_norm else []),
            nn.ReLU(),
            nn.Linear(self.n_hidden, self.n_embedded),
        )

    def embed_views(self, views: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the unit embeddings of all views, concatenated, and their labels."""
        is_valid = views.ndim == 3 and views.shape[1] == len(y)
        requirement = f"of shape (n_views, {len(y)}, n_features)"
        check_parameter(is_valid, "views", tuple(views.shape), requirement)
        return F.normalize(apply_head(self.projection, views.flatten(0, 1))), y.repeat(len(views))

    def penalty(self, logits: Tensor, y: Tensor, **needed: Tensor) -> Tensor:
        return compute_supcon_loss(*self.embed_views(needed["views"], y), self.temperature)


@register_loss("balanced_contrastive", tau=1.0, strength=0.35, batch_norm=True)
class BalancedContrastive(SupCon):
    """BCL: logit adjustment plus the balanced contrastive term (Zhu et al. 2022).

    The first of its three views is classified, and the last two are contrasted. A second head
    maps the rows of `classifier_weight` to one prototype per class.
    """

    needs = frozenset({"views", "classifier_weight"})
    n_views = 3

    def __init__(self, class_counts: CountsLike, **options: Unpack[ContrastiveOptions]) -> None:
        super().__init__(class_counts, **options)
        self.prototype_head = self._make_projection()

    def penalty(self, logits: Tensor, y: Tensor, **needed: Tensor) -> Tensor:
        prototypes = F.normalize(apply_head(self.prototype_head, needed["classifier_weight"]))
        embeddings, labels = self.embed_views(needed["views"][-2:], y)
        return compute_bcl_loss(embeddings, labels, prototypes, self.temperature)


@register_loss("proco", tau=1.0, temperature=0.1, batch_norm=True)
class ProbabilisticContrastive(SupCon):
    """ProCo: logit adjustment plus SupCon against infinitely many samples (Du et al. 2024).

    Each class's embeddings are modelled as a von Mises-Fisher distribution, so the expected loss
    has a closed form. The first of three views is classified, and the last two are contrasted.
    A class mean is a moving average over one epoch's worth of that class's rows.
    """

    n_views = 3
    means: Tensor
    sample_counts: Tensor

    def __init__(self, class_counts: CountsLike, **options: Unpack[ContrastiveOptions]) -> None:
        super().__init__(class_counts, **options)
        check_number("n_embedded", self.n_embedded, 8)
        self.register_buffer("means", torch.zeros(self.n_classes, self.n_embedded))
        self.register_buffer("sample_counts", torch.zeros(self.n_classes))

    def _update_means(self, embeddings: Tensor, y: Tensor, view_count: int) -> None:
        batch_counts = self.tally(y, self.n_classes)
        # An overflow in float16 skips the optimizer step, and must not reach the means either.
        sums = torch.zeros_like(self.means).index_add_(0, y, embeddings.float().nan_to_num())
        sums = ranks.sum_over_ranks(sums) if self.shared else sums
        self.sample_counts.clamp_(max=view_count * self.counts).add_(batch_counts)
        deviations = sums - batch_counts[:, None] * self.means
        self.means.add_(deviations / self.sample_counts.clamp(min=1)[:, None])

    def penalty(self, logits: Tensor, y: Tensor, **needed: Tensor) -> Tensor:
        views = needed["views"][-2:]
        embeddings, labels = self.embed_views(views, y)
        if self.training:
            self._update_means(embeddings.detach(), labels, len(views))
        scores = compute_vmf_logits(embeddings, self.means.to(embeddings), self.temperature)
        return F.cross_entropy(scores + self.counts.log(), labels)
