import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from svckit import SetPredictor
from svckit._storage import SavableEstimator, load_estimator
from svckit.adjust import EMPrior, SADEAggregate
from svckit.calibration import LabelWeighted
from svckit.scores import RAPS
from tests.simulated import draw

Z, Y = draw(500, 3)
UNLABELED = draw(5000, 3, seed=1)[0]


def test_names_and_keyed_counts_round_trip(tmp_path):
    frame = pd.DataFrame(Z, columns=["é", "=1+1", "<b>"])
    counts = pd.Series({"<b>": 3, "é": 50})
    predictor = SetPredictor(train_counts=counts, random_state=np.random.default_rng(0))
    predictor.fit(frame, Y).save(tmp_path / "p.npz")
    loaded = SetPredictor.load(tmp_path / "p.npz")
    assert loaded.predict_labels(frame) == predictor.predict_labels(frame)
    assert loaded.fit(frame, Y).train_counts_.tolist() == [50, 0, 3]
    assert all(array.dtype != object for array in np.load(tmp_path / "p.npz").values())


def test_a_loaded_predictor_refits_with_its_series_of_classes(tmp_path):
    SetPredictor(classes=pd.Series(["c", "a", "b"])).fit(Z, Y).save(tmp_path / "p.npz")
    assert SetPredictor.load(tmp_path / "p.npz").fit(Z, Y).classes_.tolist() == ["c", "a", "b"]


@pytest.mark.parametrize(
    "options",
    [
        {"adjust": EMPrior([1, 1, 1], unlabeled=UNLABELED)},
        {"coverage": LabelWeighted(unlabeled=UNLABELED)},
        {"adjust": SADEAggregate(UNLABELED, UNLABELED + 1, n_models=1)},
    ],
)
def test_rows_that_only_fit_reads_are_not_saved(tmp_path, options):
    predictor = SetPredictor("lac", **options).fit(Z, Y)
    predictor.save(tmp_path / "p.npz")
    assert (tmp_path / "p.npz").stat().st_size < UNLABELED.nbytes / 2
    loaded = SetPredictor.load(tmp_path / "p.npz")
    assert np.array_equal(loaded.predict(Z), predictor.predict(Z))
    assert loaded.guarantee_ == predictor.guarantee_
    with pytest.raises(RuntimeError, match="does not keep the rows"):
        loaded.fit(Z, Y)


def test_a_failed_save_keeps_the_old_file(tmp_path):
    SetPredictor().fit(Z, Y).save(tmp_path / "p.npz")
    before = (tmp_path / "p.npz").read_bytes()
    with pytest.raises(TypeError, match="data, never code"):
        SetPredictor(lambda z: -z).fit(Z, Y).save(tmp_path / "p.npz")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def replace_in_header(path, old, new):
    arrays = dict(np.load(path))
    header = json.dumps(json.loads(arrays["header"].tobytes())).replace(old, new)
    np.savez(path, **arrays | {"header": np.frombuffer(header.encode(), np.uint8)})


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "damaged"),
        (lambda path: path.write_bytes(pickle.dumps(SetPredictor())), "not a predictor"),
        (lambda path: replace_in_header(path, '"allow_empty": true, ', ""), "missing.*allow_empty"),
        (lambda path: replace_in_header(path, '"size":', '"extra": 1, "size":'), "unknown.*extra"),
        (lambda path: np.savez(path, logits=Z), "not a predictor"),
        (lambda path: replace_in_header(path, '"version": 2', '"version": 3'), "newer svckit"),
        (
            lambda path: replace_in_header(path, '"calibration.marginal"', '"pathlib.Path"'),
            "not defined here",
        ),
    ],
)
def test_invalid_files_are_rejected(tmp_path, corrupt, message):
    SetPredictor().fit(Z, Y).save(tmp_path / "p.npz")
    corrupt(tmp_path / "p.npz")
    with pytest.raises(ValueError, match=message):
        SetPredictor.load(tmp_path / "p.npz")


@pytest.mark.parametrize("field", ["allow_empty", "scores_", "penalty", "classes_"])
def test_a_version_1_file_with_a_missing_field_is_rejected(tmp_path, field):
    name = "lac" if field == "scores_" else "raps"
    shutil.copy(Path(__file__).parents[1] / f"stored/v1/predictors/{name}.npz", tmp_path / "p.npz")
    replace_in_header(tmp_path / "p.npz", f'"{field}"', '"other"')
    with pytest.raises(ValueError, match=f"damaged.*{field}"):
        SetPredictor.load(tmp_path / "p.npz")


class ScaledRAPS(RAPS):
    def __init__(self, scale=1.0):
        super().__init__()
        self.scale = scale

    def fit(self, task, held_out):
        self.class_count_ = task.n_classes
        return self


class Counter(SavableEstimator):
    def __init__(self, table=None):
        self.table = table

    def fit(self):
        self.names_ = np.array(["a", 1], dtype=object)
        return self


def test_user_subclasses_keep_their_public_attributes(tmp_path):
    SetPredictor(ScaledRAPS(2.0)).fit(Z, Y).save(tmp_path / "p.npz")
    score = SetPredictor.load(tmp_path / "p.npz").score_
    assert (type(score), score.scale, score.class_count_) == (ScaledRAPS, 2.0, 3)


def test_a_file_loads_only_as_its_own_class(tmp_path):
    table = pd.DataFrame({"class": ["a", "b"], "count": [1, 2]})
    Counter(table).fit().save(tmp_path / "p.npz")
    with pytest.raises(ValueError, match="contains a Counter, not a SetPredictor"):
        SetPredictor.load(tmp_path / "p.npz")
    loaded = load_estimator(tmp_path / "p.npz", SetPredictor, Counter)
    assert loaded.table.equals(table)
    assert loaded.names_.tolist() == ["a", 1]


def test_an_undeclared_attribute_of_a_builtin_class_is_not_saved_silently(tmp_path):
    predictor = SetPredictor("lac").fit(Z, Y)
    predictor.score_.cache_ = 1
    with pytest.raises(TypeError, match="cache_"):
        predictor.save(tmp_path / "p.npz")
