"""The statement of a guarantee, and the caveats that calibrations share."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np


class Caveat(NamedTuple):
    """Why the sets are larger, or the guarantee narrower, than requested."""

    message: str
    #: The calibration rows needed, in total or per class or group, if there are too few.
    required_row_count: int | None = None


class Guarantee(str):
    """The guarantee of a fitted predictor: a string, with its terms as attributes.

    Parameters
    ----------
    promise : str
        The statement. The string is this, followed by the caveat.
    kind, level, caveat, excluded_classes, confidence, class_levels, always_included_classes
        See the attributes.

    Attributes
    ----------
    kind : str
        "marginal", "macro", "class_wise", "group", "shifted", "pac", "risk", "long_run", "size",
        "precision" or "none".
    level : float or None
        The guaranteed coverage. With a level per class, the lowest of them.
    class_levels : dict or None
        The guaranteed coverage of each class, if `alpha` was given per class.
    confidence : float or None
        The probability, over the calibration rows, that the fitted predictor reaches the level.
        None if the level holds on average over calibration sets.
    excluded_classes : list
        The classes that a macro average leaves out.
    always_included_classes : list
        The classes that are in every set because their own threshold is infinite.
    caveat : str or None
        Why the sets are larger, or the guarantee narrower, than requested. `fit` warns with it.
    required_row_count : int or None
        If the caveat is a lack of calibration rows, the number needed in total, or per class or
        group.
    """

    kind: str
    level: float | None
    class_levels: dict | None
    confidence: float | None
    excluded_classes: list
    always_included_classes: list
    caveat: str | None
    required_row_count: int | None

    def __new__(
        cls,
        promise: str,
        kind: str = "none",
        level: float | None = None,
        caveat: str | Caveat | None = None,
        excluded_classes: Sequence | np.ndarray = (),
        *,
        confidence: float | None = None,
        class_levels: dict | None = None,
        always_included_classes: Sequence | np.ndarray = (),
    ) -> Self:
        message, row_count = caveat if isinstance(caveat, Caveat) else (caveat, None)
        self = super().__new__(cls, promise if message is None else f"{promise} {message}")
        self.kind, self.level, self.confidence = kind, level, confidence
        self.class_levels, self.caveat, self.required_row_count = class_levels, message, row_count
        self.excluded_classes = np.asarray(excluded_classes).tolist()
        self.always_included_classes = np.asarray(always_included_classes).tolist()
        return self


def format_level(level: float) -> str:
    """Format a requested level as a percentage, without trailing zeros."""
    return f"{100 * level:.6g}%"


def format_classes(classes: Sequence | np.ndarray) -> str:
    """List the first five classes, for a message."""
    return ", ".join(map(str, classes[:5])) + (", ..." if len(classes) > 5 else "")


def format_confidence(confidence: float | None, scope: str = "") -> str:
    """Return the sentence that states `confidence`, with a leading space; empty for None."""
    if confidence is None:
        return ""
    return (
        f" This holds for this fit{scope}, with probability {format_level(confidence)} over the "
        "calibration rows."
    )


def explain_full_sets(threshold: float, row_count: int, required_row_count: int) -> Caveat | None:
    """Explain an infinite pooled threshold."""
    if threshold < np.inf:
        return None
    if row_count < required_row_count:
        return Caveat(
            f"Every set holds all classes: this level needs at least {required_row_count} "
            f"calibration rows, and there are {row_count}. Add rows or raise alpha.",
            required_row_count,
        )
    return Caveat(
        "Every set holds all classes, because the true label is ruled out (probability zero) in "
        "too many calibration rows. Pass logits or unrounded probabilities, or raise alpha."
    )


def make_class_wise_guarantee(
    alpha: float | np.ndarray,
    classes: np.ndarray,
    counts: np.ndarray,
    required_counts: np.ndarray,
    thresholds: np.ndarray,
    confidence: float | None,
    kind: str = "class_wise",
) -> Guarantee:
    """State per-class coverage, and explain the classes whose threshold is infinite."""
    class_levels = None
    if isinstance(alpha, np.ndarray):
        class_levels = dict(zip(classes.tolist(), (1 - alpha).tolist(), strict=True))
        listed = format_classes([f"{c}: {format_level(v)}" for c, v in class_levels.items()])
        frequency = f"as often as its level ({listed})"
    else:
        frequency = f"{format_level(1 - alpha)} of the time"
    is_included, is_short = thresholds == np.inf, counts < required_counts
    caveat = None
    if is_included.any():
        required = int((required_counts * is_short).max()) or None
        cause = (
            f"this level needs at least {required} calibration rows of each. coverage='macro' "
            "gives small sets without them."
            if required
            else "the model gives them probability zero in too many of their own rows. Pass logits "
            "or unrounded probabilities, or raise alpha."
        )
        caveat = Caveat(
            f"{is_included.sum():,} of {len(classes):,} classes are in every set "
            f"({format_classes(classes[is_included])}): {cause}",
            required,
        )
    return Guarantee(
        f"Class-wise coverage: each of the {len(classes):,} classes is in its rows' sets at least "
        f"{frequency}, whatever the mix of classes."
        + format_confidence(confidence, " and for every class at once"),
        kind,
        float(1 - np.max(alpha)),
        caveat,
        confidence=confidence,
        class_levels=class_levels,
        always_included_classes=classes[is_included],
    )
