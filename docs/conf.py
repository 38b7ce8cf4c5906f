"""Build the manual, offline: ``sphinx-build -W docs docs/_build``."""

import re
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

import svckit

project = "svckit"
author = "The svckit developers"
release = svckit.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
default_role = "py:obj"
toc_object_entries_show_parents = "hide"

myst_heading_anchors = 3

autodoc_default_options = {"members": True}
autodoc_inherit_docstrings = False  # or every forward() repeats PyTorch's manual
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # the docstrings say it in words
napoleon_google_docstring = False
# Unlike the built-in section, this keeps "a, b : float" and the underscore of "classes_".
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_use_param = False
napoleon_use_rtype = False

html_theme = "furo"
html_title = f"svckit {release}"
html_show_copyright = False

if find_spec("torch") is None:
    raise ImportError('The manual documents training too. Run: pip install ".[train,dev]"')


def _skip_routing(app: Any, what: str, name: str, *_: Any) -> bool | None:
    """Hide the methods that scikit-learn generates, whose docstrings link into its own manual."""
    return True if re.fullmatch(r"set_\w+_request", name) else None


def setup(app: Any) -> None:
    app.connect("autodoc-skip-member", _skip_routing)
