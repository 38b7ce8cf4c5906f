"""Read tables of raw features, and build a `SetClassifier` for them."""

import argparse
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from svckit._blocks.identity import RowIdentity, identify_hashes
from svckit.classifier import SetClassifier
from svckit.cli._arguments import select_given
from svckit.cli._estimators import make_coverage
from svckit.cli._inputs import load_classes
from svckit.files import LogitsData, ReadError, read_table
from svckit.files._array_fields import find_array
from svckit.files._arrays import ARRAY_READERS
from svckit.files._errors import format_names, wrap_read_errors
from svckit.files._options import BATCH_SIZE, ReadOptions
from svckit.files._schema import names
from svckit.heads import EmbeddingClassifier

#: A text column with more distinct values than this, and with spaces, is free text.
_MAX_CATEGORY_COUNT = 50


@dataclass
class FeatureTable:
    """The features of n rows, with their labels, ids and the columns to copy to the output."""

    features: pd.DataFrame
    labels: np.ndarray  # zeros if they are not needed
    ids: pd.Series | None
    kept_columns: pd.DataFrame

    def take(self, rows: np.ndarray | slice) -> Self:
        return replace(
            self,
            features=self.features.iloc[rows],
            labels=self.labels[rows],
            ids=None if self.ids is None else self.ids.iloc[rows],
            kept_columns=self.kept_columns.iloc[rows],
        )

    def identify_rows(self) -> RowIdentity:
        hashes = pd.util.hash_pandas_object(self.features, index=False).to_numpy()
        return identify_hashes(hashes, np.unique(self.labels, return_inverse=True)[1])

    def iterate_batches(self, class_count: int) -> Iterator[LogitsData]:
        """Yield the rows in the form that `write_sets` takes."""
        step = max(BATCH_SIZE // max(class_count, self.features.shape[1]), 1)
        for start in range(0, len(self.features), step):
            batch = self.take(slice(start, start + step))
            kept = batch.kept_columns.astype(object).where(batch.kept_columns.notna(), None)
            yield LogitsData(
                batch.features,
                ids=None if batch.ids is None else batch.ids.to_numpy(),
                id_name="id" if batch.ids is None else str(batch.ids.name),
                kept_columns={name: values.to_numpy() for name, values in kept.items()},
            )


def load_features(
    args: argparse.Namespace,
    path: str,
    fitted: SetClassifier | None = None,
    needs_labels: bool = True,
) -> FeatureTable:
    """Read a table, or an array file with `features`. With `fitted`, select its columns."""
    kept_names = getattr(args, "keep_columns", None) or []
    text_names = [] if fitted is None else _list_text_columns(fitted)
    table = _read_frame(args, path, [*text_names, *kept_names, args.id_column])
    with wrap_read_errors(path):
        if args.split:
            table = table[_get_column(table, "split").astype(str).isin(args.split)]
        if table.empty:
            raise ReadError("it has no rows" + (" in those splits." if args.split else "."))
        kept = pd.DataFrame({name: _get_column(table, name) for name in kept_names}, table.index)
        table = table.drop(columns=[_get_column(table, n).name for n in args.ignore_columns or ()])
        label_names = (
            [args.label_column] if args.label_column else _find_columns(table, names.is_label_name)
        )
        labels = _read_labels(table, label_names) if needs_labels else np.zeros(len(table))
        id_names = [
            name for name in _find_columns(table, names.is_id_name) if table[name].is_unique
        ]
        id_names = [args.id_column] if args.id_column else id_names
        ids = _get_column(table, id_names[0]) if id_names else None
        features = _expand_lists(table)
        if fitted is not None and hasattr(fitted, "feature_names_in_"):
            if missing := [name for name in fitted.feature_names_in_ if name not in features]:
                raise ReadError(f"it lacks the features {format_names(missing)}.")
            features = features[list(fitted.feature_names_in_)]
        else:
            features = features.drop(columns=[*label_names, *id_names, "split"], errors="ignore")
            text_names = list(features.select_dtypes(exclude=["number", "bool"]))
        if not features.shape[1]:
            raise ReadError("it has no feature columns.")
        features = features.astype({n: "str" if n in text_names else float for n in features})
    return FeatureTable(features.fillna(dict.fromkeys(text_names, "")), labels, ids, kept)


def _find_columns(table: pd.DataFrame, is_match: Callable[[str], bool]) -> list[str]:
    return [name for name in table if is_match(name)]


def _read_frame(args: argparse.Namespace, path: str, text_names: Collection[str]) -> pd.DataFrame:
    options = select_given(args, "header", "encoding", "max_gib")
    if (reader := ARRAY_READERS.get(Path(path).suffix.lower())) is None:
        return read_table(path, text_columns=text_names, **options)
    with wrap_read_errors(path) as file:
        stored = reader(file, ReadOptions(**options))
        known = [name for name in ("features", "embeddings", "X", "arr_0") if name in stored]
        features = np.asarray(
            find_array(stored, "features", args.key or next(iter(known), "features"))
        )
        table = pd.DataFrame(features).add_prefix("x")
        for column, field in (("label", "labels"), ("id", "ids"), ("split", "split")):
            if (values := find_array(stored, field)) is not None:
                table[column] = values
        return table


def _get_column(table: pd.DataFrame, name: str) -> pd.Series:
    if name not in table:
        raise ReadError(f"it has no column {name!r}. Its columns are {format_names(table, 12)}.")
    return table[name]


def _read_labels(table: pd.DataFrame, label_names: list[str]) -> np.ndarray:
    if len(label_names) != 1:
        candidates = format_names(label_names or table)
        raise ReadError(f"choose its label column with --label-column, from {candidates}.")
    values = _get_column(table, label_names[0])
    if values.isna().any():
        raise ReadError(f"data row {values.isna().idxmax() + 1} has no label. Remove that row.")
    return np.array(values.tolist())


def _expand_lists(table: pd.DataFrame) -> pd.DataFrame:
    """Give each element of a column of lists, such as an embedding, its own column."""
    parts = [
        pd.DataFrame(np.stack(table[name].tolist()), table.index).add_prefix(f"{name}_")
        for name in table
        if isinstance(table[name].iloc[0], np.ndarray)
    ]
    scalars = [name for name in table if not isinstance(table[name].iloc[0], np.ndarray)]
    return pd.concat([table[scalars], *parts], axis=1)


def _list_text_columns(classifier: SetClassifier) -> list[str]:
    estimator = classifier.estimators_[0]
    steps = (
        estimator[0].transformers
        if isinstance(estimator, Pipeline) and isinstance(estimator[0], ColumnTransformer)
        else []
    )
    columns = (np.atleast_1d(c).tolist() for name, _, c in steps if name.startswith("text"))
    return [name for group in columns for name in group]


def make_classifier(args: argparse.Namespace, features: pd.DataFrame) -> SetClassifier:
    return SetClassifier(
        _make_estimator(args.estimator, features, args.seed),
        method=args.method,
        coverage=make_coverage(args),
        classes=load_classes(args),
        allow_empty=not args.no_empty,
        random_state=args.seed,
        **select_given(args, "alpha", "confidence", "cv"),
    )


def _make_estimator(name: str, features: pd.DataFrame, seed: int) -> BaseEstimator:
    numeric = list(features.select_dtypes("number"))
    text = [column for column in features if column not in numeric]
    free_text = [
        column
        for column in text
        if features[column].nunique() > _MAX_CATEGORY_COUNT
        and features[column].str.contains(" ").any()
    ]
    if unsupported := {"embedding": text, "gradient_boosting": free_text}.get(name):
        raise ValueError(
            f"--estimator {name} cannot read the text in {format_names(unsupported)}. List it in "
            "--ignore-columns, or use --estimator logistic."
        )
    if name == "embedding":
        return EmbeddingClassifier()
    categories = [column for column in text if column not in free_text]
    encoder = OneHotEncoder(handle_unknown="ignore", max_categories=255)
    steps = [
        (
            "numeric",
            make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler()),
            numeric,
        ),
        ("text_categories", encoder, categories),
        *((f"text_{i}", TfidfVectorizer(sublinear_tf=True), c) for i, c in enumerate(free_text)),
    ]
    classifiers = {
        # TF-IDF rows have unit norm, so they need a weaker penalty than standardized columns.
        "logistic": LogisticRegression(alpha=0.05 if free_text else 1.0, max_iter=1000),
        "random_forest": RandomForestClassifier(random_state=seed),
        "gradient_boosting": HistGradientBoostingClassifier(
            early_stopping=False, random_state=seed
        ),
    }
    transformer = ColumnTransformer(steps, sparse_threshold=1.0 if free_text else 0.0)
    return make_pipeline(transformer, classifiers[name])
