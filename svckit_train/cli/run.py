"""`svckit-train DATA`: train, export the held-out logits, calibrate and report."""

import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

import svckit
from svckit.validation import check_count
from svckit_train._api import Run, train
from svckit_train._engine.epoch_loop import Record
from svckit_train._inference import (
    EMBEDDING_CACHE,
    compute_features,
    get_device,
    get_linear_parameters,
)
from svckit_train._runs.directory import SETTINGS_FILE, RunDirectory
from svckit_train._runtime import devices
from svckit_train.augment import make_augment
from svckit_train.cli.splits import read_splits
from svckit_train.data import ArrayDataset, hub, labels_of, prepare_dataset
from svckit_train.data.batches import load_first_batch
from svckit_train.data.datasets import MapDataset, as_columns, get_class_names
from svckit_train.heads import ClassifierNotFoundError, find_classifier
from svckit_train.models import MODELS, make_model
from svckit_train.models.backbones import TextClassifier, is_hugging_face_name
from svckit_train.recipes import Recipe, make_recipe
from svckit_train.recipes.pretrained import PRETRAINED_RECIPES, resolve_recipe

PREDICTOR = "predictor.npz"
_TRAIN_OPTIONS = (
    *("epochs", "batch_size", "seed", "resume", "device", "precision", "workers", "optimizer"),
    *("lr", "weight_decay", "schedule", "warmup", "accumulate", "clip"),
)


def train_and_report(args: Namespace) -> None:
    """Train, write the held-out logits and the predictor, and print the report on the test rows."""
    recipe, augment = make_recipe(args.recipe), None if args.augment == "none" else args.augment
    # Misspelled names fail here, before the data is read.
    recipe.stages()
    make_augment(None if augment == "auto" else augment)
    check_count("--seed", args.seed, 0)
    slug = re.sub(r"[^\w.+]+", "-", str(recipe).replace(" ", "")).strip("-")
    out = args.out or Path("runs") / slug
    results = [name for name in ("cal.npz", "test.npz", PREDICTOR) if (out / name).exists()]
    if results and not (out / SETTINGS_FILE).exists():
        raise FileExistsError(f"{out} already contains {results[0]}. Choose another --out.")
    devices.join_processes(devices.choose_device(args.device))

    def log_progress(line: str) -> None:
        if devices.get_rank() == 0 and not args.quiet:
            tqdm.write(line, file=sys.stderr)

    # A version 1 run must keep its split, which did not group identical rows.
    stored_run = RunDirectory(out).find_stored_run() if args.resume else None
    is_version_1 = stored_run is not None and stored_run.version == 1
    splits = read_splits(args, log_progress, groups_duplicates=not is_version_1)
    parts = {name: part for name, part in splits._asdict().items() if part is not None}
    model = _build_model(args, recipe, list(parts.values()))
    if augment == "auto" and not is_version_1:
        augment = _select_augment(resolve_recipe(recipe, model), splits.train[0][0])
    log_progress("Rows: " + ", ".join(f"{len(part):,} {name}" for name, part in parts.items()))
    run = train(
        model,
        splits.train,
        recipe,
        out=out,
        validation=splits.validation,
        augment=augment,
        callback=lambda record: log_progress(_format_record(record)),
        progress=False if args.quiet else None,
        **{name: getattr(args, name) for name in _TRAIN_OPTIONS},
    )
    if devices.get_rank() > 0:
        return
    options = _select_feature_options(run.model, splits.train) if args.features else {}
    for data, file_name in ((splits.calibration, "cal.npz"), (splits.test, "test.npz")):
        log_progress(f"Writing {out / file_name}")
        _export_part(args, run, data, out / file_name, str(recipe) == "frozen", options)
    cal, test = (svckit.load_logits(out / file_name) for file_name in ("cal.npz", "test.npz"))
    predictor = svckit.SetPredictor(
        alpha=args.alpha,
        coverage=args.coverage,
        train_counts=cal.train_counts,
        logit_prior=cal.logit_prior,
        classes=cal.class_names,
        random_state=args.seed,
    ).fit(cal.logits, cal.labels)
    predictor.save(out / PREDICTOR)
    log_progress(f"Wrote {out / PREDICTOR}. For new rows: svckit-train predict {out} INPUT\n")
    print(f"{predictor.guarantee_}\n\n{predictor.evaluate(test.logits, test.labels)}")


def _select_augment(recipe: Recipe, x: torch.Tensor | str) -> str:
    """Return "auto", which is the recipe's policy, or random shifts for images if it has none."""
    is_frozen = any(choice == "frozen" for choice, _ in recipe.choices)
    if isinstance(x, str) or x.ndim != 3 or is_frozen or recipe.stages()[0].augment:
        return "auto"
    return "crop" if len(x) == 1 else "crop_flip"  # digits and letters must not be mirrored


