"""Format what the commands print."""

__lazy_modules__ = ["pandas", "sklearn.base", "tqdm"]

import json
import sys
import textwrap
from collections.abc import Iterable, Iterator

import pandas as pd
from sklearn.base import BaseEstimator
from tqdm import tqdm

from svckit.files import LogitsData
from svckit.files._errors import format_names


def describe_data(path: str, data: LogitsData) -> str:
    """Summarize what was read, so that a misread table is noticed."""
    names = "" if data.class_names is None else f" ({format_names(data.class_names, 5)})"
    return f"{path}: {len(data.logits):,} rows, {data.n_classes:,} classes{names}"


def describe_features(path: str, features: pd.DataFrame, class_count: int) -> str:
    columns = f"{features.shape[1]:,} features ({format_names(features, 5)})"
    return f"{path}: {len(features):,} rows, {class_count:,} classes, {columns}"


def summarize_fit(estimator: BaseEstimator) -> dict:
    """Return the guarantee, and the fitted attributes that the estimator has, for JSON."""
    names = ("n_calibration_rows", "n_tuning_rows", "probability_cutoffs", "best_precision")
    values = {name: getattr(estimator, f"{name}_", None) for name in names}
    summary = {name: value for name, value in values.items() if value is not None}
    return summary | {"guarantee": str(estimator.guarantee_)}


def wrap_text(text: object) -> str:
    return "\n".join(textwrap.fill(line, 88) for line in str(text).splitlines())


def print_json(content: object) -> None:
    """Print strict JSON, with null for NaN and infinity."""
    print(json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None), indent=2))


def show_progress(batches: Iterable[LogitsData]) -> Iterator[LogitsData]:
    """Pass the batches on, counting their rows on standard error if it is a terminal."""
    if not sys.stderr.isatty():
        yield from batches
        return
    with tqdm(unit=" rows", delay=1, leave=False) as progress:
        for batch in batches:
            yield batch
            progress.update(len(batch.logits))
