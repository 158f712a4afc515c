"""What the site adds to Sphinx: equations as drawings, the commands' help, and names that end in an underscore."""

import base64
import html
import io
import re

import matplotlib
from docutils import nodes
from matplotlib.font_manager import FontProperties
from matplotlib.mathtext import math_to_image
from sphinx.util.docutils import SphinxDirective
from typer.testing import CliRunner

from scalable_fa.cli import app as command


def visit_equation(translator, node):
    """Matplotlib typesets it, so that a page needs no script or font from elsewhere."""
    formula = " ".join(node.astext().split())
    drawing = io.BytesIO()
    with matplotlib.rc_context({"mathtext.fontset": "cm", "savefig.transparent": True}):
        depth = math_to_image(f"${formula}$", drawing, FontProperties(size=14), dpi=72, format="svg")
    source = f"data:image/svg+xml;base64,{base64.b64encode(drawing.getvalue()).decode()}"
    image = f'<img class="math" alt="{html.escape(formula)}" src="{source}" style="vertical-align: {-depth}pt">'
    translator.body.append(f'<p class="equation">{image}</p>' if isinstance(node, nodes.math_block) else image)
    raise nodes.SkipNode


class CommandHelp(SphinxDirective):
    """A section for each command, with what its `--help` prints."""

    def run(self):
        sections = []
        for name in (item.callback.__name__ for item in command.registered_commands):
            text = CliRunner().invoke(command, [name, "--help"], prog_name="scalable-fa", terminal_width=100).output
            title = nodes.title(text=name)
            sections.append(nodes.section("", title, nodes.literal_block(text, text, language="text"), ids=[name]))
        return sections


def escape_underscores(app, what, name, documented, options, lines):
    """Outside backquotes, reStructuredText would take a fitted attribute such as mean_ for a link."""
    for number, line in enumerate(lines):
        if not line.lstrip().startswith((">>>", "...")):
            lines[number] = re.sub(r"(`+[^`]*`+)|(?<=[a-z])_(?!\w)", lambda found: found[1] or r"\_", line)


def skip_foreign(app, what, name, member, skip, options):
    """Leave out the methods that come from scikit-learn or from Python, which have manuals of their own."""
    is_ours = (getattr(member, "__module__", None) or "").startswith("scalable_fa")
    return skip or not (isinstance(member, property) or (callable(member) and is_ours))


def plain_defaults(app, what, name, documented, options, signature, returns):
    """NumPy's False marks a `standardize` that was not given, and a reader need not know."""
    return signature and (signature.replace("np.False_", "False"), returns)


def setup(app):
    app.add_html_math_renderer("mathtext", (visit_equation, None), (visit_equation, None))
    app.add_directive("command-help", CommandHelp)
    app.connect("autodoc-process-docstring", escape_underscores, priority=900)
    app.connect("autodoc-skip-member", skip_foreign)
    app.connect("autodoc-process-signature", plain_defaults, priority=100)
    return {"parallel_read_safe": True}
