import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.naive_bayes import MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import check_estimator

from svckit import CoverageWarning, SetClassifier
from svckit.classifier._rows import compute_row_keys
from svckit.heads import EmbeddingClassifier
from svckit.validation import InputError
from tests.simulated import class_coverage, coverage, long_tail, reaches

pytestmark = pytest.mark.filterwarnings("ignore::svckit.CoverageWarning")

CLASS_COUNT = 30
MEANS = 1.2 * np.random.default_rng(0).normal(size=(200, 6))
NAMES = np.array([f"class {index:02}" for index in range(CLASS_COUNT)])


def draw_rows(row_count, seed, prior=None):
    generator = np.random.default_rng(seed)
    prior = long_tail(CLASS_COUNT) if prior is None else prior
    labels = generator.choice(len(prior), row_count, p=prior)
    return MEANS[labels] + generator.normal(size=(row_count, 6)), labels


X, Y = draw_rows(500, 1)
X_TEST, Y_TEST = draw_rows(2000, 2)


def make_memorizer():
    """Its training rows get probability 1, so any leak into calibration loses coverage."""
    return KNeighborsClassifier(25, weights="distance", algorithm="brute")


def measure_coverage(classifier, features, labels):
    sets = classifier.predict_set(features)
    return (sets & (classifier.classes_ == labels[:, None])).any(axis=1).mean()


@pytest.mark.parametrize(("cv", "copy_count"), [(None, 1), (None, 3), (4, 1), (4, 3)])
@pytest.mark.slow
def test_marginal_coverage(cv, copy_count):
    coverages = []
    for seed in range(25):
        features, labels = (np.repeat(a, copy_count, axis=0) for a in draw_rows(300, seed + 10))
        classifier = SetClassifier(make_memorizer(), "lac", alpha=0.2, cv=cv).fit(features, labels)
        coverages.append(measure_coverage(classifier, X_TEST[:500], Y_TEST[:500]))
    assert reaches(coverages, 0.8)
    assert np.mean(coverages) < 0.9 or copy_count > 1
    assert classifier.guarantee_.level == pytest.approx(0.8 if cv is None else 0.58, abs=0.01)


@pytest.mark.parametrize(("cv", "target"), [(None, "marginal"), (3, "marginal"), (None, "macro")])
@pytest.mark.slow
def test_marginal_coverage_allows_for_classes_absent_from_fit(cv, target):
    prior, coverages = long_tail(200, 3000), []
    for seed in range(30):
        classifier = SetClassifier(make_memorizer(), "lac", alpha=0.3, coverage=target, cv=cv)
        classifier.fit(*draw_rows(200, seed, prior))
        coverages.append(measure_coverage(classifier, *draw_rows(300, seed + 100, prior)))
    assert reaches(coverages, 0.7)


@pytest.mark.slow
@pytest.mark.parametrize("cv", [None, 4])
def test_macro_coverage(cv):
    features, labels = draw_rows(3000, 3, np.full(CLASS_COUNT, 1 / CLASS_COUNT))
    macro, marginal = [], []
    for seed in range(20):
        options = {"coverage": "macro", "alpha": 0.2, "cv": cv, "classes": range(CLASS_COUNT)}
        classifier = SetClassifier(make_memorizer(), **options).fit(*draw_rows(1500, seed + 10))
        by_class = class_coverage(classifier.predict_set(features), labels)
        macro.append(np.delete(by_class, classifier.guarantee_.excluded_classes or []).mean())
        marginal.append(by_class @ long_tail(CLASS_COUNT))
    assert reaches(macro, 0.8)
    assert reaches(marginal, 0.8)
    assert np.mean(macro) < 0.9


def test_cross_conformal_p_values_follow_the_definition():
    classifier = SetClassifier(make_memorizer(), "lac", cv=3, classes=range(CLASS_COUNT)).fit(X, Y)
    counts = 1
    for fold in classifier.folds_:
        scores = fold.score.all_labels(fold.read_rows(X_TEST[:20], None, 1).read())
        counts = counts + (fold.tables[0].scores >= scores[:, :, None]).sum(axis=2)
    assert_allclose(classifier.predict_p(X_TEST[:20]), counts / (len(X) + 1), atol=1e-9)


