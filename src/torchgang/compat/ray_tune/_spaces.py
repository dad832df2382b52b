"""Ray Tune's search spaces, and the configs that come of them."""

import inspect
import itertools
import math
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchgang._spec.errors import UsageError

Path = tuple[Any, ...]


@dataclass(frozen=True)
class Domain:
    _draw: Callable[[random.Random, Any], Any]

    def sample(self) -> Any:
        return self._draw(generator(), None)


def generator() -> random.Random:
    """Ray drew from NumPy's global generator, so scripts seed that."""
    numpy = sys.modules.get("numpy")
    return random.Random(int(numpy.random.randint(1 << 31)) if numpy else None)


def _between(
    lower: float, upper: float, draw: Callable[[random.Random], float], q: float | None = None
) -> Domain:
    if not lower <= upper:
        raise UsageError(f"The bounds {lower!r} and {upper!r} are in the wrong order. Give the lower first.")
    if q is None:
        return Domain(lambda rng, _: draw(rng))
    return Domain(lambda rng, _: round(round(draw(rng) / q) * q, 12))


def _logarithmic(lower: float, upper: float) -> Callable[[random.Random], float]:
    if lower <= 0:
        raise UsageError(f"A logarithmic range starts at {lower!r}. Give a bound above 0.")
    return lambda rng: math.exp(rng.uniform(math.log(lower), math.log(upper)))


def uniform(lower: float, upper: float) -> Domain:
    return _between(lower, upper, lambda rng: rng.uniform(lower, upper))


def quniform(lower: float, upper: float, q: float) -> Domain:
    return _between(lower, upper, lambda rng: rng.uniform(lower, upper), float(q))


def loguniform(lower: float, upper: float, base: float = 10) -> Domain:
    return _between(lower, upper, _logarithmic(lower, upper))


def qloguniform(lower: float, upper: float, q: float, base: float = 10) -> Domain:
    return _between(lower, upper, _logarithmic(lower, upper), float(q))


def randint(lower: int, upper: int) -> Domain:
    """Without `upper`."""
    return _between(lower, upper - 1, lambda rng: rng.randrange(lower, upper))


def qrandint(lower: int, upper: int, q: int = 1) -> Domain:
    """With `upper`."""
    return _between(lower, upper, lambda rng: rng.randint(lower, upper), q)


def lograndint(lower: int, upper: int, base: float = 10) -> Domain:
    draw = _logarithmic(lower, upper)
    return _between(lower, upper - 1, lambda rng: max(lower, min(upper - 1, int(draw(rng)))))


def randn(mean: float = 0.0, sd: float = 1.0) -> Domain:
    return Domain(lambda rng, _: rng.gauss(mean, sd))


def qrandn(mean: float, sd: float, q: float) -> Domain:
    return _between(-math.inf, math.inf, lambda rng: rng.gauss(mean, sd), float(q))


def choice(categories: Sequence[Any]) -> Domain:
    if not (values := list(categories)):
        raise UsageError("choice() has nothing to choose from. Give a list of values.")
    return Domain(lambda rng, _: rng.choice(values))


def sample_from(func: Callable[..., Any]) -> Domain:
    """`func` may take `spec`, whose `config` has the trial's other values."""
    return Domain(lambda _, spec: func(spec) if inspect.signature(func).parameters else func())


def grid_search(values: Sequence[Any]) -> dict[str, list[Any]]:
    return {"grid_search": list(values)}


def _is_grid(value: object) -> bool:
    return isinstance(value, dict) and list(value) == ["grid_search"]


def _leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The parts that vary."""
    if isinstance(value, Domain) or _is_grid(value):
        yield path, value
    elif type(value) in (dict, list, tuple):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(inner, (*path, key))


class Variants:
    """Every point of the grid, `samples` times over, each time with new draws."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config, self._rng = dict(config), generator()
        self._grid = {path: leaf["grid_search"] for path, leaf in _leaves(self._config) if _is_grid(leaf)}
        self.size = math.prod(map(len, self._grid.values()))
        if not self.size:
            raise UsageError("A grid_search has no values, so there would be no trial. Give it a list.")
        self._points = itertools.cycle(itertools.product(*reversed(self._grid.values())))

    def next(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """A config, and by their flat names the values in it that vary."""
        chosen = dict(zip(reversed(self._grid), next(self._points), strict=True))
        resolver = _Resolver(self._config, chosen, self._rng)
        config = resolver.resolve(self._config, ())
        paths = (path for path, _ in _leaves(self._config))
        return config, {"/".join(map(str, path)): resolver.drawn[path] for path in paths}


class _Resolver:
    def __init__(self, config: dict[str, Any], chosen: dict[Path, Any], rng: random.Random) -> None:
        self.drawn: dict[Path, Any] = {}
        self._chosen, self._rng = chosen, rng
        self._drawing: set[Path] = set()
        self._spec = _SpecView(self, {"config": config}, None)

    def resolve(self, value: Any, path: Path) -> Any:
        if isinstance(value, Domain) or _is_grid(value):
            if path not in self.drawn:
                name = "/".join(map(str, path))
                if path in self._drawing:
                    raise UsageError(f"The config's {name} is sampled from itself. Break that circle.")
                if _is_grid(value) and path not in self._chosen:
                    raise UsageError(f"The config's {name} has a grid_search within a choice. Move it out.")
                self._drawing.add(path)
                found = self._chosen[path] if _is_grid(value) else value._draw(self._rng, self._spec)
                self.drawn[path] = self.resolve(found, (*path, "*"))
            return self.drawn[path]
        if type(value) is dict:
            return {key: self.resolve(inner, (*path, key)) for key, inner in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self.resolve(inner, (*path, index)) for index, inner in enumerate(value))
        return value


class _SpecView:
    """`spec.config.a` or `spec["config"]["a"]`, which is drawn when it is asked for."""

    def __init__(self, resolver: _Resolver, values: dict[str, Any], path: Path | None) -> None:
        self._resolver, self._values, self._path = resolver, values, path

    def __getitem__(self, name: str) -> Any:
        value, path = self._values[name], () if self._path is None else (*self._path, name)
        if type(value) is dict and not _is_grid(value):
            return _SpecView(self._resolver, value, path)
        return self._resolver.resolve(value, path)

    def __getattr__(self, name: str) -> Any:
        if name not in self._values:
            raise AttributeError(f"the config has no {name!r}")
        return self[name]
