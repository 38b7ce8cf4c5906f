"""The run directory: settings, checkpoints, log and final weights, each written atomically."""

import json
import os
import pickle
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch.utils.serialization import config as serialization_config

from svckit.files import atomic_write
from svckit_train._runs.migrations import FORMAT_VERSION, migrate_v1_settings
from svckit_train._runtime.devices import run_on_rank_zero

SETTINGS_FILE, LOG_FILE, WEIGHTS_FILE = "svckit-run.json", "log.jsonl", "weights.pt"
DESCRIPTION_FILE, TENSORS_FILE, ENCODER_DIRECTORY = "model.json", "model.safetensors", "encoder"
_CHECKPOINT = "checkpoint-{}.pt"
_RESULT_PATTERNS = (
    _CHECKPOINT.format("*"),
    LOG_FILE,
    WEIGHTS_FILE,
    DESCRIPTION_FILE,
    TENSORS_FILE,
    ENCODER_DIRECTORY,
)
_READ_ERRORS = (
    *(EOFError, LookupError, OSError, RuntimeError, ValueError),
    *(pickle.UnpicklingError, zipfile.BadZipFile, zlib.error),
)


@dataclass(frozen=True)
class StoredRun:
    """The content of a settings file. `settings` has the current format, whatever `version` is."""

    version: int
    settings: dict[str, Any]


class RunDirectory:
    """The files of one run. Every rank calls each method, and only rank 0 accesses the files."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path)

    def find_stored_run(self) -> StoredRun | None:
        """Return the settings of the run in the directory, if that run has stored any result."""
        return run_on_rank_zero(self._find_stored_run)

    def _find_stored_run(self) -> StoredRun | None:
        is_resumable = self._find_result() and (self.path / SETTINGS_FILE).is_file()
        return _read_stored_run(self.path) if is_resumable else None

    def _find_result(self) -> Path | None:
        return next((file for name in _RESULT_PATTERNS for file in self.path.glob(name)), None)

    @contextmanager
    def lock(self, settings: Mapping[str, object], resume: bool) -> Iterator[None]:
        """Lock the directory. It must hold no run or, with `resume`, one with equal `settings`."""
        with ExitStack() as stack:

            def acquire() -> None:
                if self.path.exists() and not self.path.is_dir():
                    raise FileExistsError(f"out must be a directory; got the file {self.path}.")
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    # The operating system releases the lock when the process is killed.
                    stack.enter_context(FileLock(self.path / ".svckit-run.lock", timeout=0))
                except Timeout:
                    raise FileExistsError(
                        f"Another process is training in {self.path}. Change `out`."
                    ) from None
                self._initialize(settings, resume)

            run_on_rank_zero(acquire)
            yield

    def _initialize(self, settings: Mapping[str, object], resume: bool) -> None:
        if not (result := self._find_result()):
            content = {"version": FORMAT_VERSION, "settings": settings}
            self._write_text(SETTINGS_FILE, json.dumps(content, indent=2) + "\n")
        elif resume and (stored_run := self._find_stored_run()):
            self._check_settings(stored_run, settings)
        elif not (self.path / SETTINGS_FILE).is_file():
            raise FileExistsError(f"The run would overwrite {result}. Change `out`.")
        else:
            raise FileExistsError(
                f"{self.path} already holds a run. Change `out` or, to continue that run, pass "
                "resume=True (--resume)."
            )
        for pattern in _RESULT_PATTERNS:
            for temporary_file in self.path.glob(f".{'[0-9a-f]' * 8}.{pattern}"):
                if temporary_file.is_file():
                    temporary_file.unlink()

    def _check_settings(self, stored_run: StoredRun, current: Mapping[str, object]) -> None:
        stored = stored_run.settings
        if stored_run.version == 1:  # It has fewer settings.
            current = {name: value for name, value in current.items() if name in stored}
        if missing := sorted(current.keys() - stored.keys()):
            raise ValueError(
                f"{self.path / SETTINGS_FILE} lacks {missing}. Restore it from a backup."
            )
        if differences := [
            f"{name} was {stored[name]} and is now {value}"
            for name, value in current.items()
            if stored[name] != value
        ]:
            raise FileExistsError(
                f"{self.path} holds another run: {'; '.join(differences)}. Restore the stored "
                "settings to resume it, or change `out`."
            )

    def load_checkpoint(self, stage_number: int) -> dict[str, Any] | None:
        """Return the checkpoint of a stage, numbered from 1, or None if it has none."""
        path = self.path / _CHECKPOINT.format(stage_number)
        checkpoint = run_on_rank_zero(lambda: load_tensors(path) if path.exists() else None)
        if checkpoint is not None:
            _get_version(checkpoint, path)
        return checkpoint

    def save_checkpoint(self, stage_number: int, state: Mapping[str, object]) -> None:
        self.save_tensors(_CHECKPOINT.format(stage_number), {"version": FORMAT_VERSION, **state})

    def save_tensors(self, name: str, content: Mapping[str, object]) -> None:
        def save() -> None:
            with (
                serialization_config.patch({"save.compute_crc32": True}),  # type: ignore[attr-defined]
                atomic_write(self.path / name) as temporary_path,
                temporary_path.open("wb") as file,
            ):
                torch.save(content, file)

        run_on_rank_zero(save)

    def save_log(self, history: Sequence[Mapping[str, object]]) -> None:
        """Rewrite the whole log, so that a resumed run neither repeats nor omits a line."""
        text = "".join(f"{json.dumps(record)}\n" for record in history)
        run_on_rank_zero(lambda: self._write_text(LOG_FILE, text))

    def _write_text(self, name: str, text: str) -> None:
        with atomic_write(self.path / name) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")


def read_settings(directory: Path) -> dict[str, Any]:
    """Return the settings of the run in `directory`, in the current format."""
    return _read_stored_run(directory).settings


def _read_stored_run(directory: Path) -> StoredRun:
    path = directory / SETTINGS_FILE
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is corrupt ({error}). Restore it from a backup.") from error
    version = _get_version(content, path)
    try:
        settings = content["settings"]
        return StoredRun(version, migrate_v1_settings(settings) if version == 1 else dict(settings))
    except (KeyError, TypeError) as error:  # fmt: skip
        raise ValueError(f"{path} is corrupt ({error!r}). Restore it from a backup.") from error


def load_tensors(path: Path) -> dict[str, Any]:
    """Read a checkpoint or weights file, after verifying its checksums. No code is loaded."""
    with path.open("rb") as file:
        try:
            # `torch.load` does not verify the CRC-32 of the archive's members.
            with zipfile.ZipFile(file) as archive:
                if member := archive.testzip():
                    raise zipfile.BadZipFile(f"CRC mismatch in {member}")
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except _READ_ERRORS as error:
            raise ValueError(
                f"{path} is corrupt, or holds objects other than tensors and plain values. Restore "
                "it from a backup, or train again in another directory."
            ) from error


def _get_version(content: object, path: Path) -> int:
    version = content.get("version") if isinstance(content, dict) else None
    if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"{path} has the format version {version!r}, and this svckit reads versions 1 to "
            f"{FORMAT_VERSION}. If a later svckit wrote it, upgrade svckit."
        )
    return version
