"""What surrounds every command: its settings, its log, and turning errors and signals into exit codes."""

from __future__ import annotations

import logging
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, NoReturn

import typer

from scalable_fa.cli.reading import ReadingFlags, reading_of
from scalable_fa.data.addresses import redacted
from scalable_fa.data.reading import Reading

FAILED, BAD_INPUT, NOT_CONVERGED, TRY_LATER = 1, 2, 3, 75
log = logging.getLogger("scalable_fa")


@dataclass(frozen=True)
class RunOptions(ReadingFlags):  # type: ignore[misc]
    """The flags of every command that reads data."""

    memory: Annotated[str | None, typer.Option(help="The memory budget of each process, such as 4GiB.")] = None
    scratch: Annotated[
        str | None, typer.Option(help="The most disk that a fit may use, such as 50GiB or 0. Default: half the free.")
    ] = None
    compiled: Annotated[
        bool | None, typer.Option(help="Whether to use the compiled kernels. Default: where they save time.")
    ] = None
    cluster: Annotated[str | None, typer.Option(help="'local', a scheduler's address, or a YAML file.")] = None
    trust: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Go on in spite of a doubt; repeat for several."),
    ] = None
    allow_absent_chunks: Annotated[
        bool, typer.Option("--allow-absent-chunks", help="The store is sparse on purpose.")
    ] = False
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only warnings and errors.")] = False

    @property
    def reading(self) -> Reading:
        """How to read the input."""
        return reading_of(self)

    def applied(self) -> AbstractContextManager[Any]:
        """Apply the flags that are named after a setting, where they were given, and `--quiet`."""
        from scalable_fa.engine.system.settings import SETTINGS, configured

        given = {name: value for name, value in vars(self).items() if name in SETTINGS and value}
        if self.compiled is not None:
            given["compiled"] = self.compiled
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
