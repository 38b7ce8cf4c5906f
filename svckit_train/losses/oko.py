"""Odd-k-out (OKO) losses: classify the pair of a set from the sum of its logits.

Muttenthaler et al. (2024); the in-batch forms are from Kasa et al. (2026).
"""

from typing import Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from svckit.validation import CountsLike, check_number, make_unknown_name_error
from svckit_train._registry import check_parameter
from svckit_train._runtime import ranks
from svckit_train.losses._functional import (
    apply_head,
    compute_occurrence_probability,
    make_linear_head,
)
from svckit_train.losses.base import Loss, LossOptions
from svckit_train.losses.registry import make_loss, register_loss

_ODD_ROW_SELECTIONS = ("random", "hardest")
# Up to this class count, a float32 bank takes at most 64 MiB.
_MAX_FLOAT32_BANK_CLASSES = 4096
# Replaces infinite logits in the bank, so that one overflow does not affect later steps.
_MAX_BANK_VALUE = 1e4


class OKOOptions(LossOptions, total=False):
    """The keyword parameters of :class:`OKOLoss`."""

    k: int


class SampledOptions(OKOOptions, total=False):
    """The keyword parameters of :class:`SampledOKO`."""

    share: float


class InBatchOptions(OKOOptions, total=False):
    """The keyword parameters of :class:`InBatchOKO`."""

    odd: str


class OKOLoss(Loss):
    """A loss on sets of two rows of one class and `k` rows of other classes.

    In evaluation mode it is the cross-entropy of single rows, from which the model predicts.
    Validation batches have no set layout, and their loss must not depend on random sets.
    """

    def __init__(
        self, class_counts: CountsLike, *, k: int = 1, **options: Unpack[LossOptions]
    ) -> None:
        super().__init__(class_counts, **options)
        check_number("k", k, 0)
        self.k = int(k)

    @property
    def set_size(self) -> int:
        return min(self.k, self.n_classes - 1) + 2

    def compute(
        self, logits: Tensor, y: Tensor, mask: Tensor | None = None, **needed: Tensor
    ) -> Tensor:
        if not self.training:
            return self.average(self.cross_entropy(logits, y), y, mask)
        if mask is not None:
            # Non-finite logits of ignored rows would otherwise survive a multiplication by zero.
            logits = logits.where(mask[:, None], 0.0)
        return self._compute_sets(logits, y, mask, **needed)

    def _compute_sets(
        self, logits: Tensor, y: Tensor, mask: Tensor | None, **needed: Tensor
    ) -> Tensor:
        raise NotImplementedError


@register_loss("oko_hard")
@register_loss("oko_pair", k=0)
class SampledOKO(OKOLoss):
    """OKO on the batches of the ``"oko_sets"`` sampler, with `share` sets per row and epoch.

    A set that contains an ignored row is ignored.
    """

    def __init__(
        self, class_counts: CountsLike, *, share: float = 1.0, **options: Unpack[OKOOptions]
    ) -> None:
        super().__init__(class_counts, **options)
        requirement = f"below the number of classes, {self.n_classes}"
        check_parameter(self.k < self.n_classes, "k", self.k, requirement)
        self.sampler = ("oko_sets", {"k": self.k, "share": share})
        self._is_layout_verified = False

    def target_mix(self) -> Tensor:
        return torch.ones_like(self.counts)

    def _compute_sets(
        self, logits: Tensor, y: Tensor, mask: Tensor | None, **needed: Tensor
    ) -> Tensor:
        if len(y) % self.set_size:
            raise self._make_layout_error()
        labels = y.reshape(-1, self.set_size)
        is_complete = None if mask is None else mask.reshape(labels.shape).all(1)
        # Reading labels synchronizes the device, and a wrong sampler shows in its first batch.
        if not (self._is_layout_verified or y.is_meta):
            is_unpaired = labels[:, 0] != labels[:, 1]
            if (is_unpaired if is_complete is None else is_unpaired & is_complete).any():
                raise self._make_layout_error()
            self._is_layout_verified = True
        totals = logits.unflatten(0, labels.shape).sum(1)
        values = self._compute_set_values(totals, labels, **needed)
        return self.average(values, labels[:, 0], is_complete)

    def _compute_set_values(self, totals: Tensor, labels: Tensor, **needed: Tensor) -> Tensor:
        """Return each set's loss, given its summed logits and the labels of its rows."""
        return self.cross_entropy(totals, labels[:, 0])

    def _make_layout_error(self) -> ValueError:
        return ValueError(
            f"This loss needs batches of sets of {self.set_size} rows that each begin with two "
            f"rows of one class. Load them with make_sampler('oko_sets', labels, batch_size, "
            f"k={self.k}), or use the loss 'ib_oko_mb', which takes ordinary batches."
        )


