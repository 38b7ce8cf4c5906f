"""`atomic_write` replaces a file completely or not at all."""

import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from svckit._utils.atomic import atomic_write

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes and signals")


def write_text(path, text):
    with atomic_write(path) as temporary:
        temporary.write_text(text)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def target(tmp_path):
    (tmp_path / "sets.csv").write_text("old")
    return tmp_path / "sets.csv"


@posix_only
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o444, 0o755])
def test_mode_is_kept_and_never_exceeded(target, mode):
    target.chmod(mode)
    with atomic_write(target) as temporary:
        temporary.write_text("new")
        assert not get_mode(temporary) & ~mode & 0o077
    assert (target.read_text(), get_mode(target)) == ("new", mode)


def test_new_file_has_the_default_mode(target):
    write_text(target.with_name("new.csv"), "new")
    assert get_mode(target.with_name("new.csv")) == get_mode(target)


def test_block_that_writes_nothing_keeps_the_target(target):
    with pytest.raises(FileNotFoundError, match="not replaced"), atomic_write(target):
        pass
    assert [path.read_text() for path in target.parent.iterdir()] == ["old"]
    write_text(target, "")
    assert target.read_text() == ""


def test_longest_file_name(tmp_path):
    write_text(tmp_path / ("a" * 251 + ".csv"), "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["new"]


def test_write_from_another_thread(target):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(write_text, target, "new").result()
    assert target.read_text() == "new"


def test_signal_handlers_are_restored(target):
    handler = signal.getsignal(signal.SIGTERM)
    write_text(target, "new")
    assert signal.getsignal(signal.SIGTERM) is handler


TERMINATE_DURING_WRITE = """
import signal, sys
from svckit._utils.atomic import atomic_write
with atomic_write(sys.argv[1]) as outer, atomic_write(sys.argv[1] + ".2") as inner:
    outer.write_text("new"), inner.write_text("new")
    signal.raise_signal(signal.SIGTERM)
"""


@posix_only
def test_sigterm_removes_the_temporary_files(target):
    process = subprocess.run([sys.executable, "-c", TERMINATE_DURING_WRITE, target], check=False)
    assert process.returncode == -signal.SIGTERM
    assert [path.read_text() for path in target.parent.iterdir()] == ["old"]
