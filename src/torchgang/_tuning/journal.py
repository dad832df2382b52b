"""Optuna's journal file, read past its damaged lines."""

import contextlib
import datetime
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_CREATE_TRIAL = 4  # an `op_code`


class Journal:
    """A back end for `optuna.storages.JournalStorage`. It never rewrites a line."""

    def __init__(self, path: Path, writer: Any) -> None:
        """`writer` is Optuna's own back end for that file."""
        self._path, self.append_logs = path, writer.append_logs
        self._rewind()

    def _rewind(self) -> None:
        self.damaged: list[int] = []  # the numbers of those lines
        self._offset = self._lines = self._logs = self._trials = 0
        self._studies: set[int] = set()
        self._latest_study = -1

    def read_logs(self, log_number_from: int) -> Iterator[dict[str, Any]]:
        if log_number_from != self._logs:
            self._rewind()
        return itertools.islice(self._read_on(), log_number_from - self._logs, None)

    def _read_on(self) -> Iterator[dict[str, Any]]:
        """Optuna may stop at any entry, so each is counted before it is given."""
        with self._path.open("rb") as file:
            file.seek(self._offset)
            while (line := file.readline()).endswith(b"\n"):
                if (log := _parsed(line)) is None:
                    if not self._lines:
                        raise ValueError(f"line 1 of {self._path.name} is damaged, or that is no journal")
                    self._offset, self._lines = file.tell(), self._lines + 1
                    self.damaged.append(self._lines)
                    continue
                if "study_id" in log or (not self._studies and "trial_id" in log):
                    self._note_study(log.get("study_id", 0))
                # A trial's id is its place among those that were created, so a lost creation must be made up.
                while self.damaged and log.get("trial_id", -1) >= self._trials:
                    yield self._counted(self._creation())
                self._offset, self._lines = file.tell(), self._lines + 1
                yield self._counted(log)

    def _note_study(self, study: int) -> None:
        if study not in self._studies and self._lines in self.damaged:
            raise ValueError(f"line {self._lines} of {self._path.name}, where a study begins, is damaged")
        self._studies.add(study)
        self._latest_study = study

    def _counted(self, log: dict[str, Any]) -> dict[str, Any]:
        self._logs += 1
        self._trials += log["op_code"] == _CREATE_TRIAL
        return log

    def _creation(self) -> dict[str, Any]:
        study, now = self._latest_study, datetime.datetime.now().isoformat()
        return {"op_code": _CREATE_TRIAL, "worker_id": "", "study_id": study, "datetime_start": now}


def _parsed(line: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        log = json.loads(line)
        if isinstance(log, dict) and {"op_code", "worker_id"} <= log.keys():
            return log
    return None
