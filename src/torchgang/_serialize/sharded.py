"""Sharded tensors as plain blocks with offsets, which any other layout can be filled from."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, cast

from torchgang._serialize import tensors
from torchgang._spec.errors import Error

Shape = tuple[int, ...]
Box = tuple[range, ...]  # the global indices along each dimension


class MismatchError(Error):
    """What was saved does not fit. The text is a clause about "it", for whoever knows the tensor's name."""


@dataclass(frozen=True, eq=False)
class Pieces:
    """What one rank holds of a tensor."""

    shape: Shape  # of the whole
    dtype: Any
    blocks: tuple[tuple[Shape, Any], ...]  # a global offset and a plain tensor
    layout: str = ""  # set if the one block has no known place, and so fits only an equal layout


def split(value: Any) -> Pieces | None:
    """The pieces of a DTensor or a ShardedTensor, which share its memory. None for any other value."""
    bases = tensors.distributed_bases(cast(Hashable, type(value)))
    if "DTensor" in bases:
        mesh, local = value.device_mesh, value._local_tensor
        if hasattr(local, "trigger_wait"):  # the result of a collective that may still run
            local = local.trigger_wait()
        return from_mesh(local.detach(), value.shape, mesh.shape, mesh.get_coordinate(), value.placements)
    if "ShardedTensor" in bases:
        return from_shards(value.local_shards(), value.metadata())
    return None


def whole(tensor: Any) -> Pieces:
    """A plain tensor as its own only piece."""
    return Pieces(tuple(tensor.shape), tensor.dtype, (((0,) * tensor.dim(), tensor.detach()),))


def from_shards(shards: Iterable[Any], metadata: Any) -> Pieces:
    blocks = tuple((tuple(shard.metadata.shard_offsets), shard.tensor.detach()) for shard in shards)
    return Pieces(tuple(metadata.size), metadata.tensor_properties.dtype, blocks)


def from_mesh(
    local: Any, size: Iterable[int], mesh: Iterable[int], coordinate: Iterable[int] | None, placements: Any
) -> Pieces:
    shape = tuple(size)
    if coordinate is None:  # this rank is outside the mesh
        return Pieces(shape, local.dtype, ())
    cuts = tuple(zip(placements, mesh, coordinate, strict=True))
    places = _places(shape, tuple(local.shape), cuts)
    if places is None:
        layout = ", ".join(f"{how!r} {index} of {count}" for how, count, index in cuts)
        return Pieces(shape, local.dtype, (((), local),), layout)
    if len(places) == 1:
        return Pieces(shape, local.dtype, ((places[0][0], local),))
    return Pieces(shape, local.dtype, tuple((offset, local[part]) for offset, part in places))


def assemble(pieces: Iterable[Pieces], like: Any = None) -> Any:
    """A new tensor in the saved dtype, laid out as `like`: a DTensor, or a plain tensor for the whole.

    Without `like` it is whole, on the CPU.
    """
    import torch

    rest = iter(pieces)
    first = next(rest, None)
    if first is None:
        raise MismatchError("no piece of it was saved")
    if like is None:
        target = torch.empty(first.shape, dtype=first.dtype, device="cpu")
    else:
        target = torch.empty_like(like.detach(), dtype=first.dtype)
    fill(target, itertools.chain([first], rest))
    return target


def fill(target: Any, pieces: Iterable[Pieces]) -> None:
    """Copy into `target` what it holds of the pieces. After an error it is unchanged."""
    for here, saved in copies(target, pieces):
        here.copy_(saved)


