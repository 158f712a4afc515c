"""The private parts of a URL, which are its user, password, query and fragment, and how to keep them from showing."""

from __future__ import annotations

import re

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
