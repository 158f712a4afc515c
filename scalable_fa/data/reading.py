"""The options that say how an input is read.

Each field of `Reading` becomes a keyword of `open_data` and `update`, an entry in their docstrings, and a flag of every
command that reads data. The command line imports this module for its help, so NumPy is imported only where it is used.
"""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, TypeAlias, TypeVar

Selection: TypeAlias = Mapping[str, Any]  # for each name a label, a slice, a list, or text such as "20:60" or "500,850"
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Option:
    """The description of one field of `Reading`.

    Attributes
    ----------
    accepts : its type, as a docstring gives it
    flag_type, metavar : the type of its flag, and the name of the flag's value in `--help`
    help : what it does, for both docstrings and `--help`
    details, flag_details : more text for only the first, or only the second
    flag : the flag's name, if that is not the field's
    check : a function that refuses a bad value, and returns a good one in its standard form
    tables_only : whether inputs other than tables refuse it
    """

    accepts: str
    flag_type: Any
    metavar: str | None
    help: str
    details: str = ""
    flag_details: str = ""
    flag: str | None = None
    default: Any = None
    check: Callable[[Any], Any] = lambda value: value
    tables_only: bool = False


def option(*description: Any, **more: Any) -> Any:
    """A field of `Reading`, from the arguments of `Option`."""
    described = Option(*description, **more)
    return field(default=described.default, metadata={"option": described})


def _names(given: Any) -> tuple[str, ...]:
    from scalable_fa.engine.budget.sizes import listed

    if given is None:
        return ()
    return (given,) if isinstance(given, str) else tuple(listed(given, "A list of names"))


def _codes(given: Any) -> tuple[float | str, ...] | None:
    import numpy as np

    from scalable_fa.engine.budget.sizes import bounded

    if given is None:
        return None
    codes = bounded(given, "missing_value")
    codes = codes if isinstance(codes, list | tuple) else list(np.ravel(codes))
    if not all(isinstance(code, Real | str) and not isinstance(code, bool) for code in codes):
        raise ValueError(f"missing_value must be a number, a text or a list of them, not {given!r}.")
    return tuple(map(_as_number, codes))


def _as_number(code: Any) -> float | str:
    """A code that is a number written as text, as that number; any other as it is."""
    try:
        return float(code) if isinstance(code, str) else code
    except ValueError:
        return str(code)


def _skipped(given: Any) -> int:
    if not (isinstance(given, Integral | None) and int(given or 0) >= 0):
        raise ValueError(f"skip_rows must be a number of lines, not {given!r}.")
    return int(given or 0)


def _valid_range(given: Any) -> bool:
    import numpy as np

    if not isinstance(given, bool | np.bool_):
        raise ValueError(f"valid_range must be True or False, not {given!r}. The range itself is the file's.")
    return bool(given)


def _selection(given: Any) -> Selection:
    from scalable_fa.engine.budget.sizes import bounded

    if not isinstance(given, Mapping | None):
        raise TypeError(f'sel must be a dictionary, such as {{"level": 500, "lat": slice(20, 60)}}, not {given!r}.')
    return {name: bounded(wanted, f"the selection of {name!r}") for name, wanted in (given or {}).items()}


def _header(given: Any) -> int | None:
    if given is not None and not (isinstance(given, Integral) and int(given) >= 0):
        raise ValueError(f"header must be the number of a line, from 1, or 0 for none; not {given!r}.")
    return None if given is None else int(given)


