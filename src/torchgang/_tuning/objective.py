"""A search's target: how a trial gets its parameters, and where its metric comes from."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torchgang._client import fingerprint, targets
from torchgang._client.feed import Piece
from torchgang._errors import UsageError
from torchgang._spec import JobOptions, refuse, suggest
from torchgang._tracking import parameters
from torchgang._tuning.space import Space
from torchgang._wire import measures
from torchgang._wire.measures import Measure
from torchgang._wire.messages import METRICS, STDERR, STDOUT

_PLACEHOLDER = re.compile(r"(?<!\$)\{([^\W\d][\w.-]*)(?::([^{}\"' ]*))?\}")
_NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan\b|inf(?:inity)?\b)"
_COLOURS = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
_LONGEST_LINE = 64 << 10


class Objective:
    def __init__(
        self,
        target: object,
        space: Space,
        fixed: Mapping[str, Any],
        args: Sequence[Any],
        options: JobOptions,
        remote: bool,
    ) -> None:
        if both := space.dimensions.keys() & fixed:
            raise UsageError(f"{both.pop()!r} is both in the space and in fixed=. Leave it out of one.")
        self._target, self._fixed, self._backend = target, fixed, options.backend
        self.params = parameters.of_call(fixed)
        self._command: targets.Target | None = None
        if callable(target):
            if args:
                raise UsageError("args= is for a script. A function's other arguments go in fixed={...}.")
            self.program = replace(targets.function_program(target, options.backend), scored=True)
            targets.name_arguments(target, self.program.name, (), {**fixed, **space.example()})
            self.fingerprint = fingerprint.of_call(self.program, {self.program.name: target, **fixed})
            return
        if isinstance(args, str):
            refuse("args", args, "give a list of words, such as ['--lr', '{lr}']")
        self._command = (
            target
            if isinstance(target, targets.Target)
            else targets.resolve(target, args, {}, options, remote)
        )
        self.program = self._command.program
        self._check_placeholders(space)
        self.fingerprint = fingerprint.of_command(self.program, self._filled(fixed))

    def target(self, params: Mapping[str, Any]) -> targets.Target:
        if self._command:
            args = self._filled({**self._fixed, **params})
            return targets.Target(self.program, args, fingerprint=fingerprint.of_command(self.program, args))
        assert callable(self._target)
        made = targets.function(self._target, (), {**self._fixed, **params}, self._backend)
        return replace(made, program=self.program)

    def _filled(self, values: Mapping[str, Any]) -> tuple[str, ...]:
        """Other braces, as in JSON, stay as they are."""

        def fill(found: re.Match[str]) -> str:
            name, form = found.groups()
            try:
                return (
                    found[0]
                    if name not in values
                    else format(values[name], form)
                    if form
                    else str(values[name])
                )
            except (ValueError, TypeError) as error:
                raise UsageError(f"{found[0]} cannot show {values[name]!r}: {error}.") from None

        assert self._command is not None
        return tuple(_PLACEHOLDER.sub(fill, arg) for arg in self._command.args)

    def _check_placeholders(self, space: Space) -> None:
        assert self._command is not None
        named = [found[1] for arg in self._command.args for found in _PLACEHOLDER.finditer(arg)]
        for name in space.dimensions:
            if name not in named:
                others = [other for other in named if other not in space.dimensions]
                hint = suggest(name, others) if others else ""
                raise UsageError(
                    f"No argument of the script has {{{name}}}, so all trials would be the same. "
                    f"Add one such as --{name}={{{name}}}. {hint if hint.startswith('Did') else ''}".rstrip()
                )
        self._filled({**self._fixed, **space.example()})


def printed_metric(metric: str | None, pattern: str | None) -> re.Pattern[str] | None:
    """`val_loss=1` and `val/loss=1` are not `loss`."""
    if pattern is None:
        name = rf"(?<![\w/.-]){re.escape(metric or '')}['\"]?"
        return (
            re.compile(rf"{name}\s*[=:]\s*['\"]?(?:[\w.]+\()?({_NUMBER})", re.IGNORECASE) if metric else None
        )
    try:
        compiled = re.compile(pattern)
    except (re.error, TypeError) as error:
        refuse("pattern", pattern, f"that is no regular expression ({error})")
    if compiled.groups != 1:
        refuse("pattern", pattern, r"give it one group, around the number, as in 'accuracy ([\d.]+)'")
    return compiled


class Reader:
    """Finds a trial's measures in its output. What it reports itself beats what it prints."""

    def __init__(self, metric: str, printed: re.Pattern[str] | None) -> None:
        self._metric, self._printed = metric, printed
        self._unfinished: dict[str, bytes] = {}
        self._steps = itertools.count()
        self._attempt = 0

    def read(self, pieces: Sequence[Piece]) -> Iterator[Measure]:
        for piece in pieces:
            if piece.stream == METRICS:
                for measure in measures.parse(piece.data):
                    self._printed = None if self._metric in measure.values else self._printed
                    yield measure
            elif self._printed and piece.rank == 0 and piece.stream in (STDOUT, STDERR):
                if piece.attempt != self._attempt:
                    self._attempt, self._unfinished, self._steps = piece.attempt, {}, itertools.count()
                *lines, rest = re.split(rb"[\r\n]", self._unfinished.get(piece.stream, b"") + piece.data)
                self._unfinished[piece.stream] = rest[-_LONGEST_LINE:]
                yield from self._search(lines)

    def finish(self) -> Iterator[Measure]:
        return self._search(list(self._unfinished.values()))

    def _search(self, lines: Sequence[bytes]) -> Iterator[Measure]:
        for line in lines if self._printed else ():
            assert self._printed is not None
            for text in self._printed.findall(_COLOURS.sub("", line.decode(errors="replace")))[-1:]:
                with contextlib.suppress(ValueError):
                    value = float(text)
                    yield Measure(next(self._steps), {self._metric: value}, attempt=self._attempt)
