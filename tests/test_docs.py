"""Run the manual's Python blocks and the docstrings' examples, and check the API page."""

import doctest
import importlib
import re
from importlib.util import find_spec
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).parents[1]
HAS_TORCH = find_spec("torch") is not None
OPTIONAL = ("torch", "torchcp", "mapie", "crepes", "transformers", "timm")
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(path):
    return path.read_text(encoding="utf-8")


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def load(name):
    if name.startswith("svckit_train") and not HAS_TORCH:
        pytest.skip("needs torch")
    return importlib.import_module(name)


def modules_with(text):
    sources = [path for name in ("svckit", "svckit_train") for path in (ROOT / name).rglob("*.py")]
    return sorted(module_name(path) for path in sources if text in read(path))


PAGES = [p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(read(p))]


@pytest.fixture(autouse=True)
def use_empty_directory_and_agg_backend(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    yield
    importlib.import_module("matplotlib.pyplot").close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page):
    text, namespace = read(page), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        if "svckit_train" in block[1]:
            load("svckit_train")
        # Padded, so that a traceback names the page's own line.
        code = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        try:
            exec(compile(code, page, "exec"), namespace)
        except ModuleNotFoundError as error:
            if error.name not in OPTIONAL:
                raise
            pytest.skip(f"the rest of the page needs {error.name}")


@pytest.mark.parametrize("name", modules_with(">>> "))
def test_docstring_examples(name):
    result = doctest.testmod(
        load(name), optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    )
    assert result.attempted
    assert not result.failed


@pytest.mark.parametrize("name", [m for m in modules_with("\n__all__ = ") if "._" not in m])
def test_api_page_lists_the_module(name):
    is_reexported = set(load(name).__all__) <= set(load("svckit").__all__) | {"main"}
    assert is_reexported or f".. automodule:: {name}\n" in read(ROOT / "docs" / "api.md")