@dataclass(frozen=True)
class Reading:
    """How to read an input. It is checked when it is made, and passed whole from a call or a command to the format.

    Credentials (`storage_options`) go with the path instead, so that a `Reading` is safe to print and to store.
    """

    variables: tuple[str, ...] = option(
        "str or list of str",
        list[str],
        "NAMES",
        "The variables, columns or AnnData layers to use. By default all.",
        details="A fit leaves out flags that are not named.",
        flag_details="Give several with commas, or repeat the flag.",
        flag="var",
        check=_names,
    )
    concat_dim: str | None = option(
        "str", str, "NAME", "Join the files along this dimension in the order of their names, whatever its labels."
    )
    missing_value: tuple[float | str, ...] | None = option(
        "number, str or list of them",
        list[str],
        "CODE",
        "A stored code that means missing, such as -9999 or n/a, beside any that the file declares.",
        flag_details="Repeat the flag for several.",
        check=_codes,
    )
    valid_range: bool = option(
        "bool",
        bool,
        None,
        "Take values outside a variable's valid range for gaps.",
        details="The range is its `valid_range`, or its `valid_min` and `valid_max`.",
        default=True,
        check=_valid_range,
    )
    sel: Selection = option(  # noqa: RUF009
        "dict",
        list[str],
        "DIM=LABELS",
        "The part to use, by label.",
        details='An example is `{"level": 500, "lat": slice(20, 60), "time": "1990:1999"}`. Only the chunks that hold '
        "it are read. A key is a dimension, or any coordinate along one. A single label removes its dimension, unless "
        "that is time. A range includes its ends, in whichever order the coordinate runs, and may be open. A list, or "
        "text with commas, takes several. A partial date stands for all of its year, month or day. Longitudes go from "
        "west to east in either convention, and are renumbered to rise where they cross the grid's seam. A key may "
        'also be any of xarray\'s parts of a date, as in `{"time.month": [12, 1, 2]}` or `{"time.season": "DJF"}`.',
        flag_details="Such as level=500, lat=20:60, time=1990: or time.month=12,1,2; repeat for several.",
        check=_selection,
    )
    index: tuple[str, ...] = option(
        "str or list of str",
        list[str],
        "NAMES",
        "The columns of a table that label its rows, and are not fitted.",
        details="R's and pandas' own row names always do.",
        check=_names,
        tables_only=True,
    )
    header: int | None = option(
        "int",
        int,
        "LINE",
        "The line of a CSV file that names its columns, counted from 1; or 0 if none does. By default it is found.",
        check=_header,
        tables_only=True,
    )
    skip_rows: int = option(
        "int", int, "N", "How many lines of a table to pass over after its header.", check=_skipped, tables_only=True
    )
    delimiter: str | None = option(
        "str", str, "CHAR", "What parts the columns of a text table. By default it is found.", tables_only=True
    )
    decimal: str | None = option(
        "str", str, "CHAR", "The decimal mark of a text table. By default it is found.", tables_only=True
    )
    encoding: str | None = option(
        "str", str, "NAME", "The encoding of a text table, such as cp1252. By default it is found.", tables_only=True
    )

    def __post_init__(self) -> None:
        for name, described in OPTIONS.items():
            object.__setattr__(self, name, described.check(getattr(self, name)))

    @property
    def numeric_codes(self) -> tuple[float, ...]:
        """The codes for gaps that are numbers."""
        return tuple(code for code in self.missing_value or () if not isinstance(code, str))

    @property
    def text_codes(self) -> tuple[str, ...]:
        """The codes for gaps that are text."""
        return tuple(code for code in self.missing_value or () if isinstance(code, str))

    @property
    def given(self) -> dict[str, Any]:
        """The options that are not at their defaults, as keywords for `open_data`."""
        defaults = vars(Reading())
        return {name: vars(self)[name] for name in OPTIONS if vars(self)[name] != defaults[name]}

    def allow_only(self, what: str, *names: str) -> None:
        """Refuse any other options, which mean nothing for `what` is being opened."""
        if name := next((name for name in self.given if name not in names), None):
            raise ValueError(f"{name} does not apply to {what}, which takes only {', '.join(names)}. Leave it out.")

    @property
    def identity(self) -> dict[str, Any]:
        """The options that checkpoints and update states record under their own names; None where at the default."""
        given = self.given
        return {name: given.get(name) for name in OPTIONS if name not in _RECORDED_OTHERWISE}

    @property
    def choices(self) -> tuple[Any, ...]:
        """What a checkpoint records of the options that change values. It is a stored format."""
        found: list[Any] = [*map(float, self.numeric_codes), *self.text_codes]
        if not self.valid_range:
            found.append("whole range")
        return (*found, *(item for item in self.identity.items() if item[1] is not None))


OPTIONS: dict[str, Option] = {item.name: item.metadata["option"] for item in fields(Reading)}
# The options of release 0.2.0, each of which has its own place in the stored formats. Add none.
_RECORDED_OTHERWISE = ("variables", "concat_dim", "missing_value", "valid_range", "sel", "index", "header")
TEXT_OPTIONS = ("header", "skip_rows", "delimiter", "decimal", "encoding")


@dataclass(frozen=True, repr=False)
class KeptReading(Reading):
    """How an input was read: the options, and what else it takes to read another alike. A model has it as `reading_`.

    Attributes
    ----------
    kind : "table", "anndata", or "" for any other input
    categories : for each column of ordered categories, their names in order
    text_labels : the columns of labels that held text, even where it looks like numbers
    packed : whether the codes for gaps were among packed values, and so mean nothing in unpacked ones
    suffix, head : of the first file, if there are `TEXT_OPTIONS`: its suffix, and a checksum of its first lines
    """

    kind: str = ""
    categories: Mapping[str, list[str]] = field(default_factory=dict)
    text_labels: tuple[str, ...] = ()
    packed: bool = False
    suffix: str = ""
    head: int = 0

    def __repr__(self) -> str:
        shown = self.given | ({"categories": self.categories} if self.categories else {})
        return f"Reading({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    def as_json(self) -> dict[str, Any]:
        """The fields that are not at their defaults. It is a stored format."""
        defaults = vars(KeptReading())
        found = {name: value for name, value in vars(self).items() if value != defaults[name]}
        if self.missing_value:  # as text, since JSON has no infinity
            found["missing_value"] = [*(repr(float(code)) for code in self.numeric_codes), *self.text_codes]
        if self.sel:
            found["sel"] = {
                name: {"from": wanted.start, "to": wanted.stop} if isinstance(wanted, slice) else wanted
                for name, wanted in self.sel.items()
            }
        return found

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> KeptReading:
        """The reverse of `as_json`."""
        sel = {
            name: slice(wanted["from"], wanted["to"]) if isinstance(wanted, dict) else wanted
            for name, wanted in stored.get("sel", {}).items()
        }
        return cls(**{**stored, "sel": sel, "text_labels": tuple(stored.get("text_labels", ()))})


def flag_of(name: str) -> str:
    """An option's flag, such as `--missing-value`."""
    return f"--{OPTIONS[name].flag or name.replace('_', '-')}"


def with_reading_options(function: Function) -> Function:
    """Spell out a function's `**options` as the fields of `Reading`, in its signature and in its docstring."""
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=described.default)
        for name, described in OPTIONS.items()
        if name not in signature.parameters
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*own, *keywords])
    entries = "\n".join(_docstring_entry(name, described) for name, described in OPTIONS.items())
    function.__doc__ = inspect.cleandoc(function.__doc__ or "").replace("**options", entries)
    return function


def _docstring_entry(name: str, described: Option) -> str:
    default = "optional" if described.default is None else f"default {described.default!r}"
    text = textwrap.fill(f"{described.help} {described.details}", 112)
    return f"{name} : {described.accepts}, {default}\n{textwrap.indent(text, '    ')}"
