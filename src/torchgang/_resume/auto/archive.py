"""What `auto_resume` stores: a label, and a tar file from each rank.

The ranks' files make one folder together. It has the library's own checkpoint as `checkpoint`, each rank's
remaining state as `rank-N.pickle`, and copies of the user's best checkpoints as `best-N`.
"""

import dataclasses
import json
import os
import pickle
import shutil
import tarfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torchgang._spec.errors import Error

FORMAT = 1
CHECKPOINT = "checkpoint"
_BLOCK = 1 << 20


@dataclasses.dataclass(frozen=True)
class Label:
    model: str  # a digest of the library, and of the model's class and shapes
    place: str  # a digest of where the trainer writes
    follows: str = ""  # the `name` of the training before it in the program
    job: str = ""
    attempt: int = 0
    step: int = 0
    finished: bool = False
    origin: str = ""  # the user's checkpoint from which this training began
    users_step: int | None = None  # of the last checkpoint that it has written for the user

    @property
    def name(self) -> str:
        return f"{self.job}/{self.attempt}/{self.step}"

    def text(self) -> str:
        return json.dumps({"format": FORMAT, **dataclasses.asdict(self)})

    @classmethod
    def parse(cls, text: str) -> "Label":
        fields = json.loads(text)
        if (found := fields.pop("format")) > FORMAT:
            raise Error(
                f"auto_resume has found a checkpoint of format {found}, and this torchgang reads up to "
                f"{FORMAT}. Upgrade it, or give another checkpoint_dir."
            )
        return cls(**fields)


def write_state(folder: Path, rank: int, state: Mapping[str, Any]) -> None:
    (folder / f"rank-{rank}.pickle").write_bytes(pickle.dumps(state))


def read_state(folder: Path, rank: int) -> dict[str, Any] | None:
    """None for a rank that the job did not have then."""
    path = folder / f"rank-{rank}.pickle"
    return pickle.loads(path.read_bytes()) if path.exists() else None


def files_in(path: Path, name: str) -> dict[str, Path]:
    """A file, or those of a folder, by their names in the archive."""
    if path.is_file():
        return {name: path}
    return {str(name / each.relative_to(path)): each for each in sorted(path.rglob("*")) if each.is_file()}


def pack(files: Mapping[str, Path], out: Any) -> None:
    """By hand, as tarfile's own stream copies each byte several times."""
    for name, path in files.items():
        with open(path, "rb", buffering=0) as file:
            member = tarfile.TarInfo(name)
            left = member.size = os.fstat(file.fileno()).st_size
            out.write(member.tobuf())
            while left:
                if not (data := file.read(min(left, _BLOCK))):
                    raise Error(f"{path} was cut short while auto_resume read it.")
                out.write(data)
                left -= len(data)
        out.write(bytes(-member.size % tarfile.BLOCKSIZE))
    out.write(bytes(2 * tarfile.BLOCKSIZE))


def unpack(parts: Iterable[str], folder: Path) -> None:
    for part in parts:
        with tarfile.open(part, "r:") as archive:
            for member in archive:
                source = archive.extractfile(member) if member.isfile() else None
                if source is None or os.path.isabs(member.name) or ".." in Path(member.name).parts:
                    raise Error(f"This is no checkpoint of auto_resume's: it holds {member.name!r}.")
                (path := folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                with open(path, "wb") as file:
                    shutil.copyfileobj(source, file, _BLOCK)


def put_back(copy: Path, place: Path) -> None:
    """Give the user those files of a best checkpoint that this node lacks. Nodes may share the place."""
    for name, path in files_in(copy, ".").items():
        if not (target := place / name).exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            partial = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
            shutil.copyfile(path, partial)
            partial.replace(target)
