"""Running a script or a module as `python` itself would."""

import builtins
import os
import runpy
import sys
import types
import zipfile
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader, SourcelessFileLoader

from torchgang._worker import imports

_boot = sys.modules["__main__"]  # kept, because its frames are still running


def new_main() -> types.ModuleType:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = main  # multiprocessing's alias
    return main


def _is_archive(name: str) -> bool:
    return os.path.isdir(name) or (not name.endswith(".py") and zipfile.is_zipfile(name))


def prepare(kind: str, name: str, args: Sequence[str], more_path: Sequence[str] = ()) -> None:
    if kind == "module":
        first = os.getcwd()
    else:
        first = os.path.abspath(name) if _is_archive(name) else os.path.dirname(os.path.realpath(name))
    safe = getattr(sys.flags, "safe_path", False) and not _is_archive(name)
    imports.use_path([*([] if safe else [first]), *sys.path, *more_path])
    sys.argv[:] = ["-m" if kind == "module" else name, *args]
    sys.orig_argv[:] = [sys.executable, "-u", *(["-m"] if kind == "module" else []), name, *args]
    new_main()


def run(kind: str, name: str) -> None:
    run_module_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]  # what `python -m` calls
    if kind == "module":
        run_module_as_main(name)
    elif kind == "run_path":
        runpy.run_path(name, run_name="__main__")
    elif _is_archive(name):
        run_module_as_main("__main__", alter_argv=False)
    else:
        path = os.path.join(os.getcwd(), name)
        if name.endswith(".pyc"):
            loader: SourceFileLoader | SourcelessFileLoader = SourcelessFileLoader("__main__", path)
            code = loader.get_code("__main__")
        else:
            loader = SourceFileLoader("__main__", path)
            code = compile(loader.get_data(path), path, "exec", dont_inherit=True)
        namespace = vars(sys.modules["__main__"])
        namespace.update(__file__=path, __cached__=None, __loader__=loader)
        exec(code or "", namespace)
