import pytest

from svckit.report import _figures


@pytest.fixture
def skip_plots(monkeypatch):
    """Skip rendering, which takes most of the time, in tests of the text and the code."""
    monkeypatch.setattr(_figures, "_render_figure", lambda plot: "")
