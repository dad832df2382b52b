"""Columns that cannot be read. Each is an error only for the code that reads it."""

from collections.abc import Mapping
from typing import Any, NoReturn

from torchgang._spec.errors import UsageError


def refuse(name: object, problem: str, kind: type[UsageError] = UsageError) -> NoReturn:
    raise kind(f"The column {name!r} {problem}, or leave it out with shard(..., columns=[...]).") from None


def refuse_any(problems: Mapping[str, str]) -> None:
    for name, problem in problems.items():
        refuse(name, problem)


class UnreadableColumn(UsageError, AttributeError):
    """`hasattr` is no use of a column: frameworks ask it of everything in a batch."""


class Unreadable:
    """Keeps a column's place in a batch, so that `model(**batch)` does not go without it unnoticed."""

    def __init__(self, name: str, problem: str) -> None:
        self._name, self._problem = name, problem

    def __repr__(self) -> str:
        return f"<unreadable column {self._name!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Unreadable, (self._name, self._problem)

    def __getattr__(self, attribute: str) -> NoReturn:
        refuse(self._name, self._problem, UnreadableColumn)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        refuse(self._name, self._problem)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for given in [*args, *(kwargs or {}).values()]:
            for value in given if isinstance(given, list | tuple) else [given]:
                if isinstance(value, cls):
                    value._refuse()
        return NotImplemented

    __array__ = __bool__ = __float__ = __getitem__ = __int__ = __len__ = __neg__ = __invert__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse
    __hash__ = object.__hash__


class Guarded(dict[str, Any]):
    """A row or a batch, of which some columns are unreadable."""

    def __getitem__(self, name: str) -> Any:
        if isinstance(value := super().__getitem__(name), Unreadable):
            value._refuse()
        return value

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401 (this is get)
