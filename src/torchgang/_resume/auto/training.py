"""One call of a trainer's `fit` or `train`: what is the same for all libraries."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torchgang._resume import buckets
from torchgang._resume.auto import archive, choice, program, ranks
from torchgang._resume.auto.archive import Label
from torchgang._resume.auto.choice import UsersCheckpoint
from torchgang._resume.auto.pace import Pace
from torchgang._spec.errors import Error, logged
from torchgang._worker import carried, channel, stops
from torchgang._worker.checkpoints import transfer
from torchgang._worker.context import context, tell_user

_FULL = 16 << 20  # so few free bytes explain a failure that a library has given another name


@dataclass(frozen=True)
class Written:
    """What a rank has beside the library's checkpoint."""

    state: dict[str, Any]
    files: dict[str, Path] = field(default_factory=dict)


@dataclass(frozen=True)
class Resumed:
    label: Label
    folder: Path  # shared by the ranks of a node
    tends_folder: bool  # true on one of them
    first: dict[str, Any]  # rank 0's state
    own: dict[str, Any] | None  # None if there are more ranks now
    carried: str

    @property
    def checkpoint(self) -> Path:
        return self.folder / archive.CHECKPOINT

    @property
    def old_size(self) -> int:
        return int(self.first["world_size"])


def spans_the_job(world_size: int) -> bool:
    program.has_trained = True
    if world_size != context().world_size:
        tell_user(
            f"auto_resume neither saves nor resumes this Trainer, because it uses {world_size} of the job's "
            f"{context().world_size} workers."
        )
    return world_size == context().world_size


class Training:
    """All ranks call each method, in the same order.

    `write` has the library save to the path that it gets, which is each rank's own.
    """

    def __init__(self, identity: Label, write: Callable[[Path], Written]) -> None:
        self.resumed: Resumed | None = None
        self.sharded = False  # the library's save needs collectives
        self._label, self._write = identity, write
        self._series = ""
        self._ddp: Any = None
        self._pace = Pace(ranks.from_first)
        self._saving = transfer.Saving.settled(True)
        self._is_wanted = False
        self._problem = ""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        stops.should_stop()  # from here on, SIGTERM is a notice
        program.training = True
        try:
            yield
        finally:
            program.training = program.has_resumed = False
        self.release()  # not after a failure, when others may still read it. The supervisor deletes it then

    def resume(self, path: object, read_step: Callable[[], int]) -> Resumed | None:
        """None to go on as the user has said, who may have named a checkpoint by its `path`."""
        link, me = channel.current(), context()
        job = link.key[0] if link else Path(program.folder).name  # under torch's agent
        ours = ranks.from_first(replace(self._label, job=job, attempt=me.attempt))
        number, follows, found = choice.search(ours, program.next_series, program.last_finished, _find)
        if number > program.next_series and not found:
            tell_user(
                "auto_resume starts this training afresh: what it has saved is of another model or folder."
            )
        self._series, program.next_series, program.last_finished = _series(number), number + 1, follows
        theirs = _look_at(path, read_step)
        self._label = replace(ours, follows=follows, origin=theirs.name if theirs else "")
        if found:
            label, stored = found
            with stored:
                if choice.prefers_ours(label, theirs, ours.job):
                    self.resumed = _unpack(label, stored)
                    self._label = replace(self._label, origin=label.origin, users_step=label.users_step)
            _tell_choice(label, theirs, bool(self.resumed))
        program.has_resumed = self.resumed is not None
        return self.resumed

    def restore_carried(self) -> None:
        """The steps of `tg.report` and the epochs of shards. Before the loaders start."""
        if self.resumed:
            carried.hand_out(self.resumed.carried)

    def begin(self, model: Any) -> None:
        """Just before the first step, with the model in its wrapper."""
        self._ddp, self._pace = model, Pace(ranks.from_first)
        if self.resumed:
            order = self.resumed.first["buckets"]
            buckets.restore(model, order and buckets.Order(*order))

    def release(self) -> None:
        """Delete the checkpoint from which it has resumed. All ranks must have read it."""
        if self.resumed and self.resumed.tends_folder:
            shutil.rmtree(self.resumed.folder, ignore_errors=True)

    def library_has_saved(self, step: int) -> None:
        self._is_wanted, self._label = True, replace(self._label, users_step=step)

    def after_step(self, step: int) -> None:
        """Where no gradients are pending, and the library can take up its work again."""
        if stops.should_stop():
            self._save(step)
            self._saving.result()
            raise SystemExit(0)  # the library's own way to stop would let the code after it run
        if self._pace.is_due(self._is_wanted):
            self._save(step)

    def finish(self, step: int) -> None:
        """Keep the end too, so that a failure after it does not cost the training."""
        if self.resumed and self.resumed.label.finished and self.resumed.label.step == step:
            self._label = self.resumed.label
        else:
            self._save(step, finished=True)
            self._saving.result()
        program.last_finished = self._label.name
        if stops.should_stop():
            raise SystemExit(0)

    def _save(self, step: int, finished: bool = False) -> None:
        began, self._is_wanted = time.monotonic(), False
        self._label = ranks.from_first(replace(self._label, step=step, finished=finished))
        with tempfile.TemporaryDirectory(dir=program.folder) as folder:
            files, problem = self._gather_files(Path(folder))
            problem = next(filter(None, ranks.gather(problem)), "")
            if not problem:
                self._saving = transfer.save(
                    lambda file: archive.pack(files, file),
                    series=self._series,
                    per_rank=True,
                    label=self._label.text(),
                )
            elif problem != self._problem:
                tell_user(problem)
        self._problem = problem
        self._pace.saved(time.monotonic() - began, self._saving.done)

    def _gather_files(self, folder: Path) -> tuple[dict[str, Path], str]:
        me = context()
        try:
            written, order = self._write(folder / archive.CHECKPOINT), buckets.order(self._ddp)
            common = {"world_size": me.world_size, "buckets": order and tuple(order)}
            archive.write_state(folder, me.rank, {**written.state, **common})
        except Exception as error:
            if self.sharded:  # the others may wait for this rank, or it may have lost one of them
                raise
            if not isinstance(error, OSError) and shutil.disk_usage(folder).free > _FULL:
                raise Error(
                    f"auto_resume cannot save this trainer: {error}. Change what its checkpoints hold, or "
                    "leave auto_resume out."
                ) from error
            return {}, (
                f"auto_resume could not write a checkpoint on rank {me.rank}, and training goes on: "
                f"{getattr(error, 'strerror', None) or 'the disk is full'}. Set TMPDIR to a larger disk."
            )
        return {**archive.files_in(folder, ""), **written.files}, ""


