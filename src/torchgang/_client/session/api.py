"""`Session`: workers that stay, with their variables, from call to call."""

from __future__ import annotations

import contextlib
import importlib.util
import keyword
import operator
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, ParamSpec, TypeVar

from torchgang._client.code import ownpath
from torchgang._client.display.status_line import notebook_display
from torchgang._client.job import Job
from torchgang._client.request import JobRequest
from torchgang._client.session.calls import SessionCalls
from torchgang._client.session.lending import Loan
from torchgang._client.targets import resolve
from torchgang._protocol.session import RankCall
from torchgang._spec.errors import UsageError, say
from torchgang._spec.options import JobOptions
from torchgang._worker.session import cells, server
from torchgang.engines import Engine

P = ParamSpec("P")
R = TypeVar("R")
Chosen = int | Iterable[int] | None

_sessions: list[weakref.ref[Session]] = []


def newest() -> Session | None:
    """Of those that have not been closed or found to have ended."""
    _sessions[:] = [each for each in _sessions if (session := each()) is not None and not session._calls.end]
    return _sessions[-1]() if _sessions else None


def target_for(engine: Engine, options: JobOptions) -> resolve.Target:
    if options.detach:
        raise UsageError("A session needs its caller, so it does not go with detach=True. Leave that out.")
    if not engine.capabilities.live_logs:
        raise UsageError(
            f"{engine!r} has no live link to its workers, so it cannot hold a session. Use gang.run instead."
        )
    if options.backend == "rpc":
        raise UsageError("backend='rpc' is for apps. Give a session 'gloo', 'nccl', 'auto' or none.")
    # The worker joins the group itself, once it can see which sockets that opens.
    target = resolve.function(server.session, (options.backend, bool(notebook_display())), {}, seeds=True)
    return replace(target, has_bytecode=True, params={})


