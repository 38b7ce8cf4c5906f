"""Prediction sets that are a few nodes of a class tree."""

from svckit.hierarchy._predictor import HierarchicalPredictor

__all__ = ["HierarchicalPredictor"]
