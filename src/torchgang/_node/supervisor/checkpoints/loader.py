"""Getting verified parts onto this node. Its ranks share one copy of each."""

import functools
import shutil
import tempfile
import threading
from dataclasses import dataclass, field, replace

from torchgang._checkpoint import checksums
from torchgang._checkpoint.store import part_name
from torchgang._node.supervisor.checkpoints.direct import DirectRoute, DirectStorage
from torchgang._node.supervisor.checkpoints.thread_link import ThreadLink
from torchgang._os.unnamed_file import UnnamedFile
from torchgang._protocol.messages import Forget, Load, Loaded
from torchgang._spec.errors import logged


@dataclass
class _Copy:
    holders: set[tuple[int, int]] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)
    path: str = ""
    file: UnnamedFile | None = None  # unless it is read where it is stored


class PartLoader:
    """Its public methods are for the loop's thread."""

    def __init__(self, link: ThreadLink, route: DirectRoute) -> None:
        self._link, self._route = link, route
        self._copies: dict[tuple[str, int, str], _Copy] = {}
        self._latest: _Copy | None = None  # stays for ranks that come late
        self._downloading = threading.Lock()  # chunks do not say which part they belong to
        self._arriving, self._problem = UnnamedFile(), ""

    def load(self, request: Load) -> None:
        copy = self._copies.setdefault((request.name, request.index, request.checksum), _Copy())
        copy.holders.add((request.rank, request.hold))
        self._latest = copy
        self._drop_unused()  # first, so that room for one is enough
        self._link.start(functools.partial(self._load, request, copy))

    def write(self, data: bytes) -> None:
        try:
            self._arriving.write(data)
        except OSError as error:
            self._problem = f"it does not fit into {tempfile.gettempdir()} on this node ({error.strerror})"

    def forget(self, request: Forget) -> None:
        for copy in self._copies.values():
            copy.holders.discard((request.rank, request.id))
        self._drop_unused()

    def _drop_unused(self) -> None:
        for key, copy in list(self._copies.items()):
            if not copy.holders and not (copy is self._latest and copy.file):
                del self._copies[key]

    def _load(self, request: Load, copy: _Copy) -> None:
        reply = Loaded(*request.key)
        place = self._route.place(request.rank, request.per_rank)
        if request.early and place and (path := place.storage.path(part_name(request.name, request.index))):
            self._link.tell(replace(reply, id=request.early, path=path))
        with copy.lock:
            if place and not copy.path:
                with logged("read a checkpoint from its storage"):
                    self._read_here(request, copy, place)
            if not copy.path:  # only the controller can say that a part is damaged for everyone
                reply = self._fetch(request, copy)
        self._link.tell(replace(reply, id=request.id, path=copy.path))

    def _read_here(self, request: Load, copy: _Copy, place: DirectStorage) -> None:
        name, download = part_name(request.name, request.index), None
        if not (path := place.storage.path(name)):
            with place.storage.stream(name) as source:
                shutil.copyfileobj(source, download := UnnamedFile(), 16 << 20)
            path = download.path
        with open(path, "rb") as file:
            if checksums.matches(file, request.checksum):
                copy.path, copy.file = path, download

    def _fetch(self, request: Load, copy: _Copy) -> Loaded:
        with self._downloading:
            fields = request.hold, request.name, request.index, request.checksum, request.per_rank
            reply: Loaded = self._link.ask(Load, request.rank, *fields)
            self.write(b"")  # an empty part has no chunks
            file, problem, self._arriving, self._problem = self._arriving, self._problem, UnnamedFile(), ""
        if not (problem := reply.problem or problem):
            copy.path, copy.file = file.path, file
        return replace(reply, problem=problem)