def _export_part(
    args: Namespace,
    run: Run,
    data: MapDataset,
    path: Path,
    is_frozen: bool,
    options: dict[str, Any],
) -> None:
    """Write one part's logits; a frozen backbone's features are cached for `--resume`."""
    model, batch_size = run.model, 2 * args.batch_size
    if is_frozen:
        data = prepare_dataset(data, model)
        features = compute_features(
            model,
            data,
            batch_size,
            workers=args.workers,
            cache_directory=path.parent / EMBEDDING_CACHE,
            progress_label=None if args.quiet else "encode",
        )
        model = find_classifier(model, load_first_batch(data, get_device(model)).x)
        data = ArrayDataset(features, labels_of(data), get_class_names(data))
    options = options | {"workers": args.workers, "progress": not args.quiet}
    replace(run, model=model).export(data, path, batch_size=batch_size, **options)


def _select_feature_options(model: nn.Module, data: MapDataset) -> dict[str, bool]:
    """Return the export options that the trained head supports, and warn about the others."""
    x = load_first_batch(prepare_dataset(data, model), get_device(model)).x
    try:
        classifier = find_classifier(model, x)
    except ClassifierNotFoundError:
        warnings.warn("This model has no single last layer; no features are written.", stacklevel=1)
        return {}
    if not get_linear_parameters(model, classifier, x):
        warnings.warn("This model's head is not linear; no weights are written.", stacklevel=1)
    return {"features": True}


def _build_model(args: Namespace, recipe: Recipe, parts: Sequence[MapDataset]) -> nn.Module:
    """Build a model that accepts every part, so that a mismatch fails before training."""
    class_count, x = _count_classes(parts), parts[0][0][0]
    is_text = isinstance(x, str)
    shapes = {"text" if isinstance(v := part[0][0], str) else tuple(v.shape) for part in parts}
    if len(shapes) > 1:
        raise ValueError(f"The training and held-out rows differ in shape: {shapes}.")
    name = args.model or _select_default_model(x)
    is_hugging_face = name not in MODELS and is_hugging_face_name(name)
    if is_text and not is_hugging_face:
        raise ValueError(f"The rows are texts, and {name} is not a Hugging Face text model.")
    needs_weights = args.pretrained or any(c in PRETRAINED_RECIPES for c, _ in recipe.choices)
    options: dict[str, Any] = {}
    if name in MODELS:
        if needs_weights:
            raise ValueError(f"{name} has no pretrained weights. Name a model that has: --model.")
        if name == "bag_of_tokens":
            if x.is_floating_point() or x.ndim != 1:
                raise ValueError("bag_of_tokens needs rows of integer token ids.")
            options["n_tokens"] = 1 + max(int(part.inputs.max()) for part in parts)  # type: ignore[attr-defined]
    elif is_text:
        options["max_length"] = args.max_length and check_count("--max-length", args.max_length)
    else:
        options["image_size"] = args.image_size
        if needs_weights:
            options["pretrained"] = True
    if is_hugging_face and (args.quiet or not sys.stderr.isatty()):
        hub.import_optional("transformers").logging.disable_progress_bar()
    with devices.seed_generators(torch.device("cpu"), args.seed):
        model = make_model(name, class_count, () if is_text else x.shape, **options)
    if is_hugging_face and is_text != isinstance(model, TextClassifier):
        expected = "images" if is_text else "a table of texts"
        raise ValueError(f"{name} takes {expected}, which {args.data} does not contain.")
    return model


def _select_default_model(x: torch.Tensor | str) -> str:
    if isinstance(x, str):
        raise ValueError(
            "Texts need a pretrained encoder, as in --model sentence-transformers/all-MiniLM-L6-v2."
        )
    if not x.is_floating_point():
        raise ValueError(
            "The inputs are integers. Add --model bag_of_tokens if they are token ids, or "
            "--model mlp if they are measurements."
        )
    return "small_cnn" if x.ndim == 3 else "mlp"


def _count_classes(parts: Sequence[MapDataset]) -> int:
    """Return the number of model outputs, and reject parts whose classes do not correspond."""
    names = get_class_names(parts[0])
    class_count = len(names or ())
    for part in parts:
        labels, part_names = labels_of(part), get_class_names(part)
        if not (names and part_names) and (part_names or (names and labels.max() >= class_count)):
            raise ValueError("The training and held-out data must name their classes alike.")
        class_count = max(class_count, int(as_columns(labels, part_names, names).max()) + 1)
    return class_count


def _format_record(record: Record) -> str:
    numbers = [f"{name} {value:.4g}" for name, value in record.items() if isinstance(value, float)]
    return "  ".join([f"{record['stage']} epoch {record['epoch']}", *numbers])
