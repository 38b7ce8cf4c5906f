import json

import pytest

from svckit.cli import main


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Run a command in `tmp_path`. Return its output, or its error if `exit_code` is 1."""
    monkeypatch.chdir(tmp_path)

    def run(line, exit_code=0):
        assert main(line.split()) == exit_code, capsys.readouterr().err
        output, run.stderr = capsys.readouterr()
        if exit_code == 1:
            return run.stderr
        return json.loads(output) if line.endswith("--json") else output

    return run
