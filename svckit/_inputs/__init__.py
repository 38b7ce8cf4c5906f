"""The input step that all estimators share: containers, classes, format and labels."""

from svckit._inputs.containers import ModelOutputs
from svckit._inputs.schema import InputSchema

__all__ = ["InputSchema", "ModelOutputs"]
