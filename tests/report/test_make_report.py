import base64
import html
import json
import re
import shlex
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.exceptions import NotFittedError

from svckit import SetPredictor, make_report, save_logits
from svckit.cli import main
from svckit.files import LogitsData
from svckit.report import _figures, _make
from svckit.report._selection import select_method
from tests.report.helpers import COUNTS, NAMES, get_code_block, run_code, simulate_logits
from tests.simulated import draw

pytestmark = pytest.mark.filterwarnings("ignore::svckit.CoverageWarning")


@pytest.fixture(scope="module")
def report():
    return make_report(*simulate_logits(1500), train_counts=COUNTS, classes=NAMES)


def test_only_the_selection_rows_affect_the_selection(report, monkeypatch):
    logits, y = simulate_logits(1500)
    logits[report.rows.deploy] *= -1
    monkeypatch.setattr(_make, "split_observations", lambda *_: report.rows)
    other = make_report(logits, y, train_counts=COUNTS, classes=NAMES, check_columns=False)
    assert len(report.choosing_sizes) == 6
    assert (other.method, other.choosing_sizes) == (report.method, report.choosing_sizes)
    assert other.evaluation.mean_size > report.evaluation.mean_size


def test_results_do_not_depend_on_row_order(report):
    logits, y = simulate_logits(1500)
    order = np.argsort(y)
    other = make_report(logits[order], y[order], train_counts=COUNTS, classes=NAMES)
    assert other.to_dict() == report.to_dict()
    assert other._content.examples == report._content.examples


def test_duplicates_do_not_narrow_the_intervals(skip_plots):
    logits, y = simulate_logits(600)
    repeated, distinct = make_report(logits.repeat(8, axis=0), y.repeat(8)), make_report(logits, y)
    assert repeated.evaluation.n_effective_rows == distinct.evaluation.n_rows
    widths = [r.checks[1].high - r.checks[1].low for r in (repeated, distinct)]
    assert widths[0] == pytest.approx(widths[1], rel=0.3)
    assert "4,200 rows are duplicates" in repeated.to_html()


def test_high_accuracy_is_not_rounded_to_100_percent(skip_plots):
    logits, y = draw(10_000, 3, signal=9)
    y[:2] = (y[:2] + 1) % 3
    page = make_report(logits[5000:5300], y[5000:5300], logits[:5000], y[:5000]).to_html()
    assert "correct on 99.96% of" in page


@pytest.mark.parametrize(
    ("size", "margin", "expected"), [(9.6, 0, "auto"), (9, 0.6, "auto"), (9, 0.4, "lac")]
)
def test_another_method_must_be_significantly_smaller(size, margin, expected):
    rows = [
        {"method": name, "mean_size": x, "mean_size_low": x - margin, "mean_size_high": x + margin}
        for name, x in {"auto": 10, "aps": 12, "lac": size}.items()
    ]
    assert select_method(rows, "marginal")[0] == expected


def test_selection_rows_without_the_tail_limit_the_candidates(skip_plots):
    report = make_report(*simulate_logits(1300, 1 / np.arange(1, 201)))
    assert list(report.choosing_sizes) == ["auto/macro", "pas/macro"]
    assert "lack the rarest classes" in report.to_html()


def test_the_selected_method_is_reported(monkeypatch, skip_plots):
    monkeypatch.setattr(_make, "select_method", lambda *a: ("raps/macro", select_method(*a)[1]))
    logits, y = simulate_logits(1100)
    report = make_report(logits, y)
    assert report.evaluation.mean_size == report.comparison.reports["raps/macro"].mean_size
    assert (
        run_code(report.code, logits=logits, y=y)["result"].to_dict() == report.evaluation.to_dict()
    )
    assert "There <code>raps</code> needed" in report.to_html()


