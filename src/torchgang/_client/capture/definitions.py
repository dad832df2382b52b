"""The script's definitions that a worker builds from their source, because no pickle of them would do."""

import __future__

import ast
import copy
import dis
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

from torchgang._client.capture import syntax
from torchgang._client.capture.syntax import Definition, SourceText
from torchgang._client.capture.user_code import UserCode, library_of
from torchgang._serialize.recipes import Recipe, remember

Definitions = dict[str, tuple[SourceText, Definition]]


def compiled(source: SourceText, node: ast.stmt, code: UserCode) -> types.CodeType:
    lazy = code.main.get("annotations") is __future__.annotations
    return _compile(source, node, __future__.annotations.compiler_flag if lazy else 0)


@functools.lru_cache(1024)
def _compile(source: SourceText, node: ast.stmt, flags: int) -> types.CodeType:
    code: types.CodeType = compile(ast.Module([node], []), source.name, "exec", flags, dont_inherit=True)
    return code


def definitions_of(code: UserCode) -> Definitions:
    """By name, those that have run. The two branches of an `if` may each have one."""
    found: Definitions = {}
    for source in code.script:
        for node in source.top_level:
            if isinstance(node, Definition) and _has_made(node, code.main.get(node.name)):
                found[node.name] = source, node
            elif isinstance(node, ast.Assign):  # such as `step = torch.compile(step)`
                for name in syntax.bindings_in(node.targets):
                    found.pop(name, None)
    return found


def _has_made(node: Definition, value: Any) -> bool:
    if isinstance(node, ast.ClassDef):
        return isinstance(value, type) and (value.__module__, value.__name__) == ("__main__", node.name)
    if (inner := _innermost(value)) is not None:
        return (inner.__name__, inner.__code__.co_firstlineno) == (node.name, syntax.first_line(node))
    return callable(value) and bool(node.decorator_list) and not isinstance(value, type)


def _innermost(value: Any) -> types.FunctionType | None:
    inner = inspect.unwrap(value) if callable(value) else None
    return inner if isinstance(inner, types.FunctionType) and inner.__module__ == "__main__" else None


def decorators_of(node: Definition, code: UserCode) -> Iterator[tuple[str, object]]:
    """The last name of each, and what it begins with."""
    for path in filter(None, map(syntax.path_of, node.decorator_list)):
        yield path[-1], code.main.get(path[0])


def recipes_of(definitions: Definitions, code: UserCode, all_classes: bool) -> dict[int, Recipe]:
    """By the id of what they have made: whatever a library's decorator wraps.

    Other classes travel as pickles unless those fail, because a class's body may do work of its own.
    """
    found = {}
    for name, (source, node) in definitions.items():
        roots = [root for _, root in decorators_of(node, code)]
        by_libraries = bool(roots) and not any(root is None or code.is_own(root) for root in roots)
        if isinstance(node, ast.ClassDef):
            by_libraries &= any(library_of(root) not in sys.stdlib_module_names for root in roots)
            has_options = any(each.arg != "metaclass" for each in node.keywords)  # for a base's hook
            by_libraries |= has_options and not any(map(code.is_own, code.main[name].__bases__))
        if by_libraries or (all_classes and isinstance(node, ast.ClassDef)):
            recipe = _recipe(source, node, value := code.main[name], code)
            # The file may have been edited since the script started.
            inner = _innermost(value)
            made = (each for each in recipe.code.co_consts if isinstance(each, types.CodeType))
            if inner is None or _outline(inner.__code__) in map(_outline, made):
                found[id(value)] = remember(value, recipe)
    return found


def _outline(code: types.CodeType) -> object:
    """Not its bytecode, which for some instructions depends on the rest of the file."""
    constants = [_outline(each) if isinstance(each, types.CodeType) else each for each in code.co_consts]
    operators = [step.argrepr for step in dis.get_instructions(code) if step.opname.endswith("_OP")]
    return code.co_names, code.co_varnames, constants, operators


def _recipe(source: SourceText, node: Definition, value: Any, code: UserCode) -> Recipe:
    given: dict[str, Any] = {}
    if (inner := _innermost(value)) and not isinstance(node, ast.ClassDef):
        node = _with_named_defaults(node)
        defaults = [*(inner.__defaults__ or ()), *(inner.__kwdefaults__ or {}).values()]
        given = {f"default {number}": each for number, each in enumerate(defaults)}
    members = vars(value).items() if isinstance(value, type | types.FunctionType) else ()
    changeable = {
        key: member
        for key, member in members
        if key[0] != "_" and isinstance(member, int | float | str | list | tuple | dict | None)
    }
    statement = compiled(source, node, code)
    names = sorted((syntax.globals_in(statement) | quoted_names(node)) & code.main.keys() - {node.name})
    return Recipe(node.name, statement, source.text, names, given, changeable, code.main)


@functools.lru_cache(1024)
def _with_named_defaults(node: ast.FunctionDef | ast.AsyncFunctionDef) -> Definition:
    """They were computed when it was defined, from variables that may have changed since."""
    node = copy.deepcopy(node)
    number = 0
    for defaults in (node.args.defaults, node.args.kw_defaults):
        for index, default in enumerate(defaults):
            if default is not None:
                defaults[index] = ast.copy_location(ast.Name(f"default {number}", ast.Load()), default)
                number += 1
    return node


@functools.lru_cache(1024)
def quoted_names(node: Definition) -> frozenset[str]:
    """Those in its annotations. TorchScript and `get_type_hints` look them up, though no bytecode does."""
    found: set[str] = set()
    for part in ast.walk(node):
        for annotation in filter(None, (getattr(part, "annotation", None), getattr(part, "returns", None))):
            found |= syntax.variables_in(annotation)
            for text in ast.walk(annotation):
                if isinstance(text, ast.Constant) and isinstance(text.value, str):
                    found |= syntax.variables_in(SourceText("", text.value).tree)
    return frozenset(found)
