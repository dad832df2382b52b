"""Taking in the files that a job writes on other machines, handing them on, and telling the user of them."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from torchgang._control.plans import JobPlan
from torchgang._protocol import messages as m
from torchgang._protocol.offers import some
from torchgang._records.outputs import series
from torchgang._records.outputs.folder import UNFINISHED, FindEarlier, JobFolder, own_key
from torchgang._records.outputs.index import EARLIER, MAIN, FileEntry, Key
from torchgang._records.outputs.intake import Intake
from torchgang._records.record import Record
from torchgang._spec.patterns import EVERYTHING, is_asked_for, is_local, is_log
from torchgang._spec.sizes import show_size

_WORTH_A_WORD = 100 << 20  # of earlier outputs that go to the nodes


class Outputs:
    def __init__(
        self,
        plan: JobPlan,
        record: Record,
        find_earlier: FindEarlier | None,
        tell: Callable[[str], None],
    ) -> None:
        """`find_earlier` is None where the caller's working folder is out of reach."""
        self.paths: list[Path] = []
        self._plan, self._record, self._tell = plan, record, tell
        self._find_earlier = find_earlier or (lambda cwd, patterns: ())
        self._folder = JobFolder(plan, record, delivers=find_earlier is not None)
        self._index, self._drafts = self._folder.index, record.logs / "arriving"
        self._intakes: dict[int, Intake] = {}
        self._wanted: dict[int, list[int] | None] = {}
        self._stored: set[int] = set()  # the nodes whose latest offer was
        self._errors: dict[int, OSError] = {}
        self._missing: dict[int, set[str]] = {}  # what each node has offered last, and has not come
        self._cut: set[str] = set()
        self._leaving: set[str] = set()  # removed on a node, but the last whole checkpoint
        self._hosts: dict[str, str] = {}  # by the job's folder there
        self._unfetched: dict[str, int] = {}  # the folders that may hold more, and the last attempt in each
        self._collected: dict[int, m.Collected] = {}
        self._finished: set[tuple[int, int]] = set()  # attempts and ranks
        self._flushed: set[tuple[int, int]] = set()  # attempts and nodes
        self._writing: set[tuple[int, int]] = set()  # those that have sent files, and not yet their last
        self._has_news = True  # since the checkpoints were judged
        self._told: set[str] = set()
        self._limit = f"TORCHGANG_MAX_SHARED ({show_size(plan.most_shared_bytes)})"

    @property
    def roots(self) -> list[str]:
        return list(self._hosts)

    def versions(self) -> dict[Key, tuple[FileEntry, Path]]:
        """List all that is here now."""
        return {key: (entry, self._folder.path(key)) for key, entry in self._index.entries.items()}

    def hear(self, event: m.Message, body: bytes) -> None:
        match event:
            case m.MissingFiles():
                self._hosts[event.root], self._unfetched[event.root] = event.host, event.attempt
            case m.Finished():
                self._finished.add((event.attempt, event.rank))
            case m.Collected():
                self._flushed.add((event.attempt, event.node))
                if event.node in self._stored:
                    self._missing.pop(event.node, None)
                if event.last or event.node not in self._errors:
                    self._unfetched.pop(event.root, None)
                    self._writing.discard((event.attempt, event.node))
                if event.last:
                    self._collected[event.node] = event
            case m.FileMessage():
                self._writing.add((event.attempt, event.node))
                try:
                    self._exchange(event, body)
                except OSError as error:
                    self._refuse(event.node, error)
                self._index.save()

    def wanted(self, node: int) -> list[int] | None:
        return self._wanted.pop(node, None)

    def has_stored(self, node: int) -> bool:
        return node in self._stored

    def listing(self, nodes: Iterable[int]) -> dict[int, list[tuple[m.FileState, str]]]:
        """What each of the nodes must have in the next attempt."""
        self._end_attempt()
        self._folder.catch_up(self._find_earlier)
        own, entries = self._folder.own_versions(), self._index.entries
        self._index.save()
        for pattern in self._folder.too_large:
            self._tell_once(
                f"the job does not get the earlier files in outputs={pattern!r}, as they exceed "
                f"{self._limit}. To resume from them, raise that, or move the older ones away"
            )
        size = sum(each.state.size for each in entries.values() if not each.is_the_jobs)
        if size > _WORTH_A_WORD:
            self._tell_once(f"the nodes get {show_size(size)} of earlier files that `outputs` names")
        if self._errors:
            self._tell_once(
                "the next attempt finds the files that could not be stored only where they were written"
            )
        if disputed := sorted({name for _, name in own if not is_log(name)}):
            self._tell_once(f"nodes wrote different files as {some(disputed)}, so each goes on with its own")
        areas, named = {name for place, name in entries if place == m.LOCAL}, self._plan.options.outputs or ()

        def listed(keys: Iterable[Key]) -> dict[str, tuple[m.FileState, str]]:
            shared = (key for key in keys if not is_local(key[1], areas, named))
            return {key[1]: (entries[key].state, str(self._folder.path(key))) for key in shared}

        main = listed(key for key in entries if key[0] == MAIN)
        local = [(m.FileState(area, m.LOCAL), "") for area in sorted(areas)]
        return {
            node: [*(main | listed(key for key in own if entries[key].node == node)).values(), *local]
            for node in nodes
        }

    def conclude(self, succeeded: bool) -> list[str]:
        """Return what the user should be told."""
        folder, patterns = self._folder, self._plan.options.outputs
        if succeeded:
            self._sweep(needed=set())
        else:
            self._end_attempt()
        shutil.rmtree(self._drafts, ignore_errors=True)
        if patterns and (succeeded or self._hosts.keys() <= {each.root for each in self._collected.values()}):
            for key in [key for key in self._index.entries if not folder.is_named(key[1])]:
                with contextlib.suppress(OSError):  # it was here only for a restart, and the nodes have it
                    folder.remove(key)
        keys = sorted(key for key, entry in self._index.entries.items() if entry.is_the_jobs)
        keys.sort(key=lambda key: not self._is_delivered(key))
        self.paths = [folder.path(key) for key in keys if not key[0].startswith(UNFINISHED)]
        self._index.close()
        if self._record.facts.pop("files", None):
            self._note_places({name for place, name in keys if place == MAIN})
        notices = []
        for pattern in (patterns or ()) if succeeded and not self._errors else ():
            if not any(is_asked_for(name, [pattern]) for _, name in keys):
                notices.append(f"no new file matches outputs={pattern!r}")
        places: dict[str, list[str]] = {}
        for key in keys:
            if not self._is_delivered(key):
                places.setdefault(key[0] or "outputs", []).append(key[1])
        came = [f"{some(names)} came back to {self._shown(place)}" for place, names in places.items()]
        return notices + _at_most_four(came, "folders") + self._replaced(succeeded) + self._left_behind()

    def _exchange(self, event: m.FileMessage, body: bytes) -> None:
        node, intake = event.node, self._intakes.get(event.node)
        self._stored.discard(node)
        self._has_news = True
        if intake and (intake.offer.attempt, intake.offer.round) != (event.attempt, event.round):
            if not isinstance(event, m.Offer):
                return
            intake = None
        if isinstance(event, m.Offer):
            if intake and intake.offer.more:
                intake.files += event.files
                intake.offer = event
            else:
                intake = self._intakes[node] = Intake(event, self._folder, self._drafts / str(node))
            if not event.more:
                self._begin(intake)
        elif intake and isinstance(event, m.Output):
            intake.receive(event, body)
        elif intake and isinstance(event, m.Sent):
            self._commit(intake, event.withdrawn)

    def _begin(self, intake: Intake) -> None:
        node = intake.offer.node
        self._missing[node] = {file.name for file in intake.files if file.kind == m.FILE}
        self._cut.update(file.name for file in intake.files if file.kind == m.CUT)
        self._keep_local([file.name for file in intake.files if file.kind == m.LOCAL])
        digests = {file.digest for file in intake.files if file.size > 1 << 20}
        if intake.offer.can_wait and any(other.asked & digests for other in self._intakes.values()):
            del self._intakes[node]  # another node is sending the same, as when each has downloaded it
        else:
            self._wanted[node] = intake.begin()

    def _keep_local(self, areas: list[str]) -> None:
        if new := [area for area in areas if (m.LOCAL, area) not in self._index.entries]:
            for area in new:
                self._index.put((m.LOCAL, area), FileEntry(m.FileState(area, m.LOCAL), (0, 0), EARLIER))
            self._tell(
                f"each node now keeps {'its new files' if EVERYTHING in new else some(new)} to itself, and a "
                f"restart finds that on no other, as the job's files exceed {self._limit} in size or number. "
                "If it is no cache, name it in `outputs`"
            )

    def _commit(self, intake: Intake, withdrawn: list[int]) -> None:
        attempt, node = intake.offer.attempt, intake.offer.node
        gone = intake.commit(withdrawn, self._record.workers(attempt))
        self._intakes.pop(node).discard()
        if gone is None:
            return
        dropped = set(withdrawn)
        files = (file for at, file in enumerate(intake.files) if at not in dropped)
        names = {file.name for file in files if file.kind not in (m.CUT, m.LOCAL)}
        self._missing[node] -= names
        self._leaving -= names
        for name in gone:
            if self._folder.is_taken(name, attempt, node):
                self._folder.remove(own_key(node, name))
            else:
                self._leaving.add(name)
        if gone and node == 0:
            self._leaving |= series.rotated_away(self._index.main(), self._leaving, attempt)
        for name in names:
            self._folder.drop_copies(name)
        if self._leaving:
            self._sweep(series.judge(self._index.main(), self._not_arrived()).needed)
        self._stored.add(node)
        self._note_places(names)
        self._errors.pop(node, None)

    def _note_places(self, names: set[str]) -> None:
        """For `torchgang status`. A place in the record is relative to it, as a record may be copied."""
        places = set(self._record.facts.get("files", ()))
        for name in names:
            if self._is_delivered((MAIN, name)):
                patterns = self._plan.options.outputs or ()
                named = next((each for each in patterns if f"{name}/".startswith(f"{each}/")), ".")
                places.add(os.path.normpath(os.path.join(self._plan.cwd, named)))
            else:
                places.add(self._record.outputs(0).name)
        if sorted(places) != self._record.facts.get("files", []):
            self._record.update(files=sorted(places))

    def _refuse(self, node: int, error: OSError) -> None:
        if intake := self._intakes.pop(node, None):
            intake.discard()
        self._errors[node] = error
        self._tell_once(f"the job goes on, but its new files cannot be stored here for now: {error.strerror}")

    def _not_arrived(self) -> set[str]:
        return self._cut.union(*self._missing.values())

    def _sweep(self, needed: set[str]) -> None:
        for name in self._leaving - needed:
            with contextlib.suppress(OSError):
                self._folder.remove((MAIN, name))
        self._leaving &= needed

    def _end_attempt(self) -> None:
        """Take unfinished checkpoints out of the way of whoever looks for the newest."""
        for intake in self._intakes.values():
            intake.discard()
        attempt, verdict = max(map(int, self._record.facts["sizes"]), default=0), series.UnfinishedFolders()
        if self._has_news and not self._has_all_of(attempt):
            kinds = self._record.facts["endings"][attempt:][:1]
            lost = kinds == ["node_lost"] if kinds else bool(self._out_of_reach())
            verdict = series.judge(self._index.main(), self._not_arrived(), lost)
        self._has_news = False
        self._sweep(verdict.needed)
        self._intakes, self._missing, self._cut, self._leaving = {}, {}, set(), set()
        for files in verdict.unfinished:
            if all(entry.is_the_jobs and entry.attempt == attempt for entry in files.values()):
                present = [name for name in files if self._folder.is_intact((MAIN, name))]
                for name in present:
                    with contextlib.suppress(OSError):
                        self._folder.move((MAIN, name), UNFINISHED)
                if present:
                    folder = os.path.commonpath([os.path.dirname(name) for name in present])
                    self._tell(f"{folder} was left unfinished, and is set aside in {self._shown(UNFINISHED)}")

    def _has_all_of(self, attempt: int) -> bool:
        """Whether every rank has returned, as after a preemption notice, and every node has sent its last."""
        ranks = {(attempt, rank) for rank in range(self._record.workers(attempt))}
        nodes = {(attempt, entry.node) for entry in self._index.entries.values() if entry.is_the_jobs}
        return ranks <= self._finished and nodes <= self._flushed and not self._not_arrived()

    def _out_of_reach(self) -> set[str]:
        """The folders whose last files have not come. At a restart, only nodes that have any are asked."""
        endings = enumerate(self._record.facts["endings"])
        orderly = {attempt for attempt, kind in endings if kind != "node_lost"}
        orderly -= {attempt for attempt, _ in self._writing}
        return {root for root, attempt in self._unfetched.items() if attempt not in orderly}

    def _is_delivered(self, key: Key) -> bool:
        return key[0] == MAIN and self._folder.delivers and self._folder.is_named(key[1])

    def _shown(self, place: str) -> str:
        return str(self._record.folder / place) if self._folder.delivers else f"{place}/ in the job's record"

    def _tell_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._tell(text)

    def _replaced(self, succeeded: bool) -> list[str]:
        """What the job has seen is kept only unless it succeeds."""
        seen, unseen = list[str](), list[str]()
        for path, (name, was_seen) in self._folder.replaced.items():
            if was_seen and succeeded:
                with contextlib.suppress(OSError):
                    path.unlink()
                    os.removedirs(path.parent)
            else:
                (seen if was_seen else unseen).append(name)
        kinds = (("has replaced", seen), ("never saw", unseen))
        return [
            f"the job {did} the earlier {some(names)}, now in {self._record.replaced}"
            for did, names in kinds
            if names
        ]

    def _left_behind(self) -> list[str]:
        cwd, notices, unreached = self._plan.cwd, [], self._out_of_reach()
        heard = {message.root: message for message in self._collected.values()}
        for root, host in self._hosts.items():
            left, stay = heard.get(root), f"stay for {m.KEPT_DAYS} days on {host} in {root}{cwd}"
            if root in unreached:
                notices.append(f"the last new files could not be fetched. If there are any, they {stay}")
            if left is None:
                continue
            if error := self._errors.get(left.node):
                notices.append(f"new files cannot be stored here ({error.strerror}). They {stay}")
            elif left.staying:
                notices.append(f"{some(left.examples, left.staying)} did not come back, and will {stay}")
            if left.strayed:
                notices.append(f"the job wrote below {cwd} on {host}. Only relative paths come back")
        return _at_most_four(notices, "nodes")


def _at_most_four(notices: list[str], things: str) -> list[str]:
    return notices[:4] + ([f"and the like for {len(notices) - 4} more {things}"] if len(notices) > 4 else [])
