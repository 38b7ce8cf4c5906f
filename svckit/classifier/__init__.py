"""Prediction sets from raw features, around any scikit-learn classifier."""

from svckit.classifier._set_classifier import SetClassifier

__all__ = ["SetClassifier"]
