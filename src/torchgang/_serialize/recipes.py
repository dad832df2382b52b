"""Definitions that travel as their compiled statement, and are made again by running it.

Results stay in job records, so the names and arguments of `build` and `finish` are frozen.
"""

import contextlib
import linecache
import os
import types
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Recipe:
    name: str
    code: types.CodeType
    text: str  # of the whole file or cell, which some decorators read
    uses: list[str]  # of the globals
    given: dict[str, Any]  # variables that only the statement itself sees
    attributes: dict[str, Any]  # which may have changed since it ran
    namespace: dict[str, Any]
    token: str = field(default_factory=lambda: os.urandom(8).hex())


# What has been sent or built here. One that comes home is itself, and not a second one.
_recipes: dict[int, Recipe] = {}
_made: dict[str, Any] = {}
_built: dict[int, Recipe] = {}


def remember(value: object, recipe: Recipe) -> Recipe:
    recipe = _recipes[id(value)] = replace(recipe, token=_recipes.get(id(value), recipe).token)
    _made[recipe.token] = value
    return recipe


def built_here() -> dict[int, Recipe]:
    return _built


def reduce(recipe: Recipe, namespace: object, begun: set[int]) -> tuple[Any, ...]:
    """`begun` has the ids of those that the pickler has met. Two may use each other."""
    used = {name: recipe.namespace[name] for name in recipe.uses if name in recipe.namespace}
    first = {name: value for name, value in used.items() if id(value) not in begun}
    args = recipe.token, recipe.name, recipe.code, recipe.text, recipe.uses, recipe.given, namespace, first
    return build, args, (namespace, used, recipe.attributes), None, None, finish


def build(
    token: str,
    name: str,
    code: types.CodeType,
    text: str,
    uses: list[str],
    given: dict[str, Any],
    namespace: dict[str, Any],
    variables: dict[str, Any],
) -> Any:
    if token not in _made:
        linecache.cache[code.co_filename] = (len(text), None, text.splitlines(True), code.co_filename)
        namespace.update(variables)
        exec(code, namespace, scope := dict(given))
        value = scope[name]
        _built[id(value)] = remember(value, Recipe(name, code, text, uses, given, {}, namespace, token))
    namespace[name] = _made[token]
    return _made[token]


def finish(value: object, state: tuple[dict[str, Any], dict[str, Any], dict[str, Any]]) -> None:
    namespace, variables, attributes = state
    namespace.update(variables)
    if (recipe := _built.get(id(value))) and recipe.namespace is namespace:
        recipe.attributes.update(attributes)
        for name, attribute in attributes.items():
            with contextlib.suppress(AttributeError):  # one that cannot be set cannot have changed
                setattr(value, name, attribute)
