"""Gathering a call's `Setup` while the call is pickled: each new part may bring more."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterable

from torchgang._client.capture import definitions, libraries, settings, variables
from torchgang._client.capture.source import Statement, UserCode, globals_in, home_of
from torchgang._serialize import values
from torchgang._worker.targets.restore import Repeated, Setup

_IMPORTS_BY_NAME = {"import_module", "__import__"}
# Scripts often import these and never use them. They register nothing, and would cost each run seconds.
_NO_PLUGINS = (
    *("PIL", "accelerate", "cv2", "datasets", "einops", "gym", "gymnasium", "h5py", "jax", "keras"),
    *("lightgbm", "lightning", "matplotlib", "nltk", "numpy", "optuna", "pandas", "plotly"),
    *("pytorch_lightning", "requests", "scipy", "seaborn", "sklearn", "spacy", "tensorflow", "timm"),
    *("torchaudio", "torchmetrics", "torchvision", "tqdm", "transformers", "xgboost", "yaml"),
)


class Gatherer:
    def __init__(self, code: UserCode, seeds: bool, all_classes: bool) -> None:
        self.setup = Setup(generators=settings.of_generators(code) if seeds else {})
        self.recipes = definitions.recipes_of(code, all_classes)
        self.names: dict[str, object] = {}  # the user's words for what has been added, for an error
        self._code = code
        self._definitions = definitions.definitions_of(code)
        self._reachable = code.imported_by(
            ["__main__", *(frame.f_globals["__name__"] for frame in code.frames)]
        )
        if code.script and self._mentions(_IMPORTS_BY_NAME):
            self._reachable = list(code.modules)
        self._done: set[str] = set()

    def _mentions(self, words: set[str]) -> bool:
        sources = [*self._code.script, *map(self._code.source_of, self._reachable)]
        return any(words & source.words for source in sources)

    def plugins(self) -> list[str]:
        """The modules that the script may have imported for their effect alone."""
        code = self._code
        running = {frame.f_globals["__name__"] for frame in code.frames if frame.f_code.co_name == "<module>"}
        own = [
            name
            for name in (self._reachable if code.script else ())
            if name not in running
            and variables.affects_others(code.source_of(name), code.modules[name], code)
        ]
        used = frozenset().union(*(source.words for source in code.script))
        unused = [
            alias.name
            for source in code.script
            for node in source.top_level
            if isinstance(node, ast.Import)
            for alias in node.names
            if not alias.asname and alias.name in sys.modules and alias.name not in code.modules
            if (top := alias.name.partition(".")[0]) not in used
            and top not in (*sys.stdlib_module_names, *libraries.CALLERS_OWN, *_NO_PLUGINS)
        ]
        return [*dict.fromkeys([*unused, *own])]

    def begin(self) -> list[object]:
        """Returns the values to pickle."""
        code, setup = self._code, self.setup
        setup.torch = settings.of_torch()
        setup.loggers = [each for each in settings.of_logging(code) if values.can_pickle(each, self.recipes)]
        setup.statements = [self._repeated(*pair) for pair in libraries.set_up_by(code)]
        registered = [
            name
            for name, (_, node) in self._definitions.items()
            for verb, root in definitions.decorators_of(node, code)
            if libraries.sets_up(verb) and root is not None and not code.is_own(root)
        ]
        subclasses = [
            name
            for name in (self._definitions if self._mentions({"__subclasses__"}) else ())
            if any(map(code.is_own, getattr(code.main[name], "__bases__", ())))
        ]
        return [setup.loggers, self._add_if_they_can([*registered, *subclasses])]

    def _add_if_they_can(self, names: Iterable[str]) -> list[object]:
        """The function may well not need them, so one that cannot be pickled is no error."""
        found = {name: self._code.main[name] for name in names}
        found = {name: value for name, value in found.items() if values.can_pickle(value, self.recipes)}
        self.setup.main.update(found)
        return list(found.values())

    def everything(self) -> list[object]:
        """For code that looks its globals up by name: all definitions, and the small data."""
        code = self._code
        running = {frame.f_code.co_name for frame in code.frames}
        return self._add_if_they_can(
            name
            for name, value in list(code.main.items())
            if code.script and name[0] != "_" and name not in (*running, "In", "Out")
            if name in self._definitions
            or (home_of(value) == "builtins" and variables.is_plain(value, code, [1000]))
        )

    def more(self, met: Iterable[object], modules: Iterable[str]) -> list[object]:
        """What else is needed, given the script's definitions and the modules that the pickler has met."""
        code, new = self._code, list[object]()
        ids = set(map(id, met))
        for name, value in list(code.main.items()):
            if id(value) in ids and f"__main__.{name}" not in self._done:
                self._done.add(f"__main__.{name}")
                quoted = (
                    definitions.quoted_names(self._definitions[name][1]) if name in self._definitions else ()
                )
                found = {each: code.main[each] for each in (name, *quoted) if each in code.main}
                self.setup.main.update(found)
                self.names.update(found)
                new += found.values()
        ends = tuple(f".{name.lstrip('.')}" for name in modules)  # an import may be relative
        used = code.imported_by(name for name in code.modules if f".{name}".endswith(ends))
        if modules := [name for name in used if name not in self._done]:
            self._done.update(modules)
            state = variables.Variables(code, dict.fromkeys([*self._reachable, *used]))
            for module, variable in ((name, each) for name in modules for each in state.of(name)):
                if variable.required or values.can_pickle(variable.value, self.recipes, variable.most_bytes):
                    self.setup.variables.append((module, variable.path, variable.value))
                    self.names[".".join([module, *map(str, variable.path)])] = variable.value
                    new.append(variable.value)
        return new

    def _repeated(self, library: str, statement: Statement) -> Repeated:
        node, code = statement.node, self._code
        place = f"line {node.lineno} of {statement.source.name}"
        compiled = definitions.compiled(statement.source, node, code)
        names = {name: statement.names[name] for name in globals_in(compiled) if name in statement.names}
        try:
            pickled = values.dumps((compiled, names), names, self.recipes)
        except values.Unpicklable as error:
            # It matters only if the library is used there.
            pickled = values.dumps(values.Call(values.refuse, str(error)), {}, {})
        return Repeated(library, "" if statement.source.name in code.failed_cells else place, pickled)
