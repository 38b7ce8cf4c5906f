from pathlib import Path

import numpy as np
import pytest

from svckit.files import save_logits
from svckit.monitoring import DriftMonitor

RNG = np.random.default_rng(0)
NAMES = np.array(["cat", "dog", "lynx"])
Y = np.concatenate([RNG.integers(3, size=1000), np.full(300, 2)])
LOGITS = RNG.normal(size=(1300, 3)) + 3 * np.eye(3)[Y]


@pytest.fixture(autouse=True)
def write_inputs(run_command):
    save_logits("reference.npz", LOGITS[:700], Y[:700], class_names=NAMES)
    save_logits("same.npz", LOGITS[700:1000, ::-1], NAMES[Y[700:1000]], class_names=NAMES[::-1])
    save_logits("shifted.npz", LOGITS[1000:], Y[1000:])


def test_a_resumed_stream_matches_the_library(run_command):
    run_command("monitor --reference reference.npz --state m.npz")
    assert "No alarm after 300 rows" in run_command("monitor same.npz --state m.npz")
    status = run_command("monitor shifted.npz --state m.npz --json", exit_code=3)
    expected = DriftMonitor(classes=NAMES).fit(LOGITS[:700], Y[:700]).update(LOGITS[700:], Y[700:])
    assert status["alarm_row"] == expected.alarm_row_ >= 300
    assert status["evidence"] == pytest.approx(expected.evidence_)
    assert status["class_changes"][0]["label"] == "lynx"
    assert "lynx" in run_command("monitor --state m.npz", exit_code=3)
    line = "monitor same.npz shifted.npz --reference reference.npz --json"
    assert run_command(line, exit_code=3) == status


def test_a_predictor_and_late_labels(run_command):
    run_command("fit reference.npz --method lac --alpha 0.3 -o p.npz")
    save_logits("unlabeled.npz", LOGITS[700:1000])
    run_command("monitor unlabeled.npz --reference reference.npz --predictor p.npz --state m.npz")
    status = run_command("monitor same.npz --late-labels --state m.npz --json")
    assert (status["n_rows"], status["n_labels"]) == (300, 300)
    assert status["coverage"] == pytest.approx(0.7, abs=0.08)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("monitor same.npz", "Pass --reference"),
        ("monitor same.npz --reference reference.npz --state m.npz", "m.npz exists"),
        ("monitor same.npz bad.npy --state m.npz", "bad.npy: Row 0 "),
        ("monitor same.npz --state same.npz", "one of the inputs"),
    ],
)
def test_an_error_leaves_the_state_unchanged(run_command, line, message):
    np.save("bad.npy", np.full((2, 3), np.nan))
    run_command("monitor --reference reference.npz --state m.npz")
    state = Path("m.npz").read_bytes()
    assert message in run_command(line, exit_code=1)
    assert Path("m.npz").read_bytes() == state