@pytest.mark.parametrize("cv", [None, 3])
@pytest.mark.parametrize(
    "estimator", [RidgeClassifier(), LogisticRegression()], ids=["scores", "proba"]
)
def test_string_labels_and_classes_of_one_row(estimator, cv):
    assert (np.bincount(Y) == 1).any()
    classifier = SetClassifier(estimator, coverage="macro", cv=cv)
    classifier.fit(pd.DataFrame(X), pd.Series(NAMES[Y]))
    sets, lists = classifier.predict_set(X_TEST), classifier.predict_labels(X_TEST)
    assert_array_equal(classifier.classes_, np.unique(NAMES[Y]))
    assert [sorted(names) for names in lists] == [classifier.classes_[row].tolist() for row in sets]
    assert sets.mean() < 0.8
    assert classifier.score(X_TEST, NAMES[Y_TEST]) > 0.3
    assert (sets >= classifier.predict_set(X_TEST, alpha=0.3)).all()
    assert classifier.conformity(X_TEST).shape == sets.shape


@pytest.mark.parametrize("cv", [None, 3])
def test_row_order_does_not_matter(cv):
    order = np.argsort(Y)
    first, second = (
        SetClassifier(LogisticRegression(), cv=cv).fit(X[rows], Y[rows]).predict_set(X_TEST)
        for rows in (slice(None), order)
    )
    assert_array_equal(first, second)


def test_texts_and_sparse_matrices():
    texts = [f"word{label % 5} token{index % 7} id{index}" for index, label in enumerate(Y)]
    pipeline = make_pipeline(CountVectorizer(), MultinomialNB())
    assert SetClassifier(pipeline, cv=3).fit(texts, Y % 5).predict_labels(["word3"]) == [[3]]
    classifier = SetClassifier(LogisticRegression()).fit(csr_array(X), Y)
    assert measure_coverage(classifier, csr_array(X_TEST), Y_TEST) > 0.8


def test_a_frozen_estimator_calibrates_on_every_row():
    is_common = Y < 20
    model = LogisticRegression().fit(X[is_common], Y[is_common])
    classifier = SetClassifier(FrozenEstimator(model), "lac").fit(X_TEST, Y_TEST)
    assert classifier.predictor_.n_calibration_rows_ == len(X_TEST)
    assert len(classifier.classes_) == len(np.unique(Y_TEST))
    features, labels = draw_rows(3000, 4)
    assert measure_coverage(classifier, features, labels) == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("cv", [None, 2])
@pytest.mark.parametrize(
    "estimator",
    [pytest.param(LogisticRegression(), marks=pytest.mark.slow), EmbeddingClassifier()],
    ids=["skops", "own"],
)
def test_save_and_load(estimator, cv, tmp_path):
    classifier = SetClassifier(estimator, coverage="macro", cv=cv, classes=NAMES).fit(X, NAMES[Y])
    classifier.save(tmp_path / "classifier.npz")
    loaded = SetClassifier.load(tmp_path / "classifier.npz")
    sets = loaded.predict_set(X_TEST)
    assert_array_equal(sets, classifier.predict_set(X_TEST))
    assert loaded.guarantee_ == classifier.guarantee_
    assert loaded.evaluate(X_TEST, NAMES[Y_TEST]).coverage == coverage(sets, Y_TEST)


@pytest.mark.slow
def test_other_types_load_only_when_trusted(tmp_path):
    SetClassifier(DecisionTreeClassifier(max_depth=3)).fit(X, Y).save(tmp_path / "tree.npz")
    with pytest.raises(InputError, match=r"trusted=\['sklearn.tree._tree.Tree'\]"):
        SetClassifier.load(tmp_path / "tree.npz")
    loaded = SetClassifier.load(tmp_path / "tree.npz", trusted=["sklearn.tree._tree.Tree"])
    assert loaded.estimators_[0].get_depth() == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimator": LinearRegression()}, "predict_proba or decision_function"),
        ({"estimator": SVC(kernel="precomputed")}, "precomputed kernel"),
        ({"cv": 1}, "cv must be"),
        ({"cv": 3, "coverage": "class_wise"}, "cv supports"),
        ({"cv": 3, "confidence": 0.9}, "cv cannot be combined"),
        ({"calibration_size": 100}, "calibration_size"),
        ({"classes": [0, 1]}, "row"),
    ],
)
def test_errors_name_the_cause(options, message):
    with pytest.raises(InputError, match=message):
        SetClassifier(**{"estimator": LogisticRegression(), **options}).fit(X, Y)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("cv", [None, 2])
def test_scikit_learn_conventions(cv):
    check_estimator(SetClassifier(LogisticRegression(), cv=cv), on_skip=None)


def test_different_rows_with_equal_logits_all_calibrate():
    texts = [f"word{label % 3} {index}" for index, label in enumerate(Y)]
    pipeline = make_pipeline(CountVectorizer(token_pattern=r"word\d"), MultinomialNB())
    classifier = SetClassifier(pipeline, "lac").fit(texts, Y % 3)
    assert classifier.predictor_.n_calibration_rows_ == 150
    assert classifier.predict_labels(["word2"]) == [[2]]