@register_loss("oko_flop_corrected")
def make_flop_corrected_loss(class_counts: CountsLike, *, k: int = 1, **options: object) -> Loss:
    """``oko_hard`` with ``share=1 / (k + 2)``: an epoch forwards as many rows as the data has."""
    return make_loss("oko_hard", class_counts, k=k, **{"share": 1 / (max(k, 0) + 2), **options})


@register_loss("oko_soft")
class SoftOKO(SampledOKO):
    """OKO whose target is the label distribution of the whole set."""

    def __init__(self, class_counts: CountsLike, **options: Unpack[SampledOptions]) -> None:
        super().__init__(class_counts, **options)
        check_parameter(self.k > 0, "k", self.k, "at least 1 (for k=0 use 'oko_pair')")

    def _compute_set_values(self, totals: Tensor, labels: Tensor, **needed: Tensor) -> Tensor:
        return -self.adjust(totals, labels[:, 0]).log_softmax(1).gather(1, labels).mean(1)


@register_loss("oko_aux")
class AuxiliaryOKO(SampledOKO):
    """``oko_hard``, plus a linear head that predicts the odd classes from the summed features.

    The head belongs to the loss, so give ``loss.parameters()`` to the optimizer. Without
    `n_features` it infers its input size from the first batch.
    """

    needs = frozenset({"features"})

    def __init__(
        self,
        class_counts: CountsLike,
        *,
        strength: float = 1.0,
        n_features: int | None = None,
        **options: Unpack[SampledOptions],
    ) -> None:
        super().__init__(class_counts, **options)
        check_parameter(self.k > 0, "k", self.k, "at least 1, or there is no odd class to predict")
        self.strength = strength
        self.head = make_linear_head(n_features, self.n_classes)

    def compute(
        self, logits: Tensor, y: Tensor, mask: Tensor | None = None, **needed: Tensor
    ) -> Tensor:
        if torch.nn.parameter.is_lazy(self.head.weight):
            # A dry run in evaluation mode must initialize the head too.
            apply_head(self.head, needed["features"])
        return super().compute(logits, y, mask, **needed)

    def _compute_set_values(self, totals: Tensor, labels: Tensor, **needed: Tensor) -> Tensor:
        features = needed["features"].unflatten(0, labels.shape).sum(1)
        log_p = apply_head(self.head, features).log_softmax(1)
        odd_losses = -log_p.gather(1, labels[:, 2:]).mean(1)
        return super()._compute_set_values(totals, labels) + self.strength * odd_losses


