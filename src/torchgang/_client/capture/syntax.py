"""Reading Python source: its statements, and what they bind, call and change. Nothing here runs it."""

import ast
import contextlib
import dis
import functools
import importlib.util
import re
import types
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_BLOCKS = ("body", "handlers", "orelse", "finalbody", "cases")
CHANGING = re.compile(r"update\w*|merge\w*|append|extend|insert|add|setdefault|pop|remove|clear|register\w*")


@dataclass(frozen=True, eq=False)
class SourceText:
    """A file, or a notebook's cell."""

    name: str
    text: str

    @functools.cached_property
    def tree(self) -> ast.Module:
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the user has seen them
            return ast.parse(self.text)
        return ast.Module([], [])

    @functools.cached_property
    def words(self) -> frozenset[str]:
        return words_in(self.tree)

    @functools.cached_property
    def top_level(self) -> list[ast.stmt]:
        return list(flattened(self.tree.body))

    @functools.cached_property
    def bindings(self) -> dict[str, list[ast.stmt]]:
        return bindings_in(self.tree.body)

    @functools.cached_property
    def defined(self) -> set[str]:
        """The names that more than imports bind. Any other is imported, if only by `*` or in a function."""
        return {
            name
            for name, statements in self.bindings.items()
            if not all(isinstance(node, ast.Import | ast.ImportFrom) for node in flattened(statements))
        }

    def class_body(self, name: str) -> list[ast.stmt]:
        statements = flattened(self.bindings.get(name, ()))
        return [part for node in statements if isinstance(node, ast.ClassDef) for part in node.body]


@dataclass(frozen=True)
class Statement:
    """A statement that has run, with the variables that it saw, as they are now."""

    source: SourceText
    node: ast.stmt
    names: Mapping[str, Any]


@functools.lru_cache(4096)
def words_in(node: ast.AST) -> frozenset[str]:
    """Its variables and attributes."""
    return frozenset(
        part.id if isinstance(part, ast.Name) else part.attr
        for part in ast.walk(node)
        if isinstance(part, ast.Name | ast.Attribute)
    )


def variables_in(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def blocks(node: ast.AST) -> dict[str, list[Any]]:
    """The blocks of an `if`, a loop, a `try` or a `with`, by their fields' names."""
    if isinstance(node, Definition):
        return {}
    return {name: found for name in _BLOCKS if isinstance(found := getattr(node, name, None), list)}


def children(node: ast.AST) -> list[Any]:
    """What stands in those blocks."""
    return [part for block in blocks(node).values() for part in block]


def flattened(body: Iterable[Any]) -> Iterator[ast.stmt]:
    """The simple statements and definitions of one scope."""
    for node in body:
        if inner := children(node):
            yield from flattened(inner)
        else:
            yield node


def bindings_in(body: Iterable[Any]) -> dict[str, list[ast.stmt]]:
    """For each name of a scope, the statements that bind it, each with the `if` or loop that it is in."""
    found: dict[str, list[ast.stmt]] = {}
    for outermost in body:
        for name in _bound_by(outermost):
            found.setdefault(name, []).append(outermost)
    return found


@functools.lru_cache(65536)
def _bound_by(node: ast.AST) -> set[str]:
    if isinstance(node, Definition):
        return {node.name}
    if isinstance(node, ast.alias):
        return {node.asname or node.name.partition(".")[0]}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    return {name for child in ast.iter_child_nodes(node) for name in _bound_by(child)}


@functools.lru_cache(4096)
def calls_in(node: ast.stmt) -> list[list[str]]:
    """What its statements that are calls call. A bare `seed()` fixes nothing, and is left out."""
    values = (each.value for each in flattened([node]) if isinstance(each, ast.Expr | ast.Assign))
    calls = (each for each in values if isinstance(each, ast.Call))
    return [
        path
        for call in calls
        if (path := path_of(call.func)) and (path[-1] != "seed" or call.args or call.keywords)
    ]


@functools.lru_cache(4096)
def globals_in(code: types.CodeType) -> frozenset[str]:
    own = (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    inner = (globals_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(own).union(*inner)


def path_of(node: ast.AST) -> list[str]:
    """["a", "b", "c"] for `a.b(x)[y].c`. Empty if it does not begin with a variable."""
    if isinstance(node, ast.Name):
        return [node.id]
    if isinstance(node, ast.Attribute):
        return [*start, node.attr] if (start := path_of(node.value)) else []
    if isinstance(node, ast.Subscript | ast.Call):
        return path_of(node.func if isinstance(node, ast.Call) else node.value)
    return []


@functools.lru_cache(65536)
def changes_in(node: ast.AST) -> list[ast.expr]:
    """What it assigns to, other than a variable, and the methods such as `update` that it calls."""
    return [
        part.func if isinstance(part, ast.Call) else part
        for part in ast.walk(node)
        if (isinstance(part, ast.Attribute | ast.Subscript) and isinstance(part.ctx, ast.Store))
        or (
            isinstance(part, ast.Call)
            and isinstance(part.func, ast.Attribute)
            and CHANGING.fullmatch(part.func.attr)
        )
    ]


@functools.lru_cache(65536)
def changed_in(node: ast.AST) -> frozenset[str]:
    """The variables whose values it changes, or that it declares global."""
    declared = (name for part in ast.walk(node) if isinstance(part, ast.Global) for name in part.names)
    return frozenset([*declared, *(name for change in changes_in(node) for name in path_of(change)[:1])])


@functools.lru_cache(4096)
def modules_named(source: SourceText, package: str) -> set[str]:
    return modules_in(source.tree, package)


def modules_in(tree: ast.AST, package: str) -> set[str]:
    """Whatever may be a module in its import statements, also inside functions, and the packages above."""
    names, found = [], set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            dots, inside = "." * node.level, f"{node.module}." if node.module else ""
            names += [dots + inside + alias.name for alias in node.names]
    for name in names:
        with contextlib.suppress(ImportError):
            parts = importlib.util.resolve_name(name, package).split(".")
            found |= {".".join(parts[:end]) for end in range(1, len(parts) + 1)}
    return found


def first_line(node: Definition) -> int:
    return min(part.lineno for part in (node, *node.decorator_list))


@functools.lru_cache(1024)
def body_at(source: SourceText, name: str, line: int) -> list[ast.stmt] | None:
    """The statements of the definition that has this name and begins on this line."""
    if name == "<module>":
        return source.tree.body
    for node in ast.walk(source.tree):
        if isinstance(node, Definition) and (node.name, first_line(node)) == (name, line):
            return node.body
    return None


def before(body: list[Any], line: int | None) -> Iterator[ast.stmt]:
    """The statements that lie on the way to a line, or all of them."""
    for node in body:
        if line is None or node.end_lineno < line:
            yield node
            continue
        clauses = [part.body for part in children(node) if not isinstance(part, ast.stmt)]  # such as a `case`
        for block in filter(None, [*blocks(node).values(), *clauses]):
            if isinstance(block[0], ast.stmt) and block[0].lineno <= line <= block[-1].end_lineno:
                yield from before(block, line)
        return
