"""Recipes by name, and their composition."""

import ast
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from svckit.validation import ParameterError, make_unknown_name_error
from svckit_train._registry import Registry
from svckit_train.losses import loss_names, make_loss
from svckit_train.samplers import sampler_names
from svckit_train.stages import Objective, Stage
from svckit_train.training import Training

type Choice = tuple[str | nn.Module | Stage, dict[str, Any]]
type RecipeLike = str | Recipe | nn.Module | Stage | Sequence[RecipeLike]

_RECIPES = Registry[list[Stage]]("recipe")
_EXCLUSIVE_FIELDS = ("loss", "objective", "update")


def register_recipe[Edit: Callable[..., list[Stage]]](name: str) -> Callable[[Edit], Edit]:
    """Return a decorator that registers a function of ``(stages, **options)`` as a recipe.

    Parameters
    ----------
    name : str
        The name for :func:`make_recipe`. It takes precedence over a loss or sampler of that name.
        The function returns the modified list of stages.

    Examples
    --------
    >>> def halve_epochs(stages):
    ...     return change_last(stages, length=0.5)
    >>> register_recipe("halve_epochs")(halve_epochs)  # doctest: +SKIP
    """
    return _RECIPES.register(name)


def change_last(stages: list[Stage], **changes: Any) -> list[Stage]:
    """Return the stages with some fields of the last one changed.

    Parameters
    ----------
    stages : list of Stage
    **changes
        Fields of :class:`~svckit_train.Stage`. Sequences such as `hooks` are extended, and
        mappings such as `loss_options` are merged.

    Returns
    -------
    list of Stage

    Raises
    ------
    ValueError
        If the stage already has a loss, objective or update, which would be silently discarded.
    """
    last, default = stages[-1], Stage()
    for name, value in changes.items():
        current = getattr(last, name)
        if name in ("prepare", "hooks", "finish", "checks"):
            changes[name] = (*current, *value)
        elif name in ("loss_options", "sampler_options", "optimization"):
            changes[name] = {**current, **value}
        elif name in _EXCLUSIVE_FIELDS and current != getattr(default, name):
            # An optional loss or objective is only a default, so any other takes precedence.
            if getattr(value, "is_optional", False):
                changes[name] = current
            elif not getattr(current, "is_optional", False):
                raise _FieldConflictError(name)
    return [*stages[:-1], replace(last, **changes)]


class _FieldConflictError(ValueError):
    """A stage received a second loss, objective or update."""

    def __init__(self, field: str, sources: str = "two parts of this recipe") -> None:
        hint = "Remove one of them."
        if field == "loss":
            hint += " To add weights or margins to a loss, use its options, as in 'focal(tau=1)'."
        super().__init__(f"A stage has one {field}, but {sources} each give it one. {hint}")
        self.field = field


def clear_logit_prior(training: Training) -> None:
    """Mark the stage's logit prior as unknown, so that it is estimated from the training rows."""
    training.logit_prior = None


@dataclass(frozen=True, repr=False)
class Recipe:
    """A sequence of methods, each applied to the last stage so far. See :func:`make_recipe`.

    Recipes concatenate with ``+``, also with anything that :func:`make_recipe` accepts.

    Parameters
    ----------
    choices : tuple of (str, nn.Module or Stage, dict)
        Each method with its options.
    """

    choices: tuple[Choice, ...]

    def __add__(self, other: RecipeLike) -> Recipe:
        return make_recipe([self, other])

    def __radd__(self, other: RecipeLike) -> Recipe:
        return make_recipe([other, self])

    def __repr__(self) -> str:
        return " + ".join(_format_choice(*choice) for choice in self.choices)

    def stages(self) -> list[Stage]:
        """Return the stages that training runs."""
        stages: list[Stage] = []
        field_sources: dict[str, str] = {}
        for choice, options in self.choices:
            name = repr(choice) if isinstance(choice, str) else type(choice).__name__
            previous = stages or [Stage()]
            if isinstance(choice, Stage):
                stages = [*stages, replace(choice, **options)]
            else:
                try:
                    stages = _apply_choice(previous, choice, options)
                except _FieldConflictError as error:
                    sources = f"{field_sources.get(error.field, name)} and {name}"
                    raise _FieldConflictError(error.field, sources) from None
            for field in _EXCLUSIVE_FIELDS:
                if getattr(stages[-1], field) is not getattr(previous[-1], field):
                    field_sources[field] = name
        return stages or [Stage()]


