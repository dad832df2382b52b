"""`%gang` and `%%gang`, for IPython and Jupyter."""

from __future__ import annotations

import contextlib
import re
import shlex
import sys
from collections.abc import Iterator
from typing import Any

from torchgang._client import config
from torchgang._client.gang import Gang
from torchgang._client.session import api
from torchgang._command import engine, options
from torchgang._command.flags import Command, Flag, matching, one_of, whole_number
from torchgang._command.run_flags import OPTION_FLAGS, named
from torchgang._spec.checks import suggest
from torchgang._spec.errors import UsageError, say
from torchgang._worker.session.cells import BOUND

_COMMANDS = ("start", "stop", "push", "pull", "reload")
_RANKS = matching(r"\d+(-\d+)?(,\d+(-\d+)?)*", "ranks such as 0, 0,2 or 1-3")
_BACKEND = one_of("auto", "gloo", "nccl", "none")
_CELL = Command("%%gang", "Run the cell on the ranks.", [Flag("ranks", _RANKS, None, "such as 0,2-3")], False)
START = Command(
    "%gang start",
    "Start a session. `%gang start NAME` starts it with the Gang in that variable.",
    [
        Flag("workers", whole_number, None, "the number of ranks", "-n", option="workers"),
        Flag("workers-per-node", whole_number, None, "ranks on each node", option="workers_per_node"),
        Flag("backend", _BACKEND, None, "of the process group: auto (the default), gloo, nccl or none"),
        Flag("max-restarts", whole_number, None, "how often the ranks start again", option="max_restarts"),
        *named("on", "option", "profile", "env"),
        *(flag for flag in OPTION_FLAGS if flag.name != "detach"),
    ],
    takes_script=False,
)


class GangMagics:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._started: api.Session | None = None  # which no variable may hold

    def line(self, line: str) -> api.Session | None:
        """Work with a session of torchgang. Alone, it gives the session: `ranks = %gang`.

        %gang start [--workers N] [--on ENGINE] ...    See `%gang start --help`.
        %gang start NAME      With the Gang in that variable.
        %gang push NAME ...   Give every rank these variables.
        %gang pull NAME ...   Get these variables from rank 0.
        %gang reload MODULE ...
        %gang stop
        """
        with _as_ipython_errors():
            command, *words = _split(line) or [""]
            if not command:
                return self._session()
            if command not in _COMMANDS:
                raise UsageError(f"%gang {command}: there is no such command. {suggest(command, _COMMANDS)}")
            if command != "start" and bool(words) == (command == "stop"):
                raise UsageError(f"%gang {command} takes {'nothing more' if words else 'one or more names'}.")
            getattr(self, f"_{command}")(*words)
        return None

    def cell(self, line: str, cell: str) -> None:
        """Run the cell on every rank of the session, or with `--ranks 0,2-3` on some."""
        with _as_ipython_errors():
            chosen, session, ranks = _CELL.parse(_split(line), {}).ranks, self._session(), None
            if chosen:
                spans = [[int(end) for end in part.split("-")] for part in chosen.split(",")]
                if any(not span[0] <= span[-1] < len(session) for span in spans):
                    raise UsageError(f"--ranks {chosen}: give numbers from 0 to {len(session) - 1}.")
                ranks = sorted({rank for span in spans for rank in range(span[0], span[-1] + 1)})
            try:
                session._run_code(cell, "cell", ranks)
            except SyntaxError as error:
                if re.match(r"\s*[%!]", error.text or ""):
                    raise UsageError(
                        f"Line {error.lineno}: the ranks run plain Python, with no magics or shell escapes."
                    ) from None
                raise error.with_traceback(None) from None

    def _session(self) -> api.Session:
        if (session := api.newest()) is None:
            raise UsageError("No session is open. Start one with `%gang start --workers 2`.")
        return session

    def _start(self, *words: str) -> None:
        gang = self._variable(words[0]) if len(words) == 1 and words[0].isidentifier() else _gang_of(words)
        if not isinstance(gang, Gang):
            raise UsageError(f"`{words[0]}` is a {type(gang).__name__}, and no torchgang.Gang.")
        if self._started is not None and not self._started._calls.end:
            say("the session that was open ends, and with it its variables")
            self._started.close()
        self._started = session = gang.session()
        say(
            f"{len(session)} {'rank is' if len(session) == 1 else 'ranks are'} ready, as job {session.job.id}"
        )

    def _stop(self) -> None:
        if (session := api.newest()) is not None:
            session.close()

    def _push(self, *names: str) -> None:
        self._session()._set({name: self._variable(name) for name in names})

    def _pull(self, *names: str) -> None:
        if missing := [name for name in names if name not in self._session()]:
            raise UsageError(f"Rank 0 has no variable `{missing[0]}`.")
        pulled = self._session()._get(list(names))
        # Or the next call would take the copy for a change, and put it in the place of the original.
        self._session().exec(f"{BOUND}(*{names!r})")
        self._shell.user_ns.update(pulled)

    def _reload(self, *modules: str) -> None:
        self._session().reload(*modules)

    def _variable(self, name: str) -> object:
        if name not in self._shell.user_ns:
            raise UsageError(f"The notebook has no variable `{name}`.")
        return self._shell.user_ns[name]


def register(shell: Any) -> None:
    magics = GangMagics(shell)
    shell.register_magic_function(magics.line, "line", "gang")
    shell.register_magic_function(magics.cell, "cell", "gang")


def _split(line: str) -> list[str]:
    try:
        return shlex.split(re.sub(r"(^|\s)#\s.*", "", line))
    except ValueError as error:
        raise UsageError(f"{line}: {error}.") from None


def _gang_of(words: tuple[str, ...]) -> Gang:
    flags = START.parse(words, {})
    settings = config.load(flags.profile)
    backend = flags.backend or settings.options.get("backend", "auto")
    given = {
        **flags.options,
        "env": options.variables(flags),
        "backend": None if backend == "none" else backend,
    }
    on = engine.build(flags.on or settings.on or "local", flags.option, settings)
    return Gang(on=on, profile=flags.profile, **given)


@contextlib.contextmanager
def _as_ipython_errors() -> Iterator[None]:
    """IPython shows its own `UsageError` on one line, and `--help` must not end the kernel."""
    try:
        with contextlib.suppress(SystemExit):
            yield
    except UsageError as error:
        raise sys.modules["IPython.core.error"].UsageError(str(error)) from None
