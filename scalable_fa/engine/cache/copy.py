"""The compact copy that spares later sweeps the source: in this process's memory and scratch, or on the workers.

A copy fills as the first sweep goes. Any block that it has no room for is read again.
"""

from __future__ import annotations

import logging
import threading
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
from dask.task_spec import DataNode

from scalable_fa.algebra.rows.compact import Compact
from scalable_fa.engine.budget.resources import Room
from scalable_fa.engine.cache.scratch import ParkedObject, Scratch
from scalable_fa.engine.chunks import is_sparse

SAMPLED_ROWS = 64  # of a block, in which gaps are looked for
log = logging.getLogger("scalable_fa")


class Copy:
    """The blocks that one process holds. While it is `only_for_gaps`, it takes none that look complete."""

    def __init__(self, room: Room, only_for_gaps: bool = False) -> None:
        self.room = room
        self.only_for_gaps = only_for_gaps
        self._held: dict[int, Compact | ParkedObject] = {}
        self._scratch = Scratch(0)
        self._lock = threading.Lock()
        self._key = f"copy-{uuid.uuid4().hex}"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def __sizeof__(self) -> int:
        """The memory that the blocks take. Dask's workers go by it."""
        return sum(rows.nbytes for rows in self._held.values() if isinstance(rows, Compact))

    def holds(self, block: int) -> bool:
        """Whether a sweep can have a block without reading the source."""
        return block in self._held

    def node(self, block: int) -> tuple[Any, Any]:
        """The key and the graph's entry through which a task gets the copy that a block belongs in."""
        return self._key, DataNode(self._key, self)

    def fetch(self, block: int) -> Compact | None:
        """A block, if it is held."""
        rows = self._held.get(block)
        return rows.load() if isinstance(rows, ParkedObject) else rows

    def wants(self, tables: Sequence[Any]) -> bool:
        """Whether to offer a block that has just been read, as one table for each part."""
        return not self.only_for_gaps or any(map(_has_scattered_gaps, tables))

    def keep(self, block: int, rows: Compact) -> None:
        """Hold a block, if there is room."""
        places = [self._in_memory, self._on_disk]
        for place in reversed(places) if self.room.disk_first else places:
            if (held := place(rows)) is not None:
                self._held[block] = held
                return

    def go_on(self, memory: float) -> None:
        """Serve another route, which wants every block, and leaves so much memory. What is beyond it must move."""
        self.only_for_gaps = False
        self.room.memory = memory - self.__sizeof__()
        for block in sorted(self._held, reverse=True):
            if self.room.memory < 0 and isinstance(rows := self._held[block], Compact):
                del self._held[block]
                self.room.memory += rows.nbytes
                if (parked := self._on_disk(rows)) is not None:
                    self._held[block] = parked

    def close(self) -> None:
        """Free all that is held."""
        self._held.clear()
        self._scratch.close()

    def _in_memory(self, rows: Compact) -> Compact | None:
        with self._lock:
            if rows.nbytes > self.room.memory:
                return None
            self.room.memory -= rows.nbytes
        return rows

    def _on_disk(self, rows: Compact) -> ParkedObject | None:
        with self._lock:
            if rows.nbytes > self.room.disk:
                return None
            self.room.disk -= rows.nbytes
        try:
            return self._scratch.park(rows)
        except OSError as error:
            self.room.disk = 0
            log.warning("%s. What was not kept will be read again.", error.strerror)
            return None


class CopyOnWorkers:
    """Runs of `length` blocks, each a `Copy` in a future, up to block `stop`.

    Workers spill them to their own disks, and Dask makes again any that are lost with a worker.
    """

    def __init__(self, length: int, stop: int) -> None:
        self.length = length
        self.stop = stop
        self.futures: dict[int, Any] = {}  # by first block

    def holds(self, block: int) -> bool:
        """Whether a sweep can have a block without reading the source."""
        return block - block % self.length in self.futures

    def node(self, block: int) -> tuple[Any, Any] | None:
        """The key and the graph's entry through which a task gets the copy that has a block, if one has."""
        future = self.futures.get(block - block % self.length)
        return None if future is None else (future.key, future)

    def go_on(self, memory: float) -> None:
        """Serve another route. Workers make room for themselves."""

    def close(self) -> None:
        """Free all that is held."""
        while self.futures:
            self.futures.popitem()[1].release()


def _has_scattered_gaps(table: Any) -> bool:
    """Whether a sample of rows has gaps other than whole rows and columns."""
    if is_sparse(table):
        return bool(np.isnan(table.data).any())
    sample = table[:: max(1, table.shape[0] // SAMPLED_ROWS)]
    gaps = np.ma.getmaskarray(sample) | np.isnan(np.ma.getdata(sample))
    return bool(gaps[~gaps.all(axis=1)][:, ~gaps.all(axis=0)].any())