def _series(number: int) -> str:
    return f".auto-{number}"


def _find(number: int) -> tuple[Label, transfer.Stored] | None:
    while stored := transfer.find(_series(number)):
        with contextlib.suppress(transfer.Damaged):
            stored.path(0)
            return Label.parse(stored.label), stored
    return None


def _look_at(path: object, read_step: Callable[[], int]) -> UsersCheckpoint | None:
    """Nodes that share no files may each see something else, or nothing."""
    step = None
    if path:
        with logged("read the user's own checkpoint"):
            step = read_step()
    paths, steps = zip(*ranks.gather((str(path or ""), step)), strict=True)
    if not any(paths):
        return None
    return UsersCheckpoint(next(filter(None, paths)), step if len(set(steps)) == 1 else None)


def _unpack(label: Label, stored: transfer.Stored) -> Resumed:
    me = context()
    neighbours = [rank for rank, each in enumerate(ranks.gather(program.folder)) if each == program.folder]
    name, tends = "", me.rank == neighbours[0]
    if tends:
        name = tempfile.mkdtemp(dir=program.folder)
        archive.unpack(stored.paths(list(range(stored.parts))), Path(name))
    folder = Path(ranks.gather(name)[neighbours[0]])
    first, own = archive.read_state(folder, 0), archive.read_state(folder, me.rank)
    assert first is not None
    return Resumed(label, folder, tends, first, own, stored.carried(me.rank if own else 0))


def _tell_choice(label: Label, theirs: UsersCheckpoint | None, resumes: bool) -> None:
    if not resumes:
        tell_user(f"auto_resume leaves its step {label.step} aside for {theirs and theirs.path}.")
        return
    instead = f", in the place of {theirs.path}" if theirs else ""
    if theirs and theirs.step is None:
        instead += ", which not every rank can read"
    where = "the end of this training, at step" if label.finished else "step"
    tell_user(f"auto_resume goes on from {where} {label.step}{instead}.")
