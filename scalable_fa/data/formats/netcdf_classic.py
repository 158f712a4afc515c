"""The length that a NetCDF-3 file should have. The library reads zeros past the end of a shorter one."""

from __future__ import annotations

import math
from pathlib import Path
from typing import IO

from scalable_fa.data.addresses import shown

TYPE_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 4, 6: 8, 7: 1, 8: 2, 9: 4, 10: 8, 11: 8}


def check_length(path: str) -> None:
    """Refuse a NetCDF-3 file that ends before its last value. A file of another kind passes."""
    size = Path(path).stat().st_size
    with Path(path).open("rb") as stream:
        magic = stream.read(4)
        if magic not in (b"CDF\x01", b"CDF\x02", b"CDF\x05"):
            return
        try:
            whole = _Header(stream, magic[3]).end_of_data() <= size
        except (EOFError, LookupError):
            whole = False
    if not whole:
        raise ValueError(f"{shown(path)} is shorter than its header says, as after an unfinished copy. Copy it again.")


def _padded(size: int) -> int:
    return -(-size // 4) * 4


class _Header:
    """A reader of the header: lists of dimensions, attributes and variables, with big-endian numbers."""

    def __init__(self, stream: IO[bytes], version: int) -> None:
        self.stream = stream
        self.count_bytes = 8 if version == 5 else 4
        self.offset_bytes = 4 if version == 1 else 8

    def end_of_data(self) -> int:
        records = self._count()
        lengths = [self._dimension() for _ in self._list()]
        self._skip_attributes()
        variables = [self._variable(lengths) for _ in self._list()]
        sizes = [size for _, size, recorded in variables if recorded]
        record_bytes = sizes[0] if len(sizes) == 1 else sum(map(_padded, sizes))
        fixed_ends = [begin + size for begin, size, recorded in variables if not recorded]
        record_ends = [begin + size + (records - 1) * record_bytes for begin, size, recorded in variables if recorded]
        return max([0, *fixed_ends, *(record_ends if records > 0 else [])])

    def _number(self, size: int) -> int:
        content = self.stream.read(size)
        if len(content) < size:
            raise EOFError
        return int.from_bytes(content, "big", signed=True)

    def _count(self) -> int:
        return self._number(self.count_bytes)

    def _list(self) -> range:
        self._number(4)  # its kind
        return range(self._count())

    def _skip_values(self, item_bytes: int = 1) -> None:
        self.stream.seek(_padded(max(self._count(), 0) * item_bytes), 1)

    def _dimension(self) -> int:
        """Its length, which is 0 for the one along which records are added."""
        self._skip_values()
        return self._count()

    def _skip_attributes(self) -> None:
        for _ in self._list():
            self._skip_values()
            self._skip_values(TYPE_BYTES[self._number(4)])

    def _variable(self, lengths: list[int]) -> tuple[int, int, bool]:
        """Where it begins, its bytes (in one record, if it has records), and whether it has."""
        self._skip_values()
        shape = [lengths[self._count()] for _ in range(self._count())]
        self._skip_attributes()
        size = math.prod(filter(None, shape)) * TYPE_BYTES[self._number(4)]
        self._count()  # its size again, which overflows for a large one
        return self._number(self.offset_bytes), size, 0 in shape
