"""Requests to remote stores: made side by side, and made again when the network fails."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from scalable_fa.data.addresses import shown

T = TypeVar("T")
IN_FLIGHT = 16  # requests
PAUSES = (0.1, 0.3, 1.0, 3.0, 8.0)  # seconds before each further attempt
LIBRARIES = ("aiohttp", "botocore", "aiobotocore", "urllib3", "requests", "fsspec")  # whose errors are no OSError
DENIED = (401, 403)
PASSING = (408, 425, 429)  # the statuses under 500 that a server gives for a while


class NetworkError(ConnectionError):
    """A request has failed every time."""


def is_transient(error: BaseException) -> bool:
    """Whether an error of a remote store is one that another attempt may not meet."""
    lasting = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, NetworkError)
    if isinstance(status := getattr(error, "status", None), int) and status >= 400:
        return status >= 500 or status in PASSING
    if isinstance(error, OSError):
        return not isinstance(error, lasting)
    return type(error).__module__.split(".")[0] in LIBRARIES and not isinstance(error, ValueError)


def _pause(error: Exception, attempt: int, what: object) -> float:
    """How long to wait after an error; or else raise it, in words that hold no URL, which might be signed."""
    status = getattr(error, "status", None)
    cause = f"status {status}" if status else getattr(error, "strerror", None) or type(error).__name__
    if status in DENIED:
        raise PermissionError(f"No access to {what} ({cause}). Check the address and the credentials.") from None
    if not is_transient(error):
        raise error
    if attempt == len(PAUSES):
        raise NetworkError(
            f"Reading {what} failed {attempt + 1} times ({cause}). The fault is the network's or the server's, and "
            "says nothing of the data. Try again; with a checkpoint a fit resumes."
        ) from None
    return PAUSES[attempt]


def retrying(request: Callable[[], T], what: object) -> T:
    """The result of a request about `what`, which is made again after a passing error."""
    attempt = 0
    while True:
        try:
            return request()
        except Exception as error:
            time.sleep(_pause(error, attempt, what))
        attempt += 1


async def retrying_async(request: Callable[[], Awaitable[T]], what: object) -> T:
    """`retrying`, on an event loop."""
    attempt = 0
    while True:
        try:
            return await request()
        except Exception as error:
            await asyncio.sleep(_pause(error, attempt, what))
        attempt += 1


def is_local(files: Any) -> bool:
    """Whether a file system of fsspec's is this machine's own."""
    return "local" in files.protocol


def fetch(files: Any, path: str) -> bytes:
    """The content of a small file."""
    request = partial(files.cat_file, path)
    return request() if is_local(files) else retrying(request, shown(path))


def each(request: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """The results of a request about each item, with several in flight."""
    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        return list(pool.map(request, items))
