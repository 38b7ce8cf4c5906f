"""Conversion of TorchCP's score objects."""

__lazy_modules__ = ["torch"]

import threading
from typing import Any

import numpy as np
import torch

from svckit._blocks.rows import Rows
from svckit._utils.arrays import to_numpy, to_same_device
from svckit.scores._base import Score
from svckit.scores._geometric import Entmax
from svckit.scores._probability import LAC, Margin
from svckit.scores._ranked import APS, RAPS, SAPS, TopK

_GENERATOR_LOCK = threading.Lock()


def is_torchcp_score(value: object) -> bool:
    return any(base.__module__.startswith("torchcp.") for base in type(value).__mro__)


def from_torchcp(score: Any) -> Score:
    """Return the built-in equivalent, which is faster and can be saved, or else a wrapper."""
    is_unmodified = type(score).__module__.startswith("torchcp.")
    if is_unmodified and getattr(score, "score_type", "softmax") == "softmax":
        match type(score).__name__, vars(score):
            case "LAC", _:
                return LAC()
            case "APS", _:
                return APS()
            case "TOPK", _:
                return TopK()
            case "Margin", _:
                return Margin()
            case "RAPS", {"_RAPS__penalty": penalty, "_RAPS__kreg": k_reg}:
                return RAPS(penalty, k_reg)
            case "SAPS", {"_SAPS__weight": weight}:
                return SAPS(weight)
            case "EntmaxScore", {"gamma": gamma} if gamma > 1:
                return Entmax(gamma)
    return TorchCPScore(score)


class TorchCPScore(Score):
    """Wraps any TorchCP score. Only its all-label form is called, so fit and predict agree."""

    def __init__(self, score: Any) -> None:
        self.score = score

    @property
    def takes_raw_input(self) -> bool:  # type: ignore[override]
        return getattr(self.score, "score_type", None) not in ("softmax", "log_softmax")

    def count_classes(self, n_columns: int) -> int:
        return getattr(self.score, "num_classes", n_columns)

    def all_labels(self, rows: Rows) -> Any:
        logits = torch.asarray(rows.logits, dtype=torch.float32, copy=True).contiguous()
        # TorchCP draws from torch's global generator, so it is seeded per row and then restored.
        devices = [logits.device] if logits.is_cuda else []
        with _GENERATOR_LOCK, torch.random.fork_rng(devices), torch.no_grad():
            generator = torch.default_generator
            if logits.is_cuda:
                generator = torch.cuda.default_generators[logits.device.index]
            if not getattr(self.score, "randomized", False):
                scores = self.score(logits)
            else:
                row_scores = []
                for row, u in zip(logits, to_numpy(rows.u)[:, 0], strict=True):
                    generator.manual_seed(int(u * 4096))
                    row_scores.append(self.score(row[None]))
                scores = torch.cat(row_scores)
        return to_numpy(scores) if rows.xp is np else to_same_device(scores, rows.logits)
