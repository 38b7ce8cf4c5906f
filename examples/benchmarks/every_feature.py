"""Time every public feature of svckit once, and list the slowest.

    python examples/benchmarks/every_feature.py [--rows 8000] [--classes 1000] [--top 15]

The logits are long-tailed. An estimator is fitted on one half of the rows and predicts the other,
a plot is also rendered, and a command starts a new interpreter.
"""

import argparse
import inspect
import io
import subprocess
import sys
import tempfile
import timeit
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.naive_bayes import GaussianNB

import svckit
from svckit import SetPredictor, diagnostics, label_shift, metrics, plots
from svckit._utils.tables import format_markdown_table
from svckit.adjust import adjuster_names, make_adjuster
from svckit.calibration import LabelWeighted, Macro
from svckit.heads import EmbeddingClassifier
from svckit.monitoring import DriftMonitor

# These adjusters need the logits of several models.
ENSEMBLES = {"zero_shot_ensemble", "generalized_logit_adjustment", "sade_aggregate"}
MAX_MATRIX_SCALING_CLASSES = 300
COMMANDS = [
    "evaluate z.npz",
    "compare z.npz",
    "report z.npz -o report.html",
    "fit z.npz --coverage macro -o p.npz",
    "predict p.npz z.npz -o sets.csv",
]