@register_loss("ib_oko")
class InBatchOKO(OKOLoss):
    """OKO on ordinary batches: each row is the anchor of one set from its batch.

    An anchor takes a random other row of its class, and `k` rows of distinct other classes, or as
    many as the batch has. An anchor without a partner, or without any odd row, is skipped.
    ``odd="hardest"`` takes the odd rows whose centered logits have the largest cosine to its own.
    """

    has_second_derivative = False
    largest_batch: Tensor

    def __init__(
        self, class_counts: CountsLike, *, odd: str = "random", **options: Unpack[OKOOptions]
    ) -> None:
        super().__init__(class_counts, **options)
        if odd not in _ODD_ROW_SELECTIONS:
            raise make_unknown_name_error("odd-row selection", odd, _ODD_ROW_SELECTIONS)
        self.odd = odd
        self.register_buffer("largest_batch", torch.tensor(0))

    def target_mix(self) -> Tensor:
        # A row is a target only if its batch holds a partner, which is unlikely for rare classes.
        partner_prior = self.prior * (1 - 1 / self.counts).clamp(min=0.5)
        draw_count = (self.largest_batch - 1).clamp(min=1)
        return self.counts * compute_occurrence_probability(partner_prior, draw_count)

    def _complete_pairs(self, totals: Tensor, y: Tensor, has_partner: Tensor) -> Tensor:
        """Add substitutes for missing partners to `totals`, and return which sets have a pair."""
        return has_partner

    def _update_state(self, logits: Tensor, y: Tensor, mask: Tensor | None) -> None:
        self.largest_batch.clamp_(min=len(y) if mask is None else mask.sum())

    def _compute_sets(
        self, logits: Tensor, y: Tensor, mask: Tensor | None, **needed: Tensor
    ) -> Tensor:
        pool, pool_y, pool_mask, anchors = logits, y, mask, slice(0, len(y))
        if is_shared := self.shared:
            pool, pool_y, anchors = (
                *map(ranks.gather_rows, (logits, y)),
                ranks.get_local_slice(len(y)),
            )
            pool_mask = None if mask is None else ranks.gather_rows(mask.long()).bool()
        members, exists = self._select_sets(pool.detach(), pool_y, pool_mask, anchors)
        # One fused gather and sum: indexing would copy the logits k + 2 times.
        totals = F.embedding_bag(members, pool, mode="sum", per_sample_weights=exists.to(pool))
        is_valid = self._complete_pairs(totals, y, exists[:, 1]) & exists[:, 0]
        if self.k:
            is_valid = is_valid & exists[:, 2:].any(1)
        self._update_state(pool.detach(), pool_y, pool_mask)
        return self.average(self.cross_entropy(totals, y), y, is_valid, shared=is_shared)

    def _select_sets(
        self, pool: Tensor, y: Tensor, mask: Tensor | None, anchors: slice
    ) -> tuple[Tensor, Tensor]:
        """Return the row indices (anchor, partner, odd rows) of each set, and which of them exist.

        Each selection is the eligible row with the largest key; -inf marks an ineligible row.
        """
        same_class = y[:, None] == y
        anchor_indices = torch.arange(anchors.start, anchors.stop, device=y.device)
        keys = torch.rand(len(anchor_indices), len(y), device=y.device)
        if mask is not None:
            # Consume the random numbers as if the ignored rows were absent.
            rows, columns = ((each.cumsum(0) - 1).clamp(min=0) for each in (mask[anchors], mask))
            keys = keys.take(rows[:, None] * mask.sum() + columns).where(mask, -torch.inf)
        partner_keys = keys.where(same_class[anchors], -torch.inf)
        partner_keys.diagonal(anchors.start).fill_(-torch.inf)
        partner_key, partner_indices = partner_keys.max(1)
        members = [anchor_indices, partner_indices]
        member_keys = [keys.diagonal(anchors.start), partner_key]
        if self.odd == "hardest":
            directions = F.normalize(pool - pool.mean(1, keepdim=True))
            keys = (directions[anchors] @ directions.T).where(keys != -torch.inf, -torch.inf)
        for slot in range(self.set_size - 2):
            is_excluded = same_class.index_select(0, members[-1]) if slot else same_class[anchors]
            keys = torch.where(is_excluded, -torch.inf, keys)
            key, indices = keys.max(1)
            members.append(indices)
            member_keys.append(key)
        return torch.stack(members, 1), torch.stack(member_keys, 1) != -torch.inf


@register_loss("ib_oko_mb")
class MemoryBankOKO(InBatchOKO):
    """``ib_oko`` in which an anchor without a partner uses the latest logits of its class.

    The (K, K) buffer `bank` holds them, and a step accesses only the rows of its labels. It is
    float32 up to 4,096 classes and float16 beyond, unless `bank_dtype` is given.
    """

    per_class_buffers = ("bank",)
    bank: Tensor
    seen: Tensor

    def __init__(
        self,
        class_counts: CountsLike,
        *,
        bank_dtype: torch.dtype | str | None = None,
        **options: Unpack[InBatchOptions],
    ) -> None:
        super().__init__(class_counts, **options)
        default = "float32" if self.n_classes <= _MAX_FLOAT32_BANK_CLASSES else "float16"
        dtype = getattr(torch, str(bank_dtype or default).removeprefix("torch."), None)
        is_float = getattr(dtype, "is_floating_point", False)
        check_parameter(is_float, "bank_dtype", bank_dtype, "a float type such as 'float16'")
        self.register_buffer("bank", torch.zeros(self.n_classes, self.n_classes, dtype=dtype))
        self.register_buffer("seen", torch.zeros(self.n_classes, dtype=torch.bool))

    def target_mix(self) -> Tensor:
        return self.counts

    def _complete_pairs(self, totals: Tensor, y: Tensor, has_partner: Tensor) -> Tensor:
        uses_bank = self.seen[y] & ~has_partner
        totals.addcmul_(self.bank.index_select(0, y).to(totals), uses_bank[:, None].to(totals))
        return has_partner | uses_bank

    def _update_state(self, logits: Tensor, y: Tensor, mask: Tensor | None) -> None:
        # All rows of a class write the same values, so the order of the writes is irrelevant.
        same_class = y[:, None] == y if mask is None else (y[:, None] == y) & mask
        last_indices = (same_class * torch.arange(len(y), device=y.device)).amax(1)
        latest = logits.to(self.bank.dtype).index_select(0, last_indices)
        latest.nan_to_num_(0.0, _MAX_BANK_VALUE, -_MAX_BANK_VALUE)
        # Ignored rows have the label 0, whose entry must survive if no other row has that label.
        is_present, first_entry = same_class.any(1), self.bank[0].clone()
        self.bank.index_copy_(0, y, latest)
        if mask is not None:
            self.bank[0] = self.bank[0].where(is_present.all(), first_entry)
        self.seen.index_copy_(0, y, self.seen[y] | is_present)
