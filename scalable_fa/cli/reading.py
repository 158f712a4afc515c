"""The flags that say how to read an input: one for each field of `Reading`."""

from __future__ import annotations

import csv
from collections.abc import Callable
from dataclasses import make_dataclass
from typing import Annotated, Any

import typer

from scalable_fa.data.reading import OPTIONS, Reading, flag_of


def names(texts: list[str] | None) -> list[str] | None:
    """The uses of a flag such as `--var`, each of which is a line of CSV: a name that has a comma goes in quotes."""
    return [name for row in csv.reader(texts or (), skipinitialspace=True) for name in row if name] or None


def selection(texts: list[str] | None, flag: str) -> dict[str, str]:
    """The uses of a flag such as `--sel`, as the argument `sel` of `open_data`."""
    chosen: dict[str, str] = {}
    for text in texts or ():
        name, _, labels = (piece.strip() for piece in text.partition("="))
        if not (name and labels):
            raise ValueError(f"{flag} takes DIM=VALUE or DIM=FROM:TO, such as level=500 or lat=20:60, not {text!r}.")
        if name in chosen:
            raise ValueError(f"{flag} names {name!r} twice. For several labels, write {name}={chosen[name]},{labels}.")
        chosen[name] = labels
    return chosen


# By metavar, how the text of a flag is parsed beyond what Typer does. A parser is also given the flag's name.
PARSERS: dict[str | None, Callable[[Any, str], Any]] = {"NAMES": lambda texts, _: names(texts), "DIM=LABELS": selection}


def _declaration(name: str) -> tuple[str, Any, Any]:
    """The name, annotation and default by which Typer makes an option's flag."""
    option = OPTIONS[name]
    flag = flag_of(name)
    if option.flag_type is bool:
        flag = f"{flag}/--no-{flag.removeprefix('--')}"
    declared = typer.Option(flag, metavar=option.metavar, help=f"{option.help} {option.flag_details}".strip())
    return name, Annotated[option.flag_type | None, declared], option.default


ReadingFlags: Any = make_dataclass("ReadingFlags", map(_declaration, OPTIONS), frozen=True)


def reading_of(flags: Any) -> Reading:
    """The `Reading` that some `ReadingFlags` give."""
    values: dict[str, Any] = {}
    for name, option in OPTIONS.items():
        value = getattr(flags, name)
        if option.metavar in PARSERS:
            value = PARSERS[option.metavar](value, flag_of(name))
        values[name] = None if value == [] else value
    return Reading(**values)
