"""Read run directories of earlier format versions.

Version 1 stored the `repr` of each setting, and a hash of the model's `repr`. That hash depends on
class names, so it is dropped: strict loading of the checkpoint verifies the model instead.
"""

import ast
import re
from typing import Any

FORMAT_VERSION = 2

#: The recipe text that reproduces a version 1 recipe whose name has a new meaning.
V1_RECIPE_NAMES: dict[str, str] = {}
#: The options that reproduce a version 1 recipe whose defaults have changed.
V1_RECIPE_OPTIONS: dict[str, dict[str, Any]] = {
    "balanced_contrastive": {"batch_norm": False},
    "crt": {"optimizer": "adamw", "lr": 0.02},
    "default": {"adaptive": False},
    "from_run": {"transfer": True},
    "lws": {"optimizer": "adamw", "lr": 0.02},
    "unequal_training": {"hard_classes": False},
}

_V1_AUGMENTS = {f"<function {name}>": name for name in ("crop", "crop_flip", "strong")}


def migrate_v1_settings(settings: dict[str, str]) -> dict[str, Any]:
    """Convert version 1 settings to the JSON values of version 2."""
    migrated = {name: _parse_repr(text) for name, text in settings.items() if name != "model"}
    migrated["recipe"] = settings["recipe"]
    migrated["precision"] = settings["precision"].removeprefix("torch.")
    migrated["augment"] = _V1_AUGMENTS.get(settings["augment"], migrated["augment"])
    return migrated


def _parse_repr(text: str) -> object:
    try:
        return ast.literal_eval(re.sub(r"^np\.\w+\((.*)\)$", r"\1", text))
    except (SyntaxError, ValueError):  # fmt: skip
        return text
