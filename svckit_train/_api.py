"""`train`, which resolves a recipe and its settings for the epoch loop, and its result `Run`."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from svckit.validation import ParameterError, check_count
from svckit_train._engine.epoch_loop import EpochLoop, Record, check_later_stages
from svckit_train._inference import (
    check_labels,
    export,
    get_checked_labels,
    get_output_names,
    predict,
)
from svckit_train._optim.optimization import OPTIMIZERS, Optimization
from svckit_train._runs.directory import WEIGHTS_FILE, RunDirectory
from svckit_train._runs.fingerprint import describe_run
from svckit_train._runs.migrations import V1_RECIPE_NAMES, V1_RECIPE_OPTIONS
from svckit_train._runtime import devices
from svckit_train._saved_model import save_model
from svckit_train.adapters import has_trained_weights
from svckit_train.augment import AUGMENTS, Augment, make_augment, select_image_augment
from svckit_train.data import ImageFiles, prepare_dataset
from svckit_train.data.batches import load_first_batch
from svckit_train.data.collation import CollateFunction
from svckit_train.data.datasets import DatasetLike, MapDataset, labels_of, unwrap_subsets
from svckit_train.heads import evaluating, linearize_embedding_heads, logits_of
from svckit_train.priors import measure_prior, warn_if_corrected_twice
from svckit_train.recipes import Recipe, RecipeLike, make_recipe
from svckit_train.recipes.pretrained import resolve_recipe
from svckit_train.stages import Stage
from svckit_train.training import RunConfig

_CLASS_METADATA = ("train_counts", "logit_prior", "class_names")


@dataclass(eq=False)
class Run:
    """A trained model and its class metadata, as returned by :func:`train`.

    Attributes
    ----------
    model : nn.Module
        In evaluation mode, with any head that the recipe gave it.
    train_counts : ndarray of shape (n_classes,)
        The number of training rows per class.
    class_names : list of str or None
    logit_prior : ndarray of shape (n_classes,)
        The class prior that the logits reflect, given the last stage's loss and sampler. Where
        those do not determine it, it is estimated from the training rows.
    history : list of dict
        One record per epoch, as in the log.
    out : Path or None
        The run directory.
    collate_fn : callable or None
        As passed to :func:`train`. `export` and `predict` use it too.
    """

    model: nn.Module = field(repr=False)
    train_counts: np.ndarray = field(repr=False)
    class_names: list[str] | None = field(repr=False)
    logit_prior: np.ndarray | None = field(default=None, repr=False)
    history: list[Record] = field(default_factory=list, repr=False)
    out: Path | None = None
    collate_fn: CollateFunction | None = field(default=None, repr=False)

    def export(self, data: DatasetLike, path: str | os.PathLike, **options: Any) -> Path:
        """Write the logits on `data`, its labels and the class metadata to an ``.npz`` file.

        Under torchrun, rank 0 writes the whole file and the other ranks return immediately.

        Parameters
        ----------
        data : Dataset or (inputs, labels)
        path : path-like
        **options
            Keyword arguments of :func:`svckit_train.export`.

        Returns
        -------
        Path
        """
        if devices.get_rank() > 0:
            return Path(path)
        names = (*_CLASS_METADATA, "collate_fn")
        return export(self.model, data, path, **{n: getattr(self, n) for n in names} | options)

    def predict(self, data: DatasetLike, batch_size: int = 256) -> tuple[np.ndarray, np.ndarray]:
        """Compute the logits on `data`.

        Parameters
        ----------
        data : Dataset or (inputs, labels)
        batch_size : int, default=256

        Returns
        -------
        logits : ndarray of shape (n_rows, n_classes)
        labels : ndarray of shape (n_rows,)
            The labels of `data`, as column indices.
        """
        return predict(
            self.model,
            data,
            class_names=self.class_names,
            batch_size=batch_size,
            collate_fn=self.collate_fn,
        )


def train(
    model: nn.Module,
    data: DatasetLike,
    recipe: RecipeLike = "default",
    *,
    epochs: int | None = None,
    batch_size: int = 128,
    seed: int = 0,
    out: str | os.PathLike | None = None,
    resume: bool = False,
    validation: DatasetLike | None = None,
    augment: str | Augment | None = "auto",
    optimizer: str | Callable[..., torch.optim.Optimizer] | None = None,
    lr: float | None = None,
    weight_decay: float | None = None,
    schedule: str | Callable[[float], float] = "cosine",
    warmup: float = 0.05,
    accumulate: int = 1,
    clip: float | None = None,
    device: str | torch.device | None = None,
    precision: str = "auto",
    cuda_graph: bool = True,
    workers: int = 0,
    collate_fn: CollateFunction | None = None,
    callback: Callable[[Record], object] | None = None,
    progress: bool | None = None,
) -> Run:
    """Train a model in place, on one device or on all processes of torchrun.

    Parameters
    ----------
    model : nn.Module
        Returns logits of shape (n_rows, n_classes), or a Hugging Face ``ModelOutput``.
    data : Dataset or (inputs, labels)
        A map-style data set of ``(x, y)`` pairs or of dicts, or a tuple of inputs and labels.
    recipe : str, Recipe, nn.Module, Stage or list, default="default"
        A name from :func:`recipe_names`, or several with options, as in
        ``"ib_oko_mb(k=3) + sam"``. See :func:`make_recipe`. For a pretrained model, the recipe
        and its learning rate are adapted to fine-tuning.
    epochs : int, optional
        The length of the first stage; later stages add their own fraction of it. The default is
        the recipe's, which is 30 for training from scratch.
    batch_size : int, default=128
        Rows per process, or sets per process for the losses that sample sets.
    seed : int, default=0
        Seeds everything but the model's initial weights.
    out : path-like, optional
        The directory for checkpoints, the log and the final weights. It must not hold a run,
        unless `resume` is set.
    resume : bool, default=False
        Continue the run in `out`, if there is one. Its settings must be the same.
    validation : Dataset or (inputs, labels), optional
        Evaluated after each epoch. Rows that guide a choice must not be calibration rows.
    augment : str, callable or None, default="auto"
        The name of a policy in :mod:`svckit_train.augment`, or a function of a batch of inputs.
        "auto" is the recipe's policy for images that the data set does not augment itself, and
        no augmentation for other data.
    optimizer : {"layerwise", "adamw", "adam", "sgd"} or callable, optional
        By default the recipe's. A callable, such as an optimizer class, gets the parameter groups.
    lr, weight_decay : float, optional
        Unless the recipe sets them: 0.02 and 0.3 for "layerwise", 0.003 and 0.02 for "adamw",
        0.003 and 0 for "adam", and 0.1 and 0.0002 for "sgd".
    schedule : {"cosine", "step", "constant"} or callable, default="cosine"
        A callable maps the progress, from 0 to 1, to a multiplier of `lr`.
    warmup : float, default=0.05
        The fraction of the steps over which the learning rate rises linearly from zero.
    accumulate : int, default=1
        The number of batches per optimizer step.
    clip : float, optional
        The maximum norm of the whole gradient.
    device : str or torch.device, optional
        By default a GPU if there is one.
    precision : {"auto", "float32", "bfloat16", "float16"}, default="auto"
        "auto" is mixed precision on CUDA devices, and float32 elsewhere.
    cuda_graph : bool, default=True
        On one CUDA device, replay the forward and backward passes as a CUDA graph in the stages
        that allow it.
    workers : int, default=0
        The number of DataLoader processes, for data that is not held in tensors.
    collate_fn : callable, optional
        Maps a list of rows to ``(inputs, labels)``, or to a dict that includes the labels.
    callback : callable, optional
        Called with each epoch's record after its checkpoint is written, on rank 0.
    progress : bool, optional
        Show a progress bar; by default only on a terminal or in a notebook.

    Returns
    -------
    Run

    Examples
    --------
    >>> x = torch.randn(200, 2)
    >>> run = train(nn.Linear(2, 2), (x, x[:, 0] > 1), "ib_oko_mb", epochs=3)
    >>> len(run.history), run.predict((x, x[:, 0] > 1))[0].shape
    (3, (200, 2))
    """
    if not isinstance(model, nn.Module):
        message = f"model must be an nn.Module; got {model!r}. For a name, use make_model."
        raise ParameterError(message, parameter="model")
    if resume and out is None:
        raise ParameterError("resume=True needs the run directory as `out`.", parameter="out")
    batch_size = check_count("batch_size", batch_size)
    seed, workers = check_count("seed", seed, 0), check_count("workers", workers, 0)
    recipe = make_recipe(recipe)
    device = devices.choose_device(device)
    dtype = devices.choose_precision(precision, device)
    devices.join_processes(device)

    directory = None if out is None else RunDirectory(out)
    stored_run = directory.find_stored_run() if directory and resume else None
    described_recipe: Recipe | None = recipe
    is_pretrained = False
    if stored_run and stored_run.version == 1:
        # The defaults have changed since version 1, so unspecified settings keep stored values.
        stored = stored_run.settings
        epochs = stored["epochs"] if epochs is None else epochs
        lr = stored["lr"] if lr is None else lr
        if optimizer is None and stored["optimizer"] in OPTIMIZERS:
            optimizer = stored["optimizer"]
        if augment == "auto":
            augment = stored["augment"] if stored["augment"] in AUGMENTS else None
        if isinstance(unwrap_subsets(data)[0], ImageFiles):
            collate_fn = collate_fn or default_collate  # Center crops, as in version 1.
        if not all(isinstance(choice, str) for choice, _ in recipe.choices):
            described_recipe = None  # Its stored text holds class and field names of version 1.
        recipe = _upgrade_v1_recipe(recipe)
    else:
        # An interrupted call has trained the model in place, so its weights are no evidence.
        if stored_run:
            is_pretrained = stored_run.settings.get("is_pretrained", False)
        else:
            with devices.seed_generators(device, seed):
                is_pretrained = has_trained_weights(model)
        recipe = described_recipe = resolve_recipe(recipe, model, is_pretrained)
    stages = recipe.stages()
    epochs = check_count("epochs", stages[0].epochs if epochs is None else epochs)
    optimizer = optimizer or stages[0].optimizer
    optimization = Optimization(optimizer, lr, weight_decay, schedule, warmup, accumulate, clip)

    with devices.seed_generators(device, seed), evaluating(model.to(device)):
        data = prepare_dataset(data, model, collate_fn)
        labels = labels_of(data)
        class_count = logits_of(model, load_first_batch(data, device).x).shape[1]
        check_labels(labels, class_count)
        class_names = get_output_names(data, class_count)
        if validation is not None:
            validation = prepare_dataset(validation, model, collate_fn)
            get_checked_labels(validation, class_names, class_count)
        if augment == "auto":
            augment = _select_default_augment(stages[0], model, data, epochs)
    config = RunConfig(
        data=data,
        labels=labels,
        n_classes=class_count,
        epochs=epochs,
        batch_size=batch_size,
        seed=seed,
        augment=make_augment(augment),
        optimization=optimization,
        device=device,
        precision=dtype,
        workers=workers,
        out=directory.path if directory else None,
        cuda_graph=cuda_graph,
        progress=progress,
    )
    check_later_stages(config, stages, model)
    warn_if_corrected_twice(stages, config)

    run = Run(model, np.bincount(labels, minlength=class_count), class_names)
    run.out, run.collate_fn = config.out, collate_fn
    loop = EpochLoop(config, directory, validation, class_names, callback)
    with ExitStack() as stack:
        if directory:
            settings = describe_run(config, described_recipe, model)
            stack.enter_context(directory.lock(settings | {"is_pretrained": is_pretrained}, resume))
        if any(stage.length for stage in stages):
            model = linearize_embedding_heads(model)
        run.model, logit_prior = loop.run_stages(stages, model)
        run.model.eval()
        run.history = loop.history
        run.logit_prior = measure_prior(run.model, config) if logit_prior is None else logit_prior
        if directory:
            directory.save_tensors(WEIGHTS_FILE, run.model.state_dict())
            metadata = {name: getattr(run, name) for name in _CLASS_METADATA}
            save = partial(save_model, directory.path, run.model, initial_model=model, data=data)
            devices.run_on_rank_zero(partial(save, **metadata))
    return run


def _select_default_augment(
    stage: Stage, model: nn.Module, data: MapDataset, epochs: int
) -> str | Augment | None:
    """Return the policy for "auto", which is None if repeated reads of a row differ."""
    if stage.augment is None:
        return None
    first, *others = (load_first_batch(data, torch.device("cpu")).x for _ in range(4))
    if not (isinstance(first, Tensor) and all(map(first.equal, others))):
        return None
    if callable(stage.augment):
        return stage.augment(model, first, epochs)
    return select_image_augment(stage.augment, first)


def _upgrade_v1_recipe(recipe: Recipe) -> Recipe:
    """Return the recipe that trains as `recipe` did when version 1 was the run format."""
    parts = []
    for choice, options in recipe.choices:
        if isinstance(choice, str):
            options = V1_RECIPE_OPTIONS.get(choice, {}) | options
            choice = V1_RECIPE_NAMES.get(choice, choice)
        parts.append(make_recipe(choice, **options))
    return make_recipe(parts)
