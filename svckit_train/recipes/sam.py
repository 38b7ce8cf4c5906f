"""Sharpness-aware minimization (Foret et al. 2021; Rangwani et al. 2022)."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from svckit.validation import check_number
from svckit_train._runtime.devices import fork_torch_generators
from svckit_train._runtime.ranks import gather_rows
from svckit_train.data.batches import Batch
from svckit_train.losses.pointwise import CrossEntropy, Focal
from svckit_train.recipes.registry import change_last, register_recipe
from svckit_train.stages import Objective, Stage, Update
from svckit_train.training import Training


@register_recipe("sam")
def sam(stages: list[Stage], rho: float = 0.05) -> list[Stage]:
    """Step with the gradient at the weights perturbed by `rho` along their normalized gradient."""
    check_number("rho", rho, 0)
    return change_last(stages, update=partial(SAMUpdate, rho=rho))


class SAMUpdate(Update):
    """Two passes from the same buffers and random numbers. The first pass's buffers are kept."""

    def __init__(self, training: Training, rho: float) -> None:
        super().__init__(training)
        self.rho = rho
        # A CUDA graph cannot restore the generator, so the augmentation must be the only random
        # part of the objective. The two passes then differ only in their dropout masks.
        objective = training.objective
        is_plain = type(objective) is Objective or getattr(objective, "is_optional", False)
        self.capturable = is_plain and isinstance(training.loss, CrossEntropy | Focal)

    def forward(self, training: Training, batches: Sequence[Batch]) -> Tensor:
        objective = training.objective
        if training.device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
            return self._run_passes(training, batches, fork_torch_generators(training.device))
        batches = [batch._replace(x=objective.view(batch.x)) for batch in batches]
        augment, objective.augment = objective.augment, None
        try:
            return self._run_passes(training, batches, nullcontext())
        finally:
            objective.augment = augment

    def _run_passes(
        self, training: Training, batches: Sequence[Batch], random_state: AbstractContextManager
    ) -> Tensor:
        objective, banks = training.objective, _BankSnapshot(training.loss, batches)
        buffers = [buffer for buffer in objective.buffers() if buffer not in banks.copies]
        initial_buffers = _clone_tensors(buffers)
        with random_state:
            loss = training.backward(batches)
        parameters = [each for each in objective.parameters() if each.grad is not None]
        gradients = [parameter.grad for parameter in parameters]
        with torch.no_grad():
            # Only the direction matters, so the loss scale of float16 cancels.
            factor = self.rho / (nn.utils.get_total_norm(gradients) + 1e-12)
            perturbed = torch._foreach_add(parameters, torch._foreach_mul(gradients, factor))
        objective.zero_grad()
        with _swap_data([*parameters, *buffers], [*perturbed, *initial_buffers]), banks.restore():
            training.backward(batches)
        return loss


class _BankSnapshot:
    """Copies of the rows that a step can change, in buffers that are too large to copy whole."""

    def __init__(self, loss: nn.Module, batches: Sequence[Batch]) -> None:
        banks = [getattr(loss, name) for name in getattr(loss, "per_class_buffers", ())]
        self.rows = torch.cat([batch.y for batch in batches])
        if banks and loss.shared:
            self.rows = gather_rows(self.rows)
        self.copies = {bank: bank[self.rows] for bank in banks}

    @contextmanager
    def restore(self) -> Iterator[None]:
        """Give the banks their copied rows, until the context ends."""
        current = {bank: bank[self.rows] for bank in self.copies}
        for bank, values in self.copies.items():
            bank.index_copy_(0, self.rows, values)
        try:
            yield
        finally:
            for bank, values in current.items():
                bank.index_copy_(0, self.rows, values)


def _clone_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Clone with one kernel per dtype."""
    copies = [torch.empty_like(tensor) for tensor in tensors]
    for dtype in {tensor.dtype for tensor in tensors}:
        targets, sources = ([t for t in each if t.dtype == dtype] for each in (copies, tensors))
        torch._foreach_copy_(targets, sources)
    return copies


@contextmanager
def _swap_data(tensors: Sequence[Tensor], replacements: Sequence[Tensor]) -> Iterator[None]:
    originals = [tensor.data for tensor in tensors]
    for tensor, replacement in zip(tensors, replacements, strict=True):
        tensor.data = replacement
    try:
        yield
    finally:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.data = original
