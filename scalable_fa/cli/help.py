"""The headings under which `--help` lists the flags that several commands share."""

from __future__ import annotations

from typing import Any

from scalable_fa.data.reading import OPTIONS

OWN = "Options"  # of the flags that no other heading lists
HEADINGS = {
    "The model": ("model", "n_components", "rotation", "normalize_rotation", "dynamics"),
    "Only for some models": (
        *("center", "whiten", "correlation", "min_uniqueness", "n_clusters", "noise"),
        *("prior", "reduction", "n_pcs", "lag"),
    ),
    "Reading the input": ("dim", *OPTIONS, "n_samples", "trust", "allow_absent_chunks"),
    "The second field": ("with_files", "with_var", "with_sel"),
    "Preparing the data": ("preprocess", "standardize", "standardize_by", "climatology", "detrend", "base_period"),
    "Weights and gaps": ("feature_weights", "sample_weight", "weighting", "missing", "bayesian"),
    "The solver": ("solver", "tol", "max_iter", "n_init", "init", "max_samples", "random_state"),
    "Running": ("memory", "scratch", "compiled", "cluster", "checkpoint", "quiet"),
}
FEWEST_TO_GROUP = 12


def write_parameters(parameters: list[Any], context: Any, formatter: Any) -> None:
    """Write a command's arguments, its own flags, and then the shared ones by their purpose."""
    headings = HEADINGS if len(parameters) >= FEWEST_TO_GROUP else {}
    heading_of = {name: heading for heading, names in headings.items() for name in names}
    sections: dict[str, list[tuple[str, str]]] = {heading: [] for heading in ("Arguments", OWN, *headings)}
    for parameter in parameters:
        if record := parameter.get_help_record(context):
            is_argument = parameter.param_type_name == "argument"
            sections["Arguments" if is_argument else heading_of.get(parameter.name, OWN)].append(record)
    for heading, records in sections.items():
        if records:
            with formatter.section(heading):
                formatter.write_dl(records)
