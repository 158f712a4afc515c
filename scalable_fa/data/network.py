"""Requests to remote stores: made side by side, and made again when the network fails.

An HTTP file system is given addresses without their private parts, and its session adds those to each request. So no
path that this package or a library quotes can hold them, and a file is known by its suffix whatever follows that. The
session also repeats a failed request, whichever format asked for it, as the client of an object store does by itself.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from scalable_fa.data.addresses import shown

T = TypeVar("T")
IN_FLIGHT = 16  # requests
PAUSES = (0.1, 0.3, 1.0, 3.0, 8.0)  # seconds before each further attempt
LIBRARIES = ("aiohttp", "botocore", "aiobotocore", "urllib3", "requests", "fsspec")  # whose errors are no OSError
DENIED = (401, 403)
NOT_IMPLEMENTED = 501  # which some servers answer to every HEAD request
PASSING = (408, 425, 429)  # the statuses under 500 that a server gives for a while


class NetworkError(ConnectionError):
    """A request has failed every time."""


def is_passing(status: int) -> bool:
    """Whether an HTTP status tells of a failure that may be over soon."""
    return (status >= 500 and status != NOT_IMPLEMENTED) or status in PASSING


def is_transient(error: BaseException) -> bool:
    """Whether an error of a remote store is one that another attempt may not meet."""
    lasting = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, NetworkError)
    if isinstance(status := getattr(error, "status", None), int) and status >= 400:
        return is_passing(status)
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


def fetch(files: Any, path: str, **span: int) -> bytes:
    """The content of a small file, or the bytes of one from `start` to `end`."""
    request = partial(files.cat_file, path, **span)
    return request() if is_local(files) else retrying(request, shown(path))


def each(files: Any, request: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """The results of a request about each item of a file system. Over a network, several are in flight."""
    if is_local(files):
        return list(map(request, items))
    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        return list(pool.map(request, items))


@dataclass(frozen=True)
class Connector:
    """A `get_client` for fsspec's HTTP file system, whose sessions add the user and query of `signed` to requests.

    `encoded` and `get_client` are the file system's options of those names, as the user gave them.
    """

    signed: str
    encoded: bool = False
    get_client: Callable[..., Any] | None = None

    async def __call__(self, **options: Any) -> _Session:
        import yarl
        from fsspec.implementations.http import get_client

        try:
            signed = yarl.URL(self.signed, encoded=self.encoded)
        except ValueError:
            raise ValueError(
                f"{shown(self.signed)} is not a valid address. Check its port, and percent-encode any password."
            ) from None
        return _Session(await (self.get_client or get_client)(**options), signed)


class _Session:
    """An aiohttp session that signs its requests to one server, and makes failed ones again."""

    def __init__(self, session: Any, signed: Any) -> None:
        self._session = session
        self._signed = signed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def get(self, url: Any, **options: Any) -> _Request:
        return _Request(partial(self._session.get, self._sign(url), **options), url)

    def head(self, url: Any, **options: Any) -> _Request:
        return _Request(partial(self._session.head, self._sign(url), **options), url)

    def _sign(self, url: Any) -> Any:
        import yarl

        url = yarl.URL(url)
        signed = self._signed
        if not url.is_absolute() or url.origin() != signed.origin():
            return url
        query = "&".join(filter(None, [url.raw_query_string, signed.raw_query_string]))
        return url.build(
            scheme=url.scheme, authority=signed.raw_authority, path=url.raw_path, query_string=query, encoded=True
        )


class _Request:
    """A request to await or to enter. It is made again after a passing error, also one in the middle of its body.

    Its errors quote `url`, and not what was sent or where that was redirected.
    """

    def __init__(self, send: Callable[[], Awaitable[Any]], url: Any) -> None:
        self._send = send
        self._url = url

    def __await__(self) -> Generator[Any, None, Any]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Any:
        response = self._response = await retrying_async(self._attempt, self._url)
        self._first_read: Callable[[], Awaitable[bytes]] | None = response.read
        response.read = partial(retrying_async, self._body, self._url)
        response.raise_for_status = partial(self._raise_for_status, response)
        return response

    async def __aexit__(self, *error: object) -> None:
        await self._response.__aexit__(*error)

    async def _attempt(self) -> Any:
        import aiohttp

        try:
            response = await self._send()
        except aiohttp.ClientConnectorError:  # which names only the host, and tells of a bad certificate
            raise
        except aiohttp.ClientError as error:
            cause = type(error).__name__
        else:
            if is_passing(response.status):
                self._raise_for_status(response)
            return response
        raise aiohttp.ClientConnectionError(f"The request for {self._url} failed ({cause}).")

    async def _body(self) -> bytes:
        """The body of the first response, or after that of a new one."""
        read, self._first_read = self._first_read, None
        if read is not None:
            return await read()
        async with await self._attempt() as response:
            if response.status != self._response.status:
                raise ConnectionError(f"The server changed its answer about {self._url}.")
            return await response.read()

    def _raise_for_status(self, response: Any) -> None:
        import aiohttp

        if not response.ok:
            response.release()
            no_headers: Any = {}
            request = aiohttp.RequestInfo(self._url, response.method, no_headers, self._url)
            raise aiohttp.ClientResponseError(request, (), status=response.status)
