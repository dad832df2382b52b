"""Which of the caller's variables go with a call.

A name that a rank has bound is the rank's own. Any other is the caller's: it goes when a call first needs
it, and again when it has changed in the caller. A variable's mark tells one of its states from another.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import sys
import types
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import IO, Any

from torchgang._client.capture.setup import Gatherer
from torchgang._client.capture.user_code import UserCode, home_of
from torchgang._client.code import ownpath
from torchgang._client.targets import payload
from torchgang._protocol.session import OWN
from torchgang._serialize import values
from torchgang._spec.errors import UsageError, logged
from torchgang._worker.session.cells import Cell

_SCALARS = (int, float, complex, bool, str, bytes, type(None))
_DEFINITIONS = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_SMALL = 100_000  # bytes of data that a call reads even if it does not name it
_LARGE = " large"  # ends the mark of other data
_serials = itertools.count()
_bound: dict[str, tuple[Callable[[], object], int]] = {}  # what each name was last seen to be bound to


class Loan:
    """For one call. `held` has the marks of each rank that is called.

    `in_functions` is the session's, and gets the globals of the functions that go to the ranks.
    """

    def __init__(self, held: Sequence[Mapping[str, str]], in_functions: set[str]) -> None:
        self.in_functions = in_functions
        self.main = vars(sys.modules["__main__"])
        self.marks: dict[str, str] = {}
        self.replaced: list[str] = []  # data that the ranks may have worked on
        self.imports: list[str] = []
        self.wanted: dict[str, object] = {}  # beside what functions bring themselves
        self._held, self._decided = held, dict[str, bool]()

    def add_changed(self) -> None:
        """Functions on the ranks may use what was lent earlier, though the call does not name it."""
        lent = {name for marks in self._held for name, mark in marks.items() if mark != OWN}
        for name in lent & self.main.keys():
            value = self.main[name]
            if (_is_fixed(value) or name in self.in_functions) and (
                self._has_changed(name, value)
                or any(self._has_changed(_key(*each[:2]), each[2]) for each in self.attributes_of(name))
            ):
                self._want(name)

    def attributes_of(self, name: str) -> list[tuple[str, tuple[str, ...], object]]:
        """The plain data of a class, as in `Config.lr`. A rank that has the class does not load it again."""
        value = self.main.get(name)
        is_lent = all(marks.get(name) != OWN for marks in self._held)
        members = vars(value) if is_lent and isinstance(value, type) and payload.is_in_main(value) else {}
        return [
            ("__main__", (name, key), member)
            for key, member in members.items()
            if key[0] != "_" and type(member) in (*_SCALARS, list, tuple, dict, set)
        ]

    def add_cell(self, cell: Cell) -> None:
        codes = tuple(code for code in (cell.statements, cell.expression) if code)
        self.in_functions.update(_free_names(tuple(_nested(codes))))
        hidden = getattr(_shell(), "user_ns_hidden", {})
        for name in _free_names(codes) & self.main.keys():
            if not name.startswith("__") and hidden.get(name, self) is not self.main[name]:
                self._want(name)
                if name in self.marks and isinstance(self.main[name], types.ModuleType):
                    words = {word for code in (*codes, *_nested(codes)) for word in code.co_names}
                    self.imports += _submodules(home_of(self.main[name]), words)

    def lends(self, name: str, value: object) -> bool:
        if name not in self._decided:
            if theirs := self._theirs(name):
                mark = self.marks[name] = _mark(name, value)
                if theirs - {None, mark} and not _is_fixed(value) and name.isidentifier():
                    self.replaced.append(name)
            # The user's definitions always go, because what they use may have changed.
            self._decided[name] = bool(theirs) and (theirs != {mark} or _is_users_definition(value))
        return self._decided[name]

    def write(self, call: object, target: object, names: dict[str, object]) -> IO[bytes]:
        pickler, gatherer = functools.partial(_LoanPickler, self), functools.partial(_LoanGatherer, self)
        written = payload.write(call, target, names, pickler=pickler, gatherer=gatherer, in_session=True)
        if written["tables"] or written["frames"]:
            written["payload"].close()
            raise UsageError(
                "A shard of data that the caller holds cannot go to a running session. Send the table itself "
                "and call tg.shard on the ranks, or shard a path or URL that they can read."
            )
        return written["payload"]

    def _has_changed(self, name: str, value: object) -> bool:
        """Large data is not read, so it counts only if its name is bound anew."""
        theirs = self._theirs(name)
        if large := {mark.partition(" ")[0] for mark in theirs if mark and mark.endswith(_LARGE)}:
            return large != {_identity(name, value)}
        return bool(theirs - {None, _mark(name, value)}) or (None in theirs and not name.isidentifier())

    def _want(self, name: str) -> None:
        if self.lends(name, self.main[name]):
            self.wanted[name] = self.main[name]

    def _theirs(self, name: str) -> set[str | None]:
        return {marks.get(name) for marks in self._held} - {OWN}


class _LoanGatherer(Gatherer):
    """Settings and plug-ins went when the session started."""

    def __init__(self, loan: Loan, code: UserCode, seeds: bool, all_classes: bool) -> None:
        super().__init__(code, seeds, all_classes)
        self._loan, self._opened = loan, set[str]()

    def plugins(self) -> list[str]:
        return []

    def begin(self) -> list[object]:
        self.setup.main.update(self._loan.wanted)
        self.names.update(self._loan.wanted)
        return list(self._loan.wanted.values())

    def more(self, met: Iterable[object], modules: Iterable[str]) -> list[object]:
        setup, lends = self.setup, self._loan.lends
        new = super().more(met, modules)
        for name in setup.main.keys() - self._opened:
            self._opened.add(name)
            for module, path, value in self._loan.attributes_of(name):
                if lends(_key(module, path), value) and values.can_pickle(value, self.recipes):
                    setup.variables.append((module, path, value))
                    new.append(value)
        setup.variables = [each for each in setup.variables if lends(_key(*each[:2]), each[2])]
        setup.main = {name: value for name, value in setup.main.items() if lends(name, value)}
        going = {*map(id, setup.main.values()), *(id(value) for *_, value in setup.variables)}
        return [value for value in new if id(value) in going]


class _LoanPickler(payload.CallPickler):
    def __init__(self, loan: Loan, write: values.Write) -> None:
        super().__init__(write)
        self._loan = loan

    def reducer_override(self, value: Any) -> Any:
        main, lends = self._loan.main, self._loan.lends
        if (recipe := self.by_source.get(id(value))) and recipe.namespace is main:
            self._loan.in_functions.update(recipe.uses)
            uses = [name for name in recipe.uses if name in main and lends(name, main[name])]
            self.by_source[id(value)] = replace(recipe, uses=uses)
        reduced = super().reducer_override(value)
        is_function = isinstance(value, types.FunctionType) and value.__globals__ is main
        if is_function and not recipe and reduced is not NotImplemented:
            state = reduced[2][1]
            self._loan.in_functions.update(state["__globals__"])
            state["__globals__"] = {name: it for name, it in state["__globals__"].items() if lends(name, it)}
            self._names.update(state["__globals__"])
        return reduced


class _DigestPickler(values.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType) and value.__module__ == "__main__":
            return int, (id(value),)  # its globals have marks of their own
        return super().reducer_override(value)


def _is_fixed(value: object) -> bool:
    """Whether it changes only when its name is bound again."""
    return type(value) in _SCALARS or isinstance(value, _DEFINITIONS) or _is_wrapper(value)


def _is_wrapper(value: object) -> bool:
    return callable(value) and "__wrapped__" in getattr(value, "__dict__", ())


def _is_users_definition(value: object) -> bool:
    if type(value) in _SCALARS or not _is_fixed(value):
        return False
    return _is_wrapper(value) or (home := home_of(value)) == "__main__" or home in ownpath.own_module_names()


def _key(module: str, path: tuple[object, ...]) -> str:
    return f"{module}:{path}"


def _mark(name: str, value: object) -> str:
    if type(value) in (str, bytes):
        return f"{type(value).__name__} {hash(value)}"  # which is worked out only once
    if type(value) in _SCALARS:
        return hex(value) if type(value) is int else repr(value)
    return _identity(name, value) if _is_fixed(value) else f"{_identity(name, value)} {_digest(value)}"


def _identity(name: str, value: object) -> str:
    if name not in _bound or _bound[name][0]() is not value:
        with contextlib.suppress(TypeError):
            _bound[name] = weakref.ref(value), next(_serials)
    is_known = name in _bound and _bound[name][0]() is value
    return f"#{_bound[name][1]}" if is_known else f"@{id(value)}"


def _digest(value: object) -> str:
    total = size = 0

    def add(data: memoryview) -> None:
        nonlocal total, size
        total, size = zlib.crc32(data, total), size + data.nbytes

    with logged("read a variable to see whether it has changed"):
        _DigestPickler(add).write_value(value, {})
        return f"{total:x}{_LARGE if size > _SMALL else ''}"
    return "unknown"


@functools.lru_cache(256)
def _free_names(codes: tuple[types.CodeType, ...]) -> frozenset[str]:
    """The globals that the code reads, less those that it has bound by then."""
    read, bound = set(), set()
    for step in itertools.chain.from_iterable(map(dis.get_instructions, codes)):
        if step.opname in ("STORE_NAME", "STORE_GLOBAL"):
            bound.add(step.argval)
        elif step.opname in ("LOAD_NAME", "LOAD_GLOBAL") and step.argval not in bound:
            read.add(step.argval)
    inner = itertools.chain.from_iterable(map(dis.get_instructions, _nested(codes)))
    later = {step.argval for step in inner if step.opname in ("LOAD_NAME", "LOAD_GLOBAL")}
    return frozenset(read | (later - bound))


def _nested(codes: Iterable[types.CodeType]) -> list[types.CodeType]:
    inner = [each for code in codes for each in code.co_consts if isinstance(each, types.CodeType)]
    return inner and [*inner, *_nested(inner)]


def _submodules(package: str, words: set[str]) -> Iterator[str]:
    for name in (f"{package}.{word}" for word in words):
        if name in sys.modules:
            yield from (name, *_submodules(name, words))


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
