"""Which of a job's ranks belong to which replica, from the facts of its record."""

from collections.abc import Mapping, Sequence
from typing import Any

from torchgang._client.display.console import Console
from torchgang._spec.checks import suggest
from torchgang._spec.errors import UsageError


def layout(facts: Mapping[str, Any]) -> dict[str, Any]:
    """In a job that TorchX's interface has not started, each worker counts as a replica."""
    roles = facts.get("roles") or [{"name": "default", "workers": facts.get("options", {}).get("workers")}]
    plain = [{"name": role["name"], "image": "", "replicas": role["workers"]} for role in roles]
    return dict(facts.get("torchx") or {"name": facts["target"]["name"], "roles": plain, "size": 1})


def ranks(facts: Mapping[str, Any], role: str, numbers: Sequence[int] = ()) -> list[int]:
    """Of these replicas, or of all of the role's."""
    owners = members(facts)
    known = [*dict.fromkeys(name for name, _ in owners)]
    if role not in known:
        raise UsageError(f"The app has no role {role!r}. {suggest(role, known)}")
    for number in numbers:
        if (role, number) not in owners:
            raise UsageError(f"The role {role} has no replica {number}. They are counted from 0.")
    return [
        rank
        for rank, (name, number) in enumerate(owners)
        if name == role and (number in numbers or not numbers)
    ]


def console(facts: Mapping[str, Any]) -> Console:
    """Lines begin as TorchX's do."""
    owners, size = members(facts), layout(facts)["size"]

    def label(rank: int, stream: str) -> bytes:
        return "{}/{} {}".format(*owners[rank], f"[{rank % size}]:" if size > 1 else "").encode()

    return Console(1, label)


def members(facts: Mapping[str, Any]) -> list[tuple[str, int]]:
    """The role and the replica of each rank."""
    found = layout(facts)
    return [
        (role["name"], k)
        for role in found["roles"]
        for k in range(role["replicas"])
        for _ in range(found["size"])
    ]
