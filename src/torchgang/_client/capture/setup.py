"""Gathering a call's `Setup` while the call is pickled: each new part may bring more."""

from collections.abc import Iterable

from torchgang._client.capture import definitions, libraries, plugins, settings, variables
from torchgang._client.capture.syntax import Statement, globals_in
from torchgang._client.capture.user_code import UserCode, home_of
from torchgang._serialize import values
from torchgang._worker.targets.restore import Repeated, Setup

_IMPORTS_BY_NAME = {"import_module", "__import__"}


class Gatherer:
    def __init__(self, code: UserCode, seeds: bool, all_classes: bool) -> None:
        self.setup = Setup(generators=settings.of_generators(code) if seeds else {})
        self._definitions = definitions.definitions_of(code)
        self.recipes = definitions.recipes_of(self._definitions, code, all_classes)
        self.names: dict[str, object] = {}  # the user's words for what has been added, for an error
        self.code = code
        running = [frame.f_globals["__name__"] for frame in code.frames]
        self.reachable = code.imported_by(["__main__", *running])
        if code.script and self._mentions(_IMPORTS_BY_NAME):
            self.reachable = list(code.modules)
        self._done: set[str] = set()

    def _mentions(self, words: set[str]) -> bool:
        sources = [*self.code.script, *map(self.code.source_of, self.reachable)]
        return any(words & source.words for source in sources)

    def plugins(self) -> list[str]:
        """The modules to import before all else."""
        return plugins.find(self.code, self.reachable)

    def begin(self) -> list[object]:
        """Gather what does not depend on the call. Returns the values to pickle."""
        code, setup = self.code, self.setup
        setup.torch = settings.of_torch()
        setup.loggers = [each for each in settings.of_logging(code) if values.can_pickle(each, self.recipes)]
        setup.statements = [self._repeated(*pair) for pair in libraries.set_up_by(code)]
        registered = [
            name
            for name, (_, node) in self._definitions.items()
            for verb, root in definitions.decorators_of(node, code)
            if libraries.sets_up(verb) and root is not None and not code.is_own(root)
        ]
        if self._mentions({"__subclasses__"}):
            bases = {name: getattr(code.main[name], "__bases__", ()) for name in self._definitions}
            registered += [name for name in bases if any(map(code.is_own, bases[name]))]
        return [setup.loggers, self._add_if_they_can(registered)]

    def _add_if_they_can(self, names: Iterable[str]) -> list[object]:
        """The function may well not need them, so one that cannot be pickled is no error."""
        found = {name: self.code.main[name] for name in names}
        found = {name: value for name, value in found.items() if values.can_pickle(value, self.recipes)}
        self.setup.main.update(found)
        return list(found.values())

    def everything(self) -> list[object]:
        """For code that looks its globals up by name: all definitions, and the small data."""
        code = self.code
        running = {frame.f_code.co_name for frame in code.frames}
        return self._add_if_they_can(
            name
            for name, value in list(code.main.items())
            if code.script and name[0] != "_" and name not in (*running, "In", "Out")
            if name in self._definitions
            or (home_of(value) == "builtins" and variables.is_plain(value, code, 1000))
        )

    def more(self, met: Iterable[object], modules: Iterable[str]) -> list[object]:
        """What else is needed, given the script's definitions and the modules that the pickler has met."""
        code, new = self.code, list[object]()
        ids = set(map(id, met))
        for name, value in list(code.main.items()):
            if id(value) in ids and f"__main__.{name}" not in self._done:
                self._done.add(f"__main__.{name}")
                _, node = self._definitions.get(name, (None, None))
                quoted = definitions.quoted_names(node) if node else ()
                found = {each: code.main[each] for each in (name, *quoted) if each in code.main}
                self.setup.main.update(found)
                self.names.update(found)
                new += found.values()
        ends = tuple(f".{name.lstrip('.')}" for name in modules)  # an import may be relative
        used = code.imported_by(name for name in code.modules if f".{name}".endswith(ends))
        if modules := [name for name in used if name not in self._done]:
            self._done.update(modules)
            state = variables.Variables(code, dict.fromkeys([*self.reachable, *used]))
            for module, variable in ((name, each) for name in modules for each in state.of(name)):
                if variable.required or values.can_pickle(variable.value, self.recipes, variable.most_bytes):
                    self.setup.variables.append((module, variable.path, variable.value))
                    self.names[".".join([module, *map(str, variable.path)])] = variable.value
                    new.append(variable.value)
        return new

    def _repeated(self, library: str, statement: Statement) -> Repeated:
        node, code = statement.node, self.code
        place = f"line {node.lineno} of {statement.source.name}"
        compiled = definitions.compiled(statement.source, node, code)
        names = {name: statement.names[name] for name in globals_in(compiled) if name in statement.names}
        try:
            pickled = values.dumps((compiled, names), names, self.recipes)
        except values.Unpicklable as error:
            # It matters only if the library is used there.
            pickled = values.dumps(values.Call(values.refuse, str(error)), {}, {})
        return Repeated(library, "" if statement.source.name in code.failed_cells else place, pickled)
