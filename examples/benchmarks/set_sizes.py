"""Mean set size at equal joint coverage on long-tailed models, against TorchCP.

    python examples/benchmarks/set_sizes.py DATA [--no-language-model]

Each score is fitted on the calibration rows. Its threshold is then swept on the test rows until
both macro and marginal coverage reach 0.7, 0.8 and 0.9. "TorchCP" is the best of its four scores at
each level, and `auto` is the geometric mean over --seeds tuning splits. The second table uses the
calibrated thresholds at alpha 0.1. The language model, distilgpt2, is downloaded on the first run.
"""

import argparse
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from scipy.stats import gmean
from torchcp.classification import score as torchcp_scores

from svckit import CoverageWarning, SetPredictor, load_logits, plots
from svckit._utils.tables import format_markdown_table
from svckit.calibration import Macro
from svckit.files import LogitsData
from svckit.metrics import size_at_coverage

LEVELS = [0.7, 0.8, 0.9]
CALIBRATED = {
    "`lac`, marginal": ("lac", "marginal"),
    "`lac`, class-wise": ("lac", "class_wise"),
    "`auto`, macro alone": ("auto", Macro(marginal=False)),
    "`auto`, macro": ("auto", "macro"),
}


def load_tasks(directory, uses_language_model):
    """Yield each name with its calibration and test rows."""
    for name in ("packages", "job_titles"):
        yield name, *(load_logits(directory / f"long_tail/{name}.npz", split=[n]) for n in (1, 2))
    data = load_logits(directory / "logits/cifar100_lt_small_cnn.npz")
    yield "cifar100_lt", *(data.take(np.arange(start, 10_000, 2)) for start in (0, 1))
    if uses_language_model:
        yield "distilgpt2", *compute_next_token_logits()


def compute_next_token_logits(name="distilbert/distilgpt2", length=64):
    """Yield 3,072 calibration and 1,536 test rows, from disjoint passages of Python's reference."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name).eval()
    texts = sorted(
        {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")}
    )
    token_ids = AutoTokenizer.from_pretrained(name)(texts, truncation=True, max_length=length + 1)
    passages = [ids for ids in token_ids["input_ids"] if len(ids) > length]
    for ids in torch.tensor(np.random.default_rng(0).permutation(passages))[:72].split(48):
        with torch.inference_mode():
            logits = model(ids[:, :-1]).logits.flatten(0, 1).numpy()
        yield LogitsData(logits, ids[:, 1:].flatten().numpy())


def measure_torchcp(test):
    """Return the smallest size of TorchCP's scores at each level."""
    torch.manual_seed(0)
    blocks = torch.as_tensor(np.asarray(test.logits), dtype=torch.float32).split(128)
    scores = [torchcp_scores.LAC(), torchcp_scores.APS(), torchcp_scores.SAPS()]
    scores.append(torchcp_scores.RAPS(penalty=0.01, kreg=5))
    conformities = (torch.cat([-score(block) for block in blocks]) for score in scores)
    return np.min([size_at_coverage(c, test.labels, LEVELS, "joint") for c in conformities], axis=0)


def fit_predictor(calibration, method, coverage="macro", seed=0, uses_counts=True):
    counts = calibration.train_counts if uses_counts else None
    predictor = SetPredictor(method, coverage=coverage, train_counts=counts, random_state=seed)
    return predictor.fit(calibration.logits, calibration.labels)


def measure_svckit(calibration, test, method, seed_count=1, uses_counts=True):
    sizes = []
    for seed in range(seed_count):
        predictor = fit_predictor(calibration, method, seed=seed, uses_counts=uses_counts)
        sizes.append(
            size_at_coverage(predictor.conformity(test.logits), test.labels, LEVELS, "joint")
        )
    return gmean(sizes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--language-model", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--picture", type=Path, help="also plot job_titles to this file")
    args = parser.parse_args()
    warnings.simplefilter("ignore", CoverageWarning)
    swept_rows, calibrated_rows, gains = [], [], []
    for name, calibration, test in load_tasks(args.data, args.language_model):
        sizes = [measure_torchcp(test), measure_svckit(calibration, test, "pas")]
        sizes.append(measure_svckit(calibration, test, "auto", args.seeds))
        if calibration.train_counts is None:
            sizes.append(sizes[-1])
        else:
            sizes.append(measure_svckit(calibration, test, "auto", args.seeds, uses_counts=False))
        gains.append(gmean(sizes[0] / np.array(sizes), axis=1))
        cells = [" / ".join(f"{size:.1f}" for size in row) for row in sizes]
        swept_rows.append([name, *cells, f"{gains[-1][2]:.2f}"])
        reports = [
            fit_predictor(calibration, *options).evaluate(test.logits, test.labels)
            for options in CALIBRATED.values()
        ]
        cells = [f"{r.macro_coverage:.3f} / {r.coverage:.3f} at {r.mean_size:.1f}" for r in reports]
        calibrated_rows.append([name, *cells])
        if args.picture and name == "job_titles":
            series = {"marginal": reports[0], "macro": reports[-1]}
            series = {f"{key}, mean size {r.mean_size:.0f}": r for key, r in series.items()}
            plots.plot_class_coverage(series, alpha=0.1).figure.savefig(args.picture, dpi=110)
    swept_rows.append(["times smaller", *(f"{gain:.3f}" for gain in gmean(gains)), ""])
    header = ["logits", "TorchCP", "`pas`", "`auto`", "`auto`, no counts", "`auto`, times smaller"]
    print(format_markdown_table(swept_rows, header), end="\n\n")
    print(format_markdown_table(calibrated_rows, ["macro / marginal at mean size", *CALIBRATED]))


if __name__ == "__main__":
    main()
