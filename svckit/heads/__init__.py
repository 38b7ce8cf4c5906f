"""Classifiers on frozen embeddings, without torch."""

from svckit.heads._classifier import EmbeddingClassifier, compute_logits
from svckit.heads._moments import ClassMoments, compute_class_moments

__all__ = ["ClassMoments", "EmbeddingClassifier", "compute_class_moments", "compute_logits"]
