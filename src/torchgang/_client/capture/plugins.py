"""The modules that a script may have imported for their effect alone, which a worker must import too."""

import ast
import functools
import sys
from collections.abc import Iterable

from torchgang._client.capture.libraries import CALLERS_OWN
from torchgang._client.capture.syntax import Definition, SourceText, changes_in, path_of
from torchgang._client.capture.user_code import UserCode, library_of

# Scripts often import these and never use them. They register nothing, and would cost each run seconds.
_NO_PLUGINS = (
    *("PIL", "accelerate", "cv2", "datasets", "einops", "gym", "gymnasium", "h5py", "jax", "keras"),
    *("lightgbm", "lightning", "matplotlib", "nltk", "numpy", "optuna", "pandas", "plotly"),
    *("pytorch_lightning", "requests", "scipy", "seaborn", "sklearn", "spacy", "tensorflow", "timm"),
    *("torchaudio", "torchmetrics", "torchvision", "tqdm", "transformers", "xgboost", "yaml"),
)


def find(code: UserCode, reachable: Iterable[str]) -> list[str]:
    """The libraries that the script imports and never names, and those own modules that affect others."""
    if not code.script:
        return []
    running = {frame.f_globals["__name__"] for frame in code.frames if frame.f_code.co_name == "<module>"}
    own = [name for name in reachable if name not in running and _affects_others(name, code)]
    skipped = sys.stdlib_module_names.union(CALLERS_OWN, _NO_PLUGINS, *(each.words for each in code.script))
    unused = [
        alias.name
        for source in code.script
        for node in source.top_level
        if isinstance(node, ast.Import)
        for alias in node.names
        if not alias.asname and alias.name in sys.modules and alias.name not in code.modules
        if alias.name.partition(".")[0] not in skipped
    ]
    return [*dict.fromkeys([*unused, *own])]


def _affects_others(module: str, code: UserCode) -> bool:
    """Whether importing it changes another module, as a plug-in does. One that prepares data does not."""
    names = code.modules[module]
    for name, libraries_too in _imports_touched(code.source_of(module)):
        if name in names:
            is_library = library_of(value := names[name]) not in sys.stdlib_module_names
            if code.is_own(value) or isinstance(value, dict | list | set) or (libraries_too and is_library):
                return True
    return False


@functools.lru_cache(4096)
def _imports_touched(source: SourceText) -> set[tuple[str, bool]]:
    """The imported names that its top level may change, and whether that counts for a library's too."""
    found: list[tuple[ast.expr, bool]] = []
    for node in source.top_level:
        if isinstance(node, Definition):
            found += [(each, False) for each in getattr(node, "bases", [])]
            found += [(each, _registers(each)) for each in node.decorator_list]
        elif isinstance(node, ast.Expr) and _registers(node.value):
            found.append((node.value, True))
        else:
            patches = isinstance(node, ast.Assign) and isinstance(node.value, ast.Name | ast.Lambda)
            found += [(each, patches) for each in changes_in(node)]
    paths = ((path_of(node), counts) for node, counts in found)
    return {(path[0], counts) for path, counts in paths if path and path[0] not in source.defined}


def _registers(node: ast.expr) -> bool:
    return "regist" in "".join(path_of(node)[-1:]).lower()
