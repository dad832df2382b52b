"""Claiming a job's `checkpoint_dir` from the user's thread, which storage must not hold for ever."""

import threading
from collections.abc import Callable

from torchgang._checkpoint.store import Checkpoints
from torchgang._os.sync import SafeEvent
from torchgang._spec.errors import UsageError

_QUIET_TIME, _LONGEST_WAIT = 2.0, 120.0


def claim(checkpoints: Checkpoints, timeout: float | None, tell: Callable[[str], object]) -> str | None:
    """Like `Checkpoints.claim`. After a time-out or an interrupt, a lock that comes late is released."""
    answers: list[str | UsageError | None] = []
    answered, unwanted = SafeEvent(), SafeEvent()

    def work() -> None:
        try:
            answers.append(checkpoints.claim())
        except UsageError as error:
            answers.append(error)
        answered.set()
        if unwanted.is_set():
            checkpoints.release()

    limit = min(timeout or _LONGEST_WAIT, _LONGEST_WAIT)
    try:
        try:
            threading.Thread(target=work, name="torchgang-claim", daemon=True).start()
        except RuntimeError:  # Python is exiting, and starts no more threads
            work()
        if not answered.wait(min(limit, _QUIET_TIME)):
            tell(f"waiting for checkpoint_dir={checkpoints.where!r}")
        if not answered.wait(limit - _QUIET_TIME):
            raise UsageError(
                f"checkpoint_dir={checkpoints.where!r} has not answered within {limit:g} s. "
                "Check that storage, or give another."
            )
    except BaseException:
        unwanted.set()
        if answered.is_set():
            checkpoints.release()
        raise
    if isinstance(answers[0], UsageError):
        raise answers[0]
    return answers[0]