def test_comparison_matches_the_evaluation(report):
    row = report.comparison.table.loc[f"{report.method}/macro"]
    assert row["mean_size"] == report.evaluation.mean_size
    assert row["macro_coverage"] == report.evaluation.macro_coverage
    findings = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    rare = findings["groups"][0]
    assert rare["count_range"] == [12, 20]
    assert rare["coverage"] == report.evaluation.class_coverage[4:].mean()
    assert rare["coverage"] > rare["alternative_coverage"]
    assert findings["verdict"] == "consistent"
    with pytest.raises(NotFittedError):
        report.predictor.predict(np.zeros((1, 6)))


def test_page_is_self_contained_and_escapes_names(report):
    page = html.unescape(re.search('srcdoc="([^"]*)"', report._repr_html_())[1])
    assert ">&lt;b&gt;</span>" in page
    assert ">{{ 7 * 7 }}<" in page
    assert page.count("<b>") == page.count("</b>")
    assert "<script" not in page
    links = re.findall('(?:src|href)="([^"]*)"', page)
    assert all(link.startswith("data:") for link in links)
    image = ElementTree.fromstring(base64.b64decode(links[1].partition(",")[2]))
    drawn = "\n".join(image.itertext())
    assert all(name in drawn for name in NAMES)


def test_a_failed_save_keeps_the_old_page(report, tmp_path, monkeypatch):
    path = tmp_path / "page.html"
    path.write_text("old")
    monkeypatch.setattr(_figures, "_render_figure", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        report.save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("coverage", ["macro", "marginal", "class_wise"])
def test_generated_code_reproduces_the_evaluation_and_guarantee(coverage, skip_plots):
    logits, y = simulate_logits(1100)
    inputs = {"logits": pd.DataFrame(logits, columns=NAMES), "y": [NAMES[k] for k in y]}
    report = make_report(**inputs, coverage=coverage, alpha=0.15, random_state=3)
    names = run_code(get_code_block(report.to_html(), "reproduce"), **inputs)
    assert names["result"].to_dict() == report.evaluation.to_dict()
    assert names["predictor"].guarantee_.kind == report.guarantee.kind == coverage
    assert set(report.comparison.table.loc[list(report.choosing_sizes), "guarantee"]) == {coverage}


def test_generated_code_and_commands_run(tmp_path, monkeypatch, capsys, skip_plots):
    monkeypatch.chdir(tmp_path)
    logits, y = simulate_logits(1100)
    np.save("it's.npy", logits)
    np.save("y.npy", y)
    (tmp_path / "names.txt").write_text("\n".join(NAMES), encoding="utf-8")
    (tmp_path / "counts.json").write_text(
        json.dumps(dict(zip(NAMES, COUNTS.tolist(), strict=True)))
    )
    options = "--labels y.npy --counts counts.json --class-names names.txt --seed 2 --alpha 0.2"
    assert main(["report", "it's.npy", *options.split(), "-o", "page.html", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    page = (tmp_path / "page.html").read_text(encoding="utf-8")

    names = run_code(get_code_block(page, "reproduce"))
    assert names["result"].to_dict(per_class=False) == printed["evaluation"]
    sets = run_code(get_code_block(page, "deploy"), **names, new_logits=logits)["sets"]
    (tmp_path / "predictor.npz").unlink()
    for line in get_code_block(page, "commands").splitlines():
        assert main([w.replace("NEW_LOGITS", "it's.npy") for w in shlex.split(line)[1:]]) == 0
    saved = SetPredictor.load("predictor.npz")
    assert saved.predict_labels(logits) == sets
    assert saved.n_calibration_rows_ + saved.n_tuning_rows_ == 1100 - printed["n_rows"]["choose"]


def test_test_file_is_used_for_evaluation_only(tmp_path, monkeypatch, capsys, skip_plots):
    monkeypatch.chdir(tmp_path)
    logits, y = simulate_logits(1400)
    save_logits("cal.npz", logits[:1100], y[:1100], class_names=NAMES)
    save_logits("test.npz", logits[1100:, ::-1], 5 - y[1100:], class_names=NAMES[::-1])
    assert main(["report", "cal.npz", "--test", "test.npz", "--save", "p.npz", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["n_rows"] == {"choose": 220, "calibrate": 880, "test": 300}
    saved = SetPredictor.load("p.npz").evaluate(logits[1100:], y[1100:])
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    for result in (saved, run_code(get_code_block(page, "reproduce"))["result"]):
        assert result.to_dict(per_class=False) == printed["evaluation"]
    assert "--test test.npz" in get_code_block(page, "commands")
    assert main(["report", "cal.npz", "--test", "test.npz", "-o", "test.npz"]) == 1


def test_given_test_rows_are_checked_and_reproduced():
    logits, y = simulate_logits(400)
    inputs = {"logits": logits[:300], "y": y[:300], "test_logits": logits[300:], "y_test": y[300:]}
    report = make_report(**inputs)
    assert run_code(report.code, **inputs)["result"].to_dict() == report.evaluation.to_dict()
    with pytest.raises(ValueError, match="both test_logits and y_test"):
        make_report(logits, y, logits)
    with pytest.raises(ValueError, match="expecting 6"):
        make_report(logits, y, logits[:, :5], y)


@pytest.mark.parametrize(
    ("n_rows", "counts", "expected_text"),
    [
        (10, COUNTS, "Do not deploy this yet"),
        (300, np.ones(4), "about equally frequent in this data"),
        (300, 1 / np.arange(1, 8001), "does not extend to those"),
    ],
)
def test_page_explains_degenerate_data(n_rows, counts, expected_text, request):
    if n_rows > 10:
        request.getfixturevalue("skip_plots")
    report = make_report(*simulate_logits(n_rows, counts))
    assert (report.method, report.choosing_sizes) == ("auto", {})
    assert expected_text in report.to_html()


def test_logits_data_and_tables_are_read_and_reproduced():
    logits, y = simulate_logits(600)
    data = LogitsData(logits, y, np.array(NAMES), COUNTS)
    frame = pd.DataFrame(logits, columns=NAMES).assign(label=np.array(NAMES)[y])
    expected = make_report(logits, y, classes=NAMES, train_counts=COUNTS).evaluation.to_dict()
    for inputs in ({"logits": data}, {"logits": pl.from_pandas(frame), "train_counts": COUNTS}):
        report = make_report(**inputs)
        assert run_code(report.code, **inputs)["result"].to_dict() == expected
        assert report.evaluation.to_dict() == expected
    inputs = {"logits": data.take(slice(400)), "y": data.take(slice(400, None))}
    report = make_report(**inputs)
    assert run_code(report.code, **inputs)["result"].to_dict() == report.evaluation.to_dict()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o data.npz", "one of the inputs"),
        ("--save data.npz", "one of the inputs"),
        ("-o nowhere/page.html", "does not exist"),
        ("-o same --save same", "the same file"),
        ("--alpha 90", "alpha"),
    ],
)
def test_invalid_options_write_no_file(options, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_logits("data.npz", *simulate_logits(50))
    assert main(["report", "data.npz", *options.split()]) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["data.npz"]


def test_too_few_rows_or_unsupported_coverage_raises():
    with pytest.raises(ValueError, match="at least 10 rows"):
        make_report(*simulate_logits(9))
    with pytest.raises(ValueError, match="class_wise"):
        make_report(*simulate_logits(50), coverage="interp_q")


def test_classes_without_a_column_are_outside_the_macro_check():
    logits, y = simulate_logits(900)
    frame = pd.DataFrame(logits[:, :5], columns=NAMES[:5])
    inputs = {"logits": frame, "y": np.array(NAMES)[y], "classes": NAMES}
    report = make_report(**inputs)
    assert report.checks[0].coverage == report.evaluation.class_coverage[:5].mean()
    assert run_code(report.code, **inputs)["result"].to_dict() == report.evaluation.to_dict()
