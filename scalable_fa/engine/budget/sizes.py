"""The largest sizes that a header or a parameter may give. Each is checked before anything of that size is built.

`docs/solvers.md` states them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence, Sized
from itertools import islice
from typing import Any

import numpy as np

from scalable_fa.engine.budget import MIB
from scalable_fa.engine.budget.resources import require_memory

MOST_LENGTH = 10**13  # of any axis, and of the rows
MOST_CHUNKS = 50_000_000  # of one array
MOST_GROUP_ROWS = 10**10  # in a row group of a Parquet file
MOST_FITS = 100_000  # starts, folds or candidates
MOST_RESAMPLES = 10**6
MOST_LEVELS = 10_000  # of a plot's colours
MOST_LISTED = 10**6  # values that a range or an iterator may give, where a list is expected
MOST_NESTING = 8  # of lists within lists

CHUNK_EDGE_BYTES = 32  # to keep track of one chunk along one axis
ABSENT_CHUNK_BYTES = 200  # to note a chunk that a store lacks
CHUNK_READ_BYTES = 100  # for each chunk of an array that is read whole
OBJECT_BYTES = 32  # the least that a label takes
FEATURE_BYTES = 64  # for each feature, which is less than any model takes
NEGLIGIBLE_BYTES = 32 * MIB


def check_fits(size: int, what: str, remedy: str) -> None:
    """Refuse to hold `size` bytes if the budget cannot. Small sizes pass, as a plan explains a tight budget better."""
    if size > NEGLIGIBLE_BYTES:
        require_memory(size, what, remedy)


def check_lengths(shape: Sequence[int], what: str) -> None:
    """Refuse a shape that no real array has."""
    if not all(0 <= length <= MOST_LENGTH for length in shape):
        raise ValueError(
            f"The shape {tuple(shape)} of {what} is beyond the limit of {MOST_LENGTH:,} along an axis, which no budget "
            "raises. If it comes from a file, the header is probably damaged: write the file again."
        )


def check_chunk_count(count: int, what: str) -> None:
    """Refuse more chunks than can be listed and scheduled."""
    if count > MOST_CHUNKS:
        raise ValueError(
            f"There are {count:,} chunks in {what}, and the limit is {MOST_CHUNKS:,}. If its shape is right, store it "
            "in larger chunks, or use a part of it."
        )


def chunk_counts(shape: Sequence[int], chunk: Sequence[int], what: str) -> list[int]:
    """The number of chunks along each axis, if their edges can be listed.

    Their product may be beyond `MOST_CHUNKS`, since a selection from such an array is cheap.
    """
    check_lengths(shape, what)
    counts = [-(-length // max(step, 1)) for length, step in zip(shape, chunk, strict=True)]
    check_chunk_count(max(counts, default=0), what)
    remedy = "If its shape is right, store it in larger chunks"
    check_fits(CHUNK_EDGE_BYTES * sum(counts), f"Keeping track of the {math.prod(counts):,} chunks of {what}", remedy)
    return counts


def check_width(features: int) -> None:
    """Refuse so many features that even their means and variances are beyond the budget."""
    check_fits(FEATURE_BYTES * features, f"The smallest model of {features:,} features", "Use fewer features")


def listed(values: Iterable[Any], name: str) -> list[Any]:
    """The items of a parameter that may be a long range or an endless iterator."""
    if isinstance(values, list | tuple):
        return list(values)
    items = list(islice(values, MOST_LISTED + 1))
    if len(items) > MOST_LISTED:
        raise ValueError(f"{name} gives more than {MOST_LISTED:,} values, which is the limit. Give fewer.")
    return items


def bounded(values: Any, what: str) -> Any:
    """`values` as they are, once it is certain that NumPy can make an array of them promptly.

    What the caller holds is outside the budget. What ranges, Dask arrays and repeated rows expand to is not.
    """
    _count_entries(values, what, 0)
    return values


def _count_entries(values: Any, what: str, depth: int) -> int:
    """The size of the array that some values would make, found without making it."""
    if isinstance(values, list | tuple):
        return _count_in_list(values, what, depth)
    shape = getattr(values, "shape", None)
    if shape is None:
        shape = (len(values),) if isinstance(values, range) else ()
    if depth and (_is_table(values) or (len(shape) > 1 and not isinstance(values, np.ndarray))):
        raise TypeError(
            f"Cannot read a list of {type(values).__name__} objects as {what}. Join them first, with pandas.concat, "
            "xarray.concat or dask.array.concatenate; or pass a list of their files' paths."
        )
    if _is_lazy(values):
        _check_entries(math.prod(shape), what)
    return math.prod(shape)


def _count_in_list(items: Sequence[Any], what: str, depth: int) -> int:
    if depth == MOST_NESTING:
        raise ValueError(f"Cannot read {what}: it contains itself, or has lists over {MOST_NESTING} deep.")
    if all(issubclass(kind, float | int | str | np.generic) for kind in set(map(type, items))):
        return len(items)
    distinct = {id(item): item for item in items}.values()
    largest = max(_count_entries(item, what, depth + 1) for item in distinct)
    held = sum(not _is_lazy(item) for item in distinct)
    _check_entries((len(items) - held) * largest, what)
    return len(items) * largest


def _check_entries(count: int, what: str) -> None:
    check_fits(8 * count, f"Making an array of {what}", "Check its size")


def _is_table(values: Any) -> bool:
    """Whether a value is indexed by names or has no length, as a Dataset or a lazy table, and so is not a row."""
    endless = hasattr(values, "__getitem__") and not (isinstance(values, Sized) or hasattr(values, "shape"))
    return endless or isinstance(values, Mapping)


def _is_lazy(values: Any) -> bool:
    return isinstance(values, range) or bool(getattr(values, "chunks", None))
