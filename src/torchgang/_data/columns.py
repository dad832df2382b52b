"""The types of column that a shard takes, and what each becomes in a batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy
import pyarrow
from pyarrow import types

from torchgang._errors import UsageError

Shape = tuple[int, ...] | None  # of one row. None: the rows differ
_VECTOR_FIELDS = ["type", "size", "indices", "values"]  # as Spark ML stores one


def stored_schema(schema: Any) -> Any:
    """The same columns, in types that torch has. Raises `UsageError` for one that cannot be had."""
    return pyarrow.schema([(field.name, _stored_type(field.type, field)) for field in schema])


def stored(batch: Any, schema: Any) -> Any:
    """A batch in its `stored_schema`. Raises `UsageError` if it has nulls."""
    arrays = []
    for array, field in zip(batch.columns, schema, strict=True):
        if array.type != field.type:
            try:
                array = array.cast(field.type)
            except pyarrow.ArrowException as error:
                refuse(field.name, f"cannot be read as {field.type}: {error}. Convert it first")
        if any(level.null_count for level in _levels(array)):
            refuse(
                field.name, "has missing values, which a tensor cannot hold. Fill them in, or drop those rows"
            )
        arrays.append(array)
    return pyarrow.RecordBatch.from_arrays(arrays, schema=schema)


def refuse(name: object, problem: str) -> NoReturn:
    raise UsageError(
        f"The column {name!r} {problem}, or leave it out with shard(..., columns=[...])."
    ) from None


def refuse_type(name: str, kind: object) -> NoReturn:
    refuse(name, f"is of type {kind}. Convert it to numbers, arrays, ML vectors, strings or binary")


def shape(array: Any) -> Shape:
    if isinstance(array, pyarrow.ExtensionArray):
        return tuple(array.type.shape)
    if _is_vector(array.type):
        _, size, _, values = array.flatten()
        sizes = [size.fill_null(values.value_lengths().cast(size.type))]
    else:
        sizes = [level.value_lengths() for level in _levels(array)[:-1]]
    lengths = [each.to_numpy() for each in sizes]
    if any(len(each) and each.min() != each.max() for each in lengths):
        return None
    return tuple(int(each[0]) if len(each) else 0 for each in lengths)


def picker(array: Any, row_shape: Shape) -> Callable[[Any], Any]:
    """A call that converts the rows of those numbers. NumPy picks them much faster than Arrow."""
    import torch

    dense = _is_vector(array.type) and array.field("type").to_numpy().all()
    values = _levels(array.field("values") if dense else array)[-1]
    if row_shape is None or not _is_number(values.type):
        return lambda rows: convert(array.take(rows), row_shape)
    take = values.to_numpy(zero_copy_only=False).reshape(len(array), *row_shape).take
    return lambda rows: torch.from_numpy(take(rows, 0))


def convert(array: Any, row_shape: Shape) -> Any:
    """A tensor if all rows have one shape and hold numbers, else a list with an entry for each row."""
    import torch

    if _is_vector(array.type):
        if row_shape is None:
            return [convert(row, shape(row))[0] for row in (array.slice(at, 1) for at in range(len(array)))]
        return torch.from_numpy(_dense(array, *row_shape))
    levels = _levels(array)
    if not _is_number(levels[-1].type):
        return array.to_pylist()
    values = torch.from_numpy(levels[-1].to_numpy(zero_copy_only=False, writable=True))
    if row_shape is not None:
        return values.view(len(array), *row_shape) if row_shape else values
    lengths = [level.value_lengths().to_pylist() for level in levels[:-1]]
    rows: list[Any] = list(values.split(lengths.pop()))
    for outer in reversed(lengths):
        ends = numpy.cumsum(outer)
        rows = [rows[end - length : end] for end, length in zip(ends, outer, strict=True)]
    return rows


def _stored_type(kind: Any, field: Any) -> Any:
    if getattr(kind, "extension_name", "") == "arrow.fixed_shape_tensor":
        in_order = (axes := kind.permutation or []) == sorted(axes)
        plain = in_order and _stored_type(kind.value_type, field) == kind.value_type
        return kind if plain else _unsupported(field)
    if isinstance(kind, pyarrow.BaseExtensionType) and not kind.extension_name.startswith(
        ("arrow", "pandas")
    ):
        return _stored_type(kind.storage_type, field)
    if types.is_dictionary(kind):
        return _stored_type(kind.value_type, field)
    if _is_list(kind):
        inner = _stored_type(kind.value_type, field)
        if _is_vector(inner):
            _unsupported(field)
        if inner == kind.value_type:
            return kind
        return (
            pyarrow.list_(inner, kind.list_size) if hasattr(kind, "list_size") else pyarrow.large_list(inner)
        )
    if types.is_decimal(kind) or types.is_null(kind):
        return pyarrow.float64()
    if types.is_unsigned_integer(kind) and kind.bit_width > 8:
        return pyarrow.int64()
    if str(kind) in ("string_view", "binary_view"):
        return pyarrow.large_string() if str(kind) == "string_view" else pyarrow.large_binary()
    is_text = str(kind).removeprefix("large_") in ("string", "binary") or types.is_fixed_size_binary(kind)
    return kind if _is_number(kind) or is_text or _is_vector(kind) else _unsupported(field)


def _unsupported(field: Any) -> NoReturn:
    refuse_type(field.name, field.type)


def _is_number(kind: Any) -> bool:
    return bool(types.is_floating(kind) or types.is_integer(kind) or types.is_boolean(kind))


def _is_list(kind: Any) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _is_vector(kind: Any) -> bool:
    return bool(types.is_struct(kind)) and [field.name for field in kind] == _VECTOR_FIELDS


def _levels(array: Any) -> list[Any]:
    """The array, and what each level of its lists holds."""
    levels = [array.storage if isinstance(array, pyarrow.ExtensionArray) else array]
    while _is_list(levels[-1].type):
        levels.append(levels[-1].flatten())
    return levels


def _dense(vectors: Any, width: int) -> Any:
    kind, _, indices, values = vectors.flatten()
    numbers = values.flatten().to_numpy(zero_copy_only=False, writable=True)
    sparse = kind.to_numpy() == 0
    if not sparse.any():
        return numbers.reshape(len(vectors), width)
    rows: Any = numpy.repeat(numpy.arange(len(vectors)), values.value_lengths().to_numpy())
    dense, of_sparse = numpy.zeros((len(vectors), width)), sparse[rows]
    dense[~sparse] = numbers[~of_sparse].reshape(len(vectors) - sparse.sum(), width)
    dense[rows[of_sparse], indices.flatten().to_numpy()] = numbers[of_sparse]
    return dense
