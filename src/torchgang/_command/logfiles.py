"""torchrun's `--log-dir`, `--redirects`, `--tee` and filters."""

import argparse
import contextlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from string import Template

from torchgang._client.display.console import Console
from torchgang._os.files import NO_APPENDING, can_append
from torchgang._protocol.messages import METRICS, STDERR, STDOUT
from torchgang._records.feed import NOTICE, TRACEBACK, Piece
from torchgang._spec.checks import refuse
from torchgang._spec.errors import UsageError, say
from torchgang._spec.paths import check_path

PREFIX_VARIABLE = "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"
_BITS = {STDOUT: 1, STDERR: 2}


def _selects(choice: str, local_rank: int, stream: str) -> bool:
    if ":" in choice:
        choice = dict(pair.split(":") for pair in choice.split(",")).get(str(local_rank), "0")
    return bool(int(choice) & _BITS[stream])


class LogFiles:
    """A display that routes each rank's streams to torchrun's files, to the console, or to both."""

    def __init__(self, flags: argparse.Namespace, run_id: str, nodes: int, per_node: int) -> None:
        self._flags = flags
        self._per_node = per_node
        self._shown = {int(rank) for rank in flags.local_ranks_filter.split(",") if rank}
        self._filters = {STDOUT: flags.duplicate_stdout_filters, STDERR: flags.duplicate_stderr_filters}
        self._unfinished: dict[tuple[int, int, str], bytes] = {}
        self._attempts: set[int] = set()
        self._console = Console(nodes * per_node, self._label)
        self.redirecting = flags.redirects != "0" or flags.tee != "0"
        self.hosts: Mapping[int, str] = {}  # of the ranks that have started
        self.folders: tuple[str, ...] = ()
        if flags.log_dir != os.devnull:
            try:
                if flags.log_dir:
                    os.makedirs(check_path("--log-dir", flags.log_dir), exist_ok=True)
                if flags.log_dir and self.redirecting and not can_append(Path(flags.log_dir)):
                    refuse("--log-dir", flags.log_dir, f"{NO_APPENDING}. Give a folder on a disk")
                prefix = f"{run_id.replace(os.sep, '_')}_"
                self.folders = tuple(
                    tempfile.mkdtemp(prefix=prefix, dir=flags.log_dir or None) for _ in range(nodes)
                )
            except OSError as error:
                raise UsageError(
                    f"--log-dir={flags.log_dir!r}: {error.strerror}. Give a folder that you can write to."
                ) from None
            if self.redirecting and not flags.log_dir:
                say(f"log files go to {', '.join(self.folders)}")

    def show(self, pieces: list[Piece]) -> float | None:
        return self._console.show([piece for piece in pieces if self._route(piece)])

    def status(self, text: str) -> bool:
        return self._console.status(text)

    def close(self) -> None:
        self._start_attempt(0)
        for (attempt, rank, stream), text in list(self._unfinished.items()):
            if text:
                self._duplicate(Piece(attempt, rank, stream, b"\n"))
        self._console.close()

    def remove_if_unused(self) -> None:
        """Without --log-dir, the folders exist only for TORCHELASTIC_ERROR_FILE."""
        if self._flags.log_dir:
            return
        for folder in self.folders:
            for path, _, _ in os.walk(folder, topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(path)

    def _route(self, piece: Piece) -> bool:
        """Write the piece to its files, and return whether the console shows it."""
        if piece.stream in (NOTICE, METRICS):
            return True
        stream = STDERR if piece.stream == TRACEBACK else piece.stream
        local_rank = piece.rank % self._per_node
        shown = not self._shown or local_rank in self._shown
        if not self._goes_to_file(local_rank, stream):
            return shown
        self._start_attempt(piece.attempt)
        self._append(piece, f"{local_rank}/{stream}.log", piece.data)
        shown = shown and _selects(self._flags.tee, local_rank, stream)
        if shown and self._filters[stream]:
            self._duplicate(piece._replace(stream=stream))
        return shown

    def _goes_to_file(self, local_rank: int, stream: str) -> bool:
        choices = (self._flags.redirects, self._flags.tee)
        return bool(self.folders) and any(_selects(choice, local_rank, stream) for choice in choices)

    def _start_attempt(self, attempt: int) -> None:
        """The files exist even if they stay empty."""
        if attempt in self._attempts:
            return
        self._attempts.add(attempt)
        for rank in range(len(self.folders) * self._per_node):
            for stream in _BITS:
                piece = Piece(attempt, rank, stream, b"")
                if self._goes_to_file(rank % self._per_node, stream):
                    self._append(piece, f"{rank % self._per_node}/{stream}.log", b"")
                if self._filters[stream]:
                    self._append(piece, f"filtered_{stream}.log", b"")

    def _duplicate(self, piece: Piece) -> None:
        key = (piece.attempt, piece.rank, piece.stream)
        *lines, self._unfinished[key] = (self._unfinished.get(key, b"") + piece.data).split(b"\n")
        needles = [os.fsencode(needle) for needle in self._filters[piece.stream]]
        label = self._label(piece.rank, piece.stream) or b""
        matching = (label + line + b"\n" for line in lines if any(needle in line for needle in needles))
        self._append(piece, f"filtered_{piece.stream}.log", b"".join(matching))

    def _append(self, piece: Piece, name: str, data: bytes) -> None:
        path = Path(self.folders[piece.rank // self._per_node], f"attempt_{piece.attempt}", name)
        # A full disk must not end the job.
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(data)

    def _label(self, rank: int, stream: str) -> bytes | None:
        local_rank = rank % self._per_node
        if not _selects(self._flags.tee, local_rank, stream):
            return None
        template = self._flags.log_line_prefix_template or os.environ.get(PREFIX_VARIABLE)
        values = {"role_name": self._flags.role, "local_rank": local_rank, "rank": rank}
        return os.fsencode(
            Template(template or "[${role_name}${local_rank}]:").safe_substitute(
                values, hostname=self.hosts.get(rank, "")
            )
        )
