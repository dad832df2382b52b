"""Giving a worker's `__main__` to the processes that it spawns, such as a DataLoader's.

`multiprocessing` would have them run the caller's script, which may launch the job again.
"""

import functools
import io
import sys
from typing import Any

from torchgang._serialize import recipes, values
from torchgang._worker.targets import restore


def share_main() -> None:
    spawn: Any = sys.modules["multiprocessing.spawn"]
    original = spawn.get_preparation_data

    @functools.wraps(original)
    def get_preparation_data(name: str) -> dict[str, Any]:
        data: dict[str, Any] = original(name)
        if sys.modules["__main__"].__name__ != "__main__":
            return data  # the worker has imported the script itself, as under torch's spawn
        data = {key: value for key, value in data.items() if not key.startswith("init_main")}
        # The child unpickles these in order, before it looks at any.
        path = values.Call(exec, "import sys; sys.path[:] = path", {"path": data["sys_path"]})
        return {**data, "torchgang path": path, "torchgang main": values.Call(load_main, _pickled_main())}

    spawn.get_preparation_data = get_preparation_data


def _pickled_main() -> bytes:
    main = restore.main_namespace()
    definitions = {
        name: value
        for name, value in main.items()
        if (callable(value) and getattr(value, "__module__", None) == "__main__")
        or id(value) in recipes.built_here()
    }
    applied, buffer = restore.applied, io.BytesIO()
    setup = restore.Setup(definitions, {}, applied.variables, applied.statements, applied.torch)
    pickler = values.Pickler(buffer.write)
    pickler.globals_ref[id(main)] = values.Call(restore.main_namespace)
    pickler.salvage(setup)  # the worker may have put a file or a lock into a global
    pickler.write_value(setup, {})
    return buffer.getvalue()


def load_main(data: bytes) -> None:
    sys.modules["__mp_main__"] = sys.modules["__main__"]
    restore.apply(values.loads(data), root="")
