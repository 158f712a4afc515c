"""The settings of the site, which `make docs` builds. Neither the build nor the pages use the network."""

import sys
from pathlib import Path

import scalable_fa

sys.path.insert(0, str(Path(__file__).parent / "_site"))

project = "scalable-fa"
release = scalable_fa.__version__
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "numpydoc",
    "sphinx_gallery.gen_gallery",
    "additions",
]
exclude_patterns = ["_build", "_site", "gallery"]
templates_path = ["_site/templates"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

default_role = "py:obj"
autodoc_typehints = "none"
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"
smartquotes = False

sphinx_gallery_conf = {
    "examples_dirs": "gallery",
    "gallery_dirs": "examples",
    "filename_pattern": r"\.py$",
    "within_subsection_order": "FileNameSortKey",
    "run_stale_examples": True,
    "abort_on_example_error": True,
    "download_all_examples": False,
    "notebook_extensions": set(),
    "capture_repr": (),
    "remove_config_comments": True,
    "write_computation_times": False,
    "image_srcset": ["2x"],
    "reset_modules": ("matplotlib",),
}

html_theme = "pydata_sphinx_theme"
html_title = project
html_math_renderer = "mathtext"
html_static_path = ["_site/static"]
html_css_files = ["site.css"]
html_show_copyright = False
html_show_sourcelink = False
html_context = {"default_mode": "light"}
html_sidebars = {"index": [], "changelog": [], "performance": []}
html_theme_options = {"navbar_align": "left", "header_links_before_dropdown": 7, "footer_start": [], "footer_end": []}
