"""From a model's logits to calibrated prediction sets."""

from svckit.predictor._set_predictor import SetPredictor

__all__ = ["SetPredictor"]
