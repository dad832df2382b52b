"""`gather_for_metrics` for shards: each row once, in the table's order, from batches of any sizes."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Step(NamedTuple):
    """The batch that a rank is working on."""

    size: int
    full_size: int
    counted: range  # its first rows, among the rank's. The others are padding
    numbers: Callable[[int], int] | None  # of those in the table. None: the order means nothing


class _Share(NamedTuple):
    """Of the entries that a rank gives."""

    given: int
    counted: int
    numbers: list[int] | None


def gather(values: Any, step: Step | None, as_objects: bool) -> Any:
    utils: Any = sys.modules["accelerate.utils"]
    try:
        utils.recursively_apply(lambda tensor: tensor, values, error_on_other_type=True)
    except TypeError:
        as_objects = True
    if not as_objects:
        return utils.recursively_apply(lambda tensor: _gather_tensor(tensor, step), values)
    own = list(values)
    shares, lists = zip(*utils.gather_object([(_share(len(own), step), own)]), strict=True)
    return [lists[rank][place] for rank, place in _order(shares)]


def _gather_tensor(tensor: Any, step: Step | None) -> Any:
    utils: Any = sys.modules["accelerate.utils"]
    tensor = tensor if tensor.dim() else tensor[None]
    shares = utils.gather_object([_share(len(tensor), step)])
    most = max(share.given for share in shares)
    padded = tensor.new_zeros((most, *tensor.shape[1:]))
    padded[: len(tensor)] = tensor.detach()
    return utils.gather(padded)[[rank * most + place for rank, place in _order(shares)]]


def _share(given: int, step: Step | None) -> _Share:
    if step is None:
        return _Share(given, given, None)
    counted = len(step.counted)
    if not counted:
        return _Share(given, 0, [])
    if given in (step.size, step.full_size):  # the second, for a loss that is repeated for each row
        return _Share(given, counted, step.numbers and list(map(step.numbers, step.counted)))
    each, over = divmod(given, step.size)  # such as one for each token
    return _Share(given, given if over else counted * each, None)


def _order(shares: Sequence[_Share]) -> list[tuple[int, int]]:
    """Each entry that counts, by its rank and its place there."""
    entries = [(rank, place) for rank, share in enumerate(shares) for place in range(share.counted)]
    if any(share.numbers is None for share in shares):
        return entries
    numbers = [number for share in shares for number in share.numbers or ()]
    return [entry for _, entry in sorted(zip(numbers, entries, strict=True))]