def simulate_arguments(row_count, n_classes):
    """Return a value for each required parameter of the public functions, by its name."""
    rng = np.random.default_rng(0)
    counts = np.ceil(5000 / np.arange(1, n_classes + 1))
    y = rng.choice(n_classes, row_count, p=counts / counts.sum())
    weight = 0.4 * rng.standard_normal((n_classes, 96), dtype=np.float32)
    features = weight[y] + rng.standard_normal((row_count, 96), dtype=np.float32)
    logits = features @ weight.T + (np.log(counts) - (weight**2).sum(1) / 2).astype(np.float32)
    sets = SetPredictor("aps").fit(logits, y).predict(logits)
    scores, is_correct = rng.random(row_count), logits.argmax(axis=1) == y
    values = [
        (logits, "logits predictions conformity held_out_logits"),
        (y, "y train_y test_y labels"),
        (features, "features train_features test_features view_a view_b"),
        (counts, "counts train_counts image_counts prior"),
        (rng.random(n_classes), "accuracies values"),
        (0.1, "alpha sigma levels max_size long_tailed balanced_vanilla balanced_method"),
        ([0.1, 0.2], "alphas coverages thresholds"),
        (row_count // 2, "n_calibration n_test"),
        (sets, "sets"),
        (weight, "weight"),
        (scores, "scores true_conformity"),
        (is_correct, "is_positive"),
        ({1: svckit.evaluate(sets, y, train_counts=counts)}, "reports"),
        (metrics.coverage_size_curve(logits, y), "curves"),
        (metrics.threshold_curve(scores, is_correct), "curve"),
        (DriftMonitor().fit(logits[::2]).update(logits[1::2]), "monitor"),
    ]
    return {name: value for value, names in values for name in names.split()}


def generate_predictor_jobs(arguments):
    (calibration, test), (y, _) = (np.split(arguments[name], 2) for name in ("logits", "y"))
    counts = arguments["counts"]

    def make_job(method="raps", logits=(calibration, test), **options):
        predictor, weights = SetPredictor(method, **{"train_counts": counts} | options), {}
        if options.get("coverage") == "covariate_weighted":
            weights = {"weights": np.ones(len(y))}
        return lambda: predictor.fit(logits[0], y, **weights).predict(logits[1], **weights)

    for name in svckit.method_names():
        options = {"size": 5} if name.endswith(("_size", "avg_k", "fixed_top_k")) else {}
        if name == "wpas":
            options = {"coverage": Macro(counts)}
        yield f"method {name}", make_job(name, **options)
    for name in sorted({*svckit.coverage_names(), "label_weighted"}):
        coverage = LabelWeighted(target_prior=counts[::-1]) if name == "label_weighted" else name
        yield f"coverage {name}", make_job(coverage=coverage)
    for name in sorted(set(adjuster_names()) - ENSEMBLES):
        options = {"weight": arguments["weight"]} if name == "tau_normalize" else {}
        if name != "matrix_scaling" or len(counts) <= MAX_MATRIX_SCALING_CLASSES:
            yield f"adjust {name}", make_job("lac", adjust=make_adjuster(name, **options))
    yield "auto, macro", make_job("auto", coverage="macro")
    yield "auto, macro, size", make_job("auto", coverage="macro", size=5)
    yield "confidence", make_job(confidence=0.9)
    yield "alpha per class", make_job(alpha=dict(enumerate(np.linspace(0.05, 0.3, len(counts)))))
    known = [logits[:, : len(counts) // 2] for logits in (calibration, test)]
    yield "unknown_label", make_job(logits=known, unknown_label=-1, train_counts=None)
    fitted = SetPredictor("raps").fit(calibration, y)
    for name in ("predict_p", "predict_labels", "predict_sparse", "conformity"):
        yield name, partial(getattr(fitted, name), test)
    yield "explain", partial(fitted.explain, test, max_excluded=3)
    yield "SetPredictor.evaluate", partial(fitted.evaluate, calibration, y)


def generate_estimator_jobs(arguments):
    logits, features, y = (np.split(arguments[name], 2) for name in ("logits", "features", "y"))
    classes = np.arange(len(arguments["counts"]))
    tree = pd.DataFrame({"class": classes, "group": [f"group {k // 10}" for k in classes]})
    estimators = {
        "SelectivePredictor": (svckit.SelectivePredictor(0.8), logits),
        "HierarchicalPredictor": (svckit.HierarchicalPredictor(tree), logits),
        "SetClassifier": (svckit.SetClassifier(GaussianNB(var_smoothing=0.5)), features),
        "SetClassifier, cv=3": (
            svckit.SetClassifier(GaussianNB(var_smoothing=0.5), cv=3),
            features,
        ),
        "EmbeddingClassifier": (EmbeddingClassifier(classes=classes), features),
    }

    def fit_and_predict(estimator, inputs):
        estimator.fit(inputs[0], y[0])
        return getattr(estimator, "predict_set", estimator.predict)(inputs[1])

    for name, pair in estimators.items():
        yield name, partial(fit_and_predict, *pair)
    yield "DriftMonitor", lambda: DriftMonitor().fit(logits[0], y[0]).update(logits[1], y[1])
    yield "evaluate", partial(svckit.evaluate, arguments["sets"], arguments["y"])
    yield "compare", partial(svckit.compare, arguments["logits"], arguments["y"])
    yield "make_report", partial(svckit.make_report, arguments["logits"], arguments["y"])


def generate_function_jobs(arguments):
    def render_plot(plot, **keywords):
        plot(**keywords, ax=Figure(layout="constrained").subplots()).figure.savefig(io.BytesIO())

    for module in (metrics, diagnostics, label_shift, plots):
        for name in module.__all__:
            if inspect.isfunction(function := getattr(module, name)):
                keywords = {
                    key: arguments[key]
                    for key, parameter in inspect.signature(function).parameters.items()
                    if key in ("y", "train_counts")
                    or (parameter.default is parameter.empty and key != "options")
                }
                call = partial(render_plot, function) if module is plots else function
                yield name, partial(call, **keywords)


def generate_file_jobs(arguments, directory):
    path, logits, y = directory / "z.npz", arguments["logits"], arguments["y"]
    yield (
        "save_logits",
        partial(svckit.save_logits, path, logits, y, train_counts=arguments["counts"]),
    )
    yield "load_logits", partial(svckit.load_logits, path)
    for command in COMMANDS:
        argv = [sys.executable, "-m", "svckit", *command.split()]
        run = partial(subprocess.run, argv, cwd=directory, check=True, capture_output=True)
        yield f"svckit {argv[3]}", run


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=8000, help="an even number")
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--top", type=int, default=15, help="the number of features to list")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    arguments = simulate_arguments(args.rows, args.classes)
    with tempfile.TemporaryDirectory() as directory:
        jobs = [
            *generate_predictor_jobs(arguments),
            *generate_estimator_jobs(arguments),
            *generate_function_jobs(arguments),
            *generate_file_jobs(arguments, Path(directory)),
        ]
        times = sorted(((timeit.timeit(job, number=1), name) for name, job in jobs), reverse=True)
    rows = [*times[: args.top], (times[len(times) // 2][0], f"median of {len(times)}")]
    print(f"{args.rows:,} rows x {args.classes:,} classes\n")
    print(
        format_markdown_table([(name, seconds) for seconds, name in rows], ["feature", "seconds"])
    )


if __name__ == "__main__":
    main()
