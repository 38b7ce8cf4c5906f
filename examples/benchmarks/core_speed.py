"""Time fit plus predict against TorchCP, MAPIE and crepes, in one process.

    python examples/benchmarks/core_speed.py [DATA] [--tables scores small rows calibrations peers]

Each shape has that many calibration rows and as many test rows. svckit runs with its defaults, so
it validates its input and tunes `raps` and `saps`. TorchCP gets tensors and fixed parameters, and
MAPIE and crepes get probabilities, as svckit does in their table. The libraries alternate, and the
best time counts. A ratio above 1x means that svckit is faster. "passes" is svckit's time divided by
that of one `max` along the rows of both arrays.
"""

import argparse
import time
import warnings
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from torchcp.classification import predictor as torchcp_predictors
from torchcp.classification import score as torchcp_scores

from svckit import SetPredictor, load_logits, scores
from svckit._utils.tables import format_markdown_table

SHAPES = ["200000x10", "50000x100", "25000x1000", "300x50257"]
SMALL_SHAPES = [(500, 10), (5000, 10), (1000, 100), (5000, 100)]
REAL_FILES = ["logits/cifar10_resnet20", "logits/cifar100_resnet20"]
TORCHCP_SCORES = {
    "lac": torchcp_scores.LAC,
    "aps": torchcp_scores.APS,
    "raps": lambda: torchcp_scores.RAPS(penalty=0.01, kreg=5),
    "saps": torchcp_scores.SAPS,
    "top_k": torchcp_scores.TOPK,
    "margin": torchcp_scores.Margin,
}
#: The tuned methods at TorchCP's fixed parameters.
FIXED_SCORES = {"raps": scores.RAPS(0.01, 5), "saps": scores.SAPS(0.2)}
TORCHCP_PREDICTORS = {
    "marginal": torchcp_predictors.SplitPredictor,
    "class_wise": torchcp_predictors.ClassConditionalPredictor,
    "clustered": torchcp_predictors.ClusteredPredictor,
    "rc3p": torchcp_predictors.RC3PPredictor,
}


def simulate_inputs(row_count, class_count):
    """Return calibration logits, their labels, and test logits, of a top-1 accuracy near 0.7."""
    rng = np.random.default_rng(0)
    signal = 0.3 + (2 * np.log(class_count)) ** 0.5
    labels = rng.integers(class_count, size=2 * row_count)
    logits = rng.standard_normal((2 * row_count, class_count), dtype=np.float32)
    logits[np.arange(2 * row_count), labels] += signal
    logits *= signal
    return logits[:row_count], labels[:row_count], logits[row_count:]


def format_shape(logits):
    return "{:,} x {:,}".format(*logits.shape)


def time_jobs(jobs, budget=0.25):
    """Return each job's best time. The jobs alternate until each has run for `budget` seconds.

    The first call may import modules, so it counts toward the budget only if it exceeds 1.5 s.
    """
    times = [[] for _ in jobs]

    def is_finished(seconds):
        return sum(seconds[1:]) >= budget or sum(seconds[:1]) > 1.5

    while not all(map(is_finished, times)):
        for job, seconds in zip(jobs, times, strict=True):
            if not is_finished(seconds):
                start = time.perf_counter()
                job()
                seconds.append(time.perf_counter() - start)
    return [min(seconds) for seconds in times]


def make_svckit_job(method, calibration, labels, test, **options):
    return lambda: SetPredictor(method, **options).fit(calibration, labels).predict(test)


def make_torchcp_job(make_score, calibration, labels, test, coverage="marginal"):
    calibration, labels, test = map(torch.as_tensor, (calibration, labels, test))

    def run_job():
        predictor = TORCHCP_PREDICTORS[coverage](make_score(), device=calibration.device)
        predictor.num_classes = calibration.shape[1]  # RC3P sets it only when it runs a model
        predictor.calculate_threshold(calibration, labels, 0.1)
        return predictor.predict_with_logits(test)

    return run_job


def compare_scores(name, inputs, budget):
    """Yield a table row for each score that TorchCP shares, and its speed ratio."""
    (pass_seconds,) = time_jobs([lambda: (inputs[0].max(axis=1), inputs[2].max(axis=1))], budget)
    for method, make_score in TORCHCP_SCORES.items():
        jobs = [make_torchcp_job(make_score, *inputs), make_svckit_job(method, *inputs)]
        if method in FIXED_SCORES:
            jobs.append(make_svckit_job(FIXED_SCORES[method], *inputs))
        peer, seconds, *fixed = time_jobs(jobs, budget)
        ratios = [f"{peer / value:.1f}x" for value in (seconds, *fixed)]
        row = [name, method, f"{1000 * seconds:.3g}", f"{seconds / pass_seconds:.1f}", *ratios, ""]
        yield row[:6], peer / seconds


SCORE_HEADER = ["input", "method", "svckit ms", "passes", "TorchCP", "TorchCP, without tuning"]


def make_scores_table(args):
    rows = []
    for shape in args.shapes:
        inputs = simulate_inputs(*map(int, shape.split("x")))
        rows += [row for row, _ in compare_scores(format_shape(inputs[0]), inputs, 0.25)]
    return rows, SCORE_HEADER


def make_small_table(args):
    cases = {format_shape(x[0]): x for x in (simulate_inputs(*shape) for shape in SMALL_SHAPES)}
    for name in REAL_FILES if args.data else ():
        data = load_logits(args.data / f"{name}.npz")
        logits, labels = np.asarray(data.logits, np.float32), data.labels.astype(np.int64)
        cases[Path(name).name] = logits[::2].copy(), labels[::2].copy(), logits[1::2].copy()
    results = [
        item for name, inputs in cases.items() for item in compare_scores(name, inputs, 0.04)
    ]
    rows, ratios = zip(*results, strict=True)
    summaries = {"geometric mean": geometric_mean(ratios), "lowest": min(ratios)}
    summary_rows = [[name, "", "", "", f"{ratio:.1f}x", ""] for name, ratio in summaries.items()]
    return [*rows, *summary_rows], SCORE_HEADER