def copies(target: Any, pieces: Iterable[Pieces]) -> list[tuple[Any, Any]]:
    """Views of `target`, each with the saved view that belongs there. No data is read.

    Of replicas the first wins, and no more pieces are taken than are needed: give the rank's own first.
    """
    wanted = split(target) or whole(target)
    missing = [(_box(offset, block), offset, block) for offset, block in wanted.blocks if not wanted.layout]
    missing = [hole for hole in missing if all(hole[0])]
    found: list[tuple[Any, Any]] = []
    odd = wanted.layout
    for saved in pieces:
        if saved.shape != wanted.shape:
            raise MismatchError(f"it was saved with the shape {saved.shape}, and has {wanted.shape} here")
        if saved.layout or wanted.layout:
            if saved.layout == wanted.layout and saved.blocks[0][1].shape == wanted.blocks[0][1].shape:
                return [(wanted.blocks[0][1], saved.blocks[0][1])]
            odd = odd or saved.layout
            continue
        for saved_at, source in saved.blocks:
            box, holes, missing = _box(saved_at, source), missing, []
            for hole, offset, block in holes:
                common = tuple(map(_overlap, hole, box))
                if all(common):
                    found.append((_view(block, offset, common), _view(source, saved_at, common)))
                    missing += [(rest, offset, block) for rest in _around(common, hole)]
                else:
                    missing.append((hole, offset, block))
        if not missing and not odd:
            break
    if odd:
        raise MismatchError(f"it loads only at the world size and layout that saved it, because of {odd}")
    if missing:
        where = ", ".join(f"{along.start}:{along.stop}" for along in missing[0][0])
        raise MismatchError(f"no rank has saved its part [{where}]")
    return found


def _box(offset: Shape, block: Any) -> Box:
    return tuple(range(start, start + size) for start, size in zip(offset, block.shape, strict=True))


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _view(block: Any, offset: Shape, box: Box) -> Any:
    if box == _box(offset, block):
        return block  # sparse tensors cannot be sliced
    return block[tuple(slice(a.start - at, a.stop - at) for a, at in zip(box, offset, strict=True))]


def _around(inner: Box, outer: Box) -> Iterator[Box]:
    """Boxes that make up `outer` together with `inner`."""
    for dim, (small, large) in enumerate(zip(inner, outer, strict=True)):
        for side in (range(large.start, small.start), range(small.stop, large.stop)):
            if side:
                yield (*inner[:dim], side, *outer[dim + 1 :])


@functools.lru_cache(4096)
def _places(
    shape: Shape, local_shape: Shape, cuts: tuple[tuple[Any, int, int], ...]
) -> list[tuple[Shape, tuple[slice, ...]]] | None:
    """Each block's global offset, and its slice of the local tensor. None if these cannot be known."""
    by_dim: list[list[tuple[int, int, int]]] = [[] for _ in shape]
    for how, count, index in cuts:
        if count == 1 or how.is_replicate():
            continue
        if type(how).__name__ not in ("Shard", "_StridedShard"):  # such as a sum that is still partial
            return None
        by_dim[how.dim].append((int(getattr(how, "split_factor", 1)), count, index))
    along = []
    for size, local_size, dim_cuts in zip(shape, local_shape, by_dim, strict=True):
        runs = _runs(size, dim_cuts)
        ends = list(itertools.accumulate(map(len, runs), initial=0))
        if ends[-1] != local_size:
            return None
        along.append([(run.start, slice(ends[n], ends[n + 1])) for n, run in enumerate(runs)])
    return [
        (tuple(start for start, _ in block), tuple(part for _, part in block))
        for block in itertools.product(*along)
    ]


def _runs(size: int, cuts: list[tuple[int, int, int]]) -> list[range]:
    """The indices that a rank holds of one dimension, after cuts of (split factor, ranks, this rank)."""
    runs = [range(size)]
    while cuts:
        (factor, count, index), *cuts = cuts
        if factor > 1 and factor == math.prod(later for _, later, _ in cuts):
            # FSDP over tensor parallelism has cut last. With uneven sizes the order matters.
            cuts.append((1, count, index))
        else:
            runs = [run for n in range(factor) for run in _chunk(_chunk(runs, factor, n), count, index)]
    return runs


def _chunk(runs: list[range], count: int, index: int) -> list[range]:
    """As `torch.chunk` cuts the indices in `runs`."""
    length = -(-sum(map(len, runs)) // count)
    start, kept = index * length, []
    for run in runs:
        if part := run[max(start, 0) : max(start + length, 0)]:
            kept.append(part)
        start -= len(run)
    return kept
