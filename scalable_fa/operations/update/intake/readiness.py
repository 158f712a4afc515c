"""Whether new rows are written yet. A row that is taken too early is wrong, or skipped, for ever."""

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
from scalable_fa.operations.update.intake.chunks import Chunk, Chunks
from scalable_fa.operations.update.intake.files import File
from scalable_fa.operations.update.intake.source import Member, Opened, Positions, as_index, half_a_line


def check_written(
    opened: Opened, member: Member, chunks: Chunks, positions: Positions, *, going_on: bool, stale: bool, is_last: bool
) -> None:
    """Raise `TryLaterError` if any of some rows of a member seems not to be there yet.

    `going_on` says that earlier rows were accepted, and `stale` that the chunks of the last of them are as they were.
    `is_last` says that no other member has new rows after these.
    """
    start, stop = int(positions[0]) - member.offset, int(positions[-1]) + 1 - member.offset
    file = opened.files[member.name]
    if stop == member.length and file.is_unfinished():
        raise half_a_line(file)
    if setting("allow_absent_chunks") or is_table_array(opened.data):  # a table has no room set aside for rows
        return
    if opened.index is not None and opened.index[as_index(positions)].isna().any():
        _wait(f"Some new rows have no value of {opened.dim!r}")
    _check_chunks(chunks, start, stop, going_on)
    for chunk in chunks.holding(start, stop):
        _check_shard(chunk, start, stop)
    # An array is resized before it is written. Until then the rest of its last chunk is the fill value.
    if is_last:
        _check_filled(opened, member, stop - 1)
    if stale and chunks.open_from(start) < start:
        _check_filled(opened, member, start)


def check_still(files: list[File], chunks: list[Chunk]) -> None:
    """Raise `TryLaterError` if any of some chunks of these files has changed. A text table was read at once."""
    now: dict[str, str] = {}
    for file in files:
        again = file if file.is_text else file.again()
        now |= {file.place.path: again.version} if again.stamps is None else again.stamps
    for chunk in chunks:
        if now.get(chunk.place.path) != chunk.version:
            raise TryLaterError(
                f"{shown(chunk.place.path)} changed while it was being read, so nothing was published. Try again."
            )


def _wait(finding: str) -> NoReturn:
    raise TryLaterError(
        f"{finding}, so the input seems to be half written. Nothing was published. Try again later, "
        "leave the newest rows with --holdback, or pass --allow-absent-chunks if it is sparse on purpose."
    )


def _check_chunks(chunks: Chunks, start: int, stop: int, going_on: bool) -> None:
    wanted = chunks.holding(start, stop)
    absent = [chunk for chunk in wanted if chunk.version is None]
    if not absent or _are_dead_sensors(absent, chunks):
        return
    masked = _masked_columns(chunks.all, going_on)
    if unexplained := [chunk for chunk in absent if chunk.column not in masked]:
        _wait(
            f"{len(unexplained)} of the {len(wanted)} chunks with new rows are absent, "
            f"such as {shown(unexplained[0].place.path)}"
        )
    if not going_on:
        warnings.warn(
            f"{len(absent)} chunks are absent in every row, and read as NaN. They are taken for a fixed mask, such as "
            "land.",
            stacklevel=2,
        )


def _are_dead_sensors(absent: list[Chunk], chunks: Chunks) -> bool:
    """Whether they are of a few variables with one value a row, and read as NaN, which Zarr does not store."""
    few = 2 * len({chunk.column for chunk in absent}) < len(chunks.variables)
    return few and all(len(chunk.position) == 1 and _reads_as_nan(chunk) for chunk in absent)


def _check_shard(shard: Chunk, start: int, stop: int) -> None:
    """Wait for new rows' chunks that a stored shard lacks, but not for those that are NaN all along it, as land is."""
    variable = shard.variable
    if variable is None or shard.version is None:
        return
    stored: Any = zarr_of(variable.source)
    axis = variable.axis
    absent = stored.absent_within_shard(shard.position)
    step = stored.stored_shape[axis]
    begin = shard.position[axis] * step
    shift = shard.start - begin  # from the array's rows to the member's
    count = -(-min(step, stored.shape[axis] - begin) // stored.array.chunks[axis])
    columns = [tuple(side.start for side in (*box[:axis], *box[axis + 1 :])) for box in absent]
    lacking = Counter(columns)
    for box, column in zip(absent, columns, strict=True):
        is_new = box[axis].start + shift < stop and box[axis].stop + shift > start
        corner = tuple(slice(side.start, side.start + 1) for side in box)
        if is_new and not (lacking[column] == count and np.isnan(variable.source[corner]).all()):
            _wait(f"Chunks with new rows are absent from the shard {shown(shard.place.path)}")


def _masked_columns(chunks: list[Chunk], accepted_before: bool) -> set[tuple[str, tuple[int, ...]]]:
    """The columns of chunks that were never written because they are all NaN, as over land."""
    columns: dict[tuple[str, tuple[int, ...]], list[Chunk]] = {}
    for chunk in chunks:
        columns.setdefault(chunk.column, []).append(chunk)
    written = {key for key, column in columns.items() if any(chunk.version for chunk in column)}
    begun = {name for name, _ in written}
    return {
        key
        for key, column in columns.items()
        if key not in written
        and (accepted_before or (key[0] in begun and _unlike_half_a_copy(column)))
        and _reads_as_nan(column[0])
    }


def _unlike_half_a_copy(column: list[Chunk]) -> bool:
    """A copy takes the keys in order, so it lacks a whole column only if rows are not the first axis."""
    return len(column) > 1 and column[0].variable is not None and column[0].variable.axis == 0


def _reads_as_nan(chunk: Chunk) -> bool:
    assert chunk.variable is not None
    stored: Any = zarr_of(chunk.variable.source)
    sides = zip(chunk.position, stored.stored_shape, strict=True)
    return bool(np.isnan(chunk.variable.source[tuple(slice(at * step, at * step + 1) for at, step in sides)]).all())


def _check_filled(opened: Opened, member: Member, row: int) -> None:
    table = opened.table_of(range(member.offset + row, member.offset + row + 1))
    for whole, part, field in zip(opened.table.matrix.parts, table.matrix.parts, table.layout.fields, strict=True):
        stored = zarr_of(whole_of(whole.source))
        fill = np.nan if stored is None else stored.array.fill_value or 0
        values = np.asarray(part.source[tuple(slice(0, size) for size in part.source.shape)])
        # A lone number may well be zero, or missing.
        if values.size > 1 and (np.isnan(values).all() or (values == fill).all()):
            name = f" of {field.name!r}" if field.name else ""
            _wait(f"Row {row}{name} holds only the fill value in {shown(opened.files[member.name].place.path)}")
