"""Recipes for pretrained models, and the choice of the default recipe."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrize
from torch.utils.data import ConcatDataset

from svckit.heads import EmbeddingClassifier
from svckit.validation import check_count, check_positive
from svckit_train._inference import EMBEDDING_CACHE, compute_features
from svckit_train._optim.optimization import OPTIMIZERS
from svckit_train.adapters import (
    add_adapters,
    find_adapters,
    find_frozen_layers,
    has_trained_weights,
    merge_adapters,
)
from svckit_train.data.batches import load_first_batch
from svckit_train.data.collation import PreparedDataset, get_preprocessing
from svckit_train.data.datasets import ArrayDataset, TextDataset, get_class_names, labels_of, take
from svckit_train.data.preprocessing import TextPreprocessing, find_preprocessing
from svckit_train.data.splits import find_duplicate_groups, split_rows
from svckit_train.heads import (
    ClassifierNotFoundError,
    CosineHead,
    EmbeddingHead,
    Inputs,
    evaluating,
    forward_with_features,
)
from svckit_train.recipes.registry import Recipe, change_last, register_recipe
from svckit_train.stages import Objective, Stage
from svckit_train.training import Training

_LOGGER = logging.getLogger(__name__)

_EPOCHS = 10
_LIFT_LR, _LIFT_WEIGHT_DECAY = 0.01, 5e-4
# Adam moves the adapters by about lr * sqrt(steps), so the default lr holds that product constant.
_ADAPTER_DISPLACEMENT, _MIN_ADAPTER_LR, _MAX_ADAPTER_LR = 0.12, 1e-3, 1e-2
_MIN_FITTED_SCALE, _MAX_FITTED_SCALE = 4.0, 20.0
# Full fine-tuning divides the optimizer's default learning rate by this.
_FINE_TUNING_LR_DIVISOR = 30
# In an initial class mean, the embedding of the class name has the weight of this many rows.
_NAME_WEIGHT = 3
_HOLDOUT_FRACTION, _MAX_HOLDOUT_FRACTION = 0.1, 0.25
_MIN_HOLDOUT_ROWS, _MAX_HOLDOUT_ROWS = 40, 2000
_STRENGTHS = (0.5, 1.0)
_MAX_DISTILLATION_ROWS, _MAX_SAMPLE_ROWS = 20_000, 4096
_TOKEN_KEYS = {"input_ids", "attention_mask", "token_type_ids"}
#: Recipes that define how a pretrained model is treated.
PRETRAINED_RECIPES = frozenset({"frozen", "lora", "lift", "fine_tune"})


def resolve_recipe(recipe: Recipe, model: nn.Module, is_pretrained: bool | None = None) -> Recipe:
    """Return the recipe that trains `model` without erasing its pretrained weights.

    For a pretrained model, "default" becomes "lora", or "frozen" if only the last layer is
    trainable. Any other recipe that trains the whole model starts with "fine_tune".
    """
    names = {choice for choice, _ in recipe.choices if isinstance(choice, str)}
    if names & {*PRETRAINED_RECIPES, "from_scratch"} or not recipe.stages()[0].length:
        return recipe
    if not (has_trained_weights(model) if is_pretrained is None else is_pretrained):
        return recipe
    if "default" not in names:
        # An explicit Stage starts a new stage, so the edit has to follow it.
        if isinstance(recipe.choices[0][0], Stage):
            return Recipe((recipe.choices[0], ("fine_tune", {}), *recipe.choices[1:]))
        return "fine_tune" + recipe
    trainable = [p for p in model.parameters() if p.requires_grad and p.ndim > 1]
    default = "lora" if len(trainable) > 1 else "frozen"
    return Recipe(tuple((default if c == "default" else c, o) for c, o in recipe.choices))


@register_recipe("from_scratch")
def from_scratch(stages: list[Stage]) -> list[Stage]:
    """Train as if the model were not pretrained, as in ``"from_scratch + default"``."""
    return stages


@register_recipe("frozen")
def frozen(stages: list[Stage]) -> list[Stage]:
    """Encode each row once, and fit :class:`svckit.heads.EmbeddingClassifier` on the features.

    If the stage also has a loss or a sampler, a linear head is then trained with it, starting
    from that classifier's linear approximation.
    """
    return change_last(stages, prepare=[_prepare_frozen], finish=[_set_head_prior], epochs=_EPOCHS)


@register_recipe("lora")
def lora(stages: list[Stage], rank: int = 16, refit: bool = True) -> list[Stage]:
    """Train low-rank adapters on a frozen backbone, then merge them and refit the head.

    Parameters
    ----------
    rank : int, default=16
    refit : bool, default=True
        End with :class:`svckit.heads.EmbeddingClassifier` on the adapted features. Held-out
        training rows select the strength of the adapters, which is 0 if they do not help.

    References
    ----------
    E. J. Hu, Y. Shen, P. Wallis, Z. Allen-Zhu, Y. Li, S. Wang, L. Wang and W. Chen. LoRA: Low-Rank
    Adaptation of Large Language Models. ICLR 2022.
    """
    tuning = _AdapterTuning(check_count("rank", rank), refit)
    return change_last(stages, prepare=[tuning.prepare], finish=[tuning.finish], epochs=_EPOCHS)


@register_recipe("lift")
def lift(stages: list[Stage], rank: int = 16, scale: float = 25.0) -> list[Stage]:
    """Train adapters and a cosine head on a frozen backbone, with logit adjustment and SGD.

    The adapters are low-rank updates, and the head starts at the class means and names.

    Parameters
    ----------
    rank : int, default=16
    scale : float, default=25
        The scale of the cosine head.

    References
    ----------
    J.-X. Shi, T. Wei, Z. Zhou, J.-J. Shao, X.-Y. Han and Y.-F. Li. Long-Tail Learning with
    Foundation Model: Heavy Fine-Tuning Hurts. ICML 2024.
    """
    check_positive("scale", scale)
    tuning = _AdapterTuning(check_count("rank", rank), False, scale)
    return change_last(
        stages, prepare=[tuning.prepare], finish=[tuning.finish], epochs=_EPOCHS, optimizer="sgd"
    )


@register_recipe("fine_tune")
def fine_tune(stages: list[Stage]) -> list[Stage]:
    """Fit the last layer on the frozen features, then train every layer at a low learning rate.

    Batch normalization layers stay frozen.

    References
    ----------
    A. Kumar, A. Raghunathan, R. Jones, T. Ma and P. Liang. Fine-Tuning can Distort Pretrained
    Features and Underperform Out-of-Distribution. ICLR 2022.
    """
    return change_last(stages, prepare=[_prepare_fine_tuning])


@dataclass(frozen=True)
class _Embeddings:
    """The classifier's inputs for the run's training rows and, for a text model, class names."""

    rows: Tensor
    labels: np.ndarray
    class_count: int
    names: Tensor | None

    def sample_rows(self, max_count: int) -> tuple[Tensor, Tensor]:
        """Return evenly spaced rows and their labels."""
        step = math.ceil(len(self.rows) / max_count)
        return self.rows[::step], torch.tensor(self.labels[::step])

    def fit_head(self, rows: np.ndarray | slice = slice(None)) -> EmbeddingClassifier:
        head = EmbeddingClassifier(np.arange(self.class_count), self.names)
        return head.fit(self.rows[rows], self.labels[rows])

    def compute_class_directions(self, rows: np.ndarray | slice = slice(None)) -> Tensor:
        """Return the (K, d) unit class means of the centered rows and names."""
        features = F.normalize(self.rows[rows] - self.rows.mean(0))
        # A class without a row or name needs some direction to start from.
        sums = 1e-3 * torch.randn(self.class_count, features.shape[1])
        sums.index_add_(0, torch.tensor(self.labels[rows]), features)
        if self.names is not None:
            sums += _NAME_WEIGHT * F.normalize(self.names - self.names.mean(0))
        return F.normalize(sums)

    def distill_linear_layer(self, head: EmbeddingClassifier) -> nn.Linear:
        """Return the linear layer whose logits are closest to those of `head`, by ridge."""
        features = self.sample_rows(_MAX_DISTILLATION_ROWS)[0]
        logits = torch.from_numpy(head.predict_log_proba(features))
        logits -= logits.mean(1, keepdim=True)
        centered = (features - features.mean(0)).double()
        gram = centered.T @ centered
        gram.diagonal().add_(1e-2 * gram.trace() / len(gram) + 1e-12)
        weight = torch.linalg.solve(gram, (centered.T.float() @ logits).double()).T.float()
        layer = nn.Linear(weight.shape[1], len(weight), device="meta")
        layer.weight = nn.Parameter(weight.contiguous())
        layer.bias = nn.Parameter(logits.mean(0) - weight @ features.mean(0))
        return layer


def _compute_embeddings(training: Training, use_cache: bool = True) -> _Embeddings:
    config = training.config
    rows = compute_features(
        training.model,
        config.data,
        2 * config.batch_size,
        workers=config.workers,
        cache_directory=config.out / EMBEDDING_CACHE if config.out and use_cache else None,
        progress_label="encode" if config.progress is not False else None,
    )
    names = _make_name_dataset(training)
    name_embeddings = None if names is None else compute_features(training.model, names)
    return _Embeddings(rows, config.labels, config.n_classes, name_embeddings)


def _make_name_dataset(training: Training) -> PreparedDataset | None:
    """Return the class names as one text row per class, if the model reads texts."""
    config = training.config
    names, preprocessing = get_class_names(config.data) or [], get_preprocessing(config.data)
    if preprocessing is None and isinstance(x := _load_example(training), Mapping):
        is_tokenized = "input_ids" in x and x.keys() <= _TOKEN_KEYS
        preprocessing = find_preprocessing(training.model) if is_tokenized else None
    if not isinstance(preprocessing, TextPreprocessing) or len(names) != config.n_classes:
        return None
    texts = [name.replace("_", " ").strip() or "?" for name in names]
    return PreparedDataset(TextDataset(texts, np.arange(len(texts))), preprocessing)


def _load_example(training: Training) -> Inputs:
    return load_first_batch(training.data, training.device).x


def _has_linear_output(training: Training) -> bool:
    """Return whether the model's logits are the output of one replaceable layer."""
    try:
        classifier = training.classifier()
    except ClassifierNotFoundError:
        return False
    # Large outputs reveal a saturating function that small initial logits would hide.
    ramp = torch.linspace(-10, 10, classifier.out_features, device=training.device)
    hook = classifier.register_forward_hook(lambda layer, x, output: ramp.expand_as(output).clone())
    with hook, evaluating(training.model):
        logits = forward_with_features(training.model, classifier, _load_example(training))[0]
    return bool((logits.log_softmax(1) - ramp.log_softmax(0)).abs().max() < 0.1)


