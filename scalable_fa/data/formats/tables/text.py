"""The text of a delimited file, in UTF-8: a sample of its first lines, and all of it in blocks of whole records."""

from __future__ import annotations

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from scalable_fa.data.formats.source import require
from scalable_fa.data.locations import Place
from scalable_fa.data.network import is_local, retrying
from scalable_fa.engine.budget import MIB

ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")  # those that Excel writes
DELIMITERS = (",", ";", "\t", "|")
BLANKS = " "  # as a delimiter, any run of spaces and tabs
END_OF_FILE = b"\x1a"  # Ctrl-Z, with which programs from the days of DOS end a file
SAMPLE_BYTES = MIB
SAMPLE_LINES = 8  # at the least, however long they are
LONGEST_LINE = 8 * MIB
SNIFFED_LINES = 12
SNIFFED_CHARACTERS = 120  # of each line


class UnendingRecordError(ValueError):
    """A record is beyond the longest, or has a quotation mark that is never closed."""


class Text:
    """A file of text, which may be compressed. Offsets count the bytes of its content in UTF-8."""

    def __init__(self, place: Place, encoding: str | None) -> None:
        self.place = place
        self.is_compressed = place.path.lower().endswith(".gz")
        if encoding is None:
            chardet = require("chardet", "tables", "Reading CSV files")
            with self._bytes() as stream:
                sample = stream.read(SAMPLE_BYTES)
            found = chardet.detect(sample, max_bytes=SAMPLE_BYTES, include_encodings=ENCODINGS)
            encoding = found["encoding"] or "utf-8"
        try:
            self.encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        except LookupError:
            raise ValueError(f"encoding must be a name such as utf-8, cp1252 or utf-16, not {encoding!r}.") from None

    @property
    def has_ranges(self) -> bool:
        """Whether the content is the file's own bytes, so that any range of it can be read alone."""
        return self.encoding == "utf-8" and not self.is_compressed

    @contextmanager
    def _bytes(self) -> Iterator[Any]:
        with self.place.files.open(self.place.path, "rb") as stream:
            try:
                yield gzip.GzipFile(fileobj=stream, mode="rb") if self.is_compressed else stream
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise ValueError(f"{self.place} is damaged or cut short ({error}). Write or copy it again.") from None

    @contextmanager
    def opened(self, start: int = 0) -> Iterator[Callable[[int], bytes]]:
        """A function that reads about so many more bytes. Those that the encoding lacks stay invalid in UTF-8.

        Only a file that `has_ranges` may be given a `start`.
        """
        with self._bytes() as stream:
            if start:
                stream.seek(start)
            if self.encoding == "utf-8":
                yield stream.read
                return
            decoded = io.TextIOWrapper(stream, self.encoding, "surrogateescape", newline="")
            try:
                yield lambda size: decoded.read(size).encode(errors="surrogateescape")
            except UnicodeError:
                raise ValueError(
                    f"{self.place} is cut short, or is not in the encoding {self.encoding}. Copy it again, or give "
                    "its own, as in encoding='cp1252' (--encoding cp1252)."
                ) from None

    def first_lines(self, skipped: int) -> list[bytes]:
        """A sample of whole lines, with their ends, that goes beyond the first `skipped`."""
        sample = b""
        with self.opened() as read:
            while more := read(SAMPLE_BYTES):
                sample += more
                *whole, last = sample.splitlines(keepends=True)
                if len(last) > LONGEST_LINE:
                    raise ValueError(f"Line {len(whole) + 1} of {self.place} {too_long()}")
                if len(sample) >= SAMPLE_BYTES and len(whole) > skipped + SAMPLE_LINES:
                    return whole
        return sample.removesuffix(END_OF_FILE).splitlines(keepends=True)

    def blocks(self, start: int, size: int, delimiter: str) -> Iterator[tuple[int, bytes]]:
        """The content from the offset `start`, in blocks of about `size` bytes, each with its offset."""
        sought = start if self.has_ranges and start > SAMPLE_BYTES else 0  # not every server lets a file be sought
        with self.opened(sought) as read:
            rest = read(start - sought)[start - sought :]
            while more := read(size):
                rest += more
                if end := _end_of_records(rest, delimiter):
                    yield start, rest[:end]
                    start += end
                    rest = rest[end:]
                if len(rest) > LONGEST_LINE:
                    break
        rest = rest.removesuffix(END_OF_FILE)
        end = 0 if len(rest) > LONGEST_LINE else _end_of_records(rest + b"\n", delimiter)
        if end < len(rest):
            raise UnendingRecordError(start + end, len(rest[end:].splitlines()[0]) > LONGEST_LINE)
        if rest:
            yield start, rest

    def between(self, start: int, stop: int) -> bytes:
        """A range of a file that `has_ranges`."""
        request = partial(self.place.files.cat_file, self.place.path, start=start, end=stop)
        return request() if is_local(self.place.files) else retrying(request, self.place)

    def line_at(self, offset: int) -> int:
        """The number, from 1, of the line that begins at an offset. The file is read again up to there."""
        line = 1
        last = b""
        with self.opened() as read:
            while offset > 0 and (block := read(SAMPLE_BYTES)[:offset]):
                line += block.count(b"\n") + block.count(b"\r") - (last + block).count(b"\r\n")
                last = block[-1:]
                offset -= len(block)
        return line


