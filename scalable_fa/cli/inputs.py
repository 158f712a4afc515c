"""Opening what a command reads: its files, the part of them that a model was fitted to, and a second field."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from scalable_fa.cli.reading import names, selection
from scalable_fa.cli.run import RunOptions
from scalable_fa.data.reading import Reading

if TYPE_CHECKING:
    from scalable_fa.data.layout import Layout


def as_path(paths: Sequence[str]) -> str | list[str]:
    """One path stays alone, as the files of a glob are put in order and those of a list are not."""
    return paths[0] if len(paths) == 1 else list(paths)


def open_input(
    paths: Sequence[str],
    reading: Reading,
    layout: Layout | None = None,
    weights: Any = None,
    output: str | None = None,
) -> Any:
    """The data at some paths, with any column that `weights` names.

    With a model's `layout`, it is read as that model's input was, and at any single level or place of its. The
    command's `output` must be none of the files that the data turns out to be read from.
    """
    import xarray as xr

    from scalable_fa.data.align.selection import fitted_labels, select_labels
    from scalable_fa.data.cf.conventions import is_time
    from scalable_fa.data.files.alike import open_alike
    from scalable_fa.data.output.guard import check_apart

    data = open_alike(as_path(paths), reading, layout, (weights,) if isinstance(weights, str) else ())
    if output is not None:
        check_apart(output, data)
    if not isinstance(data, xr.Dataset):
        return data
    for dim, index in data.indexes.items():
        if len(paths) > 1 and is_time(data, dim) and not reading.concat_dim and not index.is_monotonic_increasing:
            warnings.warn(
                f"The files are joined in the order given, in which {dim!r} does not rise. To have them put in order, "
                "give a glob in quotes.",
                stacklevel=2,
            )
    implied = {} if layout is None else fitted_labels(layout, data)
    implied = {name: label for name, label in implied.items() if name not in reading.sel}
    return select_labels(data, implied) if implied else data


@dataclass(frozen=True)
class Second:
    """The flags that give a second field."""

    with_files: Annotated[
        list[str] | None,
        Option("--with", metavar="INPUT", help="The second field. Default, with --with-var or --with-sel: INPUT."),
    ] = None
    with_var: Annotated[
        list[str] | None, Option(metavar="NAME", help="Its variables. Default: those of --var if it has them, or all.")
    ] = None
    with_sel: Annotated[
        list[str] | None, Option(metavar="DIM=LABELS", help="Its selection. Of --sel, it shares only that of samples.")
    ] = None

    @property
    def given(self) -> bool:
        return bool(self.with_files or self.with_var or self.with_sel)

    @property
    def files(self) -> list[str]:
        return self.with_files or []

    def check(self, needed: bool, who: str) -> None:
        if needed and not self.given:
            raise ValueError(f"{who} needs a second field. Give it with --with, or name its variable with --with-var.")
        if self.given and not needed:
            raise ValueError(f"{who} takes one field. --with, --with-var and --with-sel are for mca and cca.")

    def open(
        self, first: Sequence[str], running: RunOptions, dims: Any, output: str | None, layout: Layout | None = None
    ) -> Any:
        """The second field, read like the `first`. `dims` are the sample dimensions, if they were named."""
        import numpy as np
        import xarray as xr

        from scalable_fa.data.align.selection import select_labels, subject_of
        from scalable_fa.data.cf.conventions import is_time

        paths = self.files or first
        reading = running.reading
        own = selection(self.with_sel, "--with-sel")
        variables = names(self.with_var) or _present_in(paths, reading.variables)
        data = open_input(paths, replace(reading, variables=tuple(variables), sel=own), layout, output=output)
        if not isinstance(data, xr.Dataset):
            return data
        samples = {dim for dim in data.dims if is_time(data, dim) or dim in np.atleast_1d(dims)}
        shared = {
            name: wanted
            for name, wanted in reading.sel.items()
            if (subject := subject_of(data, name)) in samples
            or (subject in data.coords and samples & {*data[subject].dims})
            if name not in own
        }
        return select_labels(data, shared) if shared else data


def _present_in(paths: Sequence[str], variables: Sequence[str]) -> Sequence[str]:
    """Some variables if the files have all of them, and otherwise none."""
    from scalable_fa.data.files.opener import is_tabular, open_one
    from scalable_fa.data.locations import find

    if not variables or is_tabular(list(paths)):
        return ()
    lacking = set(variables)
    for place in find(list(paths)):
        lacking -= set(getattr(open_one(place, Reading()), "data_vars", ()))
        if not lacking:
            return variables
    return ()
