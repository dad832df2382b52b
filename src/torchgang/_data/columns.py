"""The types of column that a shard takes, and what each becomes in a batch."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy
import pyarrow
from pyarrow import types

Shape = tuple[int, ...] | None  # of one row. None: the rows differ
_VECTOR_FIELDS = ["type", "size", "indices", "values"]  # as Spark ML stores one
_PROBLEM = b"torchgang.problem"
_MISSING = "has missing values, which a tensor cannot hold. Fill them in, or drop those rows"
_EXACT_DIGITS = 15  # of a float64


class _Unsupported(Exception):
    pass


def stored_schema(schema: Any) -> Any:
    """The same columns, in types that torch has. One that cannot be had is `refused`."""
    return pyarrow.schema(map(_stored_field, schema))


def _stored_field(field: Any) -> Any:
    if problem := _problem(field):
        return refused(field.name, problem)
    try:
        return pyarrow.field(field.name, _stored_type(field.type))
    except _Unsupported:
        return refused(field.name, wrong_type(field.type))


def stored(batch: Any, schema: Any) -> Any:
    """A batch in its `stored_schema`, except that a column whose values would change is `refused`."""
    if batch.schema.equals(schema, check_metadata=True):
        return batch
    arrays, fields = [], []
    for array, given, field in zip(batch.columns, batch.schema, schema, strict=True):
        field = refused(field.name, _problem(given)) if _problem(given) else field
        try:
            arrays.append(pyarrow.nulls(len(batch)) if _problem(field) else _cast(array, field.type))
            fields.append(field)
        except pyarrow.ArrowException as error:
            arrays.append(pyarrow.nulls(len(batch)))
            fields.append(refused(field.name, f"cannot be read as {field.type}: {error}. Convert it first"))
    return pyarrow.RecordBatch.from_arrays(arrays, schema=pyarrow.schema(fields))


def _cast(array: Any, kind: Any) -> Any:
    """Arrow refuses to change an integer, but not a decimal."""
    if array.type == kind:
        return array
    if types.is_null(array.type):
        return pyarrow.nulls(len(array), kind)
    if types.is_dictionary(array.type):
        return _cast(array.dictionary_decode(), kind)
    if not types.is_decimal(decimal := _innermost(array.type)):
        return array.cast(kind)
    # Only text is rounded to the nearest float.
    floats = array.cast(_holding(array.type, pyarrow.string())).cast(kind)
    if decimal.precision > _EXACT_DIGITS:
        wide = pyarrow.decimal256(76, decimal.scale)
        again = _levels(floats)[-1].cast(pyarrow.string()).cast(wide, safe=False)
        if not again.equals(_levels(array)[-1].cast(wide)):
            raise pyarrow.ArrowInvalid("it has more digits than that holds")
    return floats


def refused(name: str, problem: str) -> Any:
    """The field of a column that holds nothing, and is an error to read."""
    return pyarrow.field(name, pyarrow.null(), metadata={_PROBLEM: problem})


def _problem(field: Any) -> str:
    return str((field.metadata or {}).get(_PROBLEM, b"").decode())


def problems(schema: Any, batch: Any = None) -> dict[str, str]:
    """Why columns of a stored table cannot be read, by name."""
    found = {field.name: problem for field in schema if (problem := _problem(field))}
    if batch is not None:
        for name, array in zip(schema.names, batch.columns, strict=True):
            if any(level.null_count for level in _levels(array)):
                found.setdefault(name, _MISSING)
    return found


def wrong_type(kind: object) -> str:
    return f"is of type {kind}. Convert it to numbers, arrays, ML vectors, strings or binary"


def common_type(kinds: Sequence[Any]) -> Any:
    """The type that holds the values of all of these, or None."""
    if len(set(kinds)) == 1:
        return kinds[0]
    given = [pyarrow.schema([("", kind)]) for kind in kinds]
    for schemas in (given, list(map(stored_schema, given))):
        with contextlib.suppress(pyarrow.ArrowException):
            kind = pyarrow.unify_schemas(schemas, promote_options="permissive")[0].type
            # Arrow would make bytes of text, and take a refused column for an empty one.
            is_text = {"string" in str(each) for each in [kind, *kinds] if "null" not in str(each)}
            if len(is_text) < 2 and not any(map(problems, schemas)):
                return kind
    return None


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


def _stored_type(kind: Any) -> Any:
    if getattr(kind, "extension_name", "") == "arrow.fixed_shape_tensor":
        in_order = (axes := kind.permutation or []) == sorted(axes)
        if in_order and _stored_type(kind.value_type) == kind.value_type:
            return kind
        raise _Unsupported
    is_extension = isinstance(kind, pyarrow.BaseExtensionType)
    if is_extension and not kind.extension_name.startswith(("arrow", "pandas")):
        return _stored_type(kind.storage_type)
    if types.is_dictionary(kind):
        return _stored_type(kind.value_type)
    if _is_list(kind):
        inner = _stored_type(kind.value_type)
        if _is_vector(inner):
            raise _Unsupported
        return kind if inner == kind.value_type else _list_like(kind, inner)
    if types.is_decimal(kind) or types.is_null(kind):
        return pyarrow.float64()
    if types.is_unsigned_integer(kind) and kind.bit_width > 8:
        return pyarrow.int64()
    if str(kind) in ("string_view", "binary_view"):
        return pyarrow.large_string() if str(kind) == "string_view" else pyarrow.large_binary()
    is_text = str(kind).removeprefix("large_") in ("string", "binary") or types.is_fixed_size_binary(kind)
    if _is_number(kind) or is_text or _is_vector(kind):
        return kind
    raise _Unsupported


def _list_like(kind: Any, inner: Any) -> Any:
    return pyarrow.list_(inner, kind.list_size) if hasattr(kind, "list_size") else pyarrow.large_list(inner)


def _innermost(kind: Any) -> Any:
    return _innermost(kind.value_type) if _is_list(kind) else kind


def _holding(kind: Any, inner: Any) -> Any:
    """The same lists, of another type."""
    return _list_like(kind, _holding(kind.value_type, inner)) if _is_list(kind) else inner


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


def flat_values(array: Any) -> Iterator[Any]:
    """Buffers that say what a stored array holds. Each goes on in the same buffer of the next rows."""
    for level in _levels(array):
        if level.null_count:
            yield level.is_valid().to_numpy(zero_copy_only=False)
            level = level.drop_null()
        else:
            yield numpy.ones(len(level), bool)
        if _is_list(level.type):
            yield level.value_lengths().to_numpy()
        elif _is_vector(level.type):
            for field in level.flatten():
                yield from flat_values(field)
        elif _is_number(level.type):
            yield level.to_numpy(zero_copy_only=False)
        elif not types.is_null(level.type):
            level = level.cast(pyarrow.large_binary())
            _, offsets, data = level.buffers()
            ends = numpy.frombuffer(offsets, "int64", len(level) + 1, 8 * level.offset) if len(level) else [0]
            yield numpy.diff(ends)
            yield data[int(ends[0]) : int(ends[-1])] if ends[-1] else b""
