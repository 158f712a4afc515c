"""A remote file as h5py can safely read it."""

from __future__ import annotations

import gc
import io
from typing import Any

from scalable_fa.data.locations import Place

READ_AHEAD = 2**18  # bytes, which each remote file keeps for as long as it is open


class RemoteStream(io.RawIOBase):
    """A file of fsspec's, during whose reads no garbage is collected.

    h5py holds its one lock while it waits for bytes, which fsspec's thread fetches. If a collection on that thread
    freed any object of h5py's, it would wait for the same lock, and both would wait for ever.
    """

    def __init__(self, file: Any) -> None:
        self._file = file

    @classmethod
    def at(cls, place: Place) -> RemoteStream:
        """Open one."""
        return cls(place.files.open(place.path, block_size=READ_AHEAD))

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteStream, (self._file,)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        if not gc.isenabled():
            return self._file.readinto(buffer)
        gc.disable()
        try:
            return self._file.readinto(buffer)
        finally:
            gc.enable()
