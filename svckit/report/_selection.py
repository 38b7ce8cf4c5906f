"""The candidate methods, and the rule that selects one."""

from collections.abc import Mapping, Sequence
from typing import Any

DEFAULT_METHOD = "auto"
#: Another method must be smaller than the default by this fraction, or noise would often select it.
MIN_IMPROVEMENT = 0.05

METHOD_DESCRIPTIONS = {
    "auto": "a score fitted on held-out rows",
    "pas": "probability divided by the class prior",
    "lac": "one threshold on the probability",
    "raps": "cumulative probability, with a penalty on the rank",
    "saps": "the top probability, then the rank only",
    "aps": "cumulative probability",
}
COVERAGE_SCOPES = {
    "macro": "on average over classes and over rows",
    "marginal": "on average over rows",
    "class_wise": "for every class",
}


def list_candidates(coverage: str, n_classes: int, lacks_classes: bool = False) -> list[str]:
    """List the methods for a guarantee as `compare` names them, the default first."""
    names = list(METHOD_DESCRIPTIONS)
    if n_classes == 2:  # the sets of a rank-based score have no probability cut-off
        names = [DEFAULT_METHOD, "pas", "lac"]
    if coverage != "macro":  # PAS is optimal for macro coverage only
        names.remove("pas")
    elif lacks_classes:  # such rows would favor the scores that ignore the class prior
        names = [DEFAULT_METHOD, "pas"]
    return [f"{name}/{coverage}" for name in names]


def list_alternatives(coverage: str) -> list[str]:
    """List one method for each other guarantee. The first is the baseline of the plots."""
    methods = {"marginal": "lac", "macro": DEFAULT_METHOD, "class_wise": "lac"}
    return [f"{name}/{kind}" for kind, name in methods.items() if kind != coverage]


def select_method(rows: Sequence[Mapping[str, Any]], coverage: str) -> tuple[str, dict[str, float]]:
    """Return the first method unless another has significantly smaller sets, and all the sizes."""
    column = "size_at_joint" if coverage == "macro" else "mean_size"
    sizes, default = {row["method"]: row[column] for row in rows}, rows[0]
    smaller = [
        row["method"]
        for row in rows
        if row[column] < (1 - MIN_IMPROVEMENT) * default[column]
        and row[f"{column}_high"] < default[f"{column}_low"]
    ]
    return min(smaller, key=sizes.__getitem__, default=default["method"]), sizes
