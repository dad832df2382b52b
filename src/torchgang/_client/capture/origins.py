"""What a variable was computed from, as far as the words in the user's source tell."""

import ast
import functools
import inspect
import re
from collections.abc import Iterable, Iterator
from typing import Any

from torchgang._client.capture import syntax
from torchgang._client.capture.syntax import SourceText
from torchgang._client.capture.user_code import UserCode, home_of

Path = tuple[str, ...]  # a variable's name, or a class's and that of its variable

# These make a value differ from one run to the next.
VOLATILE = re.compile(
    r"time(_ns)?|perf_counter|monotonic|strftime|(utc)?now|today|uuid\d?|getpid|gethostname|uname"
    r"|mk[ds]temp|Temporary\w+|u?random|rand[a-z]*|default_rng|token_\w+"
)
# And these from one worker to the next.
LOCAL = re.compile(
    rf"{VOLATILE.pattern}|__file__|(get)?cwd|abspath|resolve|environ|getenv|argv|context|cuda|mps|xpu"
    r"|accelerator|get_(\w+_)?(rank|world_size)|is_initialized|cpu_count|sched_getaffinity|home"
    r"|expand(user|vars)|gettempdir|getuser|platform|executable"
    r"|[ir]?glob|listdir|iterdir|scandir|walk|exists|is_?(dir|file)|which"
)


class Origins:
    """Finds out which variables were computed with certain words. It traces each once for all questions."""

    def __init__(self, code: UserCode, words: re.Pattern[str]) -> None:
        self._code, self._words = code, words
        self._known: dict[tuple[str, Path], bool] = {}

    def match(self, module: str, path: Path) -> bool:
        if module != "__main__" and module not in self._code.modules:
            return False
        queue, seen = [(module, path)], set()
        for variable in queue:  # it grows
            if variable in seen or self._known.get(variable) is False:
                continue
            seen.add(variable)
            sources = self._code.sources_of(variable[0])
            names = frozenset().union(*(_ingredients(source, variable[1]) for source in sources))
            if self._known.get(variable) or any(map(self._words.fullmatch, names)):
                self._known[module, path] = True
                return True
            # By name alone: `utils.RANK` and `from utils import RANK` both mention it.
            for other in self._modules_behind(variable[0], names):
                queue += [(other, (name,)) for name in names if name in self._code.names_of(other)]
        self._known.update(dict.fromkeys(seen, False))
        return False

    def _modules_behind(self, module: str, names: frozenset[str]) -> list[str]:
        """A module, and the own modules that these words of its may lead into."""
        code, found = self._code, [module]
        for each in found:  # it grows, along `package.module.NAME`
            inner = filter(inspect.ismodule, map(code.names_of(each).get, names))
            found += [name for name in map(home_of, inner) if name in code.modules and name not in found]
        bound = names & code.names_of(module).keys()
        if any(bound - source.defined for source in code.sources_of(module)):
            found += code.imports_of(module)
        return found


@functools.lru_cache(65536)
def _ingredients(source: SourceText, path: Path) -> frozenset[str]:
    """The words of the statements that bind or change it, and of the conditions around those."""
    functions = (node for node in source.top_level if isinstance(node, ast.FunctionDef))
    changers = {node.name for node in functions if path[-1] in syntax.changed_in(node)}
    body = source.class_body(path[0]) if len(path) > 1 else source.tree.body
    return frozenset(_words_behind(body, path[-1], changers))


def _words_behind(body: Iterable[Any], name: str, changers: set[str]) -> Iterator[str]:
    for node in body:
        if inner := syntax.children(node):
            found = list(_words_behind(inner, name, changers))
            heads = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr | ast.withitem)]
            if found or name in syntax.bindings_in(heads):
                yield from (*found, name, *(word for head in heads for word in syntax.words_in(head)))
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.name for alias in node.names if name in (alias.asname or alias.name, "*"))
        elif name in syntax.bindings_in([node]):
            yield from (name, *syntax.words_in(node))
        elif not isinstance(node, syntax.Definition):
            called = syntax.path_of(node.value)[:1] if isinstance(node, ast.Expr) else []
            if name in syntax.changed_in(node) or changers.intersection(called):
                yield from syntax.words_in(node)
