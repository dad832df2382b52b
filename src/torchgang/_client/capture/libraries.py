"""The caller's statements that set a library up, such as `AutoConfig.register(...)`, to be run again.

What they have changed lies inside the library, where no pickle reaches. They are told by their form: an
assignment to something of a library's, or a call of it with a name such as `register` or `set_...`.
"""

import ast
import copy
import re
import sys
import types
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torchgang._client.capture.syntax import Definition, Statement, blocks, flattened, path_of, words_in
from torchgang._client.capture.user_code import UserCode, library_of
from torchgang._spec.options import RANK_VARIABLES

_SETS_UP = re.compile(
    r"_?register\w*|set([_A-Z]\w*|err)|use(_\w+)?|(en|dis)able\w*|add_safe_globals|custom_op"
)
_ALSO = {"loguru": {"add", "remove", "configure", "level"}}
_STANDARD = {
    "codecs": {"register", "register_error"},
    "copyreg": {"pickle"},
    "csv": {"field_size_limit", "register_dialect"},
    "logging": {"addLevelName", "captureWarnings", "setLevel"},
    "multiprocessing": {"set_start_method"},
    "sys": {"setrecursionlimit"},
    "warnings": {"filterwarnings", "simplefilter"},
}
_DEFINED_THINGS = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)  # and no instances
# These talk to servers, or are the caller's way to its cluster.
CALLERS_OWN = {
    "torchgang",
    "mlflow",
    "wandb",
    "comet_ml",
    "clearml",
    "pyspark",
    "databricks",
    "ray",
    "dask",
    "distributed",
    "IPython",
    "pytest",
}
# These are about one process's place, or follow by their present state.
_NOT_REPEATED = re.compile(r"set_(default_)?device|set_\w*(seed|state|determinism)|set_default_dtype")
_NODES_OWN = re.compile(
    r"\w*(PATH|HOME|_IFNAME|_VISIBLE_DEVICES)|TMPDIR|USER|(PY)?SPARK_\w+|RAY_\w+|TORCHGANG_\w+"
)


def sets_up(verb: str) -> bool:
    return bool(_SETS_UP.fullmatch(verb))


def set_up_by(code: UserCode) -> Iterator[tuple[str, Statement]]:
    """Each with the library's name. Of an `if` or a loop, only such statements are left."""
    last: dict[tuple[str, str], Statement] = {}
    for statement in code.executed:
        libraries = {_library(node, statement.names, code, set()) for node in flattened([statement.node])}
        for library in sorted(filter(None, libraries)):
            if pruned := _pruned(statement.node, library, statement.names, code):
                key = library, ast.dump(pruned)  # a cell may have been run twice
                last.pop(key, None)
                last[key] = replace(statement, node=pruned)
    return ((library, statement) for (library, _), statement in last.items())


def _pruned(node: Any, library: str, names: Mapping[str, Any], code: UserCode) -> Any:
    if not (inner := blocks(node)):
        if _library(node, names, code, set()) != library:
            return None
        return _Appending().visit(copy.deepcopy(node)) if library == "loguru" else node
    if isinstance(node, ast.With) and library != "warnings":  # whose own `with` undoes them
        always = ast.copy_location(ast.Constant(True), node)
        return _pruned(ast.copy_location(ast.If(always, node.body, []), node), library, names, code)
    if not isinstance(node, ast.If | ast.For | ast.Try | ast.ExceptHandler):
        return None
    kept = {
        name: [each for part in block if (each := _pruned(part, library, names, code))]
        for name, block in inner.items()
    }
    if not any(kept.values()) and not isinstance(node, ast.ExceptHandler):
        return None
    nothing = [ast.copy_location(ast.Pass(), node)]
    kept["body"] = kept["body"] or nothing
    if "finalbody" in kept:
        kept["finalbody"] = kept["finalbody"] or nothing
    vars(node := copy.copy(node)).update(kept)
    return node


class _Appending(ast.NodeTransformer):
    """Each worker would empty the caller's log file."""

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        if node.arg == "mode":
            node.value = ast.copy_location(ast.Constant("a"), node.value)
        return node


def _library(node: ast.AST, names: Mapping[str, Any], code: UserCode, seen: set[object]) -> str | None:
    """The one that a simple statement sets up."""
    if isinstance(node, Definition):
        # As under `@show.register`, where a library has made `show`. Often it is named `_`, as others are.
        paths = [path for path in map(path_of, node.decorator_list) if len(path) == 2 and sets_up(path[1])]
        owners = (names.get(path[0]) for path in paths)
        return "builtins" if any(callable(each) and hasattr(each, "__wrapped__") for each in owners) else None
    keeps_a_sink = isinstance(node, ast.Assign) and path_of(node.value) == ["logger", "add"]
    called = isinstance(node, ast.Expr) or keeps_a_sink
    if called and isinstance(node, ast.Expr | ast.Assign) and isinstance(node.value, ast.Call):
        subject = node.value.func
    elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Attribute | ast.Subscript):
        subject = node.targets[0]
    else:
        return None
    if not (path := path_of(subject)) or path[0] not in names:
        return None
    if "getLogger" not in path and any(isinstance(part, ast.Call) for part in ast.walk(subject)):
        return None  # such as `pd.read_csv(path).set_index("id")`, which is about a new object
    root, verb = names[path[0]], path[-1]
    if code.is_own(root):
        function = vars(root).get(verb) if isinstance(root, types.ModuleType) else root
        if not called or not verb.lstrip("_").startswith("register") or id(function) in seen:
            return None
        seen.add(id(function))
        inner = ((part, each.names) for each in code.body_of(function) for part in flattened([each.node]))
        return next(filter(None, (_library(part, its, code, seen) for part, its in inner)), None)
    library = library_of(root).lstrip("_")
    if library in CALLERS_OWN or not (isinstance(root, _DEFINED_THINGS) or library in _ALSO):
        return None
    if library in sys.stdlib_module_names:
        return library if called and verb in _STANDARD.get(library, ()) else None
    if not called:
        return library
    if verb == "set_grad_enabled" and sys.modules["torch"].is_grad_enabled():
        return None  # a `with` has turned it on again
    fits = sets_up(verb) or verb in _ALSO.get(library, ()) or path[-2:] == ["rcParams", "update"]
    return library if fits and not _NOT_REPEATED.fullmatch(verb) else None


def variables_set_by(code: UserCode, environment: Mapping[str, str]) -> dict[str, str]:
    """Those of `os.environ` that the script has set itself, less those that describe its own machine."""
    texts = {
        part.value if isinstance(part, ast.Constant) else part.arg
        for statement in code.executed
        if "environ" in words_in(statement.node)
        for node in flattened([statement.node])
        for target in _changes_to_environ(node)
        for part in ast.walk(target)
        if isinstance(part, ast.Constant | ast.keyword)
    }
    names = {text for text in texts if isinstance(text, str)} & environment.keys() - RANK_VARIABLES
    return {name: environment[name] for name in sorted(names) if not _NODES_OWN.fullmatch(name)}


def _changes_to_environ(node: ast.stmt) -> list[ast.expr]:
    if isinstance(node, ast.Assign):
        return [each for each in node.targets if path_of(each)[-1:] == ["environ"]]
    changes = (["environ", "update"], ["environ", "setdefault"])
    return [node.value] if isinstance(node, ast.Expr) and path_of(node.value)[-2:] in changes else []
