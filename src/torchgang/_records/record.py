"""A job's record on disk. docs/reference.md describes the format.

A record serves the job, so a full disk costs log lines but never ends it.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import json
import os
import shutil
import socket
import tempfile
import threading
import time
from pathlib import Path
from typing import IO, Any

from torchgang._os import locks
from torchgang._os.files import write_at, write_whole
from torchgang._protocol.frames import pieces
from torchgang._protocol.messages import Program
from torchgang._records import spare_home
from torchgang._spec.errors import Error, UsageError
from torchgang._spec.options import JobOptions
from torchgang._spec.paths import without_secrets
from torchgang._spec.settings import home
from torchgang._spec.status import State, Status
from torchgang._version import __version__

FORMAT = 1
HEARTBEAT = 60.0  # whoever runs a job renews the date of its folder so often
_SILENCE = 3600.0  # long, because it compares two machines' clocks
_SPARE, _SPARE_SIZE = ".spare", 16 << 10  # room for the last job.json


def new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"


class Record:
    def __init__(self, folder: Path, facts: dict[str, Any], lock: int | None = None) -> None:
        self.folder = folder
        self.facts = facts
        self.lock = lock
        self._writing = threading.RLock()
        self.in_memory: dict[Path, IO[bytes]] = {}  # results for which the disk had no room

    @classmethod
    def create(cls, program: Program, options: JobOptions, engine: str, name: str | None = None) -> Record:
        name = name or new_id()
        location = options.checkpoint_dir and without_secrets(options.checkpoint_dir)
        # Neither arguments nor the values of variables: they may be secrets.
        facts = {
            "format": FORMAT,
            "torchgang": __version__,
            "id": name,
            "target": {"kind": program.kind, "name": program.name},
            "engine": engine,
            "options": {**vars(options), "env": sorted(options.env), "checkpoint_dir": location},
            "created": time.time(),
            "host": socket.gethostname(),
        }
        facts.update(state=State.PENDING.value, attempt=0, reason=None, ended=None, failure=None)
        try:
            return cls._begin(spare_home.checked_home() / "jobs" / name, facts)
        except OSError as error:
            if options.detach:
                raise UsageError(
                    f"A detached job needs a record, and {home()} cannot hold one ({error.strerror}). "
                    "Set TORCHGANG_HOME to a folder on a disk that you can write to."
                ) from None
            folder = spare_home.instead_of_home(error) / "jobs" / name
        with contextlib.suppress(OSError):
            return cls._begin(folder, facts)
        return cls(folder, facts)  # no disk has room, so only this process knows of the job

    @classmethod
    def _begin(cls, folder: Path, facts: dict[str, Any]) -> Record:
        folder.mkdir(mode=0o700, parents=True)
        record = cls(folder, facts, locks.lock_folder(folder))
        try:
            write_at(folder / _SPARE, 0, b" " * _SPARE_SIZE)
            write_whole(folder / "job.json", _encoded(facts))
        except OSError:
            record.unlock()
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return record

    @classmethod
    def open(cls, folder: Path) -> Record:
        try:
            facts = json.loads((folder / "job.json").read_bytes())
            version = facts["format"]
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise Error(f"The job record in {folder} cannot be read: {error}") from error
        if version != FORMAT:
            raise Error(f"The job record in {folder} has format {version}. Upgrade torchgang to open it.")
        record = cls(folder, facts)
        try:
            _ = (
                record.status,
                record.workers(),
                record.roles,
                round(facts["created"]),
                facts["target"]["name"],
                round(facts.get("ended") or 0) + facts["attempt"] + record.workers(),
                facts["options"].get("detach"),
            )
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
            raise Error(f"The job record in {folder} is damaged: {error!r}") from error
        return record

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def ended(self) -> bool:
        return self.facts.get("ended") is not None

    @property
    def status(self) -> Status:
        failure = self.facts.get("failure")
        reason = failure["text"].partition("\n")[0] if failure else self.facts.get("reason")
        return Status(State(self.facts["state"]), self.facts["attempt"], reason)

    def workers(self, attempt: int | None = None) -> int:
        """By default, of the latest attempt that has begun."""
        sizes: dict[str, int] = self.facts.get("sizes") or {"": self.facts["options"]["workers"]}
        return sizes.get(str(attempt)) or [*sizes.values()][-1]

    @functools.cached_property
    def roles(self) -> dict[str, range]:
        """The ranks of each role of an app."""
        ranks, first = {}, 0
        for role in self.facts.get("roles") or ():
            ranks[role["name"]] = range(first, first := first + role["workers"])
        return ranks

    def role_of(self, rank: int | None) -> str | None:
        """None unless the job is an app."""
        return next((role for role, ranks in self.roles.items() if rank in ranks), None)

    def name_of(self, rank: int | None) -> str:
        """As in "trainer-0". Empty unless the job is an app."""
        role = self.role_of(rank)
        return "" if role is None else f"{role}-{self.roles[role].index(rank or 0)}"

    @property
    def place(self) -> dict[str, Any] | None:
        """Where a scheduler has the job. The caller writes it, so it is apart from what the head writes."""
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads((self.folder / "place.json").read_bytes()))
        return None

    def set_place(self, place: dict[str, Any]) -> None:
        write_whole(self.folder / "place.json", json.dumps(place).encode())
        if place.get("own_record"):
            (self.folder / _SPARE).unlink(missing_ok=True)

    @property
    def spool(self) -> Path:
        """What a detached job needs to start. It may hold secrets, so it is no part of the record."""
        return self.folder.parent.parent / "spool" / self.id

    @property
    def notices(self) -> Path:
        return self.logs / "notices.log"

    @property
    def logs(self) -> Path:
        return self.folder / "logs"

    @property
    def metrics(self) -> Path:
        return self.logs / "metrics.jsonl"

    @property
    def timeline(self) -> Path:
        return self.logs / "timeline.jsonl"

    @property
    def results(self) -> Path:
        return self.folder / "results"

    def log(self, attempt: int, rank: int) -> Path:
        return self.logs / f"attempt-{attempt}" / f"rank-{rank}.log"

    def exception(self, attempt: int, rank: int) -> Path:
        return self.log(attempt, rank).with_suffix(".exception")

    def result(self, rank: int) -> Path:
        return self.results / f"rank-{rank}.value"

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    def outputs(self, node: int) -> Path:
        return self.folder / (f"outputs-node-{node}" if node else "outputs")

    def has_users_data(self) -> bool:
        return (
            any(self.results.glob("*"))
            or self.checkpoints.exists()
            or any(path.is_file() for path in self.folder.glob("outputs*/**/*"))
        )

    def update(self, **facts: Any) -> None:
        with self._writing, contextlib.suppress(OSError):
            self.facts.update(facts)
            if self._was_deleted():
                self._reclaim()
            try:
                write_whole(self.folder / "job.json", _encoded(self.facts))
            except OSError:
                if not self.ended:
                    raise
                self._end_in_spare()
            if self.ended:
                (self.folder / _SPARE).unlink()

    def keep_alive(self) -> None:
        """Logs bring back the folder of a deleted record, but neither its mode nor its lock."""
        with self._writing:
            if self.folder.exists() and self._was_deleted():
                self.update()

    def _was_deleted(self) -> bool:
        if self.lock is None:
            return False
        return not self.folder.exists() or not os.path.samestat(os.fstat(self.lock), self.folder.stat())

    def _reclaim(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.chmod(0o700)
        self.unlock()
        self.lock = locks.lock_folder(self.folder)

    def _end_in_spare(self) -> None:
        """A full disk still has the blocks that were set aside."""
        facts = self.facts
        if len(_encoded(facts)) > _SPARE_SIZE:
            failure = facts["failure"] and {**facts["failure"], "text": facts["failure"]["text"][:1000]}
            facts = {**facts, "failure": failure, "history": [], "outputs": [], "unsaved": {}}
        write_at(self.folder / _SPARE, 0, _encoded(facts), truncate=True)
        (self.folder / _SPARE).replace(self.folder / "job.json")

    def move_to_memory(self, path: Path, size: int) -> None:
        """The first bytes of a file that can grow no more."""
        with contextlib.suppress(OSError):
            memory = tempfile.TemporaryFile(dir="/dev/shm")  # noqa: SIM115 (lives as long as the record)
            if size:
                with path.open("rb") as file:
                    memory.writelines(pieces(file, 0, size))
            self.in_memory[path] = memory
        with contextlib.suppress(OSError):
            path.unlink()

    def unlock(self) -> None:
        with self._writing:
            if self.lock is not None:
                locks.unlock(self.lock)
                self.lock = None

    def in_use(self) -> bool:
        """Whether its caller still runs the job. The lock goes with a caller that is killed."""
        if self.place is not None:
            return not self.ended
        fd = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            return not self.ended and self.silence() < _SILENCE  # a file system without such locks
        finally:
            os.close(fd)
        elsewhere = self.facts.get("host") not in (None, socket.gethostname())
        return elsewhere and not self.ended and self.silence() < _SILENCE

    def silence(self) -> float:
        return time.time() - self.folder.stat().st_mtime

    def last_sign_of_life(self) -> float:
        times = [self.facts["created"]]
        for path in (self.folder, *self.logs.glob("*"), self.log(self.facts["attempt"], 0)):
            with contextlib.suppress(OSError):
                times.append(path.stat().st_mtime)
        return float(max(times))


def _encoded(facts: dict[str, Any]) -> bytes:
    return json.dumps(facts).encode() + b"\n"
