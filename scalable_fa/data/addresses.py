"""The private parts of a URL, which are its user, password, query and fragment: sending them, and never showing them.

An HTTP file system is given addresses without them, and its session adds them to each request. So no path that this
package or a library quotes can hold them, and a file is known by its suffix whatever follows that.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

URL = re.compile(r"(?:\w+::)*[a-z][\w+.-]*://", re.IGNORECASE)  # the start of one, or of a chain of fsspec's
# A password may hold any character unescaped. It is told from a port by not being a number.
USER = r"(?:[^/?#:\[]*:(?!:|\d*(?:[/?#]|$))[^@]*@(?:[^/?#]*@)?|[^/?#]*@)"
WEB = re.compile(
    rf"(?P<chain>.*?)(?P<scheme>https?):/+(?P<user>{USER})?(?P<host>[^/?#]*)(?P<path>[^?#]*)(?P<query>[^#]*).*",
    re.IGNORECASE | re.DOTALL,
)
# In a bucket `?` also stands for one character of a glob. A query names a value, or follows a whole file name.
BUCKET_QUERY = re.compile(r"(?:\?[\w.%&-]+=|(?:(?<=\.zarr)|(?<=\.nc)|(?<=\.npy)|(?<=\.csv)|(?<=\.parquet))\?\w\w).*")


def shown(path: object) -> str:
    """A path, or a URL without its private parts."""
    if isinstance(path, list | tuple):
        return ", ".join(map(shown, path[:3])) + (", ..." if len(path) > 3 else "")
    text = str(path)
    if not re.search(r"://|^https?:/", text):  # pathlib makes one slash of two
        return text
    text = re.sub(rf"(://|^https?:/){USER}", r"\1", text)
    if web := WEB.fullmatch(text):
        return text[: web.start("query")]
    return BUCKET_QUERY.sub("", text)


def redacted(text: str) -> str:
    """A message in which every URL is as `shown` gives it."""
    return re.sub(r"://\S*[^\s'\".,)\]]|https?:/\S*[^\s'\".,)\]]", lambda url: shown(url[0]), text)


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
    """An aiohttp session that signs its requests to one server."""

    def __init__(self, session: Any, signed: Any) -> None:
        self._session = session
        self._signed = signed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def get(self, url: Any, **options: Any) -> _Request:
        return _Request(self._session.get(self._sign(url), **options), url)

    def head(self, url: Any, **options: Any) -> _Request:
        return _Request(self._session.head(self._sign(url), **options), url)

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
    """A request to await or to enter. Its errors quote `url`, and not what was sent or where that was redirected."""

    def __init__(self, request: Any, url: Any) -> None:
        self._request = request
        self._url = url

    def __await__(self) -> Generator[Any, None, Any]:
        return self._answer().__await__()

    async def __aenter__(self) -> Any:
        return await self._answer()

    async def __aexit__(self, *error: object) -> None:
        await self._response.__aexit__(*error)

    async def _answer(self) -> Any:
        import aiohttp

        try:
            self._response = await self._request
        except aiohttp.ClientConnectorError:  # which names only the host, and tells of a bad certificate
            raise
        except aiohttp.ClientError as error:
            cause = type(error).__name__
        else:
            self._response.raise_for_status = self._raise_for_status
            return self._response
        raise aiohttp.ClientConnectionError(f"The request for {self._url} failed ({cause}).")

    def _raise_for_status(self) -> None:
        import aiohttp

        response = self._response
        if not response.ok:
            response.release()
            no_headers: Any = {}
            request = aiohttp.RequestInfo(self._url, response.method, no_headers, self._url)
            raise aiohttp.ClientResponseError(request, (), status=response.status)
