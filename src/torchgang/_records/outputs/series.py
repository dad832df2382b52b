"""Which numbered checkpoint folders were left unfinished. No node can tell: each writes only its part."""

import fnmatch
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from torchgang._protocol.messages import FILE
from torchgang._records.outputs.index import FileEntry
from torchgang._spec.patterns import checkpoint_folder, without_numbers

# A folder with the first is finished by the second: Hugging Face's Trainer, and torch.distributed.checkpoint.
_LAST_FILES = {"*checkpoint-*/training_args.bin": "trainer_state.json", "*.distcp": ".metadata"}

Folder = dict[str, FileEntry]  # by the files' whole names


@dataclass
class UnfinishedFolders:
    unfinished: list[Folder] = field(default_factory=list)  # those at the end of their series
    needed: set[str] = field(default_factory=set)  # the files of the last whole folder before such


def judge(
    entries: Mapping[str, FileEntry], missing: Collection[str] = (), node_lost: bool = False
) -> UnfinishedFolders:
    """`missing` names files that are known to have been begun, and have not arrived."""
    all_series: dict[str, dict[tuple[tuple[int, ...], str], Folder]] = defaultdict(lambda: defaultdict(dict))
    for name, entry in entries.items():
        if entry.state.kind == FILE and (found := checkpoint_folder(name)):
            all_series[found[1]][tuple(found[2]), found[0]][name] = entry
    broken = {found[0] for name in missing if name not in entries and (found := checkpoint_folder(name))}
    verdict = UnfinishedFolders()
    for series in all_series.values():
        order, whole = sorted(series), None
        latest = {entry.node: key for key in order for entry in series[key].values()}
        unfinished: list[Folder] = []
        for key in order:
            folder, gone_on = series[key], {node for node, last in latest.items() if last > key}
            if whole:
                is_partial = _lacks(folder, key[1], *whole) and _follows(folder, whole[0])
                is_partial &= not _writers(whole[0], folder) <= gone_on
            else:
                is_partial = node_lost and all(entry.node > 0 for entry in folder.values())
            if is_partial or key[1] in broken or (key == order[-1] and _lacks_last_file(folder)):
                unfinished.append(folder)
            else:
                whole, unfinished = (folder, key[1]), []
        verdict.unfinished += unfinished
        verdict.needed.update(whole[0] if whole and unfinished else ())
    return verdict


def rotated_away(entries: Mapping[str, FileEntry], removed: Collection[str], attempt: int) -> set[str]:
    """The other nodes' parts of the older checkpoints that the first node has removed, as far as it saw."""
    places = {name: found for name in entries if (found := checkpoint_folder(name))}
    newest: dict[str, list[int]] = {}
    for _, series, numbers in places.values():
        newest[series] = max(numbers, newest.get(series, numbers))
    folders = {found[0] for name in removed if (found := places.get(name)) and found[2] < newest[found[1]]}
    parts = {name for name in places.keys() - removed if places[name][0] in folders}
    unseen = {name for name in parts if entries[name].node > 0 and entries[name].attempt == attempt}
    still_there = {places[name][0] for name in parts - unseen if entries[name].state.kind == FILE}
    return {name for name in unseen if places[name][0] not in still_there}


def _lacks(folder: Folder, path: str, earlier: Folder, earlier_path: str) -> bool:
    """Whether it has only some of the files that the earlier one has."""
    has = Counter(without_numbers(name[len(path) :]) for name in folder)
    had = Counter(without_numbers(name[len(earlier_path) :]) for name in earlier)
    return has < had if _same_size(folder, earlier) else has.keys() < had.keys()


def _follows(folder: Folder, earlier: Folder) -> bool:
    """False where the numbers are those of ranks: such folders have other writers, or overlap in time."""
    began = min(folder.values(), key=lambda entry: entry.state.mtime_ns)
    before = [entry for entry in earlier.values() if entry.attempt == began.attempt]
    dates = [entry.state.mtime_ns for entry in before if entry.node == began.node]
    return not before or (bool(dates) and max(dates) <= began.state.mtime_ns)


def _writers(earlier: Folder, folder: Folder) -> set[int]:
    """The nodes that can be expected to write to `folder` too."""
    return {max(0, entry.node) for entry in earlier.values()} if _same_size(folder, earlier) else {0}


def _same_size(*folders: Folder) -> bool:
    return len({entry.workers for folder in folders for entry in folder.values()}) == 1


def _lacks_last_file(folder: Folder) -> bool:
    """Older scripts never write it, so a folder that was still while the job ran is trusted."""
    names = {name.rpartition("/")[2] for name in folder}
    lacks = any(fnmatch.filter(folder, sign) and last not in names for sign, last in _LAST_FILES.items())
    return lacks and any(entry.is_late for entry in folder.values())
