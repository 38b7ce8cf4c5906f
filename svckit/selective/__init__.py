"""Answer with one label or abstain, at a guaranteed precision."""

from svckit.selective._predictor import SelectivePredictor, SelectiveReport

__all__ = ["SelectivePredictor", "SelectiveReport"]
