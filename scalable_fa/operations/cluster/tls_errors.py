"""Keeping the failure of one TLS connection from closing the others.

OpenSSL queues errors by thread, and Dask serves all connections of a process from one thread. Python 3.13 and later
leave the error of a reset connection in that queue, where the next read of a healthy connection takes it for its own.
So a worker that ends could cut the scheduler off from the other workers and from the client.
See https://github.com/python/cpython/issues/148594.
"""

from __future__ import annotations

import ssl
from contextlib import suppress

from distributed import Client, Worker, WorkerPlugin
from tornado.iostream import IOStream, SSLIOStream


def isolate_failures(client: Client) -> None:
    """Empty the queue whenever a connection closes: here, on the scheduler, and on present and later workers."""
    isolate_failures_here()
    client.run_on_scheduler(isolate_failures_here)
    client.register_plugin(_OnWorkers())


def isolate_failures_here() -> None:
    """Empty the queue whenever one of this process's connections closes, as each does after an error."""
    SSLIOStream.close_fd = _close_and_forget_errors  # type: ignore[method-assign]


class _OnWorkers(WorkerPlugin):
    name = "scalable-fa-tls-errors"
    idempotent = True

    def setup(self, worker: Worker) -> None:
        isolate_failures_here()


def _close_and_forget_errors(self: IOStream) -> None:
    IOStream.close_fd(self)
    # Python has no call that empties the queue, but it does so when it refuses a list of ciphers.
    with suppress(ssl.SSLError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("no such cipher")