@pytest.mark.parametrize("cv", [None, 3])
def test_discrete_features_are_not_mistaken_for_copies(cv):
    def draw_discrete(seed):
        generator = np.random.default_rng(seed)
        features = generator.integers(2, size=(1500, 3))
        is_noise = generator.random(1500) < 0.05
        return features, np.where(is_noise, generator.integers(4, size=1500), features.sum(axis=1))

    classifier = SetClassifier(DecisionTreeClassifier(), "aps", cv=cv).fit(*draw_discrete(0))
    features, labels = draw_discrete(1)
    assert measure_coverage(classifier, features, labels) > 0.85
    assert classifier.predict_set(features).sum(axis=1).mean() < 1.5


@pytest.mark.parametrize("cv", [None, 3])
def test_a_deterministic_function_of_categorical_features_is_learned(cv):
    features = np.random.default_rng(0).integers(2, size=(600, 4))
    labels = features.sum(axis=1) % 2
    classifier = SetClassifier(DecisionTreeClassifier(), cv=cv).fit(features, labels)
    assert_array_equal(classifier.predict_set(features), np.eye(2, dtype=bool)[labels])


def test_copies_share_a_key_beside_a_categorical_column():
    table = pd.DataFrame({"text": [f"row {index}" for index in range(60)], "source": Y[:60] % 2})
    rows = np.repeat(np.arange(60), 20 + np.arange(60))
    assert len(set(compute_row_keys(table.iloc[rows], Y[rows]))) == 60


@pytest.mark.parametrize("cv", [None, 2])
def test_a_level_that_new_classes_make_unreachable_is_reported(cv):
    with pytest.warns(CoverageWarning, match="pass classes="):
        classifier = SetClassifier(make_memorizer(), "lac", cv=cv).fit(X, np.r_[Y[:400], 100:200])
    assert classifier.new_class_rate_ == pytest.approx(0.2, abs=0.02)


def test_macro_coverage_counts_one_row_classes_as_marginal_misses():
    labels = np.r_[Y[:480], 100:120]
    frozen = FrozenEstimator(RidgeClassifier().fit(X_TEST, Y_TEST))
    classifier = SetClassifier(frozen, "lac", coverage="macro").fit(X, labels)
    calibration = classifier.predictor_.calibration_
    assert np.isinf(calibration.marginal_.scores_).sum() == 20
    assert np.isfinite(calibration.table_.scores).all()


def test_the_classes_of_an_embedding_classifier_are_used():
    features, labels = X[Y > 0], Y[Y > 0]
    by_index = SetClassifier(EmbeddingClassifier(NAMES)).fit(features, labels)
    assert_array_equal(by_index.classes_, NAMES)
    assert by_index.score(X_TEST, Y_TEST) == by_index.score(X_TEST, NAMES[Y_TEST]) > 0.3

    pipeline = make_pipeline(StandardScaler(), EmbeddingClassifier(NAMES))
    assert_array_equal(SetClassifier(pipeline).fit(features, NAMES[labels]).classes_, NAMES)

    head = EmbeddingClassifier(class_embeddings=MEANS[np.unique(Y)])
    classifier = SetClassifier(head, calibration_size=0.8).fit(X, NAMES[Y])
    assert classifier.train_counts_.min() == 0
    assert classifier.estimators_[0].uses_class_embeddings_


def test_a_frozen_estimator_must_be_fitted_on_the_same_kind_of_labels():
    with pytest.raises(NotFittedError):
        SetClassifier(FrozenEstimator(RidgeClassifier())).fit(X, Y)
    with pytest.raises(InputError, match="Pass classes="):
        SetClassifier(FrozenEstimator(RidgeClassifier().fit(X, Y))).fit(X, NAMES[Y])


def test_nullable_integer_labels_stay_integers():
    classifier = SetClassifier(RidgeClassifier()).fit(X, pd.Series(Y, dtype="Int64"))
    assert classifier.classes_.dtype == np.int64


@pytest.mark.parametrize("cv", [None, 3])
def test_coverage_holds_when_one_misclassified_input_recurs(cv):
    def draw_with_repeats(row_count, seed):
        features, labels = draw_rows(row_count, seed, np.array([0.8, 0.2]))
        is_repeat = np.random.default_rng(seed).random(row_count) < 0.15
        features[is_repeat], labels[is_repeat] = MEANS[0], 1
        return features, labels

    test_rows, coverages = draw_with_repeats(1000, 99), []
    for seed in range(12):
        classifier = SetClassifier(RidgeClassifier(), "lac", cv=cv).fit(
            *draw_with_repeats(600, seed)
        )
        coverages.append(measure_coverage(classifier, *test_rows))
    assert min(coverages) > 0.86
