"""Run the examples that are quick and need no download."""

import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


def coverages(pattern, output):
    return [float(number) for number in re.findall(pattern, output)]


def test_sklearn_probabilities(capsys):
    output = run("sklearn_probabilities.py", capsys)
    marginal, macro = coverages(r"macro coverage ([\d.]+)", output)
    assert min(marginal, macro) > 0.85
    assert "['zero'" in output


@pytest.mark.parametrize("name", ["cross_entropy_against_oko.py", "oko_in_your_own_loop.py"])
def test_training_to_sets(name, capsys):
    pytest.importorskip("torch")
    found = coverages(r"(?m)^\w+ +(?:macro coverage )?([\d.]+)", run(name, capsys))
    assert len(found) == 3
    assert min(found) > 0.8


def test_train_job_titles(data_dir, tmp_path, monkeypatch, capsys):
    pytest.importorskip("torch")
    monkeypatch.setattr("sys.argv", ["", str(data_dir), "--epochs", "1", "--out", str(tmp_path)])
    (macro,) = coverages(r"macro coverage +([\d.]+)", run("train_job_titles.py", capsys))
    assert macro > 0.8
    assert (tmp_path / "test.npz").exists()