def _uses_default_loss(stage: Stage) -> bool:
    is_plain = stage.loss is None and stage.sampler is None and stage.objective is Objective
    return is_plain and not (stage.loss_options or stage.final_sampler)


def _is_only_head_edit(training: Training) -> bool:
    """Return whether no other part of the recipe modifies or depends on the final head."""
    stage: Stage = training.stage  # type: ignore[assignment]
    is_only_edit = len(stage.prepare) == len(stage.finish) == 1 and stage.objective is Objective
    return is_only_edit and training.is_last_stage


def _set_default_optimization(training: Training, **defaults: float) -> None:
    unset: dict[str, Any] = {
        k: v for k, v in defaults.items() if getattr(training.optimization, k) is None
    }
    training.optimization = replace(training.optimization, **unset)


def _install_head(training: Training, head: nn.Module) -> None:
    training.replace_classifier(head.to(training.classifier().weight.dtype))


def _install_embedding_head(
    training: Training, embeddings: _Embeddings, head: EmbeddingClassifier
) -> None:
    linear = embeddings.distill_linear_layer(head).to(training.classifier().weight.dtype)
    training.replace_classifier(EmbeddingHead(linear, head.arrays_))


def _set_head_prior(training: Training) -> None:
    if isinstance(head := training.classifier(), EmbeddingHead):
        prior = head.log_prior.double().exp().cpu().numpy()
        training.logit_prior = prior / prior.sum()


