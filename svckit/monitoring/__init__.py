"""Detect drift and lost coverage in a stream of logits."""

from svckit.monitoring._monitor import DriftMonitor

__all__ = ["DriftMonitor"]
