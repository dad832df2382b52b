"""Filling one layout of a tensor from the pieces of another, with no process group."""

import itertools
import pickle

import pytest
import torch

from torchgang._serialize import sharded

if torch.__version__ < (2, 6):
    pytest.skip("needs the public DTensor", allow_module_level=True)

from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard


def chunk(tensor, count, index, dim):
    parts = tensor.chunk(count, dim)
    return parts[index] if index < len(parts) else tensor.narrow(dim, 0, 0)


def pieces_of(full, mesh, placements, order=None):
    for coordinate in itertools.product(*map(range, mesh)):
        local = full
        for n in order or range(len(mesh)):
            if not placements[n].is_replicate():
                local = chunk(local, mesh[n], coordinate[n], placements[n].dim)
        yield sharded.from_mesh(local, full.shape, mesh, coordinate, placements)


@pytest.mark.parametrize("rows", [0, 1, 5, 7, 12])
@pytest.mark.parametrize(
    ("mesh", "placements", "order"),
    [
        ((3,), [Shard(0)], None),
        ((4,), [Shard(1)], None),
        ((2, 3), [Replicate(), Shard(0)], None),
        ((2, 2), [Shard(0), Shard(0)], None),
        ((2, 3), [Shard(1), Shard(0)], None),
        ((3, 2), [_StridedShard(0, split_factor=2), Shard(0)], [1, 0]),
    ],
)
def test_the_pieces_of_any_layout_make_the_whole(rows, mesh, placements, order):
    full = torch.arange(rows * 5, dtype=torch.float64).view(rows, 5)
    pieces = pickle.loads(pickle.dumps(list(pieces_of(full, mesh, placements, order))))
    for some_order in (pieces, pieces[::-1]):
        made = sharded.assemble(some_order, like=torch.zeros(rows, 5))
        assert made.dtype == torch.float64
        assert torch.equal(made, full)


def test_a_strided_shard_is_several_blocks():
    how = [_StridedShard(0, split_factor=2)]
    rows = [[0, 1, 4, 5], [2, 3, 6, 7]]
    pieces = [sharded.from_mesh(torch.tensor(rows[n]), [8], [2], [n], how) for n in range(2)]
    assert sharded.assemble(pieces).tolist() == list(range(8))


def test_no_more_pieces_are_taken_than_are_needed():
    pieces = pieces_of(torch.ones(4), (2, 2), [Replicate(), Shard(0)])
    sharded.assemble(pieces)
    assert len(list(pieces)) == 2


def test_what_does_not_fit_changes_nothing():
    first, _, last = pieces_of(torch.ones(6, 2), (3,), [Shard(0)])
    partial = sharded.from_mesh(torch.ones(6, 2), [6, 2], [2], [0], [Partial()])
    target = torch.zeros(6, 2)
    for pieces, text in [
        ([first, last], r"no rank has saved its part \[2:4, 0:2\]"),
        ([sharded.whole(torch.ones(2, 6))], r"shape \(2, 6\), and has \(6, 2\) here"),
        ([partial], "only at the world size and layout that saved it, because of Partial"),
    ]:
        with pytest.raises(sharded.MismatchError, match=text):
            sharded.fill(target, pieces)
    assert not target.any()


def test_other_values_have_no_pieces():
    assert [sharded.split(value) for value in (torch.ones(1), 3, None)] == [None] * 3
