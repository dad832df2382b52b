"""Process-wide settings that can be read: torch's, logging's, and the state of seeded generators."""

import contextlib
import logging
import operator
import random
import sys
from collections.abc import Iterable
from typing import Any

from torchgang._client.capture.syntax import Statement, calls_in
from torchgang._client.capture.user_code import UserCode, library_of
from torchgang._worker.targets.restore import TORCH_SETTINGS, Handler, Logger, is_unconfigured

_SEEDS_ALL = {"seed_everything", "set_seed", "set_random_seed", "seed_all", "set_determinism"}


def of_torch() -> dict[str, Any]:
    """The settings that are not torch's defaults."""
    if "torch" not in sys.modules:
        return {}
    found = {}
    for name, setting in TORCH_SETTINGS.items():
        with contextlib.suppress(AttributeError, RuntimeError):  # an older torch, or set another way
            value = operator.attrgetter(setting.getter)(sys.modules["torch"])
            if str(value := value() if callable(value) else value) != str(setting.default):
                found[name] = value
    return found


def of_logging(code: UserCode) -> list[Logger]:
    """The root, and the loggers that no library owns."""
    named = list(logging.root.manager.loggerDict.items())
    loggers = [logging.root] + [
        logger
        for name, logger in named
        if not name.startswith(("torch.", "strobelight_"))  # torch's, of which there are hundreds
        and isinstance(logger, logging.Logger)
        and (any(map(_handler, logger.handlers)) if logger.handlers else logger.level)
        and ((top := name.partition(".")[0]) not in sys.modules or top == "__main__" or name in code.modules)
    ]
    return [_logger(logger) for logger in loggers if not is_unconfigured(logger)]


def _logger(logger: logging.Logger) -> Logger:
    handlers = list(filter(None, map(_handler, logger.handlers)))
    return Logger("" if logger is logging.root else logger.name, logger.level, logger.propagate, handlers)


def _handler(handler: logging.Handler) -> Handler | None:
    """None for one that writes to something of the caller's own, such as a buffer or a socket."""
    stream, is_rich = getattr(handler, "stream", None), type(handler).__name__ == "RichHandler"
    if isinstance(handler, logging.FileHandler):
        target = handler.baseFilename
    elif stream is not None and stream in (sys.stdout, sys.__stdout__):
        target = "stdout"
    elif is_rich or (stream is not None and stream in (sys.stderr, sys.__stderr__)):
        target = "stderr"
    else:
        return None
    return Handler(target, handler.level, handler.formatter, list(handler.filters))


def torch_seed() -> int | None:
    """Torch draws its own from 2**53 or more, and people's are smaller than 2**32."""
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    return seed if generator is not None and (seed := int(generator.initial_seed())) < 1 << 32 else None


def of_generators(code: UserCode) -> dict[str, Any]:
    """The states of those that have been seeded. Only torch's tells that itself."""
    seed, seeded = torch_seed(), _seeded_by(code.reached, code)
    if seed is None and "torch" in seeded and "torch" in _seeded_by(code.follow_calls(surely=True), code):
        seed = int(sys.modules["torch"].initial_seed())
    found: dict[str, Any] = {}
    if seed is not None:
        found["torch"] = seed, bytes(sys.modules["torch"].get_rng_state().tolist())
    elif "torch" in seeded:
        return {}  # so those statements have not run, as under `if args.seed`
    if "random" in seeded:
        found["random"] = random.getstate()
    if "numpy" in seeded and "numpy.random" in sys.modules:
        found["numpy"] = sys.modules["numpy.random"].get_state()
    return found


def _seeded_by(statements: Iterable[Statement], code: UserCode) -> set[str]:
    """The libraries whose generators these statements seed."""
    found: set[str] = set()
    for statement in statements:
        for path in calls_in(statement.node):
            if (root := statement.names.get(path[0])) is None or code.is_own(root):
                continue
            if path[-1] in _SEEDS_ALL:
                found |= {"torch", "random", "numpy"}
            elif path[-1] in ("seed", "manual_seed") and (callable(root) or isinstance(root, type(sys))):
                found.add(library_of(root))
    return found
