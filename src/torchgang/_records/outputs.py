"""Storing the files that a job wrote on other machines."""

from __future__ import annotations

import contextlib
import filecmp
import os
import shutil
from pathlib import Path

from torchgang._control.plans import JobPlan
from torchgang._os.files import write_at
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
            write_at(draft, offset, data, truncate=offset == 0)
            if piece.last:
                draft.chmod(piece.mode & 0o777 | 0o600)
                path.parent.mkdir(parents=True, exist_ok=True)
                self._whole[key] = draft.replace(path)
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
        for draft in self._record.folder.glob("arriving-*"):
            draft.unlink(missing_ok=True)
        patterns = self._plan.options.outputs or ()
        notices = [
            f"no new file matches outputs={pattern!r}"
            for pattern in (patterns if succeeded and not self._errors else ())
            if not any(is_asked_for(name, [pattern]) for _, name in self._whole)
        ]
        replaced: list[str] = []
        moved: dict[str, Path] = {}
        kept: dict[int, list[str]] = {}
        for (node, name), path in sorted(self._whole.items()):
            target = Path(os.path.normpath(os.path.join(self._plan.cwd, name)))
            if succeeded and self.delivers and not os.path.isabs(name) and is_asked_for(name, patterns):
                with contextlib.suppress(OSError):
                    if name not in moved:
                        replaced += [name] if self._keep_if_unseen(target, name) else []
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
            earlier = self._record.logs / "replaced"
            notices.append(
                f"the job never saw the earlier {_some(replaced, len(replaced))}, now in {earlier}"
            )
        return notices + self._left_behind()

    def _shown(self, node: int) -> str:
        folder = self._record.outputs(node)
        return str(folder) if self.delivers else f"{folder.name}/ in the job's record"

    def _keep_if_unseen(self, target: Path, name: str) -> bool:
        """A local run might have appended to it, or chosen another name."""
        if not target.is_file():
            return False
        sent, found = self._plan.code and self._plan.code.files.get(str(target)), target.stat()
        if sent and (sent.size, sent.mtime_ns) == (found.st_size, found.st_mtime_ns):
            return False
        kept = self._record.logs / "replaced" / _inside(name)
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
    """Whatever a node says, the file stays inside the record."""
    return Path(*("__up__" if part == ".." else part for part in name.split("/") if part))


def _some(names: list[str], count: int) -> str:
    return ", ".join(names[:3]) + (f" and {count - 3} more files" if count > 3 else "")


def _move(source: Path, target: Path) -> None:
    """The target is either the old file or the whole new one."""
    target = Path(os.path.realpath(target))
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.replace(target)
    except OSError:
        draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
        try:
            shutil.copyfile(source, draft)
            with contextlib.suppress(OSError):  # a mount of an object store has no modes
                shutil.copymode(source, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        source.unlink()
