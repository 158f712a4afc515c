"""Arrow columns with a vector in each row: lists of numbers, and Spark's dense and sparse vectors."""

from __future__ import annotations

from typing import Any

import numpy as np

from scalable_fa.algebra.types import Array
from scalable_fa.data.formats.tables import stored

SPARK_FIELDS = ["type", "size", "indices", "values"]
SPARK_SPARSE = 0  # the `type` of a vector whose entries that are not listed are 0


def is_vector(kind: Any) -> bool:
    """Whether a column of an Arrow type holds vectors of numbers."""
    types = stored.arrow().types
    kind = getattr(kind, "storage_type", kind)
    if types.is_struct(kind):
        return sorted(field.name for field in kind) == sorted(SPARK_FIELDS)
    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    return is_list and stored.other_content(kind.value_type) is None


def lengths(column: Any) -> Array:
    """The length of each vector, or -1 for a null."""
    column = getattr(column, "storage", column)
    compute = stored.arrow("compute")
    if not stored.arrow().types.is_struct(column.type):
        return compute.list_value_length(column).fill_null(-1).to_numpy()
    _, size, _, values = _spark_fields(column)
    return np.where(_is_sparse(column), size.fill_null(-1).to_numpy(), lengths(values))


def as_matrix(column: Any, width: int, dtype: np.dtype, what: str) -> Array:
    """Vectors of one `width` as rows. A null is a row of gaps."""
    column = getattr(column, "storage", column)
    sizes = lengths(column)
    if len(other := sizes[(sizes != width) & (sizes > 0)]):
        raise ValueError(
            f"The vectors in {what} differ in length: some have {width:,} entries, and some {other[0]:,}. Pad them "
            "with nulls to one length, or name the other columns with variables= (--var)."
        )
    matrix = np.full((len(column), width), np.nan, dtype)
    dense = sizes > 0
    if stored.arrow().types.is_struct(column.type):
        sparse = _is_sparse(column)
        _, _, indices, values = _spark_fields(column.filter(sparse))
        rows = np.flatnonzero(sparse).repeat(np.maximum(lengths(indices), 0))
        places = indices.flatten().to_numpy()
        if not np.array_equal(lengths(indices), lengths(values)) or ((places < 0) | (places >= width)).any():
            raise ValueError(f"A sparse vector in {what} is damaged: its indices do not fit it. Write it again.")
        matrix[sparse] = 0
        matrix[rows, places] = stored.as_numbers(values.flatten())
        dense &= ~sparse
        column = _spark_fields(column)[-1]
    matrix[dense] = stored.as_numbers((column if dense.all() else column.filter(dense)).flatten()).reshape(-1, width)
    return matrix


def _is_sparse(column: Any) -> Array:
    return _spark_fields(column)[0].fill_null(-1).to_numpy() == SPARK_SPARSE


def _spark_fields(column: Any) -> list[Any]:
    """The fields of Spark's vectors in the order of `SPARK_FIELDS`, however they are stored."""
    return [stored.arrow("compute").struct_field(column, name) for name in SPARK_FIELDS]
