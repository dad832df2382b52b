"""The one description of a job that every front end builds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING

from torchgang._client.display.console import Display
from torchgang._client.targets.resolve import Target
from torchgang._control.plans import LaunchOptions, NodePlan
from torchgang._protocol.events import Subscriber
from torchgang._protocol.messages import Terminal
from torchgang._records.facts import Facts
from torchgang._runtime.placement import Pool
from torchgang._spec.options import JobOptions
from torchgang.engines import Engine

if TYPE_CHECKING:
    from torchgang._client.code.packages import PackageFiles
    from torchgang._client.code.snapshot import Snapshot


@dataclass(frozen=True)
class Held:
    """The pool of a `with` block, and the nodes that the block has asked for."""

    pool: Pool
    nodes: tuple[NodePlan, ...]


@dataclass(frozen=True)
class JobRequest:
    engine: Engine
    options: JobOptions
    target: Target
    launch: LaunchOptions = field(default_factory=LaunchOptions)
    _: KW_ONLY
    held: Held | None = None
    nodes: tuple[NodePlan, ...] | None = None  # if they have been chosen already
    # Files
    snapshot: Snapshot | None = None  # if they have been read already
    packages: PackageFiles | None = None  # likewise
    more_files: tuple[str, ...] = ()  # that travel in any case
    lenient: bool = False  # a project that is too large sends its modules alone
    delivers_outputs: bool = True  # False: they stay in the record
    # The record, and who else hears of the job
    job_id: str | None = None
    facts: Facts = field(default_factory=lambda: Facts())
    display: Display | None = None
    terminal: Terminal | None = None
    subscribers: Sequence[Subscriber] = ()
