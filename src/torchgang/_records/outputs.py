"""Storing the files that a job wrote on other machines."""

import contextlib
import filecmp
import os
import shutil
import stat
from pathlib import Path

from torchgang._control.plans import JobPlan
from torchgang._os.files import replacing, retried, write_at
from torchgang._protocol.messages import KEPT_DAYS, Collected, MissingFiles, Output
from torchgang._records.record import Record
from torchgang._spec.patterns import is_asked_for


class Outputs:
    def __init__(self, plan: JobPlan, record: Record, delivers: bool) -> None:
        self.paths: list[Path] = []
        self.delivers = delivers  # False where the caller's working folder is out of reach
        self._plan, self._record = plan, record
        self._whole: dict[tuple[int, str], Path] = {}
        self._sizes: dict[tuple[int, str], int] = {}
        self._errors: dict[int, OSError] = {}
        self._hosts: dict[str, str] = {}  # by the job's folder there
        self._collected: dict[int, Collected] = {}

    @property
    def roots(self) -> list[str]:
        return list(self._hosts)

    def settled(self, message: MissingFiles) -> None:
        self._hosts[message.root] = message.host

    def receive(self, piece: Output, data: bytes) -> None:
        key = (piece.node, piece.path)
        path = self._record.outputs(piece.node) / _inside(piece.path)
        draft = self._record.folder / f"arriving-{piece.node}"
        if piece.node in self._errors:
            return
        try:
            offset = self._sizes.pop(key, 0)
            retried(lambda: write_at(draft, offset, data, truncate=True))
            if piece.last:
                retried(lambda: draft.chmod(piece.mode & 0o777 | 0o600))
                retried(lambda: path.parent.mkdir(parents=True, exist_ok=True))
                self._whole[key] = retried(lambda: draft.replace(path))
            else:
                self._sizes[key] = offset + len(data)
        except OSError as error:
            self._errors[piece.node] = error

    def collected(self, message: Collected) -> None:
        self._collected[message.node] = message

    def has_stored(self, node: int) -> bool:
        return node not in self._errors

    def conclude(self, succeeded: bool) -> list[str]:
        """Put named outputs where a local run would have, and return what the user should be told."""
        with contextlib.suppress(OSError):
            for draft in self._record.folder.glob("arriving-*"):
                draft.unlink()
        patterns = self._plan.options.outputs or ()
        notices = []
        if succeeded and not self._errors:
            for pattern in patterns:
                if not any(is_asked_for(name, [pattern]) for _, name in self._whole):
                    notices.append(f"no new file matches outputs={pattern!r}")
        replaced: list[str] = []
        moved: dict[str, Path] = {}
        kept: dict[int, list[str]] = {}
        for (node, name), path in sorted(self._whole.items()):
            target = Path(os.path.normpath(os.path.join(self._plan.cwd, name)))
            if succeeded and self.delivers and not os.path.isabs(name) and is_asked_for(name, patterns):
                with contextlib.suppress(OSError):
                    if name not in moved:
                        if self._keep_if_unseen(target, name):
                            replaced.append(name)
                        _move(path, target)
                        moved[name] = target
                        continue
                    if filecmp.cmp(path, target, shallow=False):
                        path.unlink()
                        continue
            kept.setdefault(node, []).append(name)
            self.paths.append(path)
        self.paths[:0] = moved.values()
        for node, names in kept.items():
            notices.append(f"{_some(names, len(names))} came back to {self._shown(node)}")
        if replaced:
            some = _some(replaced, len(replaced))
            notices.append(f"the job never saw the earlier {some}, now in {self._record.replaced}")
        return notices + self._left_behind()

    def _shown(self, node: int) -> str:
        folder = self._record.outputs(node)
        return str(folder) if self.delivers else f"{folder.name}/ in the job's record"

    def _keep_if_unseen(self, target: Path, name: str) -> bool:
        """Keep the file at `target` if the job has not seen it: a local run might have appended to it."""
        try:
            found = retried(target.stat)
        except FileNotFoundError:
            return False
        if not stat.S_ISREG(found.st_mode):
            return False
        sent = self._plan.code and self._plan.code.files.get(str(target))
        if sent and (sent.size, sent.mtime_ns) == (found.st_size, found.st_mtime_ns):
            return False
        kept = self._record.replaced / _inside(name)
        kept.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(target.resolve(), kept)
        except OSError:
            shutil.copy2(target, kept)
        return True

    def _left_behind(self) -> list[str]:
        cwd, notices = self._plan.cwd, []
        heard = {message.root: message for message in self._collected.values()}
        for root, host in self._hosts.items():
            left, stay = heard.get(root), f"stay for {KEPT_DAYS} days on {host} in {root}{cwd}"
            if left is None:
                notices.append(f"new files could not be fetched. If there are any, they {stay}")
            elif error := self._errors.get(left.node):
                notices.append(f"new files cannot be stored here ({error.strerror}). They {stay}")
            elif left.staying:
                notices.append(f"{_some(left.examples, left.staying)} did not come back, and will {stay}")
            if left and left.strayed:
                notices.append(f"the job wrote below {cwd} on {host}. Only relative paths come back")
        return notices[:4] + ([f"and the like on {len(notices) - 4} more nodes"] if len(notices) > 4 else [])


def _inside(name: str) -> Path:
    """Return a path that stays inside the record, whatever a node says."""
    return Path(*("__up__" if part == ".." else part for part in name.split("/") if part))


def _some(names: list[str], count: int) -> str:
    return ", ".join(names[:3]) + (f" and {count - 3} more files" if count > 3 else "")


def _move(source: Path, target: Path) -> None:
    """Move a file so that the target is either the old one or all of the new."""
    target = Path(os.path.realpath(target))
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.replace(target)
    except OSError:
        with replacing(target) as draft:
            shutil.copyfile(source, draft)
            with contextlib.suppress(OSError):  # a mount of an object store has no modes
                shutil.copymode(source, draft)
        source.unlink()
