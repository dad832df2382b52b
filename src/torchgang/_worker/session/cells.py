"""Compiling the code of a call. The caller does it too, to find its errors and its names."""

import ast
import functools
import hashlib
import linecache
import textwrap
import types
from collections import deque
from typing import NamedTuple

BOUND = "__gang_bound__"  # a built-in function on the ranks, which gets the names that a statement has bound
_RECENT = 256
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_passing: deque[str] = deque()  # the files of code that defines nothing


class Cell(NamedTuple):
    statements: types.CodeType | None
    expression: types.CodeType | None  # whose value is wanted
    lines: list[str]


class _Bindings(ast.NodeTransformer):
    """A name's value does not show that it was bound: `model = model.to(device)` leaves the same object."""

    def visit(self, node: ast.AST) -> ast.AST | list[ast.AST]:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            return node
        if not isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) or node.value is None:
            return self.generic_visit(node)
        names: list[ast.expr] = [
            ast.Constant(each.id)
            for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
            for each in ast.walk(target)
            if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
        ]
        told = ast.copy_location(ast.Expr(ast.Call(ast.Name(BOUND, ast.Load()), names, [])), node)
        return [node, ast.fix_missing_locations(told)] if names else node


def prepare(source: str, action: str) -> Cell:
    """Compile it, and give its source to tracebacks and debuggers."""
    cell = _compile(source, action)
    codes = [code for code in (cell.statements, cell.expression) if code]
    if (name := codes[0].co_filename) not in linecache.cache:
        linecache.cache[name] = (len(source), None, cell.lines, name)
        if not any(map(_defines, codes)):
            _passing.append(name)
        if len(_passing) > _RECENT:
            linecache.cache.pop(_passing.popleft(), None)
    return cell


@functools.lru_cache(_RECENT)
def _compile(source: str, action: str) -> Cell:
    if action == "eval":
        source = source.strip()
    elif source.lstrip("\n").startswith((" ", "\t")):
        source = textwrap.dedent(source)
    name = f"<gang cell {hashlib.sha256(source.encode(errors='replace')).hexdigest()[:10]}>"
    lines = [f"{line}\n" for line in source.split("\n")]
    if action == "eval":
        return Cell(None, compile(source, name, "eval", dont_inherit=True), lines)
    tree, expression = ast.parse(source, name), None
    last = tree.body[-1] if tree.body else None
    if action == "cell" and isinstance(last, ast.Expr):
        after = lines[(last.end_lineno or 0) - 1].encode()[last.end_col_offset :]
        if not after.lstrip().startswith(b";"):
            expression = compile(ast.Expression(last.value), name, "eval", dont_inherit=True)
            tree.body.pop()
    _Bindings().generic_visit(tree)
    return Cell(compile(tree, name, "exec", dont_inherit=True), expression, lines)


def _defines(code: types.CodeType) -> bool:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return any(each.co_name not in _COMPREHENSIONS or _defines(each) for each in inner)
