"""Tables that come as one stream of batches, and so are spooled: the base of CSV, and other libraries' lazy tables."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.tables import stored
from scalable_fa.data.formats.tables.spool import Pieces, Spool, compacted, joined
from scalable_fa.data.locations import Place
from scalable_fa.data.versions import Version, changed_meanwhile, local


class StreamedTable(stored.StoredTable):
    """A table that is read through once, by `prepare`. A subclass gives its `batches`, or its `pieces`."""

    def __init__(self, name: str, spool: Spool, places: Sequence[Place]) -> None:
        self.name = name
        self.places = places
        self._versions = super().versions()
        self._spool = spool
        self._numbers: list[str] = []
        self._labels: list[str] = []

    def batches(self, numbers: list[str], labels: list[str]) -> Iterable[Any]:
        """Arrow batches of the columns of `numbers` and then those of `labels`."""
        raise NotImplementedError

    def versions(self) -> list[Version]:
        """Those at the opening, since the rows are kept from then on."""
        return self._versions

    def prepare(self, numbers: list[str], labels: list[str]) -> None:
        self._numbers = numbers
        self._labels = labels
        self.lengths = tuple(self._spooled()[0].lengths)

    def _spooled(self) -> list[Pieces]:
        """The numbers, and then each column of labels."""
        return self._spool.entry(self.name, self.name, 1 + len(self._labels), self._decoded)

    def _decoded(self) -> Iterator[list[Any]]:
        if hasattr(self, "lengths"):  # on a worker, which reads it again
            self.check_unchanged()
        return self.pieces()

    def check_unchanged(self) -> None:
        """Refuse files that were written after they were opened."""
        if super().versions() != self._versions:
            raise changed_meanwhile([self.name])

    def pieces(self) -> Iterator[list[Any]]:
        """Each run of rows: its numbers as one array, and then each column of labels."""
        width = len(self._numbers)
        for batch in self.batches(self._numbers, self._labels):
            if len(batch):
                values = stored.side_by_side(batch.columns[:width], np.dtype(np.float64))
                yield [compacted(values), *batch.columns[width:]]

    def parts(self, place: int, rows: slice) -> list[Any]:
        """Some rows of what `pieces` has at a place, as a part of each run that has any of them."""
        return self._spooled()[place].rows(rows)

    def numbers(self, columns: Sequence[str], rows: slice) -> Array:
        values = joined(self.parts(0, rows))
        if list(columns) == self._numbers:
            return values
        places = {column: place for place, column in enumerate(self._numbers)}
        return values[:, [places[column] for column in columns]]

    def label_parts(self, column: str, rows: slice) -> list[Any]:
        """Some rows of a column of labels, as Arrow arrays."""
        return self.parts(1 + self._labels.index(column), rows)


class LazyTable(StreamedTable):
    """A Polars LazyFrame or a pyarrow Dataset. Only the wanted columns are computed."""

    def __init__(self, table: Any) -> None:
        on_disk = type(getattr(table, "filesystem", None)).__name__ == "LocalFileSystem"
        super().__init__(f"the {type(table).__name__}", Spool(), list(map(local, table.files)) if on_disk else [])
        self._table = table
        self._of_polars = type(table).__module__.startswith("polars")
        self._schema = table.clear().collect().to_arrow().schema if self._of_polars else table.schema
        self.columns = self._schema.names

    def other_content(self, column: str) -> str | None:
        return stored.other_content(self._schema.field(column).type)

    def batches(self, numbers: list[str], labels: list[str]) -> Iterable[Any]:
        size = stored.batch_rows(len(numbers))
        if not self._of_polars:
            return self._table.to_batches(numbers, batch_size=size, batch_readahead=1, fragment_readahead=1)
        frames = self._table.select(numbers).collect_batches(chunk_size=size)
        return (batch for frame in frames for batch in frame.to_arrow().to_batches())
