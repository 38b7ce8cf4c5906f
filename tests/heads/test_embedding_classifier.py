import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.utils.estimator_checks import check_estimator

from svckit import SetPredictor
from svckit.heads import EmbeddingClassifier, _summary, compute_class_moments, compute_logits
from svckit.metrics import size_at_coverage
from svckit.validation import InputError

CLASS_COUNT, WIDTH = 60, 32
MEANS = np.random.default_rng(0).normal(size=(CLASS_COUNT, WIDTH))
NAMES = MEANS + 0.7 * np.random.default_rng(1).normal(size=MEANS.shape)
NOISE_SCALES = np.geomspace(0.6, 3, WIDTH)
LONG_TAIL = np.r_[np.geomspace(80, 1, CLASS_COUNT - 8).astype(int), [0] * 8]


def draw_embeddings(counts, seed):
    labels = np.repeat(np.arange(CLASS_COUNT), counts)
    noise = np.random.default_rng(seed).normal(size=(len(labels), WIDTH))
    return MEANS[labels] + noise * NOISE_SCALES + 3, labels


X, Y = draw_embeddings(LONG_TAIL, 2)
X_TEST, Y_TEST = draw_embeddings(20, 3)


def fit_head(features=X, labels=Y, names=None):
    return EmbeddingClassifier(range(CLASS_COUNT), names).fit(features, labels)


def get_balanced_logits(head):
    return head.decision_function(X_TEST) - np.log(head.logit_prior_)


@pytest.fixture(scope="module")
def head():
    return fit_head()


@pytest.fixture(scope="module")
def named_head():
    return fit_head(names=NAMES)


def test_sets_are_smaller_than_those_of_a_probe(head, named_head):
    probe = LogisticRegression(alpha=10, max_iter=300).fit(X, Y)
    probe_logits = np.full((len(X_TEST), CLASS_COUNT), -1e3)
    probe_logits[:, probe.classes_] = probe.predict_log_proba(X_TEST)
    probe_size, size, named_size = (
        size_at_coverage(logits, Y_TEST, 0.8, macro="joint")
        for logits in (probe_logits, get_balanced_logits(head), get_balanced_logits(named_head))
    )
    assert named_size < size < probe_size / 2


def test_a_class_without_rows_is_predicted_from_its_name(head, named_head):
    is_unseen = LONG_TAIL[Y_TEST] == 0
    assert (get_balanced_logits(named_head).argmax(axis=1) == Y_TEST)[is_unseen].mean() > 0.25
    assert np.isfinite(head.decision_function(X_TEST)).all()


def test_uninformative_names_have_no_effect(head):
    other = fit_head(names=np.random.default_rng(4).normal(size=NAMES.shape))
    assert not other.uses_class_embeddings_
    assert_array_equal(other.decision_function(X_TEST), head.decision_function(X_TEST))


def test_logits_are_well_scaled_under_their_prior(named_head):
    counts = np.random.default_rng(5).multinomial(3000, named_head.logit_prior_)
    features, labels = draw_embeddings(counts, 6)
    probabilities = named_head.predict_proba(features).astype(np.float64)
    losses = []
    for exponent in (0.7, 1, 1.4):
        powers = probabilities**exponent
        powers /= powers.sum(axis=1, keepdims=True)
        losses.append(log_loss(labels, powers, labels=range(CLASS_COUNT)))
    assert np.argmin(losses) == 1


@pytest.mark.filterwarnings("ignore:The number of unique classes")
@pytest.mark.parametrize("shot_count", [1, 2, 5])
@pytest.mark.parametrize("names", [None, NAMES], ids=["without_names", "with_names"])
def test_equal_counts_with_some_empty_classes(shot_count, names):
    features, labels = draw_embeddings(shot_count * (LONG_TAIL > 0), 7)
    probe = LogisticRegression(alpha=10).fit(features - 3, labels)
    predicted = fit_head(features, labels, names).predict(X_TEST)
    assert (predicted == Y_TEST).mean() >= probe.score(X_TEST - 3, Y_TEST) - 0.01


def test_row_order_and_duplicates_do_not_matter(head):
    order = np.random.default_rng(0).permutation(np.r_[: len(X), : len(X) : 3])
    actual, expected = (get_balanced_logits(h) for h in (fit_head(X[order], Y[order]), head))
    assert_allclose(actual - actual[:, :1], expected - expected[:, :1], atol=1e-3)


@settings(max_examples=15)
@given(st.integers(1, 12), st.integers(1, 5), st.integers(1, 4), st.sampled_from([0, 1e-8, 1e8]))
def test_any_small_input_gives_probabilities(row_count, width, class_count, scale):
    generator = np.random.default_rng(row_count)
    features = scale * generator.normal(size=(row_count, width))
    labels = generator.integers(class_count, size=row_count)
    names = generator.normal(size=(class_count, width))
    fitted = EmbeddingClassifier(range(class_count), names).fit(features, labels)
    assert_allclose(fitted.predict_proba(features).sum(axis=1), 1, rtol=1e-4)