def _prepare_frozen(training: Training) -> None:
    if not _has_linear_output(training):
        raise ClassifierNotFoundError(
            "frozen needs a model that returns the output of one final nn.Linear layer unchanged."
        )
    embeddings = _compute_embeddings(training)
    head = embeddings.fit_head()
    if _uses_default_loss(training.stage) and _is_only_head_edit(training):  # type: ignore[arg-type]
        _install_embedding_head(training, embeddings, head)
        training.n_epochs = 0
        return
    _install_head(training, embeddings.distill_linear_layer(head))
    training.train_only(training.classifier())
    stage: Stage = training.stage  # type: ignore[assignment]
    if training.augment is None and len(stage.prepare) == 1 and stage.objective is Objective:
        training.network = training.classifier()
        training.data = ArrayDataset(embeddings.rows, embeddings.labels)


def _prepare_fine_tuning(training: Training) -> None:
    if isinstance(optimizer := training.optimization.optimizer, str):
        _set_default_optimization(training, lr=OPTIMIZERS[optimizer][1] / _FINE_TUNING_LR_DIVISOR)
    if _has_linear_output(training) and type(training.classifier()) is nn.Linear:
        _initialize_linear_head(training)
    # Batch statistics of the new data would shift the features that the head was fitted on.
    if (modules := _exclude_batch_norm(training.model)) != [training.model]:
        training.train_only(*modules)


