"""Data that keeps its own place, with `state_dict` and `load_state_dict`."""

from collections.abc import Iterator
from typing import Any

from torchgang._resume.data.layers import fields, is_a


def has_state(data: Any) -> bool:
    return all(callable(getattr(type(data), name, None)) for name in ("state_dict", "load_state_dict"))


def has_whole_state(data: Any) -> bool:
    """The state of a Hugging Face stream leaves out the rows in its shuffle buffer."""
    return has_state(data) and not (_is_stream(data) and _buffers(data._ex_iterable))


def going_on(data: Any, state: Any) -> Iterator[Any]:
    if isinstance(state, dict) and state.get("_iterator_finished"):
        state["_iterator_finished"] = False  # or torchdata would go on with the next pass
    data.load_state_dict(state)
    return _once(data) if _is_stream(data) else iter(data)


def _is_stream(data: Any) -> bool:
    return is_a(data, "datasets", "IterableDataset")


def _buffers(step: Any) -> bool:
    inner = [fields(step).get("ex_iterable"), *fields(step).get("ex_iterables", ())]
    return "buffer_size" in fields(step) or any(_buffers(each) for each in inner if each is not None)


def _once(stream: Any) -> Iterator[Any]:
    """It would start each later pass of the same epoch at the loaded state too."""
    try:
        yield from stream
    finally:
        stream.load_state_dict(None)
