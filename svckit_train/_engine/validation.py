"""Per-epoch accuracy and set metrics on the validation rows."""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_softmax
from torch import nn

from svckit import evaluate
from svckit.calibration import conformal_quantile
from svckit_train._inference import predict_batches
from svckit_train._runtime import devices
from svckit_train._runtime.ranks import get_world_size
from svckit_train.data.datasets import MapDataset, take

_SET_METRICS = ("coverage", "macro_coverage", "mean_size", "macro_size")
# Half of these rows calibrate, and 90% coverage needs at least 9.
_MIN_ROWS_FOR_SETS = 20


def compute_validation_metrics(
    model: nn.Module,
    data: MapDataset,
    batch_size: int,
    class_names: Sequence[str] | None,
    workers: int,
) -> dict[str, float]:
    """Return accuracies, and metrics of 90% LAC sets calibrated and evaluated on random halves."""
    local_rows = np.array_split(np.arange(len(data)), get_world_size())[devices.get_rank()]
    shard = data if len(local_rows) == len(data) else take(data, local_rows)
    batches = predict_batches(model, shard, batch_size, class_names=class_names, workers=workers)
    outputs = [(z.cpu().numpy(), y.numpy()) for z, y, _ in batches] if len(local_rows) else []
    outputs = [pair for rank_outputs in devices.gather_objects(outputs) for pair in rank_outputs]
    logits, labels = map(np.concatenate, zip(*outputs, strict=True))
    if not np.isfinite(logits.max(1)).all():
        raise FloatingPointError("The validation logits are not finite")

    is_correct, counts = logits.argmax(1) == labels, np.bincount(labels)
    recalls = np.bincount(labels, is_correct)[counts > 0] / counts[counts > 0]
    metrics = {"accuracy": is_correct.mean(), "balanced_accuracy": recalls.mean()}
    if len(labels) >= _MIN_ROWS_FOR_SETS:
        calibration, test = np.array_split(np.random.default_rng(0).permutation(len(labels)), 2)
        # Not `SetPredictor`: its input checks may reject a model that has not yet converged.
        scores = -log_softmax(logits, axis=1)
        threshold = conformal_quantile(scores[calibration, labels[calibration]], alpha=0.1)
        report = evaluate(scores[test] <= threshold, labels[test])
        metrics |= {name: getattr(report, name) for name in _SET_METRICS}
    return {name: float(value) for name, value in metrics.items()}
