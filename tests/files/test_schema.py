"""The schema step gives the same result for a table in any file format and in memory."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, log_softmax, softmax

from svckit.files import (
    AmbiguousColumnError,
    LogitsData,
    as_logits_data,
    is_table,
    load_logits,
    stream_logits,
)
from svckit.validation import ColumnMismatchError, InputError, encode_labels

RNG = np.random.default_rng(0)
NAMES = np.array("owl ant yak bee cod elk fox gnu hen jay koi asp".split())  # noqa: SIM905
Y = np.arange(240) % 12
LOGITS = 1.5 * RNG.normal(size=(240, 12)) + 4.5 * np.eye(12)[Y]
PROBS = softmax(LOGITS, axis=1)
ORDER = np.argsort(-PROBS, axis=1)
SORTED = np.take_along_axis(PROBS, ORDER, axis=1)
NOISE = RNG.random(240)
RECORDS = [[{"label": str(NAMES[i]), "score": p.item(i)} for i in np.argsort(-p)] for p in PROBS]


def make_frame(values=PROBS, template="{}", names=NAMES):
    return pd.DataFrame(values, columns=[template.format(name) for name in names])


def make_numbered(values, template, start=0):
    return make_frame(values, template, range(start, start + values.shape[1]))


@pytest.fixture(params=["csv", "parquet", "jsonl", "memory"])
def read_table(request, tmp_path):
    def read(table, classes=None):
        if request.param == "memory":
            return as_logits_data(table, classes=classes)
        path = tmp_path / f"table.{request.param}"
        if request.param == "csv":
            table.to_csv(path, index=False)
        elif request.param == "parquet":
            table.to_parquet(path)
        else:
            table.to_json(path, orient="records", lines=True, double_precision=15)
        return load_logits(path, class_names=classes)

    return read


def assert_matches(data, expected=PROBS):
    """Check the scores, and that each label refers to the column of its class."""
    assert data.logits.shape == expected.shape
    is_named = data.class_names is not None and set(data.class_names) == set(NAMES)
    order = [data.class_names.tolist().index(n) for n in NAMES] if is_named else np.arange(12)
    assert_allclose(data.logits[:, order], expected, rtol=1e-6, atol=1e-8)
    assert_array_equal(encode_labels(data.labels, 12, data.class_names), np.asarray(order)[Y])


LAYOUTS = {
    "prefix": make_frame(template="prediction_{}").assign(label=NAMES[Y]),
    "unknown prefix": make_frame(template="animal.{}").assign(label=NAMES[Y], age=40 * NOISE),
    "suffix": make_frame(template="{}_prob").assign(label=Y, rater=Y % 5),
    "brackets": make_frame(template="P({})").assign(label=NAMES[Y]),
    "text order": make_numbered(PROBS, "class_{}").sort_index(axis=1).assign(label=Y),
    "from one": make_numbered(PROBS, "p{}", 1).sort_index(axis=1).assign(label=Y + 1),
    "named from one": make_numbered(PROBS, "V{}", 1).sort_index(axis=1).assign(label=Y + 1),
    "metadata": make_frame().assign(label=NAMES[Y], blur=NOISE, confidence=SORTED[:, 0], fold=1),
    "small metadata": make_frame().assign(label=Y, rate=NOISE / 1000),
    "features": make_numbered(PROBS, "prob_{}").join(make_numbered(LOGITS, "f{}")).assign(y=Y),
    "many features": make_numbered(LOGITS, "feature_{}").join(make_frame()).assign(label=NAMES[Y]),
    "label score": make_frame(template="prob_{}").assign(prob_true=PROBS[range(240), Y], label=Y),
    "label index and name": make_frame().assign(label=11 - Y, label_name=NAMES[Y]),
    "batch axis": pd.DataFrame({"logits": PROBS[:, None].tolist(), "label": Y}),
    "long text": make_frame().assign(label=NAMES[Y], text="lorem, ipsum 1 2 " * 300),
    "one-hot": make_frame(template="pred_{}").join(make_frame(np.eye(12, dtype=int)[Y], "is_{}")),
    "lists": pd.DataFrame({"logits": PROBS.tolist(), "label": Y}),
    "one-hot lists": pd.DataFrame({"probs": PROBS.tolist(), "label": np.eye(12)[Y].tolist()}),
    "embedding": make_frame().assign(label=Y, embedding=LOGITS.tolist()),
    "ranked lists": pd.DataFrame({"index": ORDER.tolist(), "prob": SORTED.tolist(), "label": Y}),
    "ranked": make_numbered(ORDER, "index_{}").join(make_numbered(SORTED, "prob_{}")).assign(y=Y),
    "ranked names": make_numbered(NAMES[ORDER], "top{}_label", 1)
    .join(make_numbered(SORTED, "top{}_score", 1))
    .assign(label=NAMES[Y]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(read_table, layout):
    assert_matches(read_table(LAYOUTS[layout]))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_row_is_read_like_the_rows_of_fit(layout):
    table = LAYOUTS[layout]
    fitted = as_logits_data(table)
    classes = np.arange(12) if fitted.class_names is None else fitted.class_names
    row = table.drop(columns=["label", "y"], errors="ignore").iloc[[7], ::-1]
    data = as_logits_data(row, None, classes, columns=fitted.columns or (), read_labels=False)
    assert_array_equal(data.logits, fitted.logits[[7]])


def test_logits_are_preferred_to_probabilities_of_the_same_classes(read_table):
    table = make_frame(template="prob_{}").join(make_frame(LOGITS, "logit_{}"))
    for labels in (Y, NAMES[Y]):
        assert_matches(read_table(table.assign(label=labels)), LOGITS)


@pytest.mark.parametrize("values", [log_softmax(LOGITS, axis=1), 100 * PROBS])
def test_row_sums_exclude_metadata_on_any_scale(read_table, values):
    assert_matches(read_table(make_frame(values).assign(blur=NOISE, label=Y)), values)


@pytest.mark.parametrize(
    "scores",
    [
        {"scores": RECORDS},
        {"probs": make_frame().to_dict("records")},
        {"labels": NAMES[ORDER].tolist(), "scores": SORTED.tolist()},
    ],
)
def test_nested_columns(tmp_path, scores):
    table = pd.DataFrame({**scores, "label": NAMES[Y], "meta": [{"size": 0.5}] * 240})
    table.to_parquet(tmp_path / "a.parquet")
    table.to_csv(tmp_path / "a.csv", index=False)
    table.to_feather(tmp_path / "a.feather")
    table.to_json(tmp_path / "a.json", orient="records", double_precision=15)
    table.to_json(tmp_path / "b.json", orient="records", double_precision=15, lines=True)
    for data in (as_logits_data(table), *map(load_logits, tmp_path.iterdir())):
        assert_matches(data)


def test_printed_arrays_in_csv(write_file):
    assert_matches(load_logits(write_file(pd.DataFrame({"logits": list(PROBS), "label": Y}))))
    with pytest.raises(ValueError, match="tolist"):
        load_logits(write_file(pd.DataFrame({"logits": list(np.ones((3, 2000))), "label": 0})))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (make_numbered(SORTED, "prob_{}"), "columns are ranks"),
        (
            make_numbered(ORDER[:, :5], "class_{}").join(make_numbered(SORTED[:, :5], "prob_{}")),
            "only its top 5",
        ),
        (pd.DataFrame({"pred": ORDER[:, 0], "confidence": SORTED[:, 0]}), "confidence of the top"),
        (pd.DataFrame({"score": 0.5 + NOISE / 2}), "confidence of the top"),
        (LAYOUTS["ranked names"], "have no order"),
    ],
)
def test_incomplete_ranked_exports_are_rejected(read_table, table, message):
    with pytest.raises(ValueError, match=message):
        read_table(table.assign(label=Y))


@pytest.mark.parametrize("names", [("legit", "fraud"), ("a", "b"), (0, 1)])
@pytest.mark.parametrize("column_class", [0, 1])
@pytest.mark.parametrize("is_ordered", [False, True])
def test_a_single_column_refers_to_the_class_in_its_name(
    read_table, names, column_class, is_ordered
):
    probs = np.column_stack([1 - NOISE, NOISE])
    table = pd.DataFrame({"label": np.array(names)[Y % 2], "amount": 90 * PROBS[:, 0]})
    table[f"prob_{names[column_class]}"] = probs[:, column_class]
    data = read_table(table, names if is_ordered else None)
    assert sorted(data.class_names) == sorted(names)
    assert_allclose(data.logits[:, 0], probs[:, names.index(data.class_names[1])])


@pytest.mark.parametrize("names", [np.array([0, 1]), np.array(["ham", "spam"])])
def test_binary_confidence_is_converted_with_the_predicted_label(read_table, names):
    table = pd.DataFrame({"true_label": names[Y % 2], "pred_label": names[1 * (NOISE > 0.5)]})
    data = read_table(table.assign(confidence=np.maximum(NOISE, 1 - NOISE)))
    assert_array_equal(data.class_names, names)
    assert_allclose(data.logits[:, 1], NOISE)
    assert_allclose(read_table(table.assign(score=NOISE)).logits[:, 0], NOISE)


@pytest.mark.parametrize("dtype", [int, float, bool])
@pytest.mark.parametrize("prefix", ["", "label_"])
def test_a_one_hot_label_table_is_matched_by_name_and_id(write_file, dtype, prefix):
    logits = write_file(make_frame().to_csv(index_label="id"))
    true_values = (
        pd.get_dummies(NAMES[Y], dtype=dtype).add_prefix(prefix).sample(frac=1, random_state=0)
    )
    assert_matches(load_logits(logits, write_file(true_values.to_csv(index_label="id"), "y.csv")))


TAIL_Y = np.minimum(Y, np.arange(240) // 25)  # the last two classes have no row


@pytest.mark.parametrize("read_table", ["csv", "memory"], indirect=True)
@pytest.mark.parametrize("labels", [NAMES[Y], NAMES[TAIL_Y], TAIL_Y, None], ids=range(4))
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("rater", Y % 5),
        ("Confidence", 1.5 * RNG.normal(size=240)),
        ("notes", None),
        ("age", 20 + 40 * NOISE),
        ("blur", NOISE),
        ("longitude", 4 * NOISE - 70),
        ("tilt", 40 * NOISE - 20),
    ],
)
def test_metadata_beside_plain_logits_is_rejected(read_table, labels, name, values):
    table = make_frame(LOGITS).assign(**{name: values})
    table = table if labels is None else table.assign(label=labels)
    with pytest.raises(AmbiguousColumnError, match=r"--ignore-columns|drop it") as error:
        read_table(table)
    assert error.value.columns == (name,)


def test_a_score_and_a_feature_are_not_two_classes(read_table):
    with pytest.raises(AmbiguousColumnError) as error:
        read_table(pd.DataFrame({"label": Y % 2, "risk": NOISE, "amount": 40 * LOGITS[:, 0]}))
    assert error.value.columns == ("amount",)


def test_options_resolve_an_ambiguous_column(write_file):
    path = write_file(make_frame(LOGITS).assign(blur=NOISE, label=NAMES[Y]))
    for options in ({"ignore_columns": "blur"}, {"class_columns": "owl:asp"}):
        assert_matches(load_logits(path, **options), LOGITS)
    assert load_logits(path, class_columns="*").logits.shape == (240, 13)
    kept = load_logits(path, keep_columns="blur", class_names=NAMES)
    assert_matches(kept, LOGITS)
    assert_array_equal(kept.kept_columns["blur"].astype(float), NOISE)


@pytest.mark.parametrize("labels", [NAMES[TAIL_Y], TAIL_Y], ids=["names", "indices"])
def test_a_few_columns_without_labels_are_ambiguous_unless_passed_as_a_matrix(write_file, labels):
    table, label_table = make_frame(LOGITS), pd.DataFrame({"label": labels})
    with pytest.raises(AmbiguousColumnError, match="--class-columns"):
        load_logits(write_file(table.join(label_table)))
    with pytest.raises(AmbiguousColumnError):
        load_logits(write_file(table), write_file(label_table, "y.csv"))
    with pytest.raises(AmbiguousColumnError):
        as_logits_data(table.join(label_table))
    assert as_logits_data(table, labels).logits.shape == (240, 12)


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (make_frame(LOGITS), {}),
        (make_frame(LOGITS).assign(label=NAMES[Y % 6]), {}),
        (make_frame(LOGITS).assign(label=NAMES[TAIL_Y]), {"class_names": NAMES}),
        (make_frame(LOGITS, "logit_{}").assign(label=TAIL_Y), {}),
        (make_numbered(LOGITS, "{}").assign(label=TAIL_Y), {}),
        (make_frame(LOGITS).assign(label=11 * (Y % 2)), {}),
        (make_frame().assign(label=TAIL_Y), {}),
        (make_frame(LOGITS, names=["loss", *NAMES[1:]]).assign(label=Y), {}),
    ],
)
def test_classes_without_labels_load_when_they_are_identified(write_file, table, options):
    assert load_logits(write_file(table), **options).logits.shape == (240, 12)
    if "label" not in table:
        assert next(stream_logits(write_file(table))).logits.shape == (240, 12)


@pytest.mark.parametrize(
    "name", ["long_tail/job_titles", "long_tail/packages", "logits/cifar100_lt_small_cnn"]
)
def test_real_long_tailed_logits_are_all_classes(data_dir, name):
    data = load_logits(data_dir / f"{name}.npz", split=1 if "long" in name else ())
    data = data.take(slice(None, None, len(data.logits) // 1000))
    names = np.array([f"{chr(97 + j % 26)}{j // 26}x" for j in range(data.n_classes)])
    table = make_frame(data.logits, names=names)
    for labels in (names[data.labels], None):
        assert as_logits_data(table, labels).n_classes == data.n_classes
    with pytest.raises(AmbiguousColumnError):
        as_logits_data(table.assign(age=np.linspace(18.5, 90, len(table))), names[data.labels])


def test_python_containers():
    polars, datasets = pytest.importorskip("polars"), pytest.importorskip("datasets")
    wide = make_frame().assign(label=pd.Categorical(NAMES[Y]), id=range(240))
    lists = polars.DataFrame({"logits": PROBS.tolist(), "label": Y})
    features = datasets.Features(
        logits=datasets.List(datasets.Value("float64")),
        label=datasets.ClassLabel(names=NAMES.tolist()),
    )
    dataset = datasets.Dataset.from_dict(lists.to_dict(as_series=False), features=features)
    assert_array_equal(as_logits_data(dataset).class_names, NAMES)
    for table in (
        polars.from_pandas(wide),
        polars.from_pandas(wide).lazy(),
        pa.table(wide),
        wide.to_dict("list"),
        wide.to_dict("records"),
        lists,
        polars.DataFrame({"logits": PROBS, "label": Y}),
        dataset.select(range(239, -1, -1)).select(range(239, -1, -1)),
        {"logits": PROBS, "labels": Y, "class_names": NAMES},
    ):
        assert is_table(table)
        assert_matches(as_logits_data(table))
    for series in (lists["logits"], pd.Series(list(PROBS))):
        assert is_table(series)
        assert_matches(as_logits_data(series, Y))
    for other in (PROBS, PROBS.tolist(), [], iter([]), pd.Series(NOISE), lists["label"], "a.csv"):
        assert not is_table(other)


def test_pipeline_records():
    id2label = dict(enumerate(NAMES.tolist()))
    assert_matches(as_logits_data(RECORDS, NAMES[Y]))
    assert_array_equal(as_logits_data(RECORDS, Y, id2label).logits, PROBS)
    unnamed = [[{"label": f"LABEL_{i}", "score": row[i]} for i in np.argsort(row)] for row in PROBS]
    for classes in (None, id2label):
        assert_array_equal(as_logits_data(unnamed, Y, classes).logits, PROBS)
    with pytest.raises(ValueError, match="id2label"):
        as_logits_data(RECORDS, Y)
    for top in ([row[0] for row in RECORDS], [row[:5] for row in RECORDS]):
        with pytest.raises(ValueError, match="top_k=None"):
            as_logits_data(top, NAMES[Y])


@given(order=st.permutations(range(12)), template=st.sampled_from(["{}", "p_{}", "{} (logit)"]))
def test_columns_are_matched_by_name_in_any_order(order, template):
    table = make_frame(LOGITS, template).iloc[:, list(order)]
    assert_array_equal(as_logits_data(table, Y, NAMES).logits, LOGITS)
    columns = as_logits_data(make_frame(LOGITS, template), Y).columns
    assert_array_equal(as_logits_data(table[:1], None, NAMES, columns=columns).logits, LOGITS[:1])
    data = LogitsData(LOGITS[:, order], np.argsort(order)[Y], NAMES[list(order)])
    assert_matches(as_logits_data(data, classes=NAMES), LOGITS)


def test_prediction_rejects_the_columns_of_another_model():
    table = make_frame(LOGITS)
    for other in (table.assign(emu=NOISE), table.drop(columns="owl"), table.add_prefix("x")):
        with pytest.raises(ColumnMismatchError):
            as_logits_data(other, None, NAMES, columns=NAMES)


def test_classes_select_or_rename_columns_in_memory():
    table = make_frame(LOGITS).assign(age=40 * NOISE)
    fitted = as_logits_data(table, Y, NAMES)
    for data in (fitted, as_logits_data(table, Y, NAMES, columns=fitted.columns or ())):
        assert_matches(data, LOGITS)
    renamed = as_logits_data(make_frame(LOGITS), Y, np.strings.add("x", NAMES))
    assert renamed.class_names[0] == "xowl"
    assert as_logits_data(make_frame(expit(LOGITS)), Y % 6, list("abcdef")).class_names is None


def test_a_column_equal_to_y_is_not_a_class():
    for name in ("label", "digit"):
        assert_matches(as_logits_data(make_frame(LOGITS).assign(**{name: Y}), Y), LOGITS)


def test_a_large_frame_of_floats_is_not_copied():
    values = np.tile(LOGITS, (10, 1))
    table = pd.DataFrame(values, columns=NAMES, copy=False)
    assert np.shares_memory(as_logits_data(table, np.tile(Y, 10)).logits, values)


def test_index_labels_that_follow_another_order_are_rejected():
    table = make_frame().assign(label=Y).sort_index(axis=1)
    with pytest.raises(ColumnMismatchError, match="Use class names as labels"):
        as_logits_data(table, classes=NAMES)


def test_class_names_that_resemble_metadata_or_affixes():
    values = RNG.normal(size=(100, 60))
    names = [f"{first}{second}" for first in "abcdef" for second in "klmnopqrst"]
    names[28:32] = "weight", "Probability theory", "P. putida", "P. fragi"
    assert as_logits_data(make_frame(values, names=names)).class_names.tolist() == names


@pytest.mark.parametrize("name", ["logit_true", "logit_winner", "logit_norm"])
@pytest.mark.parametrize("labels", [Y, NAMES[Y]])
def test_statistics_with_the_affix_of_the_classes_are_metadata(read_table, name, labels):
    values = np.linalg.norm(LOGITS, axis=1) if name == "logit_norm" else LOGITS[range(240), Y]
    table = make_frame(LOGITS, "logit_{}").assign(**{name: values}, label=labels)
    assert_matches(read_table(table), LOGITS)


def test_an_unnumbered_column_among_numbered_logits_is_ambiguous(read_table):
    with pytest.raises(AmbiguousColumnError) as error:
        read_table(make_numbered(LOGITS, "logit_{}").assign(logit_energy=NOISE, label=Y))
    assert error.value.columns == ("logit_energy",)
    probabilities = make_numbered(PROBS[:, :11], "prob_{}").assign(prob_other=PROBS[:, 11], label=Y)
    assert_allclose(read_table(probabilities).logits, PROBS, atol=1e-8)


@pytest.mark.parametrize("header", ["boosting forest", "prob_boosting prob_forest", "a b c d e"])
def test_the_scores_of_several_binary_models_are_not_classes(read_table, header):
    names, labels = header.split(), Y % 2
    scores = expit(LOGITS[:, : len(names)] / 3 + 4 * labels[:, None] - 2)
    with pytest.raises(AmbiguousColumnError, match="several models"):
        read_table(make_frame(scores, names=names).assign(label=labels))


def test_untrained_binary_logits_with_a_common_offset_are_classes(read_table):
    logits = LOGITS[::-1, :2] + 20 * NOISE[:, None]
    assert read_table(make_frame(logits, names=["cat", "dog"]).assign(label=Y % 2)).n_classes == 2


def test_a_series_that_matches_by_index_instead_of_position_is_rejected():
    table, labels = make_frame(), pd.Series(NAMES[Y])
    order = np.random.default_rng(0).permutation(240)
    with pytest.raises(InputError, match=r"y\.loc\[X\.index\]"):
        as_logits_data(table, labels.iloc[order])
    assert_array_equal(as_logits_data(table, labels.set_axis(order)).labels, labels)


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
@pytest.mark.parametrize("layout", ["prefix", "lists"])
def test_json_orientations(tmp_path, orient, layout):
    LAYOUTS[layout].to_json(tmp_path / "table.json", orient=orient, double_precision=15)
    assert_matches(load_logits(tmp_path / "table.json"))


def test_json_documents_with_metadata(write_file):
    rows = [
        {"source": [1, "a", {"b": 2}][index % 3], "probs": PROBS[index].tolist(), "label": label}
        for index, label in enumerate(NAMES[Y].tolist())
    ]
    metadata = {"model": "resnet", "class_names": NAMES.tolist()}
    for content in ({"results": rows}, {"probs": PROBS.tolist(), "labels": Y.tolist()}):
        data = load_logits(write_file(json.dumps(metadata | content), "table.json"))
        assert_array_equal(data.class_names, NAMES)
        assert_matches(data)
    with pytest.raises(ValueError, match="either level could be the rows"):
        load_logits(write_file(pd.DataFrame(PROBS).to_json(), "table.json"))


def test_lists_of_numpy_scalars_in_csv(write_file):
    table = pd.DataFrame({"probs": [str(list(row)) for row in PROBS], "label": Y})
    assert_matches(load_logits(write_file(table)))


def test_binary_labels_minus_one_and_one_name_the_classes(write_file):
    data = load_logits(write_file(pd.DataFrame({"label": 2 * (Y % 2) - 1, "logit": LOGITS[:, 0]})))
    assert_array_equal(encode_labels(data.labels, 2, data.class_names), Y % 2)


@pytest.mark.parametrize("names", [["No", "Yes"], ["negative", "positive"]])
def test_a_single_column_refers_to_the_positive_label(read_table, names):
    data = read_table(pd.DataFrame({"label": np.array(names)[1 - Y % 2], "probability": NOISE}))
    assert data.class_names.tolist() == names
    assert_allclose(data.logits[:, 0], NOISE)


def test_ties_from_rounding_do_not_make_a_class_metadata():
    values = np.random.default_rng(0).integers(400, size=(12, 3000)) / 8
    table = make_frame(values, "logit_w{}", range(5, 3005))
    assert as_logits_data(table).n_classes == 3000
