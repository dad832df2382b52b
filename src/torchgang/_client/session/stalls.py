"""Deciding, from what the ranks report, whether a call can never end, and what a failed one has broken."""

from collections.abc import Collection, Mapping, Sequence

from torchgang._control.hangs import name_ranks
from torchgang._protocol.session import NEW_GROUPS, GroupRepair, RankProgress, RankSurvey

_LEAST_WAIT = 1.0
_PAIRWISE = ("send", "recv", "wait()", "p2p", "coalesced")
_MAKING = ("init_process_group", "new_group", "new_subgroups")


def find_stall(
    progress: Mapping[int, RankProgress], running: Collection[int], called: Collection[int]
) -> tuple[int, str] | None:
    """A rank that waits for another which has nothing left to run, and the words for that."""
    views = [progress[rank].view for rank in running]
    if not all(view.call and view.waited >= _LEAST_WAIT for view in views):
        return None
    for view in views:
        if len(views) > 1 and any(word in view.call for word in _PAIRWISE):
            continue  # it may be a long transfer between two that run
        own = progress[view.rank].groups
        names = [NEW_GROUPS] if view.call.startswith(_MAKING) else [view.group] if view.group else list(own)
        absent = {
            rank
            for name in names
            if name in own
            for rank in own[name].members
            if rank in progress and rank not in running
            if getattr(progress[rank].groups.get(name), "count", 0) < own[name].count
        }
        if absent:
            waiting = name_ranks(each for each in views if each.call == view.call)
            why = "had finished the call" if absent & set(called) else "the call had left out"
            return view.rank, f"{waiting} waited in {view.call} for {name_ranks(absent)}, which {why}"
    return None


def plan_repair(surveys: Sequence[RankSurvey], number: int) -> GroupRepair | None:
    """None if the groups are as good as before."""
    joined = {survey.rank: survey for survey in surveys if survey.rank is not None}
    members = {name: group.members for survey in surveys for name, group in survey.groups.items()}
    del members[NEW_GROUPS]
    holders = {
        name: [joined[rank] for rank in ranks]
        for name, ranks in members.items()
        if all(rank in joined and name in joined[rank].groups for rank in ranks)
        if all(joined[rank].groups[name].members == ranks for rank in ranks)
    }
    if any(survey.default not in holders for survey in joined.values()):
        holders = {}
    counts = {name: {survey.groups[name].count for survey in each} for name, each in holders.items()}
    reconnects = (
        any(survey.broken for survey in surveys)
        or holders.keys() != members.keys()
        or any(len(each) > 1 for each in counts.values())
        or len({survey.made for survey in (joined.values() if joined else surveys)}) > 1
    )
    alike = [
        name
        for name, each in holders.items()
        if each[0].models[name] and all(survey.models[name] == each[0].models[name] for survey in each)
    ]
    used = [name for name in alike if counts[name] != {0}]
    made = max(survey.made for survey in surveys)
    return GroupRepair(number, reconnects, list(holders), made, alike, used) if reconnects or used else None
