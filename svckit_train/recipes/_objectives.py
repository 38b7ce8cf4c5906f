"""Building blocks that the objectives of several recipes share."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.func import functional_call

from svckit_train.recipes.checks import require_plain_batches
from svckit_train.samplers import EpochSampler
from svckit_train.stages import Objective
from svckit_train.training import Training


class ScheduledObjective(Objective):
    """An objective whose `progress` is a device tensor, so that a CUDA graph can follow it."""

    progress: Tensor

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self.register_buffer("progress", torch.zeros(()), persistent=False)

    def set_progress(self, progress: float) -> None:
        self.progress.fill_(progress)


class PairedSampler:
    """Append to each batch of the stage's sampler as many rows of a class-weighted sampler.

    The second half draws a class in proportion to ``count ** power``.
    """

    def __init__(self, training: Training, method: str, power: float, seed: int) -> None:
        require_plain_batches(training, method)
        self.first: EpochSampler = training.sampler
        self.second = training.make_sampler("reversed", power=power, seed=seed)
        self.class_probabilities = self.first.class_probabilities

    def set_epoch(self, epoch: int, n_epochs: int) -> None:
        self.first.set_epoch(epoch, n_epochs)
        self.second.set_epoch(epoch, n_epochs)

    def batches(self) -> list[Tensor]:
        batches, pool = self.first.batches(), torch.cat(self.second.batches())
        sizes = [len(rows) for rows in batches]
        partners = pool[torch.arange(sum(sizes)) % len(pool)].split(sizes)
        return [torch.cat(pair) for pair in zip(batches, partners, strict=True)]

    def __len__(self) -> int:
        return len(self.first)


class _Closure(nn.Module):
    def __init__(self, network: nn.Module, function: Callable[[], Tensor]) -> None:
        super().__init__()
        self.network, self.forward = network, function


def call_with_parameters(
    network: nn.Module, parameters: Mapping[str, Tensor], function: Callable[[], Tensor]
) -> Tensor:
    """Call `function` while `network` holds `parameters`, and discard changes to its buffers."""
    buffers = {name: buffer.clone() for name, buffer in network.named_buffers()}
    state = {f"network.{name}": tensor for name, tensor in {**parameters, **buffers}.items()}
    return functional_call(_Closure(network, function), state, ())
