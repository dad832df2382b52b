"""The files that arrive for a node's workers: the call, its tables, and checkpoints."""

import tempfile
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from torchgang._os.unnamed_file import UnnamedFile
from torchgang._protocol.messages import CHECKPOINT, TABLES, Load, Loaded


class Inputs:
    """Stores each stream that comes down."""

    def __init__(self, send_up: Callable[[Load], object]) -> None:
        self.payload = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the process)
        self.tables = UnnamedFile()
        self.checkpoints = CheckpointLoads(send_up)

    def write(self, stream: str, data: bytes) -> None:
        """Raises OSError, with a text for the user."""
        if stream == CHECKPOINT:
            self.checkpoints.write(data)
        elif stream == TABLES:
            try:
                self.tables.write(data)
            except OSError as error:
                where = f"{tempfile.gettempdir()} ({error.strerror})"
                raise OSError(
                    f"its shards do not fit into {where}. Set TMPDIR there to a larger disk"
                ) from None
        else:
            self.payload.write(data)
            self.payload.flush()


class CheckpointLoads:
    """Asks for one checkpoint at a time, so that ranks that want the same file share one copy."""

    def __init__(self, send_up: Callable[[Load], object]) -> None:
        self._send_up = send_up
        self._asked: deque[Load] = deque()
        self._arriving, self._problem = UnnamedFile(), ""
        self._held: dict[tuple[str, int, str], UnnamedFile] = {}

    def ask(self, request: Load) -> None:
        self._asked.append(request)
        if len(self._asked) == 1:
            self._send_up(request)

    def write(self, data: bytes) -> None:
        try:
            self._arriving.write(data)
        except OSError as error:
            self._problem = f"it does not fit into {tempfile.gettempdir()} on this node ({error.strerror})"

    def finish(self, reply: Loaded) -> list[Loaded]:
        """Returns the replies for the workers, which say where the file is."""
        first, problem = self._asked.popleft(), self._problem or reply.problem
        self._arriving.write(b"")
        file = self._held.setdefault((first.name, first.index, problem), self._arriving)
        self._arriving, self._problem = UnnamedFile(), ""
        if self._asked:
            self._send_up(self._asked[0])
        return [replace(reply, problem=problem, path=file.path)]
