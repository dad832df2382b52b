"""Calls that release the GIL, side by side. `concurrent.futures` is slow to import, and refuses at exit."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

A = TypeVar("A")
R = TypeVar("R")


def map_in_threads(work: Callable[[A], R], items: Sequence[A], threads: int) -> list[R]:
    """The calling thread is one of them. After an error no more calls begin, and the first is raised."""
    left, results, errors = iter(list(enumerate(items))), dict[int, R](), list[BaseException]()

    def serve() -> None:
        try:
            while not errors and (task := next(left, None)):
                results[task[0]] = work(task[1])
        except BaseException as error:
            errors.append(error)

    helpers = []
    with contextlib.suppress(RuntimeError):  # no more threads can start
        for _ in range(min(threads, len(items)) - 1):
            (helper := threading.Thread(target=serve, name="torchgang-helper", daemon=True)).start()
            helpers.append(helper)
    serve()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]