class Session:
    """Workers that keep their variables and their process group from call to call. See `Gang.session`.

    A call that fails raises `CallFailed`, and an interrupt ends only the call. The session lives on.
    """

    __module__ = "torchgang"
    __iter__ = None

    def __init__(self, request: JobRequest) -> None:
        self._lock = threading.Lock()
        self._in_functions: set[str] = set()
        self._calls = SessionCalls(request)
        self._job: Job[None] = Job(self._calls.job, request.options.checkpoint_dir)
        weakref.finalize(self, self._calls.job.stop).atexit = False  # the launcher sees to that

    def __repr__(self) -> str:
        state = self._calls.end or ("has ended" if self._calls.job.ended else "is open")
        return (
            f"<Session of {len(self)} on {self._calls.job.record.facts['engine']}: job {self.job.id} {state}>"
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError("a session belongs to its caller")

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        """The number of ranks."""
        return len(self._calls.ranks) or self._calls.job.record.workers()

    @property
    def job(self) -> Job[None]:
        """The job that the session is, for its id, logs, metrics, stacks and checkpoints."""
        return self._job

    def exec(self, code: str, /, *, ranks: Chosen = None) -> None:
        """Run statements on all ranks, or on these."""
        self._run_code(code, "exec", ranks)

    def eval(self, expression: str, /, *, ranks: Chosen = None) -> list[Any]:
        """The expression's value on each rank, or on each of these."""
        return self._run_code(expression, "eval", ranks)

    def run(self, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the function on every rank, and return rank 0's value. All arguments are the function's."""
        result: R = self._run_function(None, function, args, kwargs, only_first=True)[0]
        return result

    def run_on(
        self, ranks: Chosen, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        """Call the function on these ranks, or with None on all, and return each one's value."""
        return self._run_function(ranks, function, args, kwargs, only_first=False)

    def __getitem__(self, name: str) -> Any:
        """Rank 0's variable."""
        return self._get([name])[name]

    def __setitem__(self, name: str, value: object) -> None:
        """Give every rank a copy."""
        self._set({_checked_name(name): value})

    def __delitem__(self, name: str) -> None:
        with self._turn(None) as ranks:
            self._calls.call(self._require(name, ranks), RankCall(0, "exec", f"del {name}", returning=[]))

    def __contains__(self, name: object) -> bool:
        """Whether rank 0 has the variable."""
        with self._turn(None):
            return name in self._calls.ranks[0].marks

    def reload(self, *modules: types.ModuleType | str) -> None:
        """Have the ranks load these modules of yours again, as their files are now.

        Names that were imported from them, and the instances of their classes, follow.
        """
        if not modules:
            raise UsageError("reload() needs the modules to load again, as in reload('model').")
        sources = list(map(_source_of, modules))
        with self._turn(None) as ranks:
            for source in sources:
                self._calls.call(ranks, RankCall(0, "reload", source, returning=[]))

    def close(self) -> None:
        """End the workers, and wait until they are gone and their files have come back."""
        self._calls.job.status()  # refuses in a forked process
        self._calls.close(gently=not self._lock.locked())

    def _start(self) -> Session:
        try:
            self._calls.prepare()
        except BaseException:
            self._calls.close(gently=False)
            raise
        _sessions.append(weakref.ref(self))
        return self

    @contextlib.contextmanager
    def _turn(self, chosen: Chosen) -> Iterator[list[int]]:
        with self._lock:
            self._calls.prepare()
            yield _checked_ranks(chosen, len(self))

    def _get(self, names: list[str]) -> dict[str, Any]:
        """In one pickle, so that they share what they did: an optimizer its model's weights."""
        with self._turn([0]) as ranks:
            for name in names:
                self._require(name, ranks)
            (found,) = self._calls.call(ranks, RankCall(0, "eval", ", ".join(names)))
        return dict(zip(names, found if len(names) > 1 else [found], strict=True))

    def _set(self, variables: dict[str, object]) -> None:
        with self._turn(None) as ranks:
            self._call(ranks, RankCall(0, "assign", returning=[]), self._loan(ranks), variables, variables)

    def _run_code(self, source: str, action: str, chosen: Chosen) -> list[Any]:
        if not isinstance(source, str):
            raise UsageError(f"{action}() takes code as a text, not a {type(source).__name__}. See run().")
        cell = cells.prepare(source, action)
        with self._turn(chosen) as ranks:
            (loan := self._loan(ranks)).add_cell(cell)
            loan.add_changed()
            call = RankCall(0, action, source, returning=None if action == "eval" else [])
            return self._call(ranks, call, loan, None, {"The code": None} if loan.wanted else {})

    def _run_function(
        self, chosen: Chosen, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], only_first: bool
    ) -> list[Any]:
        if not callable(function):
            raise UsageError(
                f"The function is a {type(function).__name__}. Write run(train, x), not run(train(x)). "
                "For code as a text, use exec()."
            )
        names = resolve.name_arguments(
            function, resolve.name_of(function), args, kwargs, advice="run_on chooses ranks"
        )
        with self._turn(chosen) as ranks:
            call = RankCall(0, "run", returning=[0] if only_first else None)
            (loan := self._loan(ranks)).add_changed()
            return self._call(ranks, call, loan, (function, args, kwargs), names)

    def _loan(self, ranks: list[int]) -> Loan:
        return Loan([self._calls.ranks[rank].marks for rank in ranks], self._in_functions)

    def _call(
        self, ranks: list[int], call: RankCall, loan: Loan, value: object, names: dict[str, object]
    ) -> list[Any]:
        """Without `names`, nothing is pickled."""
        with contextlib.ExitStack() as files:
            target = next(iter(names.values())) if call.action == "run" else None
            payload = files.enter_context(loan.write(value, target, names)) if names else None
            for name in loan.replaced:
                say(f"`{name}` has changed here, and takes the place of the ranks' copy")
            return self._calls.call(ranks, replace(call, marks=loan.marks, imports=loan.imports), payload)

    def _require(self, name: str, ranks: list[int]) -> list[int]:
        """Those of the ranks that have the variable."""
        _checked_name(name)
        if not (having := [rank for rank in ranks if name in self._calls.ranks[rank].marks]):
            raise KeyError(f"{'Rank 0 has no' if len(ranks) == 1 else 'No rank has a'} variable `{name}`.")
        return having


def _checked_name(name: object) -> str:
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(f"{name!r} is no variable's name. For an expression or one rank, use eval().")
    return name


def _checked_ranks(chosen: Any, size: int) -> list[int]:
    if chosen is None:
        return list(range(size))
    with contextlib.suppress(TypeError):
        given = list(chosen) if isinstance(chosen, Iterable) else [chosen]
        ranks = [operator.index(rank) for rank in given if not isinstance(rank, bool)]
        if 0 < len(set(ranks)) == len(given) and all(0 <= rank < size for rank in ranks):
            return ranks
    raise UsageError(f"ranks={chosen!r}: give numbers from 0 to {size - 1}, each once.")


def _source_of(module: object) -> tuple[str, str, str]:
    """Its name, its file and that file's bytes."""
    name, path = module.__name__ if isinstance(module, types.ModuleType) else module, None
    with contextlib.suppress(ImportError, ValueError, AttributeError):
        importlib.invalidate_caches()
        path = getattr(importlib.util.find_spec(str(name)), "origin", None)
    if not path or not path.endswith(".py") or not ownpath.is_own(path) or not Path(path).is_file():
        raise UsageError(f"reload({name!r}): that is no Python module of your own on this path.")
    return str(name), path, Path(path).read_bytes().decode("latin-1")
