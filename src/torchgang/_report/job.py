"""The report of a job, from its record alone."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import re
import time
from pathlib import Path

from torchgang._client.display import status_line
from torchgang._protocol import measures
from torchgang._records.explain import recount
from torchgang._records.record import Record
from torchgang._report import charts, history
from torchgang._report.charts import Bar, Series
from torchgang._report.curve import Curve
from torchgang._report.page import Markup, join, section, table, tag

_MOST_RANKS, _MOST_METRICS = 16, 24
_LOG_BYTES = 64 << 10
_ESCAPES = re.compile(r"\x1b\[[\d;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f]")


class JobReport:
    def __init__(self, record: Record) -> None:
        self._record, self._start = record, record.facts["created"]
        self._attempts = history.read(record.timeline)
        self._failure = record.facts["failure"]
        self._awaited: dict[int, float] = collections.defaultdict(float)
        for rank, life in (item for lives in self._attempts.values() for item in lives.items()):
            self._awaited[rank] += life.samples[-1].awaited if life.samples else 0
        self._slowest = sorted(
            (r for r in self._awaited if self._awaited[r]), key=lambda r: -self._awaited[r]
        )
        self._ranks = max([record.workers(), *(rank + 1 for rank in self._awaited)])
        notable = [
            *([] if not self._failure or self._failure["rank"] is None else [self._failure["rank"]]),
            *self._slowest[:4],
        ]
        self._shown = sorted(
            [*dict.fromkeys([*notable, *range(min(self._ranks, _MOST_RANKS))])][:_MOST_RANKS]
        )

    def body(self) -> Markup:
        record, status = self._record, self._record.status
        facts = status_line.facts(record, status)
        began = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(self._start))
        about = f"Job {record.id}, submitted {began}. Workers: {facts['workers']}. Time: {facts['time']}."
        return join(
            [
                tag(
                    "h1", record.facts["target"]["name"], ": ", tag("span", status.state, class_=status.state)
                ),
                tag(
                    "p",
                    about,
                    f" It is {status.reason}." * bool(status.reason and not self._failure),
                    class_="faint",
                ),
                section("Root cause", self._root_cause()),
                section("Timeline", self._timeline()),
                section("Metrics", self._metrics()),
                section("Ranks", self._usage()),
                section("Logs", *self._logs()),
            ]
        )

    def _name(self, rank: int) -> str:
        return self._record.name_of(rank) or f"rank {rank}"

    def _root_cause(self) -> Markup:
        if not self._failure:
            return Markup()
        rank, parts = self._failure.get("rank"), [tag("pre", self._failure["text"])]
        if rank is not None and (log := _tail(self._record.log(self._record.status.attempt, rank))):
            parts.append(
                tag("details", tag("summary", f"The log of {self._name(rank)}"), tag("pre", log), open="")
            )
        return join(parts)

    def _timeline(self) -> Markup:
        bars, hosts, marks = [], {}, []
        end = self._record.facts.get("ended") or time.time()
        for number, lives in self._attempts.items():
            marks.append((min(life.start for life in lives.values()) - self._start, f"attempt {number}"))
            for row, rank in enumerate(self._shown):
                if life := lives.get(rank):
                    hosts[rank], last = life.host, max(life.start, life.end or end)
                    fate = "stopped" if life.end is None and self._record.ended else life.fate
                    text = f"attempt {number} on {life.host}: {fate} after {last - life.start:.1f} s"
                    bars.append(
                        Bar(row, max(0, life.start - self._start), max(0, last - self._start), fate, text)
                    )
        earlier = recount(self._record.facts.get("history", ()))
        if not bars:
            return tag("pre", earlier) if earlier else Markup()
        rows = [
            f"{self._name(rank)} on {hosts[rank]}" if rank in hosts else self._name(rank)
            for rank in self._shown
        ]
        keys = (
            tag("span", f"■ {kind}", class_=f"key {kind}") for kind in dict.fromkeys(bar.kind for bar in bars)
        )
        some = f"{len(self._shown)} of {self._ranks} ranks are shown." * (len(self._shown) < self._ranks)
        parts = [charts.timeline(rows, bars, marks), tag("p", *keys, some, class_="faint")]
        return join([*parts, tag("pre", earlier) if earlier else ""])

    def _metrics(self) -> Markup:
        curves: dict[str, dict[tuple[int, int], Curve]] = {}
        names, ranks = set[str](), set[int]()
        for each in measures.read(self._record.metrics):
            if len(ranks) < _MOST_RANKS:
                ranks.add(each.rank)
            for name, value in each.numbers.items() if each.rank in ranks and not each.returned else ():
                names.add(name)
                if name in curves or len(curves) < _MOST_METRICS:
                    parts = curves.setdefault(name, collections.defaultdict(Curve))
                    parts[each.attempt, each.rank].add((each.step, value))
        plots = (
            charts.plot(
                name, "step", [Series(f"attempt {a}, {self._name(r)}", parts[a, r], a + r) for a, r in parts]
            )
            for name, parts in curves.items()
        )
        more = f"{_MOST_METRICS} of {len(names)} metrics are shown."
        return join(
            [charts.grid(plots), tag("p", more, class_="faint") if len(names) > _MOST_METRICS else ""]
        )

    def _usage(self) -> Markup:
        cpu, memory, rows = [], [], [["Rank", "CPUs, on average", "Most memory", "The others waited for it"]]
        for colour, rank in enumerate(self._shown):
            lives = [
                lives[rank] for lives in self._attempts.values() if rank in lives and lives[rank].samples
            ]
            for life in lives:
                pairs = itertools.pairwise([history.Sample(life.start, 0, 0, 0), *life.samples])
                rates = [
                    (b.time - self._start, max(0, b.cpu - a.cpu) / (b.time - a.time))
                    for a, b in pairs
                    if b.time > a.time
                ]
                cpu.append(Series(self._name(rank), rates, colour))
                sizes = [(sample.time - self._start, sample.memory) for sample in life.samples]
                memory.append(Series(self._name(rank), sizes, colour))
            if seconds := sum(life.samples[-1].time - life.start for life in lives):
                used = sum(life.samples[-1].cpu for life in lives) / seconds
                peak = max(sample.memory for life in lives for sample in life.samples)
                rows.append(
                    [self._name(rank), f"{used:.2f}", f"{peak:,.0f} MiB", f"{self._awaited[rank]:.1f} s"]
                )
        if not cpu:
            return Markup()
        verdict = "No rank was seen to keep the others waiting."
        if self._slowest:
            seconds = self._awaited[first := self._slowest[0]]
            verdict = f"The others waited most for {self._name(first)}: about {seconds:.1f} s, by samples."
        plots = [
            charts.plot(title, "seconds", each, True)
            for title, each in (("CPUs", cpu), ("Memory (MiB)", memory))
        ]
        return join(
            [tag("p", verdict), charts.grid(plots), charts.legend(map(self._name, self._shown)), table(rows)]
        )

    def _logs(self) -> list[Markup]:
        record = self._record
        paths = {self._name(rank): record.log(record.status.attempt, rank) for rank in self._shown}
        logs = {name: _tail(path) for name, path in {"torchgang": record.notices, **paths}.items()}
        return [tag("details", tag("summary", name), tag("pre", log)) for name, log in logs.items() if log]


def _tail(path: Path) -> str:
    with contextlib.suppress(OSError), path.open("rb") as file:
        skipped = file.seek(max(0, os.fstat(file.fileno()).st_size - _LOG_BYTES))
        lead = f"... {skipped:,} earlier bytes are in {path}\n" * bool(skipped)
        return lead + _ESCAPES.sub("", file.read().decode(errors="replace"))
    return ""
