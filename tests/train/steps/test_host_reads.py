"""No operation in a step reads a tensor's value, which on a GPU would wait for the device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from svckit_train import make_model, make_recipe, train
from svckit_train.augment import AUGMENTS
from tests.train.steps.emulation import is_host_read


class HostReadCounter(TorchDispatchMode):
    """Count the operations that read a tensor's values."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += is_host_read(operation, args)
        return operation(*args, **kwargs or {})


def count_reads(recipe, step_count, **options):
    data = torch.rand(48, 3, 16, 16), torch.arange(48) % 4
    model = make_model("small_cnn", 4, width=2)
    with HostReadCounter() as counter:
        train(model, data, make_recipe(recipe), epochs=1, batch_size=48 // step_count, **options)
    return counter.count


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("cross_entropy", {"optimizer": "layerwise", "augment": "autoaugment", "clip": 1}),
        ("ib_oko_mb", {"optimizer": "sgd", "augment": "crop_flip", "precision": "bfloat16"}),
    ],
)
def test_host_reads_do_not_grow_with_the_step_count(recipe, options):
    assert count_reads(recipe, 6, **options) == count_reads(recipe, 2, **options) > 0


@pytest.mark.parametrize("name", AUGMENTS)
def test_augmentation_reads_nothing(name):
    with HostReadCounter() as counter:
        AUGMENTS[name](torch.rand(4, 3, 16, 16))
    assert counter.count == 0
