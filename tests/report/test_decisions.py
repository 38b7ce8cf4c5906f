import json

import numpy as np
import pytest
from scipy.special import expit

from svckit import SelectivePredictor, make_report
from svckit.files import LogitsData
from tests.report.helpers import NAMES, run_code, simulate_logits

pytestmark = pytest.mark.filterwarnings("ignore::svckit.CoverageWarning")


def get_section(report, name):
    return json.loads(json.dumps(report.to_dict(), allow_nan=False))["sections"][name]


@pytest.mark.parametrize("alpha", [0.1, {"fraud": 0.05, "legit": 0.2}])
def test_binary_cutoff_gives_the_stated_rates(alpha, skip_plots):
    logits, y = simulate_logits(3000, np.array([9, 1]))
    inputs = {"logits": expit(logits[:, 1] - logits[:, 0]), "y": y, "classes": ["legit", "fraud"]}
    report = make_report(**inputs, alpha=alpha)
    section, test = get_section(report, "cutoff"), report.rows.test
    is_alert, is_fraud = inputs["logits"][test] >= section["cutoff"], y[test] == 1
    expected = [is_alert[is_fraud].mean(), is_fraud[is_alert].mean(), is_alert.mean()]
    assert [section[name]["value"] for name in ("recall", "precision", "alert_rate")] == expected
    assert run_code(report.code, **inputs)["result"].to_dict() == report.evaluation.to_dict()
    assert "Cut-off for “fraud”" in report.to_html()
    assert "Alerts for 'fraud' at probability" in repr(report)


def test_each_class_is_checked_against_its_own_level(skip_plots):
    alpha = dict(zip(NAMES, [0.3, 0.2, 0.1, 0.1, 0.1, 0.2], strict=True))
    report = make_report(*simulate_logits(3000), classes=NAMES, alpha=alpha)
    assert report.guarantee.kind == "class_wise"
    assert {check.label: check.target for check in report.checks} == report.guarantee.class_levels
    assert report.verdict == "consistent"
    assert "each class’s own target" in report.to_html()  # noqa: RUF001


def test_unknown_classes_have_their_own_check(skip_plots):
    logits, y = simulate_logits(2000, np.ones(6))
    inputs = {"logits": logits[:, :5], "y": np.array(NAMES)[y], "classes": NAMES[:5]}
    report = make_report(**inputs, unknown_label="other", stream=inputs["logits"][:50])
    section = get_section(report, "unknown")
    assert section["recall"]["value"] == report.evaluation.class_coverage[-1]
    assert section["known_rate"]["value"] < section["recall"]["value"]
    assert [check.label for check in report.checks] == [None, None, "other"]
    assert run_code(report.code, **inputs)["result"].to_dict() == report.evaluation.to_dict()
    assert "Unknown classes" in report.to_html()


def test_abstention_matches_selective_predictor(skip_plots):
    data = LogitsData(*simulate_logits(900))
    report = make_report(data, precision=0.85)
    selective = SelectivePredictor(0.85).fit(data.take(report.rows.calibrate))
    expected = selective.evaluate(data.take(report.rows.test))
    section = get_section(report, "abstention")
    assert section["answer_rate"]["value"] == expected.answer_rate > 0
    assert section["precision"]["value"] == expected.precision
    assert "cannot be certified" in make_report(data, precision=0.999).to_html()


def test_more_nodes_give_fewer_leaves(skip_plots):
    hierarchy = {index: f"group {index // 4}" for index in range(16)}
    report = make_report(*simulate_logits(900, np.ones(16)), hierarchy=hierarchy, max_nodes=4)
    leaves = {
        row["max_nodes"]: row["mean_size"] for row in get_section(report, "hierarchy")["rows"]
    }
    assert leaves[1] > leaves[4]
    assert "Answers from the class tree" in report.to_html()


def test_drift_in_a_stream_is_located(skip_plots):
    inputs, stream = simulate_logits(900), simulate_logits(1000, seed=1)[0]
    assert get_section(make_report(*inputs, stream=stream), "drift")["alarm_row"] is None
    stream[600:, 5] += 4
    report = make_report(*inputs, stream=stream)
    section = get_section(report, "drift")
    assert 600 <= section["alarm_row"] < 700
    assert section["class_changes"][0]["label"] == 5
    assert "Alarm at row" in report.to_html()


def test_shifted_test_rows_fail_the_verdict_and_raise_the_alarm(skip_plots):
    logits, y = simulate_logits(600)
    report = make_report(logits[:300], y[:300], -logits[300:], y[300:], coverage="marginal")
    assert report.verdict == "below_target"
    assert "below the target" in repr(report)
    assert "differ from the calibration rows" in report.to_html()
    assert get_section(report, "drift")["alarm_row"] is not None
