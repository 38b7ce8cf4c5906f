"""Extend a calibration's guarantee with the predictor's classes and options."""

from collections.abc import Hashable

import numpy as np

from svckit.calibration import Guarantee
from svckit.calibration._guarantee import format_classes, format_level


def extend_guarantee(guarantee: Guarantee, statement: str = "", caveat: str = "") -> Guarantee:
    """Return a copy with sentences appended to its statement and to its caveat."""
    guarantee_text = (
        guarantee.removesuffix(f" {guarantee.caveat}") if guarantee.caveat else guarantee
    )
    joined_caveat = " ".join(filter(None, [guarantee.caveat, caveat])) or None
    extended = Guarantee(f"{guarantee_text} {statement}".rstrip(), caveat=joined_caveat)
    vars(extended).update(vars(guarantee), caveat=joined_caveat)
    return extended


def add_missing_columns(guarantee: Guarantee, classes: np.ndarray, are_excluded: bool) -> Guarantee:
    """State what holds for `classes`, for which the model has no column."""
    subject = f"The model has no column for {len(classes):,} classes ({format_classes(classes)})"
    if set(classes.tolist()) <= set(guarantee.always_included_classes):
        return extend_guarantee(guarantee, f"{subject}, so every set includes them.")
    if are_excluded:
        statement = f"{subject}, so their rows did not calibrate, and no stated level covers them."
        extended = extend_guarantee(guarantee, statement)
        extended.excluded_classes = list(
            dict.fromkeys([*guarantee.excluded_classes, *classes.tolist()])
        )
        return extended
    hint = (
        "To answer such rows with one extra label, omit them from classes= and pass unknown_label=."
    )
    statement = f"{subject}. Their rows count as misses, so the level holds with them included."
    return extend_guarantee(guarantee, statement, hint if guarantee.caveat else "")


def add_unknown_label(guarantee: Guarantee, extra: Guarantee, label: Hashable) -> Guarantee:
    """Join the `guarantee` of the known classes and the `extra` one of the unknown label."""
    assert extra.level is not None
    statement = (
        f"That is for rows of the known classes. A row of any other class gets {label!r} at least "
        f"{format_level(extra.level)} of the time, if it is drawn like those given to fit"
    )
    if extra.confidence is not None:
        statement += f", with probability {format_level(extra.confidence)} over those rows"
    caveat = ""
    if extra.caveat:
        caveat = (
            f"{label!r} is in every set: this level needs at least {extra.required_row_count} "
            "calibration rows of unknown classes."
        )
    extended = extend_guarantee(guarantee, f"{statement}.", caveat)
    if extra.caveat:
        extended.always_included_classes = [*guarantee.always_included_classes, label]
    if guarantee.class_levels is not None:
        extended.class_levels = guarantee.class_levels | {label: extra.level}
        extended.level = min(extended.class_levels.values())
    return extended
