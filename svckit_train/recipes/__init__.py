"""Recipes: each method is a function from stages to stages, and methods compose with ``+``."""

from svckit_train.recipes import (  # noqa: F401  (importing registers their recipes)
    contrastive,
    decoupling,
    default,
    ensembles,
    geometry,
    har,
    meta,
    mixing,
    noise,
    pretrained,
    prototypes,
    resampling,
    sam,
    self_supervised,
    unequal,
    weights,
)
from svckit_train.recipes.registry import (
    Recipe,
    RecipeLike,
    change_last,
    make_recipe,
    recipe_names,
    register_recipe,
)

__all__ = ["Recipe", "RecipeLike", "change_last", "make_recipe", "recipe_names", "register_recipe"]
