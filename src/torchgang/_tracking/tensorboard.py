"""TensorBoard: a folder of events for each run."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import socket
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchgang._protocol.measures import Measure
from torchgang._spec.errors import require
from torchgang._tracking.base import Refused, Subject


@dataclass
class TensorBoardRun:
    folder: str
    subject: Subject
    file: str = ""
    # For a folder whose files cannot be appended to, such as a Databricks Volume.
    _parts: int = 0
    _next_part_at: float = 0.0
    _held: bytes = field(default=b"", repr=False)

    @classmethod
    def begin(cls, subject: Subject, where: str) -> TensorBoardRun:
        require("tensorboard.summary.writer.record_writer", "log_to='tensorboard'", "tensorboard")
        return cls(os.path.join(where, subject.id), subject)

    @property
    def place(self) -> str:
        return f"TensorBoard's folder {os.path.dirname(self.folder)}"

    def variables(self) -> dict[str, str]:
        return {}

    def child(self, subject: Subject) -> TensorBoardRun:
        return TensorBoardRun(os.path.join(self.folder, subject.name), subject)

    def open(self) -> None:
        if self.file:
            return
        os.makedirs(self.folder, exist_ok=True)
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.urandom(4).hex()}"
        start = _module("plugins.hparams.plugin_data_pb2").HParamsPluginData()
        start.session_start_info.start_time_secs = time.time()
        for key, value in self.subject.params.items():
            entry = start.session_start_info.hparams[key]
            if isinstance(value, int | float) and not isinstance(value, bool):
                entry.number_value = value
            else:
                entry.string_value = str(value)
        first = _module("compat.proto.event_pb2").Event(wall_time=time.time(), file_version="brain.Event:2")
        with open(os.path.join(self.folder, name), "wb") as file:
            file.write(_encoded([first, _hparams("session_start_info", start)]))
        self.file = name

    def log(self, measures: Sequence[Measure]) -> None:
        events = (
            _event([{"tag": name, "simple_value": value} for name, value in each.values.items()], each)
            for each in measures
        )
        try:
            data = _encoded(events)
        except (ValueError, TypeError, OverflowError) as error:  # such as a step beyond 64 bits
            raise Refused(error) from None
        self._add(data)

    def close(self, state: str, cause: str) -> None:
        end = _module("plugins.hparams.plugin_data_pb2").HParamsPluginData()
        end.session_end_info.status = {"succeeded": 1, "failed": 2}.get(state, 0)
        end.session_end_info.end_time_secs = time.time()
        # The page reads it as Markdown, where an indented line stays text.
        text = f"{state}\n\n    {cause.splitlines()[0]}" if cause else state
        tensor = {"dtype": "DT_STRING", "string_val": [text.encode(errors="replace")], "tensor_shape": {}}
        outcome = {"tag": "outcome", "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "text"}}}
        self._add(_encoded([_hparams("session_end_info", end), _event([outcome])]), last=True)

    def _add(self, data: bytes, last: bool = False) -> None:
        """Append events or, where that fails, write further files, which are read in order of name."""
        path = os.path.join(self.folder, self.file)
        if not self._parts:
            with contextlib.suppress(OSError):
                with open(path, "ab") as file:
                    file.write(data)
                return
        if not last and time.time() < self._next_part_at:
            self._held += data
            return
        with open(f"{path}.{self._parts + 1:06}", "wb") as file:
            file.write(self._held + data)
        self._parts, self._held = self._parts + 1, b""
        self._next_part_at = time.time() + self._parts  # ever longer pauses: some 400 files in a day


def _module(name: str) -> Any:
    return importlib.import_module(f"tensorboard.{name}")


def _event(values: list[dict[str, Any]], measure: Measure | None = None) -> Any:
    step, when = (measure.step, measure.time) if measure else (0, 0)
    return _module("compat.proto.event_pb2").Event(
        wall_time=when or time.time(), step=step, summary={"value": values}
    )


def _hparams(tag: str, data: Any) -> Any:
    plugin = {"plugin_name": "hparams", "content": data.SerializeToString()}
    return _event([{"tag": f"_hparams_/{tag}", "metadata": {"plugin_data": plugin}}])


def _encoded(events: Iterable[Any]) -> bytes:
    buffer = io.BytesIO()
    writer = _module("summary.writer.record_writer").RecordWriter(buffer)
    for event in events:
        writer.write(event.SerializeToString())
    return buffer.getvalue()
