"""Whether new rows are written yet. A row that is folded too early is wrong, or skipped, for ever."""

from __future__ import annotations

import warnings
from collections import Counter
from typing import Any, NoReturn

import numpy as np

from scalable_fa.data.addresses import shown
from scalable_fa.data.columns import is_table_array
from scalable_fa.data.formats.windows import whole_of
from scalable_fa.data.formats.zarr.arrays import zarr_of
from scalable_fa.engine.system.files import TryLaterError
from scalable_fa.engine.system.settings import setting
from scalable_fa.operations.update.checksums import Seal
from scalable_fa.operations.update.source import Growth, Piece, check_last_line


def check_written(growth: Growth, pieces: list[Piece], seal: Seal, start: int, stop: int) -> None:
    """Raise `TryLaterError` if any row from `start` to `stop` seems not to be there yet."""
    _check_labels(growth, start, stop)
    if is_table_array(growth.data) and stop == growth.length:
        check_last_line(growth.source, growth.storage_options)
    if setting("allow_absent_chunks") or is_table_array(growth.data):  # a table has no room set aside for rows
        return
    _check_chunks(growth, pieces, start, stop)
    _check_shards(pieces, start, stop)
    # An array is resized before it is written. Until then the rest of its last chunk is the fill value.
    _check_filled(growth, stop - 1)
    room = start == seal.rows == seal.length and any(piece.stop > start for piece in seal.edge(pieces))
    if room and not seal.edge_touched(pieces):
        _check_filled(growth, start)


def check_still(growth: Growth, pieces: list[Piece], seal: Seal) -> None:
    """Raise `TryLaterError` if what `seal` closes was written to after `pieces` were listed."""
    now = {piece.path: piece.version for piece in growth.pieces()}
    for piece in filter(seal.closes, pieces):
        if now.get(piece.path) != piece.version:
            raise TryLaterError(
                f"{shown(piece.path)} changed while it was being read, so nothing was published. Try again."
            )


def _wait(finding: str) -> NoReturn:
    raise TryLaterError(
        f"{finding}, so the input seems to be half written. Nothing was published. Try again later, "
        "leave the newest rows with --holdback, or pass --allow-absent-chunks if it is sparse on purpose."
    )


def _check_chunks(growth: Growth, pieces: list[Piece], start: int, stop: int) -> None:
    wanted = [piece for piece in pieces if piece.first < stop and piece.stop > start]
    if not (absent := [piece for piece in wanted if piece.version is None]):
        return
    masked = _masked_columns(pieces, start > 0)
    if unexplained := [piece for piece in absent if _column(piece) not in masked]:
        _wait(
            f"{len(unexplained)} of the {len(wanted)} chunks with new rows are absent, "
            f"such as {shown(unexplained[0].path)}"
        )
    if not start:
        warnings.warn(
            f"{len(absent)} chunks are absent at every step along {growth.dim!r} and read as NaN. "
            "They are taken for a fixed mask, such as land.",
            stacklevel=2,
        )


def _check_shards(pieces: list[Piece], start: int, stop: int) -> None:
    """Wait for new rows' chunks that a stored shard lacks, but not for those that are NaN all along it, as land is."""
    for piece in pieces:
        variable = piece.variable
        if variable is None or piece.version is None or piece.first >= stop or piece.stop <= start:
            continue
        stored: Any = zarr_of(variable.source)
        axis = variable.axis
        absent = stored.absent_within_shard(piece.position)
        step = stored.stored_shape[axis]
        begin = piece.position[axis] * step
        shift = piece.stop - step - begin  # from the array's rows to the input's
        count = -(-min(step, stored.shape[axis] - begin) // stored.array.chunks[axis])
        columns = [tuple(side.start for side in (*box[:axis], *box[axis + 1 :])) for box in absent]
        lacking = Counter(columns)
        for box, column in zip(absent, columns, strict=True):
            is_new = box[axis].start + shift < stop and box[axis].stop + shift > start
            corner = tuple(slice(side.start, side.start + 1) for side in box)
            if is_new and not (lacking[column] == count and np.isnan(variable.source[corner]).all()):
                _wait(f"Chunks with new rows are absent from the shard {shown(piece.path)}")


def _column(piece: Piece) -> tuple[str, tuple[int, ...]]:
    return piece.variable.name if piece.variable else "", piece.column


def _masked_columns(pieces: list[Piece], accepted_before: bool) -> set[tuple[str, tuple[int, ...]]]:
    """The columns of chunks that were never written because they are all NaN, as over land."""
    columns: dict[tuple[str, tuple[int, ...]], list[Piece]] = {}
    for piece in pieces:
        columns.setdefault(_column(piece), []).append(piece)
    written = {key for key, column in columns.items() if any(piece.version for piece in column)}
    begun = {name for name, _ in written}
    return {
        key
        for key, column in columns.items()
        if key not in written
        and (accepted_before or (key[0] in begun and _unlike_half_a_copy(column)))
        and _reads_as_nan(column[0])
    }


def _unlike_half_a_copy(column: list[Piece]) -> bool:
    """A copy takes the keys in order, so it lacks a whole column only if rows are not the first axis."""
    return len(column) > 1 and column[0].variable is not None and column[0].variable.axis == 0


def _reads_as_nan(piece: Piece) -> bool:
    assert piece.variable is not None
    source, axis = piece.variable.source, piece.variable.axis
    stored: Any = zarr_of(source)
    position = (*piece.column[:axis], 0, *piece.column[axis:])
    corner = tuple(slice(at * step, at * step + 1) for at, step in zip(position, stored.stored_shape, strict=True))
    return bool(np.isnan(source[corner]).all())


def _check_filled(growth: Growth, row: int) -> None:
    table = growth.table
    for part, field, values in zip(table.matrix.parts, table.layout.fields, growth.values(row, row + 1), strict=True):
        stored = zarr_of(whole_of(part.source))
        fill = np.nan if stored is None else stored.array.fill_value or 0
        # A lone number may well be zero, or missing.
        if values.size > 1 and (np.isnan(values).all() or (values == fill).all()):
            _wait(f"Row {row}{f' of {field.name!r}' if field.name else ''} holds only the fill value")


def _check_labels(growth: Growth, start: int, stop: int) -> None:
    if growth.index is None:
        return
    labels = growth.index[:stop]
    if labels[start:].isna().any() and not setting("allow_absent_chunks"):
        _wait(f"Some new rows have no value of {growth.dim!r}")
    if (repeated := labels.duplicated()[start:]).any():
        warnings.warn(
            f"{repeated.sum()} new rows repeat an earlier {growth.dim!r}, such as "
            f"{labels[start:][repeated][0]}. If they were appended twice, mend the input and pass --rebuild.",
            stacklevel=2,
        )