def _exclude_batch_norm(module: nn.Module) -> list[nn.Module]:
    """Return the largest submodules that contain no batch normalization."""
    if not any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in module.modules()):
        return [module]
    return [part for child in module.children() for part in _exclude_batch_norm(child)]


def _initialize_linear_head(training: Training) -> None:
    """Replace the classifier by one fitted on the frozen features, unless it is already better."""
    classifier = training.classifier()
    embeddings = _compute_embeddings(training)
    layer = embeddings.distill_linear_layer(embeddings.fit_head())
    with torch.no_grad():
        features, labels = embeddings.sample_rows(_MAX_SAMPLE_ROWS)
        current = classifier(features.to(classifier.weight)).float().cpu()
        is_better = F.cross_entropy(layer(features), labels) < F.cross_entropy(current, labels)
    if is_better:
        _install_head(training, layer)


@dataclass
class _AdapterTuning:
    """The `prepare` and `finish` functions of an adapter stage, and the state that they share."""

    rank: int
    refit: bool
    scale: float | None = None
    frozen_embeddings: _Embeddings | None = None
    holdout_rows: np.ndarray | None = None

    def prepare(self, training: Training) -> None:
        merge_adapters(training.model)  # left by an interrupted call
        if not _has_linear_output(training):
            _prepare_fine_tuning(training)
            return
        embeddings = self.frozen_embeddings = _compute_embeddings(training)
        rows = np.arange(len(training.labels))
        if self.refit and _is_only_head_edit(training):
            rows, self.holdout_rows = _split_holdout(training)
            training.keep_rows(rows)
            _append_name_rows(training, rows)
        is_sgd = training.optimization.optimizer == "sgd"
        head = self._make_head(embeddings, rows, is_sgd)
        _install_head(training, head)
        # A peft model has adapters already, and its requires_grad flags select them.
        if not hasattr(training.model, "peft_config"):
            excluded = {head, *find_frozen_layers(training.model, head)}
            training.train_only(head, *add_adapters(training.model, self.rank, excluded))
        if _uses_default_loss(training.stage):  # type: ignore[arg-type]
            training.stage = replace(training.stage, loss="balanced_softmax")  # type: ignore[type-var]
        if is_sgd:
            _set_default_optimization(training, lr=_LIFT_LR, weight_decay=_LIFT_WEIGHT_DECAY)
        else:
            step_count = max(training.n_epochs * len(rows) / training.config.batch_size, 1)
            lr = np.clip(_ADAPTER_DISPLACEMENT / step_count**0.5, _MIN_ADAPTER_LR, _MAX_ADAPTER_LR)
            _set_default_optimization(training, lr=float(lr))

    def _make_head(self, embeddings: _Embeddings, rows: np.ndarray, is_sgd: bool) -> CosineHead:
        directions, center = embeddings.compute_class_directions(rows), embeddings.rows.mean(0)
        if (scale := self.scale) is None:
            features, labels = embeddings.sample_rows(_MAX_SAMPLE_ROWS)
            cosines = F.normalize(features - center) @ directions.T
            log_counts = torch.tensor(
                np.bincount(embeddings.labels, minlength=len(directions))
            ).log1p()
            bounds = _MIN_FITTED_SCALE, _MAX_FITTED_SCALE
            scale = _fit_scale(cosines, log_counts, labels, bounds)[0]
        linear = nn.Linear(len(center), len(directions), device="meta")
        # Adam's steps have a fixed size, so entries near 1 make lr a relative step for the head.
        linear.weight = nn.Parameter(directions * (1 if is_sgd else len(center) ** 0.5))
        return CosineHead(linear, scale, center)

    def finish(self, training: Training) -> None:
        if self.frozen_embeddings is not None and self.holdout_rows is not None:
            embeddings = _select_strength(training, self.frozen_embeddings, self.holdout_rows)
            merge_adapters(training.model)
            _install_embedding_head(training, embeddings, embeddings.fit_head())
            _set_head_prior(training)
        merge_adapters(training.model)