def test_named_classes_keep_their_order_and_calibrate(tmp_path):
    classes = np.array([f"class {index}" for index in range(CLASS_COUNT)])
    fitted = EmbeddingClassifier(classes, NAMES).fit(X, classes[Y])
    assert_array_equal(fitted.classes_, classes)
    assert_array_equal(fitted.train_counts_, LONG_TAIL)
    logits = fitted.decision_function(X_TEST)
    predictor = SetPredictor(coverage="macro", classes=classes, logit_prior=fitted.logit_prior_)
    sets = predictor.fit(logits[::2], classes[Y_TEST[::2]]).predict(logits[1::2])
    assert sets[np.arange(len(sets)), Y_TEST[1::2]].mean() > 0.85

    fitted.save(tmp_path / "head.npz")
    loaded = EmbeddingClassifier.load(tmp_path / "head.npz")
    assert_array_equal(loaded.decision_function(X_TEST), logits)
    assert_array_equal(compute_logits(X_TEST, fitted.arrays_), logits)


def test_a_memory_map_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(_summary, "_MAX_EXEMPLARS", 200)
    monkeypatch.setattr(_summary, "_SUM_BLOCK_VALUES", 1 << 16)
    features = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float16, (100_000, 256))
    labels = np.arange(len(features)) % 4
    features[:] = np.random.default_rng(0).random(features.shape, dtype=np.float32)
    features[np.arange(len(labels)), labels] += 2
    tracemalloc.start()
    fitted = EmbeddingClassifier(n_jobs=1).fit(features, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < features.nbytes / 2
    assert fitted.score(features[:1000], labels[:1000]) > 0.99


def test_errors_name_the_cause(head):
    invalid = X.copy()
    invalid[17, 3] = np.nan
    for call in (lambda: fit_head(invalid), lambda: head.predict(invalid)):
        with pytest.raises(InputError, match="Row 17 of X contains NaN"):
            call()
    with pytest.raises(InputError, match="class_embeddings has 5 columns"):
        fit_head(names=NAMES[:, :5])
    with pytest.raises(InputError, match="59 rows for 60 classes"):
        fit_head(names=NAMES[1:])
    with pytest.raises(InputError, match="row 1"):
        EmbeddingClassifier(["a", "b"]).fit(X[:2], ["a", "c"])


@pytest.mark.slow
def test_scikit_learn_conventions():
    check_estimator(EmbeddingClassifier(), on_skip=None)


def test_class_moments_match_the_definitions():
    batches = [(X[:100] + 1e6, Y[:100]), (X[100:] + 1e6, Y[100:])]
    moments = compute_class_moments(batches, LONG_TAIL)
    residuals = X + 1e6 - moments.center - moments.means[Y]
    assert_allclose(moments.center, X.mean(axis=0) + 1e6)
    assert_allclose(moments.total, np.cov(X.T, bias=True), atol=1e-7)
    assert_allclose(moments.within, np.cov(residuals.T, bias=True), atol=1e-7)
    assert not moments.solve_discriminant(0.3)[LONG_TAIL == 0].any()


def test_columns_of_different_units_need_no_scaling():
    features, labels = load_wine(return_X_y=True)
    fitted = EmbeddingClassifier().fit(features[::2], labels[::2])
    assert fitted.score(features[1::2], labels[1::2]) > 0.92


def test_codes_among_meaningful_names_are_dropped():
    is_code = np.arange(CLASS_COUNT) % 2 == 1
    codes = 1 + 0.3 * np.random.default_rng(4).normal(size=NAMES.shape)
    fitted = fit_head(names=np.where(is_code[:, None], codes, NAMES))
    is_used = fitted.arrays_["raw_names"].any(axis=1)
    assert is_used[is_code].mean() < 0.15
    assert is_used[~is_code].mean() > 0.8


def test_no_rows_index_labels_and_a_generator_as_seed(tmp_path):
    fitted = EmbeddingClassifier(list("abc"), random_state=np.random.default_rng(0))
    fitted.fit(X[Y < 3], Y[Y < 3]).save(tmp_path / "head.npz")
    assert EmbeddingClassifier.load(tmp_path / "head.npz").score(X[Y < 3], Y[Y < 3]) > 0.9
    assert fitted.decision_function(X[:0]).shape == (0, 3)


@pytest.mark.parametrize("signal", [0, 0.1, 0.2])
def test_near_copies_of_training_rows_get_their_class(signal):
    for seed in range(6):
        generator = np.random.default_rng(seed)
        means = signal * generator.normal(size=(4, 384))
        labels = generator.choice(4, 48, p=[0.4, 0.3, 0.2, 0.1])
        rows = means[labels] + generator.normal(size=(48, 384))
        copies = rows + 0.1 * generator.normal(size=rows.shape)
        assert EmbeddingClassifier().fit(rows, labels).score(copies, labels) > 0.9
