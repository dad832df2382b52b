"""`torchgang tune`."""

from __future__ import annotations

import argparse
import ast
import contextlib
import json
import math
import re
import signal
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torchgang._command import engine as engines
from torchgang._command import run
from torchgang._command.options import configure, count_nodes, job_options
from torchgang._spec.errors import UsageError
from torchgang._spec.options import STOP_SIGNALS
from torchgang._tuning import search, space

_RANGES: dict[str, Any] = {
    "uniform": space.uniform,
    "loguniform": space.loguniform,
    "randint": space.randint,
    "range": range,
}
_FORMS = "NAME=a,b,c, NAME=uniform(0,1), NAME=loguniform(1e-4,1e-1) or NAME=randint(1,9)"


class _Signalled(KeyboardInterrupt):
    pass


def main(flags: argparse.Namespace) -> int:
    """Prints the best trial as a line of JSON."""
    settings = configure(flags)
    engine = engines.build(flags.on or "local", flags.option, settings)
    count_nodes(flags, engine)
    flags.shutdown_timeout = 30 if flags.shutdown_timeout is None else flags.shutdown_timeout
    options = job_options(flags, settings, run.workers_per_node(flags, engine))
    if "timeout" in flags.given:  # it is the search's
        options = replace(options, timeout=settings.options.get("timeout"))
    if flags.trial_timeout is not None:
        options = replace(options, timeout=flags.trial_timeout)
    if (flags.minimize is None) == (flags.maximize is None):
        raise UsageError(
            "Give either --minimize or --maximize, with the name of a metric that the script prints."
        )
    if flags.trials is None and flags.timeout is None and flags.sampler.lower() != "grid":
        raise UsageError("The search would never end. Give --trials, --timeout, or --sampler grid.")
    names = ("minimize", "maximize", "trials", "timeout", "parallel", "sampler", "pruner", "seed", "pattern")
    given = {name: getattr(flags, name) for name in (*names, "storage", "name", "show")}
    local_rank = flags.pass_local_rank and f"--{flags.pass_local_rank}"
    request = search.Request(
        run.target_of(flags, engine.remote), parse_space(flags.param), local_rank_flag=local_rank, **given
    )
    try:
        with _signals_interrupt():
            best = search.run(engine, options, None, request).best_trial
    except _Signalled as stop:
        return 128 + int(stop.args[0])
    value = best.value if math.isfinite(best.value or 0) else str(best.value)
    facts = {"trial": best.number, "value": value, "params": best.params, "job": best.job_id}
    print(json.dumps(facts))
    return 0


def parse_space(entries: list[str]) -> dict[str, Any]:
    if not entries:
        raise UsageError(f"There is nothing to search. Give --param {_FORMS}.")
    found: dict[str, Any] = {}
    for entry in entries:
        name, _, text = map(str.strip, entry.partition("="))
        if not name or not text or name in found:
            raise UsageError(f"--param {entry!r}: give each parameter once, as {_FORMS}.")
        found[name] = _values(entry, text)
    return found


def _values(entry: str, text: str) -> Any:
    if call := re.fullmatch(r"(?:tg\.)?(\w+)\s*\((.*)\)", text, re.DOTALL):
        if call[1].lower() == "choice":
            return _values(entry, call[2].strip())
        try:
            parsed: Any = ast.parse(text, mode="eval").body
            named = {each.arg: ast.literal_eval(each.value) for each in parsed.keywords}
            return _RANGES[call[1].lower()](*map(ast.literal_eval, parsed.args), **named)
        except UsageError as error:
            raise UsageError(f"--param {entry!r}: {error}") from None
        except (SyntaxError, ValueError, TypeError, KeyError, AttributeError):
            raise UsageError(f"--param {entry!r}: write {_FORMS}.") from None
    if text.startswith("[") and text.endswith("]"):
        with contextlib.suppress(SyntaxError, ValueError):
            return _literals(text)
        text = text[1:-1]
    words = [word.strip() for word in text.split(",")]
    if not all(words) or "(" in text:
        raise UsageError(f"--param {entry!r}: write {_FORMS}. Quote texts with commas: NAME=['a,b','c'].")
    return space.Typed(list(map(_plain, words)), words)


def _literals(text: str) -> space.Typed:
    """Python's notation for a list, or for several with commas between them."""
    nodes = getattr(ast.parse(text, mode="eval").body, "elts", None)
    if not nodes:
        raise ValueError(text)
    values = list(map(ast.literal_eval, nodes))
    texts = [
        value if isinstance(value, str) else ast.get_source_segment(text, node) or ""
        for value, node in zip(values, nodes, strict=True)
    ]
    return space.Typed(values, texts)


def _plain(word: str) -> object:
    """A number only if the script would get the same number, and a whole one the same text."""
    if re.fullmatch(r"-?(0|[1-9]\d*)", word):
        return int(word)
    return float(word) if re.fullmatch(r"-?(\d+\.\d*|\.\d+|\d+(\.\d*)?e[-+]?\d+)", word) else word


@contextlib.contextmanager
def _signals_interrupt() -> Iterator[None]:
    def interrupt(number: int, frame: object) -> None:
        raise _Signalled(number)

    numbers = [signal.Signals[name] for name in STOP_SIGNALS.split(",")]
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
    previous = {number: signal.signal(number, interrupt) for number in heeded}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
