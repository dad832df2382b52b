"""Storing the snapshots that a job's nodes still hold at its end, so that another job can go on from them."""

from collections import Counter
from collections.abc import Callable

from torchgang._checkpoint.store import LONGEST_SILENCE, STAYS, WAIT_TO_TELL
from torchgang._os.reactor import Callback, Reactor
from torchgang._protocol import messages as m
from torchgang._protocol.link import Link
from torchgang._protocol.snapshots import Progress, label, progress_of


class HeldSnapshots:
    """Its methods are for the reactor's thread."""

    def __init__(self, reactor: Reactor, tell: Callable[[str], object]) -> None:
        self._reactor, self._tell = reactor, tell
        self.longest_silence = LONGEST_SILENCE
        self._workers = self._waited = 0
        self._is_hurried = False
        self._held: dict[Link, m.SnapshotsHeld] = {}
        self._saved: dict[str, str] = {}  # the latest label of each series of which all parts have come
        self._parts: Counter[tuple[str, str]] = Counter()  # by series and label
        self._awaited: dict[Link, int] = {}  # how many parts
        self._silence = 0
        self._then: Callback | None = None

    @property
    def are_arriving(self) -> bool:
        return self._then is not None

    def begin_attempt(self, workers: int) -> None:
        self._workers = workers
        self._parts.clear()
        self._held = {link: message for link, message in self._held.items() if not link.closed}

    def hurry(self, at_once: bool) -> None:
        """A cancelled job still stores them, unless it is killed or cancelled again."""
        self._is_hurried |= at_once or self.are_arriving

    def note_progress(self) -> None:
        self._silence = 0

    def refused(self, save: m.Save) -> None:
        """Storage has not taken it after all."""
        if self._saved.get(save.series) == save.label:
            del self._saved[save.series]

    def hear(self, message: m.AttemptMessage, link: Link) -> None:
        self.note_progress()
        if isinstance(message, m.SnapshotsHeld):
            self._held[link] = message
        elif isinstance(message, m.Save):
            self._count(message)
            if link in self._awaited:
                self._awaited[link] -= 1
                self._reactor.post(self._look)

    def finish(self, failed: bool, has_folder: bool, then: Callback) -> None:
        """`then` is called when all parts have arrived, or one never will."""
        newest = self._newest_whole(failed) if (failed or has_folder) and not self._is_hurried else {}
        for link, message in self._held.items():
            labels = [each.series for each in message.snapshots if newest.get(each.series) == each.label]
            if labels and not link.closed:
                self._awaited[link] = len(labels)
                link.send(
                    m.StoreSnapshots(message.job, message.attempt, {each: newest[each] for each in labels})
                )
        self._then = then
        self._watch()

    def _count(self, save: m.Save) -> None:
        if save.label and not save.abandoned:
            self._parts[key := (save.series, save.label)] += 1
            if not save.per_rank or self._parts[key] == self._workers:
                del self._parts[key]
                self._saved[save.series] = save.label

    def _newest_whole(self, failed: bool) -> dict[str, str]:
        """The label for each series, unless storage has as new a one."""
        missing: dict[tuple[str, Progress], int] = {}
        ends = set()
        for link, message in self._held.items():
            for each in message.snapshots:
                if not link.closed and each.ranks in (1, self._workers):
                    key = each.series, progress_of(each.label)
                    missing[key] = missing.get(key, each.ranks) - 1
                    ends.update([key] if each.ended else [])
        newest: dict[str, Progress] = {}
        for series, progress in sorted(key for key, count in missing.items() if not count):
            # As at a restart, a job that has failed after its loop is to take the last step again.
            is_repeated = failed and (series, progress) in ends and series in newest
            if not (is_repeated and newest[series][0] == progress[0]):
                newest[series] = progress
        return {
            series: label(progress)
            for series, progress in newest.items()
            if series not in self._saved or progress[:2] > progress_of(self._saved[series])[:2]
        }

    def _watch(self) -> None:
        self._look()
        if self._then:
            if self._waited == WAIT_TO_TELL:
                self._tell("storing the last snapshot of tg.steps. Cancel the job to do without it")
            self._silence, self._waited = self._silence + 1, self._waited + 1
            self._reactor.later(1, self._watch)

    def _look(self) -> None:
        awaited = [link for link, parts in self._awaited.items() if parts]
        is_hopeless = any(link.closed for link in awaited) or self._silence > self.longest_silence
        if (then := self._then) and (not awaited or is_hopeless or self._is_hurried):
            self._then = None
            if awaited and is_hopeless:
                self._tell(f"gave up on the last snapshot of tg.steps, which has stopped arriving. {STAYS}")
            for link, message in self._held.items():
                link.send(m.DropSnapshots(message.job, message.attempt))
            then()
