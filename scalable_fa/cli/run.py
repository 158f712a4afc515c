"""What surrounds every command: its settings, its log, and turning errors and signals into exit codes."""

from __future__ import annotations

import csv
import logging
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, NoReturn

import typer

from scalable_fa.data.addresses import redacted

FAILED, BAD_INPUT, NOT_CONVERGED, TRY_LATER = 1, 2, 3, 75
log = logging.getLogger("scalable_fa")


@dataclass(frozen=True)
class Running:
    """The flags of every command that reads data."""

    var: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help="The variables or columns to use, with commas or repeated. Default: all."),
    ] = None
    index: Annotated[
        list[str] | None, typer.Option(metavar="NAMES", help="The columns of a table that label its rows.")
    ] = None
    header: Annotated[
        int | None, typer.Option(metavar="LINE", help="The line of a CSV file that names its columns; 0 for none.")
    ] = None
    sel: Annotated[
        list[str] | None,
        typer.Option(
            metavar="DIM=LABELS",
            help="Use only a part, such as level=500, lat=20:60, time=1990: or level=500,850; repeat for several.",
        ),
    ] = None
    missing_value: Annotated[
        list[float] | None, typer.Option(metavar="CODE", help="A stored number that means missing, such as -9999.")
    ] = None
    valid_range: Annotated[
        bool, typer.Option("--valid-range/--no-valid-range", help="Take values outside a valid range for gaps.")
    ] = True
    concat_dim: Annotated[
        str | None, typer.Option(metavar="NAME", help="Join the files along this dimension, in name order.")
    ] = None
    memory: Annotated[str | None, typer.Option(help="The memory budget of each process, such as 4GiB.")] = None
    scratch: Annotated[
        str | None, typer.Option(help="The most disk that a fit may use, such as 50GiB or 0. Default: half the free.")
    ] = None
    cluster: Annotated[str | None, typer.Option(help="'local', a scheduler's address, or a YAML file.")] = None
    allow_absent_chunks: Annotated[
        bool, typer.Option("--allow-absent-chunks", help="The store is sparse on purpose.")
    ] = False
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only warnings and errors.")] = False

    @property
    def reading(self) -> dict[str, Any]:
        """The arguments of `open_data` that these flags give."""
        return {
            "variables": names(self.var),
            "index": names(self.index),
            "header": self.header,
            "missing_value": self.missing_value or None,
            "valid_range": self.valid_range,
            "concat_dim": self.concat_dim,
            "sel": selection(self.sel, "--sel"),
        }

    def applied(self) -> AbstractContextManager[Any]:
        """Apply the flags that are named after a setting, where they were given, and `--quiet`."""
        from scalable_fa.engine.system.settings import SETTINGS, configured

        given = {name: value for name, value in vars(self).items() if name in SETTINGS and value not in (None, False)}
        if self.quiet:
            given["progress"] = False
        log.setLevel(logging.WARNING if self.quiet or sys.stderr.isatty() else logging.INFO)
        return configured(given)

    @contextmanager
    def started(self) -> Iterator[None]:
        """Connect to the cluster."""
        with ExitStack() as stack:
            if self.cluster is not None:
                from scalable_fa.operations.cluster import connect

                stack.enter_context(connect(self.cluster))
            yield

    def say(self, text: str) -> None:
        if not self.quiet:
            typer.echo(text)


def names(texts: list[str] | None) -> list[str] | None:
    """The uses of a flag such as `--var`, each of which is a line of CSV: a name that has a comma goes in quotes."""
    return [name for row in csv.reader(texts or (), skipinitialspace=True) for name in row if name] or None


def selection(texts: list[str] | None, flag: str) -> dict[str, str] | None:
    """The uses of a flag such as `--sel`, as the argument `sel` of `open_data`."""
    chosen: dict[str, str] = {}
    for text in texts or ():
        name, _, labels = (piece.strip() for piece in text.partition("="))
        if not (name and labels):
            raise ValueError(f"{flag} takes DIM=VALUE or DIM=FROM:TO, such as level=500 or lat=20:60, not {text!r}.")
        if name in chosen:
            raise ValueError(f"{flag} names {name!r} twice. For several labels, write {name}={chosen[name]},{labels}.")
        chosen[name] = labels
    return chosen or None


class Stopped(BaseException):
    """A signal asked the command to stop. Like KeyboardInterrupt, it passes through handlers of errors."""


def _stop(number: int, _: Any) -> NoReturn:
    signal.signal(number, signal.SIG_DFL)  # a second signal ends the process at once
    raise Stopped(number)


class _Redacting(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redacted(super().format(record))


@contextmanager
def guarded() -> Iterator[None]:
    """Errors become a sentence on stderr and an exit code."""
    handler = logging.StreamHandler()
    handler.setFormatter(
        _Redacting("%(message)s" if sys.stderr.isatty() else "%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S")
    )
    log.addHandler(handler)
    earlier = {number: signal.signal(number, _stop) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning("warning: %s", message)
            yield
    except typer.Exit:
        raise
    except Stopped as stop:
        _fail(
            f"stopped by {signal.Signals(stop.args[0]).name}. Earlier results and any checkpoint are kept.",
            128 + stop.args[0],
        )
    except Exception as error:
        _fail(f"error: {_sentence(error)}", _exit_code(error))
    finally:
        log.removeHandler(handler)
        for number, action in earlier.items():
            signal.signal(number, action)


def _exit_code(error: Exception) -> int:
    from scalable_fa.engine.system.files import TryLaterError

    if isinstance(error, TryLaterError):
        return TRY_LATER
    return BAD_INPUT if isinstance(error, ValueError | TypeError | FileNotFoundError) else FAILED


def _sentence(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    expected = isinstance(error, ValueError | TypeError | OSError | MemoryError | RuntimeError | ImportError)
    return str(error) if expected and str(error) else repr(error)


def _fail(text: str, code: int) -> NoReturn:
    typer.echo(f"scalable-fa: {redacted(text)}", err=True)
    raise typer.Exit(code) from None