def _format_choice(choice: object, options: dict[str, object]) -> str:
    arguments = ", ".join(f"{name}={options[name]!r}" for name in sorted(options))
    return f"{choice}({arguments})" if options else str(choice)


def _apply_choice(
    stages: list[Stage], choice: str | nn.Module, options: dict[str, object]
) -> list[Stage]:
    if isinstance(choice, str) and choice in _RECIPES.builders:
        signature = inspect.signature(_RECIPES.builders[choice])
        try:
            signature.bind(stages, **options)
        except TypeError as error:
            known = ", ".join(list(signature.parameters)[1:]) or "none"
            raise ParameterError(f"{choice}: {error}. Its options are: {known}.") from None
        return _RECIPES.create(choice, stages, **options)
    if isinstance(choice, nn.Module) or choice in loss_names():
        return change_last(stages, loss=choice, loss_options=options)
    if choice in sampler_names():
        return change_last(stages, sampler=choice, sampler_options=options)
    raise make_unknown_name_error("recipe", choice, recipe_names())


def recipe_names() -> list[str]:
    """Return the sorted names that :func:`make_recipe` and ``train(recipe=)`` accept."""
    names = set(loss_names()) - _RECIPES.builders.keys()
    losses = {name: make_loss(name, range(10, 0, -1)) for name in names}
    supported_losses = {name for name, loss in losses.items() if loss.needs <= Objective.serves}
    loss_samplers = {loss.sampler[0] for loss in losses.values() if loss.sampler}
    return sorted(supported_losses | set(sampler_names()) - loss_samplers | set(_RECIPES.builders))


def make_recipe(recipe: RecipeLike, /, **options: object) -> Recipe:
    """Build a recipe from names, a loss module, stages, or a list of these.

    Parameters
    ----------
    recipe : str, Recipe, nn.Module, Stage or list
        A string joins names with ``+``; each may have literal options in parentheses.
    **options
        Options for a single name. Unlike those in a string, they may be arrays or other objects.

    Returns
    -------
    Recipe

    Examples
    --------
    >>> recipe = make_recipe("ldam + deferred_reweighting") + make_recipe("sam", rho=0.8) + "crt"
    >>> recipe
    ldam + deferred_reweighting + sam(rho=0.8) + crt
    >>> [stage.name for stage in recipe.stages()]
    ['train', 'crt']
    """
    choices: list[Choice]
    if isinstance(recipe, str):
        try:
            choices = _parse_choices(ast.parse(recipe.strip(), mode="eval").body)
        except (SyntaxError, ValueError):  # fmt: skip
            raise ValueError(
                f"Cannot read the recipe {recipe!r}. Join names with +, and put options in "
                "parentheses with text in quotes, as in: ib_oko_mb(k=3, odd='hardest') + sam"
            ) from None
    elif isinstance(recipe, Recipe):
        choices = list(recipe.choices)
    elif isinstance(recipe, nn.Module | Stage):
        choices = [(recipe, {})]
    elif isinstance(recipe, list | tuple):
        choices = [choice for part in recipe for choice in make_recipe(part).choices]
    else:
        raise TypeError(f"recipe must be a name, a loss module, a Stage or a list; got {recipe!r}.")
    if options and len(choices) != 1:
        raise ValueError("Options need a single name. Put each name's options in parentheses.")
    return Recipe(tuple((choice, parsed | options) for choice, parsed in choices))


def _parse_choices(node: ast.expr) -> list[Choice]:
    match node:
        case ast.BinOp(left, ast.Add(), right):
            return _parse_choices(left) + _parse_choices(right)
        case ast.Name(name):
            return [(name, {})]
        case ast.Call(ast.Name(name), [], keywords) if all(item.arg for item in keywords):
            return [(name, {str(item.arg): ast.literal_eval(item.value) for item in keywords})]
    raise SyntaxError
