"""Whether a job gets another attempt, and how soon."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torchgang._protocol.messages import Failure
from torchgang._spec.options import JobOptions

RESIZE = "resize"  # the kind of an attempt's end that makes room for more nodes
DISRUPTIONS = ("node_lost", "preempted")
_AT_ONCE = 10.0
_FREE_REPEATS = 3
_LONGEST_PAUSE = 10.0


@dataclass(frozen=True)
class Restart:
    delay: float
    text: str


class RestartPolicy:
    def __init__(self, options: JobOptions, earlier: Sequence[str] = ()) -> None:
        """`earlier` has the kinds of the failures that have been paid for already."""
        self._options = options
        self._disruptions = sum(kind in DISRUPTIONS for kind in earlier)
        self._errors = sum(kind not in (*DISRUPTIONS, RESIZE) for kind in earlier)
        self._repeats = 0
        self._latest: tuple[str, str] | None = None

    def after(
        self, failure: Failure, lasted: float, saved: bool, found_bad_node: bool = False
    ) -> Restart | None:
        """`saved` says that the attempt stored a checkpoint, and so got somewhere."""
        if failure.kind == RESIZE:
            return Restart(0, "restarting with more workers")
        if failure.kind in DISRUPTIONS or (
            found_bad_node and self._disruptions < self._options.disruptions_allowed
        ):
            self._disruptions += 1
            used, allowed, what = (
                self._disruptions,
                self._options.disruptions_allowed,
                "restart after a disruption,",
            )
        else:
            self._errors += 1
            used, allowed, what = self._errors, self._options.max_restarts, "restart"
        if used > allowed or failure.kind in ("placement", "breakpoint"):
            return None
        way = None if saved or lasted > _AT_ONCE else (failure.kind, failure.summary)
        self._repeats = self._repeats + 1 if way and way == self._latest else 0
        self._latest = way
        if self._repeats < _FREE_REPEATS:
            return Restart(0, f"{what} {used} of {allowed}")
        delay = min(_LONGEST_PAUSE, 2.0 ** min(10, self._repeats - _FREE_REPEATS - 1))
        return Restart(
            delay, f"{what} {used} of {allowed} in {delay:g} s, as it keeps failing in the same way"
        )
