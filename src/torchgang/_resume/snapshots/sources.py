"""Finding the newest whole snapshot, in the nodes' memory or in storage, and bringing it to each rank."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from torchgang._protocol.snapshots import MIRROR, OWN, STRIPE, Header, Progress, progress_of, read_header
from torchgang._resume.peers import Peers
from torchgang._resume.snapshots import files
from torchgang._resume.snapshots.packing import Section
from torchgang._spec.errors import Error
from torchgang._worker.checkpoints import transfer


class Holdings(NamedTuple):
    """What a rank has found in its files."""

    node: str
    snapshots: list[tuple[str, Header]]


class SectionLocation(NamedTuple):
    rank: int  # that holds it now
    number: int  # among its snapshots
    section: int


@dataclass(frozen=True)
class WholeSnapshot:
    """Where the sections of a whole snapshot are."""

    progress: Progress
    ended: bool
    own: list[list[SectionLocation]]  # for each old rank
    stripes: list[list[SectionLocation]]  # for each node that has all of them


@dataclass(frozen=True)
class FoundSnapshot:
    progress: Progress
    name: str  # of the checkpoint. Empty: it was in memory
    ranks: int
    sections: dict[int, Section]  # this rank's, and after a change of size those of all old ranks


def newest(series: str, holdings: Sequence[Holdings], peers: Peers) -> FoundSnapshot | None:
    whole = find_whole(holdings)
    while stored := transfer.find(series):
        with stored, contextlib.suppress(transfer.Damaged):
            progress, is_resized = progress_of(stored.label), stored.parts != peers.size
            # At another size each rank reads all old ranks' state, which only a file lets it do in part.
            if not whole or progress > whole[0].progress or (progress == whole[0].progress and is_resized):
                return _from_storage(stored, peers)
            break
    if not whole:
        return None
    # The code after a loop may use its variables, so a job that has failed there takes its last step again.
    is_repeated = whole[0].ended and len(whole) > 1 and whole[1].progress[0] == whole[0].progress[0]
    return _from_memory(whole[1] if is_repeated else whole[0], holdings, peers)


def find_whole(holdings: Sequence[Holdings]) -> list[WholeSnapshot]:
    """The newest first."""
    found: dict[Progress, list[tuple[int, int, Header]]] = defaultdict(list)
    for rank, holding in enumerate(holdings):
        for index, (_, header) in enumerate(holding.snapshots):
            found[header.progress].append((rank, index, header))
    whole = []
    for progress, held in sorted(found.items(), reverse=True):
        own: list[list[SectionLocation]] = [[] for _ in range(held[0][2].ranks)]
        stripes: dict[tuple[int, int], list[SectionLocation]] = defaultdict(list)
        for rank, index, header in held:
            own[header.rank].append(SectionLocation(rank, index, OWN))
            if header.mirrored is not None:
                own[header.mirrored].append(SectionLocation(rank, index, MIRROR))
            stripes[header.node, header.stripes].append(SectionLocation(rank, index, STRIPE))
        complete = [places for (_, count), places in stripes.items() if len(places) == count]
        if all(own) and complete and len({header.sample for _, _, header in held}) == 1:
            whole.append(WholeSnapshot(progress, any(header.ended for _, _, header in held), own, complete))
    return whole


def needs(snapshot: WholeSnapshot, nodes: Sequence[str]) -> dict[SectionLocation, list[int]]:
    """Which ranks read each section. `nodes` has each rank's node, and what is there is preferred."""
    readers: dict[SectionLocation, list[int]] = defaultdict(list)
    local = {nodes[places[0].rank]: places for places in snapshot.stripes}
    for rank, node in enumerate(nodes):
        for place in local.get(node, snapshot.stripes[0]):
            readers[place].append(rank)
    for rank, places in enumerate(snapshot.own):
        if len(snapshot.own) == len(nodes):
            readers[next((each for each in places if nodes[each.rank] == nodes[rank]), places[0])] = [rank]
        else:
            readers[places[0]] = list(range(len(nodes)))
    return readers


def _from_memory(snapshot: WholeSnapshot, holdings: Sequence[Holdings], peers: Peers) -> FoundSnapshot:
    nodes = [holding.node for holding in holdings]
    read: dict[SectionLocation, Section] = {}
    for place, readers in needs(snapshot, nodes).items():
        path, header = holdings[place.rank].snapshots[place.number]
        memory = None
        if nodes[place.rank] == nodes[peers.rank] and peers.rank in (place.rank, *readers):
            memory = files.sections(path, header)[place.section]
        if elsewhere := [rank for rank in readers if nodes[rank] != nodes[place.rank]]:
            sent = memory if peers.rank == place.rank else None
            received = peers.move(sent, header.sizes[place.section], place.rank, elsewhere)
            memory = memory if received is None else received
        if memory is not None and peers.rank in readers:
            read[place] = Section(memory)
    own = {rank: read[place] for rank, places in enumerate(snapshot.own) for place in places if place in read}
    stripes = [section for place, section in read.items() if place.section == STRIPE]
    return FoundSnapshot(snapshot.progress, "", len(snapshot.own), _joined(own, stripes))


def _from_storage(stored: transfer.Stored, peers: Peers) -> FoundSnapshot:
    def open_parts(ranks: Iterable[int]) -> dict[int, tuple[Header, list[torch.Tensor]]]:
        parts = {}
        for rank, path in zip(wanted := list(ranks), stored.paths(wanted), strict=True):
            with open(path, "rb") as file:
                if (header := read_header(file.fileno())) is None:
                    raise Error(f"{stored.name} is no checkpoint of tg.steps.")
            parts[rank] = header, files.sections(path, header)
        return parts

    parts = open_parts([peers.rank] if stored.parts == peers.size else range(stored.parts))
    own = {rank: Section(sections[OWN]) for rank, (_, sections) in parts.items()}
    # A sharded model has no stripes, and no rank should fetch another's part for nothing.
    holders = open_parts(next(iter(own.values())).get("stripes", copy=False))
    stripes = [Section(sections[STRIPE]) for _, sections in holders.values()]
    return FoundSnapshot(progress_of(stored.label), stored.name, stored.parts, _joined(own, stripes))


def _joined(own: dict[int, Section], stripes: list[Section]) -> dict[int, Section]:
    for section in own.values():
        section.use_stripes(stripes)
    return own