def _append_name_rows(training: Training, rows: np.ndarray) -> None:
    """Train on each class name too, so that its embedding stays close to those of its rows."""
    data, names = training.config.data, _make_name_dataset(training)
    if names is not None and isinstance(data, PreparedDataset) and data.preprocessing:
        source: Any = ConcatDataset([take(data.source, rows), names.source])  # type: ignore[list-item]
        training.data = PreparedDataset(source, data.preprocessing)
        training.labels = labels_of(training.data)


def _split_holdout(training: Training) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that train the adapters, and those that select their strength."""
    row_count = len(training.labels)
    holdout_count = np.clip(_HOLDOUT_FRACTION * row_count, _MIN_HOLDOUT_ROWS, _MAX_HOLDOUT_ROWS)
    fraction = min(holdout_count / row_count, _MAX_HOLDOUT_FRACTION)
    groups = find_duplicate_groups(training.data)
    parts = split_rows(
        training.labels,
        validation=fraction,
        calibration=0,
        test=0,
        groups=groups,
        seed=training.seed,
    )
    return parts.train, parts.validation


def _select_strength(
    training: Training, frozen_embeddings: _Embeddings, holdout_rows: np.ndarray
) -> _Embeddings:
    """Set the adapters to the strength with the lowest held-out loss, and return its features."""
    adapters = find_adapters(training.model)
    if not adapters:
        return _compute_embeddings(training, use_cache=False)
    strength, selected = 0.0, frozen_embeddings
    if len(holdout_rows):
        # The adapters must gain one nat in total, so that few rows rarely select them by chance.
        best_loss = _compute_holdout_loss(frozen_embeddings, holdout_rows) - 1 / len(holdout_rows)
        for candidate in _STRENGTHS:
            for adapter in adapters:
                adapter.strength = candidate
            with parametrize.cached():
                embeddings = _compute_embeddings(training, use_cache=False)
            if (loss := _compute_holdout_loss(embeddings, holdout_rows)) < best_loss:
                best_loss, strength, selected = loss, candidate, embeddings
    for adapter in adapters:
        adapter.strength = strength
    _LOGGER.info("%d held-out rows selected the adapter strength %g", len(holdout_rows), strength)
    return selected


def _compute_holdout_loss(embeddings: _Embeddings, holdout_rows: np.ndarray) -> float:
    """Return the log loss of a head fitted on the other rows, at its best temperature.

    A class weighs as the square root of its count, between marginal and macro averaging.
    """
    if not embeddings.rows.isfinite().all():
        return math.inf
    head = embeddings.fit_head(np.delete(np.arange(len(embeddings.labels)), holdout_rows))
    log_prior = torch.from_numpy(np.log(head.logit_prior_))
    logits = torch.from_numpy(head.predict_log_proba(embeddings.rows[holdout_rows])) - log_prior
    labels = torch.from_numpy(embeddings.labels[holdout_rows])
    return _fit_scale(logits, log_prior / 2, labels, (0.1, 3), (-log_prior / 2).exp())[1]


def _fit_scale(
    logits: Tensor,
    offsets: Tensor,
    labels: Tensor,
    bounds: tuple[float, float],
    class_weights: Tensor | None = None,
) -> tuple[float, float]:
    """Minimize the log loss of ``scale * logits + offsets``; return the scale and the loss."""
    result = minimize_scalar(
        lambda scale: F.cross_entropy(scale * logits + offsets, labels, class_weights).item(),
        bounds=bounds,
        method="bounded",
        options={"xatol": 0.01},
    )
    return float(result.x), float(result.fun)