def make_rows_table(args):
    rows = []
    for class_count in (10, 700, 1000):
        calibration, labels, test = simulate_inputs(1000, class_count)
        arrays, tensors = np.split(test[:100], 100), torch.from_numpy(test[:100]).split(1)
        for method, make_score in TORCHCP_SCORES.items():
            predictor = SetPredictor(method).fit(calibration, labels)
            peer = torchcp_predictors.SplitPredictor(make_score())
            peer.calculate_threshold(torch.from_numpy(calibration), torch.from_numpy(labels), 0.1)
            jobs = [
                lambda p=predictor, batches=arrays: list(map(p.predict, batches)),
                lambda p=peer, batches=tensors: list(map(p.predict_with_logits, batches)),
            ]
            seconds, peer_seconds = time_jobs(jobs, 0.05)
            microseconds = f"{1e4 * seconds:.1f}", f"{1e4 * peer_seconds:.1f}"
            rows.append([str(class_count), method, *microseconds, f"{peer_seconds / seconds:.2f}x"])
    return rows, ["classes", "predict on one row", "svckit µs", "TorchCP µs", "TorchCP"]


def make_calibrations_table(args):
    wide, narrow = simulate_inputs(12_000, 1000), simulate_inputs(5000, 100)
    cases = [
        (method, coverage, TORCHCP_SCORES[method], narrow if coverage == "rc3p" else wide)
        for coverage in ("class_wise", "clustered", "rc3p")
        for method in ("lac", "aps", "raps")
    ]
    cases.append(("entmax", "marginal", torchcp_scores.EntmaxScore, simulate_inputs(100, 100)))
    rows = []
    for method, coverage, make_score, inputs in cases:
        svckit_job = make_svckit_job(method, *inputs, coverage=coverage)
        seconds, peer = time_jobs(
            [svckit_job, make_torchcp_job(make_score, *inputs, coverage)], 0.1
        )
        cells = format_shape(inputs[0]), f"{1000 * seconds:.3g}", f"{peer / seconds:.1f}x"
        rows.append([f"{method}, {coverage}", *cells])
    return rows, ["method", "input", "svckit ms", "TorchCP"]


class SavedProbabilities(ClassifierMixin, BaseEstimator):
    """A classifier that returns its input, so that MAPIE is not timed on a model."""

    def fit(self, X, y):
        self.classes_ = np.arange(X.shape[1])
        return self

    def predict_proba(self, X):
        return X

    def predict(self, X):
        return X.argmax(axis=1)


def make_peer_jobs(method, coverage, calibration, labels, test):
    """Return the jobs of MAPIE and crepes by name, where they have the method."""
    from crepes import ConformalClassifier, extras
    from mapie.classification import SplitConformalClassifier

    def run_mapie():
        model = SavedProbabilities().fit(calibration, labels)
        classifier = SplitConformalClassifier(model, 0.9, method, prefit=True)
        return classifier.conformalize(calibration, labels).predict_set(test)

    def run_crepes():
        score = extras.hinge if method == "lac" else extras.margin
        options = {"confidence": 0.9, "smoothing": False}
        classes, test_scores = np.arange(calibration.shape[1]), score(test)
        bins = labels if coverage == "class_wise" else None
        classifier = ConformalClassifier().fit(score(calibration, classes, labels), bins=bins)
        if bins is None:
            return classifier.predict_set(test_scores, **options)
        return [
            classifier.predict_set(test_scores[:, [c]], np.full(len(test), c), **options)
            for c in classes
        ]

    jobs = {"MAPIE": run_mapie} if method != "margin" and coverage == "marginal" else {}
    if method in ("lac", "margin") and test.size <= 200_000:  # larger inputs take up to a minute
        jobs["crepes"] = run_crepes
    return jobs


def make_peers_table(args):
    methods = [(name, "marginal") for name in ("lac", "aps", "raps", "top_k", "margin")]
    rows = []
    for shape in ((5000, 10), (2000, 100), (8000, 300)):
        calibration, labels, test = simulate_inputs(*shape)
        inputs = softmax(calibration, axis=1), labels, softmax(test, axis=1)
        for method, coverage in [*methods, ("lac", "class_wise")]:
            if not (peers := make_peer_jobs(method, coverage, *inputs)):
                continue
            svckit_job = make_svckit_job(method, *inputs, coverage=coverage)
            seconds, *peer_seconds = time_jobs([svckit_job, *peers.values()], 0.1)
            ratios = {k: f"{v / seconds:.1f}x" for k, v in zip(peers, peer_seconds, strict=True)}
            cells = [format_shape(test), f"{method}, {coverage}", f"{1000 * seconds:.3g}"]
            rows.append([*cells, ratios.get("MAPIE", ""), ratios.get("crepes", "")])
    return rows, ["input", "method", "svckit ms", "MAPIE", "crepes"]


TABLES = {
    "scores": make_scores_table,
    "small": make_small_table,
    "rows": make_rows_table,
    "calibrations": make_calibrations_table,
    "peers": make_peers_table,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="the directory of real logits")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--shapes", nargs="+", default=SHAPES, help="of the scores table")
    arguments = parser.parse_args()
    for table in arguments.tables:
        warnings.simplefilter("ignore")  # for each table, because a peer changes the filters
        print(format_markdown_table(*TABLES[table](arguments)), end="\n\n", flush=True)
