"""Evidence that a failure came from a lack of memory."""

import re
import signal
import time
from collections import deque
from dataclasses import replace

from torchgang._os import memory
from torchgang._protocol.messages import Failure
from torchgang._spec.sizes import show_size

_EVIDENCE_TIME = 4.0
_BLAMES_SHARED_MEMORY = re.compile(r"(?i)shared memory|bus error|</torch_\d|/dev/shm")
_LOST_CHILD = re.compile(r"DataLoader worker \(pid.*(signal: Killed|exited unexpectedly)")


class MemoryWatch:
    def __init__(self) -> None:
        self._group = memory.own_group()
        self._earlier_kills = deque([self._kills()], maxlen=3)
        self._forgot_at = time.monotonic()
        self._shared_was_full = False

    def read_output(self, data: bytes) -> str:
        """Warns once of a full /dev/shm. A loader's process only prints that, and training then waits."""
        if self._shared_was_full or b"No space left" not in data or b"</torch_" not in data:
            return ""
        self._shared_was_full = True
        return _shared_memory(surely_full=True)

    def forget_old_kills(self) -> None:
        """Called now and then, so that some other process's fate long ago is no evidence."""
        if time.monotonic() - self._forgot_at > _EVIDENCE_TIME:
            self._forgot_at = time.monotonic()
            self._earlier_kills.append(self._kills())

    def explain(self, failure: Failure, peak: int | None = None) -> Failure:
        tail = failure.traceback[-2000:]
        self.read_output(tail.encode(errors="replace"))
        if self._shared_was_full or failure.exit_code == -signal.SIGBUS or _BLAMES_SHARED_MEMORY.search(tail):
            failure = replace(failure, note=f"{failure.note} {_shared_memory(self._shared_was_full)}".strip())
        killed = failure.exit_code == -signal.SIGKILL
        if (killed or _LOST_CHILD.search(failure.traceback)) and self._kills() > self._earlier_kills[0]:
            facts = [f"Its peak was {show_size(peak)}."] if peak else ["The kernel killed a child of it."]
            if limit := min(memory.limits().values(), default=None):
                facts.append(f"The limit of its cgroup is {show_size(limit)}.")
            summary = "ran out of memory, and the kernel killed it" if killed else failure.summary
            return replace(failure, kind="out_of_memory", summary=summary, note=" ".join(facts), late=False)
        if killed:
            note = "torchgang did not send it, and saw no sign of a lack of memory."
            return replace(failure, note=note + (f" Its peak was {show_size(peak)}." if peak else ""))
        return failure

    def _kills(self) -> int:
        return (
            memory.read_number(self._group, ("memory.events", "memory.oom_control"), r"oom_kill (\d+)") or 0
        )


def _shared_memory(surely_full: bool) -> str:
    """By now the space may have been freed, so a small one counts as well as a full one."""
    if room := memory.shared_room():
        size, free = room
        if surely_full or free < max(size / 10, 1 << 30):
            return (
                f"{memory.SHARED} {'is' if surely_full else 'may be'} too small: it holds {show_size(size)}. "
                "DataLoader workers pass their batches through it. Enlarge it (in Docker, --shm-size), "
                "or use smaller batches or fewer loader workers."
            )
    return ""
