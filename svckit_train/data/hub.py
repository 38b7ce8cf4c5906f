"""Access to Hugging Face models by name or directory. Remote code never runs."""

import importlib
import json
import os
from pathlib import Path
from types import ModuleType
from typing import Any


def import_optional(module_name: str) -> ModuleType:
    """Import a module of the `pretrained` extra, or raise an error that names the extra."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise ImportError(
            f"This model needs {module_name}, which is in svckit's `pretrained` extra ({error}). "
            'In a clone of svckit, run: pip install ".[pretrained]"'
        ) from error


def load(class_name: str, name: str | os.PathLike, **options: object) -> Any:
    """Return ``transformers.<class_name>.from_pretrained(name)``, with remote code disabled."""
    loader = getattr(import_optional("transformers"), class_name)
    try:
        return loader.from_pretrained(str(name), trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        if "auto_map" in (read_json(name, "config.json") or {}):
            raise ValueError(
                f"The model {str(name)!r} needs code from its repository, which svckit does not "
                "run. If you trust that code, load the model yourself and pass it to train()."
            ) from error
        raise OSError(
            f"Cannot load the model {str(name)!r}: {' '.join(str(error).split())}"
        ) from error


def find_file(name: str | os.PathLike, file_name: str) -> Path | None:
    """Return the local path of a model's file, downloaded if necessary; None if it has none."""
    if Path(name).is_dir():
        return path if (path := Path(name, file_name)).is_file() else None
    huggingface_hub = import_optional("huggingface_hub")
    try:
        cached = huggingface_hub.try_to_load_from_cache(str(name), file_name)
        if cached is None:
            cached = huggingface_hub.hf_hub_download(str(name), file_name)
    except (OSError, ValueError, huggingface_hub.errors.EntryNotFoundError):  # fmt: skip
        return None
    return Path(cached) if isinstance(cached, str) else None


def read_json(name: str | os.PathLike, file_name: str) -> Any:
    """Return the content of a model's JSON file, or None if it has no such file."""
    path = find_file(name, file_name)
    return None if path is None else json.loads(path.read_bytes())
