"""Sphinx's settings for the manual, which `make docs` builds."""

import inspect
import os
import re
from pathlib import Path
from typing import Any

from docutils import nodes
from docutils.utils.math import math2html
from docutils.writers import html5_polyglot

import grukit
from grukit.nn.recurrent import MANUAL

os.environ["KERAS_BACKEND"] = "torch"  # Keras does not import without one

project = "grukit"
release = grukit.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = f"grukit {release}"
html_show_copyright = False
html_math_renderer = "plain"
html_static_path = [str(Path(html5_polyglot.__file__).with_name("math.css"))]
html_css_files = ["math.css"]

# The pages use only the Markdown that GitHub shows too.
myst_enable_extensions = ["dollarmath"]
myst_fence_as_directive = ["math"]
myst_heading_anchors = 3

default_role = "literal"  # docstrings put code between single backticks
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_default_options = {"exclude-members": "set_score_request, set_fit_request"}  # scikit-learn adds these
napoleon_use_ivar = True
napoleon_use_keyword = False  # Sphinx would take the first of several names on a line for a type
napoleon_custom_sections = ["Call"]


def write_formula(writer: Any, node: nodes.Element) -> None:
    """Formulas become plain HTML, so that the site loads no script or font from elsewhere, and works offline."""
    latex = node.astext().replace("{aligned}", "{align*}")
    tag = "div" if isinstance(node, nodes.math_block) else "span"
    html = math2html.math2html(latex if "{align*}" in latex else f"${latex}$")
    writer.body.append(f'<{tag} class="formula">{html}</{tag}>')
    raise nodes.SkipNode


def prepare_docstring(app: Any, kind: str, name: str, thing: Any, options: Any, lines: list[str]) -> None:
    """Docstrings are written for `help()`: their code is only indented, and each layer repeats all the arguments."""
    text = re.sub(r"(?m)^(Example|Equations):$", r"\1::\n", "\n".join(lines))
    if thing is not grukit.nn.Recurrent:
        text = text.replace(inspect.cleandoc(f"\n    {MANUAL}"), "Its arguments are those of :class:`Recurrent`.")
    lines[:] = text.split("\n")


def setup(app: Any) -> None:
    app.add_html_math_renderer("plain", (write_formula, None), (write_formula, None))
    app.connect("autodoc-process-docstring", prepare_docstring, priority=100)
