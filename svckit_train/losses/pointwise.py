"""Reweighting and margin losses with one value per row. docs/recipes.md has the references."""

import math
from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from svckit.validation import CountsLike, check_number, make_unknown_name_error
from svckit_train.losses._functional import gather_label_values, mask_label_values
from svckit_train.losses.base import Loss, LossOptions, PointwiseLoss
from svckit_train.losses.registry import make_loss, register_loss


class BinaryOptions(LossOptions, total=False):
    """The keyword parameters of :class:`BinaryLoss`."""

    form: str
    bias: float | None


def compute_error_log_odds(logits: Tensor, margins: Tensor | None) -> Tensor:
    """Return ``log((1 - p) / p)`` of the softmax for each class, plus its margin."""
    log_p, top = logits.log_softmax(1), logits.argmax(1)
    # log1p(-p) is inaccurate only for the largest p, whose complement is summed directly.
    complement = (-mask_label_values(log_p, top).exp()).log1p()
    complement = complement.scatter(
        1, top[:, None], mask_label_values(log_p, top).logsumexp(1, True)
    )
    return complement - log_p if margins is None else complement - log_p + margins


@register_loss("cross_entropy")
@register_loss("label_smoothing", smoothing=0.1)
@register_loss("inverse_frequency", weights="inverse_frequency")
@register_loss("inverse_sqrt_frequency", weights="inverse_sqrt_frequency")
@register_loss("effective_number", weights="effective_number")
@register_loss("balanced_softmax", tau=1.0)
@register_loss("logit_adjusted", tau=1.0)
@register_loss("online_prior", tau=1.0, count_decay=0.999)
@register_loss("ldam", margin=0.5, scale=30.0)
@register_loss("am_softmax", margin=0.35, margin_power=0.0, scale=30.0)
class CrossEntropy(PointwiseLoss):
    """Softmax cross-entropy; the fraction `smoothing` of the target is uniform over the classes."""

    def __init__(
        self, class_counts: CountsLike, *, smoothing: float = 0.0, **options: Unpack[LossOptions]
    ) -> None:
        super().__init__(class_counts, **options)
        check_number("smoothing", smoothing, 0, 1)
        self.smoothing = smoothing

    def row_values(self, logits: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(logits, y, reduction="none", label_smoothing=self.smoothing)

    def class_values(self, logits: Tensor, margins: Tensor | None) -> Tensor:
        if margins is None:
            values = -logits.log_softmax(1)
        else:
            values = F.softplus(compute_error_log_odds(logits, margins))
        if not self.smoothing:
            return values
        shift = 0.0 if margins is None else margins * (1 - 1 / self.n_classes)
        return values + self.smoothing * (logits - logits.mean(1, keepdim=True) - shift)


@register_loss("cdt", gamma=0.2)
@register_loss("vs", gamma=0.3, tau=1.0)
def make_class_temperature_loss(
    class_counts: CountsLike, *, gamma: float, **options: object
) -> Loss:
    """Divide the logits by ``(n.max() / n) ** gamma`` (Ye et al. 2020; Kini et al. 2021)."""
    return make_loss("cross_entropy", class_counts, **{"temperature_power": gamma, **options})


class BinaryLoss(PointwiseLoss):
    """A loss built from binary cross-entropies: one per row, or K with ``form="sigmoid"``.

    The sigmoid form adds `bias`, by default ``-log(K - 1)``, to all logits. That is the published
    initial value of the classifier's bias. Here it is exempt from weight decay, and it does not
    change the softmax.
    """

    def __init__(
        self,
        class_counts: CountsLike,
        *,
        form: str = "softmax",
        bias: float | None = None,
        **options: Unpack[LossOptions],
    ) -> None:
        super().__init__(class_counts, **options)
        if form not in ("softmax", "sigmoid"):
            raise make_unknown_name_error("form", form, ("softmax", "sigmoid"))
        self.is_sigmoid = form == "sigmoid"
        self.bias = -math.log(max(self.n_classes - 1, 1)) if bias is None else bias

    def compute_sigmoid_log_odds(self, logits: Tensor, y: Tensor) -> Tensor:
        """Return the (N, K) log odds of an error in each one-vs-rest decision."""
        label_logits = gather_label_values(logits, y)[:, None]
        return (logits + self.bias).scatter_(1, y[:, None], -label_logits - self.bias)

    def compute_binary_losses(self, logits: Tensor, y: Tensor) -> Tensor:
        """Return the cross-entropy of each decision, of shape (N, K) or (N, 1)."""
        if self.is_sigmoid:
            return F.softplus(self.compute_sigmoid_log_odds(logits, y))
        return F.cross_entropy(logits, y, reduction="none")[:, None]


@register_loss("focal")
@register_loss("class_balanced_focal", weights="effective_number")
class Focal(BinaryLoss):
    """Cross-entropy times ``(1 - p) ** gamma`` (Lin et al. 2017; Cui et al. 2019)."""

    def __init__(
        self, class_counts: CountsLike, *, gamma: float = 2.0, **options: Unpack[BinaryOptions]
    ) -> None:
        super().__init__(class_counts, **options)
        check_number("gamma", gamma, 0)
        self.gamma = gamma

    def _modulate(self, losses: Tensor) -> Tensor:
        # The lower bound avoids the infinite slope that a power below 1 has at p = 1.
        return (-torch.expm1(-losses)).clamp(min=1e-20) ** self.gamma * losses

    def row_values(self, logits: Tensor, y: Tensor) -> Tensor:
        return self._modulate(self.compute_binary_losses(logits, y)).sum(1)

    def class_values(self, logits: Tensor, margins: Tensor | None) -> Tensor:
        if not self.is_sigmoid:
            return self._modulate(F.softplus(compute_error_log_odds(logits, margins)))
        logits = logits + self.bias
        negatives = self._modulate(F.softplus(logits))
        positives = self._modulate(F.softplus(-logits if margins is None else margins - logits))
        return negatives.sum(1, keepdim=True) - negatives + positives


@register_loss("ghm", form="sigmoid")
class GradientHarmonizing(BinaryLoss):
    """Give each of `bins` intervals of gradient magnitude the same total weight (Li et al. 2019).

    With `momentum`, a bin's count is a moving average that starts at its first nonzero count.
    """

    keeps_prior = False
    histogram: Tensor

    def __init__(
        self,
        class_counts: CountsLike,
        *,
        bins: int = 30,
        momentum: float = 0.75,
        **options: Unpack[BinaryOptions],
    ) -> None:
        super().__init__(class_counts, **options)
        check_number("bins", bins, 1)
        check_number("momentum", momentum, 0, 1, closed="left")
        self.bins, self.momentum = bins, momentum
        self.register_buffer("histogram", torch.zeros(bins))

    def _compute_rows(self, logits: Tensor, y: Tensor, mask: Tensor | None) -> Tensor:
        losses = self.compute_binary_losses(self.adjust(logits, y), y)
        magnitudes = losses.detach().neg().expm1_().mul_(-self.bins)
        bin_indices = magnitudes.long().clamp_(0, self.bins - 1)
        counts = self.tally(bin_indices, self.bins, None if mask is None else mask[:, None])
        is_occupied, row_count = counts > 0, counts.sum() / losses.shape[1]
        if self.momentum:
            average = self.histogram.where(self.histogram > 0, counts)
            if self.training:
                average = average.lerp(counts, 1 - self.momentum).where(is_occupied, average)
                self.histogram.copy_(average)
            counts = average
        weights = (row_count / (counts * is_occupied.sum())).where(is_occupied, 0.0)
        return (losses * weights.expand(len(y), -1).gather(1, bin_indices)).sum(1)


@register_loss("softmax_equalization")
@register_loss("equalization", form="sigmoid")
class Equalization(BinaryLoss):
    """Drop each rare class from a row's negatives with probability `gamma` (Tan et al. 2020).

    A class is rare if its prior is below `threshold`, by default a quarter of the mean prior.
    """

    keeps_prior = False

    def __init__(
        self,
        class_counts: CountsLike,
        *,
        gamma: float = 0.9,
        threshold: float | None = None,
        **options: Unpack[BinaryOptions],
    ) -> None:
        super().__init__(class_counts, **options)
        check_number("gamma", gamma, 0, 1)
        self.gamma = gamma
        self.threshold = 0.25 / self.n_classes if threshold is None else threshold

    def row_values(self, logits: Tensor, y: Tensor) -> Tensor:
        is_dropped = torch.rand_like(logits) < self.gamma * (self.prior < self.threshold)
        is_dropped.scatter_(1, y[:, None], False)
        logits = logits.masked_fill(is_dropped, torch.finfo(logits.dtype).min)
        return self.compute_binary_losses(logits, y).sum(1)


@register_loss("seesaw", count_decay=1.0)
class Seesaw(PointwiseLoss):
    """Down-weight rarer negatives (power `p`) unless they outscore the label (power `q`).

    Wang et al. (2021). It counts the labels that it sees; ``count_decay=None`` uses `class_counts`.
    """

    keeps_prior = False

    def __init__(
        self,
        class_counts: CountsLike,
        *,
        p: float = 0.8,
        q: float = 2.0,
        **options: Unpack[LossOptions],
    ) -> None:
        super().__init__(class_counts, **options)
        self.p, self.q = p, q

    def row_values(self, logits: Tensor, y: Tensor) -> Tensor:
        counts = self.counts if self.count_decay is None else self.running_counts.clamp(min=1)
        log_counts, log_p = self.p * counts.log(), logits.detach().log_softmax(1)
        mitigation = (log_counts - log_counts[y, None]).clamp_(max=0)
        label_log_p = gather_label_values(log_p, y).clamp(min=math.log(0.01))
        compensation = log_p.sub_(label_log_p[:, None]).clamp_(min=0).mul_(self.q)
        return super().row_values(compensation.add_(mitigation).add_(logits), y)


@register_loss("cost_sensitive_hinge", weights="inverse_frequency")
class Hinge(PointwiseLoss):
    """The multiclass hinge loss, with class weights as costs (Veropoulos et al. 1999)."""

    keeps_prior = False

    def row_values(self, logits: Tensor, y: Tensor) -> Tensor:
        top_values, top_indices = logits.topk(2)
        negatives = torch.where(top_indices[:, 0] == y, top_values[:, 1], top_values[:, 0])
        return F.relu(1 + negatives - gather_label_values(logits, y))

    def class_values(self, logits: Tensor, margins: Tensor | None) -> Tensor:
        top_values, top_indices = logits.topk(2)
        negatives = (
            top_values[:, :1].expand_as(logits).scatter(1, top_indices[:, :1], top_values[:, 1:])
        )
        return F.relu(1 + negatives - (logits if margins is None else logits - margins))