def too_long() -> str:
    """What is wrong with a line that is beyond the longest."""
    return f"has over {LONGEST_LINE // MIB} MB, which is the limit. Shorten it, or store the table as Parquet."


def _end_of_records(block: bytes, delimiter: str) -> int:
    """The offset after the last line end that is not within quotation marks; 0 if there is none."""
    end = block.rfind(b"\n") + 1
    end = max(end, block.rfind(b"\r", end) + 1)
    if b'"' not in block or block.count(b'"', 0, end) % 2 == 0:
        return end
    # Only a mark at the start of a field opens a quotation. One that stands for inches does not.
    mark = re.escape(delimiter.encode())
    record = rb'(?:[^"\r\n]++|(?<=[^%b\r\n])"|"(?:[^"]++|"")*+"(?=[%b\s]))*+[\r\n]' % (mark, mark)
    end = 0
    pattern = re.compile(record)
    while found := pattern.match(block, end):
        end = found.end()
    return end


def with_single_blanks(text: bytes) -> bytes:
    """Lines whose fields are aligned by spaces or tabs, with one space between them and none around."""
    fields = re.compile(rb'(?:"[^"]*")+|\S+').findall if b'"' in text else bytes.split
    return b"\n".join(b" ".join(fields(line)) for line in text.splitlines()) + b"\n"


def sniffed_delimiter(lines: list[bytes]) -> str:
    """The delimiter that gives some lines the most regular fields. A single column gets the comma."""
    clevercsv = require("clevercsv", "tables", "Reading CSV files")
    # What is quoted, and the length of a word or of a run of blanks, say nothing of the delimiter and cost time.
    text = re.sub(rb'"[^"]*"|\x00', b"x", b"".join(lines[:200]))
    filled = [line for line in text.splitlines() if line.strip() and not line.startswith(b"# ")]
    chosen = filled[:: max(1, len(filled) // SNIFFED_LINES)]
    shortened = (
        re.sub(rb"[A-Za-z\x80-\xff][A-Za-z\x80-\xff ]*[A-Za-z\x80-\xff]", b"x", line[:4000]) for line in chosen
    )
    sample = [
        re.sub(rb" +", b" ", line.strip(b" "))[:SNIFFED_CHARACTERS].decode(errors="replace") for line in shortened
    ]
    # Blanks also stand within labels and after delimiters, so they compete only where most lines have no other.
    marked = sum(any(mark in line for mark in DELIMITERS) for line in sample)
    candidates = list(DELIMITERS) if 2 * marked > len(sample) else [*DELIMITERS, BLANKS]
    dialect = clevercsv.Sniffer().sniff("\n".join(sample), candidates)
    return getattr(dialect, "delimiter", "") or ","
