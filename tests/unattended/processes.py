"""The command line in a real process, forked with its imports done so that signals land on the work."""

import multiprocessing
import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["scalable_fa.cli", "scalable_fa.operations.update", "distributed"]
    + ["scalable_fa.reporting", "matplotlib.figure", "jinja2", "pyarrow.csv", "pyarrow.parquet"]
    * ("KILL_TRIALS" in os.environ)
)


def _run(arguments, pause_at, ready):
    from scalable_fa.cli import main
    from scalable_fa.engine.reader import Reader

    panels, reads = Reader.panels, iter(range(2**62))

    def pausing(*given):
        if next(reads) >= pause_at:
            Path("paused").touch()
            wait_for("go")
        return panels(*given)

    if pause_at is not None:
        Reader.panels = pausing
    with Path("log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.argv = ["scalable-fa", *arguments]
    ready.send(True)
    main()


@contextmanager
def started(*arguments, pause_at=None):
    """With `pause_at`, it makes the file `paused` at that read of the input, and waits for a file `go`."""
    ours, theirs = CONTEXT.Pipe(duplex=False)
    process = CONTEXT.Process(target=_run, args=(list(map(str, arguments)), pause_at, theirs))
    process.start()
    theirs.close()
    try:
        ours.recv()
        yield process
    finally:
        ours.close()
        process.kill()
        process.join()


def exit_code(process):
    process.join(120)
    return process.exitcode


def wait_for(name, text=""):
    deadline = time.monotonic() + 120
    while not (Path(name).exists() and text in Path(name).read_text()):
        assert time.monotonic() < deadline, f"{name} never came"
        time.sleep(0.01)
