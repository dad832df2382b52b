"""pdb's prompt for all of a job's pauses, one at a time. Three commands are its own: rank, ranks and all."""

import contextlib
import math
import re
import sys
import time
from collections.abc import Callable

from torchgang._client.debugging import terminal
from torchgang._client.debugging.attendance import Attendance, Debuggable
from torchgang._control.attempt.pauses import headline, where
from torchgang._control.hangs import name_ranks
from torchgang._protocol.debugging import LONGEST_TEXT, Reply
from torchgang._protocol.messages import Pause

_GATHERING = 0.3  # ranks reach one breakpoint at about the same time
_SHOW_EVERY, _SLOW_COMMAND, _INTERRUPT_TIME = 0.1, 3.0, 1.0
_QUIT_TIME = 10.0
_HELP = "`rank N` goes to another, `ranks` lists them, and `all COMMAND` is for each, as in `all c`."


class Prompt:
    def __init__(
        self, job: Debuggable, show_output: Callable[[bool], object] | None = None, rank: int | None = None
    ) -> None:
        """Without `show_output` it shows the output of paused ranks itself. `rank` is the one to prefer."""
        self._job, self._show_output, self._rank = job, show_output, rank
        self._has_helped = False

    def run(self) -> bool:
        """Prompt until no rank is paused. Return False if the user has left them as they are."""
        self._current = ""
        self._known: set[str] = set()
        self._prompts: dict[str, Reply] = {}  # of the pauses that wait for a line
        self._awaited: dict[
            str, tuple[str, bool]
        ] = {}  # by tag: the pause, and whether its lines are labelled
        with terminal.prompting() as self._can_wake, contextlib.closing(Attendance(self._job)) as self._link:
            self._link.receive(None)
            self._gather()
            try:
                while self._link.pauses:
                    if not self._turn():
                        return False
            except BaseException:
                if self._job.owns_job:
                    self._send_quit()
                raise
        return True

    def _gather(self) -> None:
        deadline = time.monotonic() + _GATHERING
        while 0 < len(self._link.pauses) < self._job.record.workers() and time.monotonic() < deadline:
            if any(pause.after_failure for pause in self._link.pauses.values()):
                return
            self._link.receive(_SHOW_EVERY)

    def _turn(self) -> bool:
        try:
            self._tell_of_new_pauses()
            if self._current not in self._link.pauses:
                pauses = self._link.pauses.values()
                self._select(
                    min(pauses, key=lambda pause: (not pause.after_failure, pause.rank != self._rank))
                )
            else:
                self._obey(self._read())
        except EOFError:
            self._write("\n")
            if self._prompts.get(self._current, {}).get("nested"):
                self._wait(self._send(self._current, "line"))
            elif self._job.owns_job:
                self._quit()
            else:
                return False
        except _NoInput:
            return False
        except KeyboardInterrupt:
            if terminal.is_notebook():  # as in a notebook's own pdb, that ends the cell
                raise
            self._link.on_none_left = None
            self._take(0)
            self._write(
                "\n--KeyboardInterrupt--\n" if self._link.pauses else "\nNo rank is stopped any more.\n"
            )
        return True

    def _read(self) -> str:
        label = self._job.record.label(self._link.pauses[self._current].rank)
        prompt = self._prompts.get(self._current, {}).get("prompt", "(running) ")
        self._flush_output()
        try:
            self._link.on_none_left = self._wake if self._can_wake else None
            line = input(f"[{label}] {prompt}")
        except NotImplementedError:  # a notebook that is run with no one at it
            raise _NoInput from None
        finally:
            self._link.on_none_left = None
        if not terminal.is_notebook() and not sys.stdin.isatty():
            self._write(f"{line}\n")
        return line

    def _wake(self) -> None:
        self._link.on_none_left = None
        terminal.interrupt_input()

    def _obey(self, line: str) -> None:
        self._take(0)
        if self._current not in self._link.pauses:
            self._write("That rank has gone on meanwhile, or has ended.\n")
            return
        state = self._prompts.get(self._current)
        command = "" if state and state.get("nested") else line.strip()
        if len(line) > LONGEST_TEXT:
            self._write(f"*** A line may have {LONGEST_TEXT:,} characters.\n")
        elif command.removeprefix("all ") in ("q", "quit", "exit"):
            self._quit()
        elif command == "ranks":
            self._list()
        elif chosen := re.fullmatch(r"rank\s+(\d+)", command):
            self._go_to(int(chosen[1]))
        elif each := re.fullmatch(r"all\s+([\w!].*)", command):
            ready = [name for name in self._link.pauses if name not in self._busy()]
            self._wait(*(self._send(name, "line", each[1], labelled=True) for name in ready), *self._awaited)
        elif state:
            self._wait(self._send(self._current, "line", line))
            if command in ("h", "help"):
                self._write(f"With several ranks stopped, {_HELP}\n")
        else:
            self._wait(*self._awaited)

    def _go_to(self, rank: int) -> None:
        """A rank may have several pauses, in its threads and children. Each time it is the next."""
        names = [name for name, pause in self._link.pauses.items() if pause.rank == rank]
        if not names:
            self._write(f"*** Rank {rank} is not stopped. `ranks` lists those that are.\n")
            return
        after = names.index(self._current) + 1 if self._current in names else 0
        self._rank = rank
        self._select(self._link.pauses[names[after % len(names)]])

    def _select(self, pause: Pause) -> None:
        self._current = pause.id
        self._flush_output()
        self._write(f"{headline(pause)}\n")
        if pause.id not in self._busy():
            self._wait(self._send(pause.id, "show"))

    def _list(self) -> None:
        alike: dict[str, list[int]] = {}
        for pause in self._link.pauses.values():
            alike.setdefault("running a command" if pause.id in self._busy() else where(pause), []).append(
                pause.rank
            )
        self._write("".join(f"{name_ranks(ranks)}: {place}\n" for place, ranks in alike.items()))

    def _tell_of_new_pauses(self) -> None:
        if self._link.pauses.keys() - self._known and len(self._link.pauses) > 1:
            self._flush_output()
            self._list()
            self._write("" if self._has_helped else f"{_HELP}\n")
            self._has_helped = True
        self._known = set(self._link.pauses)

    def _quit(self) -> None:
        """All of them, or the job would wait for the others."""
        names, deadline = self._send_quit(), time.monotonic() + _QUIT_TIME
        while names & self._link.pauses.keys():
            self._take(_SHOW_EVERY)
            if time.monotonic() > deadline:  # native code holds the GIL, so the rank cannot hear
                self._job.stop()
                deadline = math.inf

    def _send_quit(self) -> set[str]:
        for name in self._link.pauses:
            self._link.send(name, "quit")
        return set(self._link.pauses)

    def _send(self, name: str, do: str, text: str | None = None, labelled: bool = False) -> str:
        self._prompts.pop(name, None)
        self._awaited[tag := self._link.send(name, do, text)] = name, labelled
        return tag

    def _busy(self) -> set[str]:
        return {name for name, _ in self._awaited.values()}

    def _wait(self, *tags: str) -> None:
        """Until each has its prompt again, or has gone on. After Ctrl-C, a command may still be running."""
        try:
            if not self._wait_until(tags, time.monotonic() + _SLOW_COMMAND):
                if others := {
                    pause.rank for name, pause in self._link.pauses.items() if name not in self._busy()
                }:
                    self._write(
                        f"If it waits for {name_ranks(others)}, interrupt it, and use `rank N` or `all`.\n"
                    )
                self._wait_until(tags, math.inf)
        except KeyboardInterrupt:
            for name in self._busy():
                self._link.send(name, "interrupt")
            self._write("\n")
            self._wait_until(tags, time.monotonic() + _INTERRUPT_TIME)

    def _wait_until(self, tags: tuple[str, ...], deadline: float) -> bool:
        while self._awaited.keys() & tags and time.monotonic() < deadline:
            self._take(_SHOW_EVERY)
        return not self._awaited.keys() & tags

    def _take(self, timeout: float) -> None:
        ranks = {name: pause.rank for name, pause in self._link.pauses.items()}
        replies = self._link.receive(timeout)
        if self._show_output:
            self._show_output(bool(replies))
        for reply in replies:
            if "output" in reply and not self._show_output:
                self._write(reply["text"], reply["output"])
            elif (tag := reply.get("tag", "")) in self._awaited:
                name, labelled = self._awaited[tag]
                self._write(reply["text"], ranks.get(name) if labelled or name != self._current else None)
                if "prompt" in reply:
                    self._prompts[name] = reply
                    del self._awaited[tag]
        self._awaited = {tag: each for tag, each in self._awaited.items() if each[0] in self._link.pauses}

    def _flush_output(self) -> None:
        if self._show_output:
            self._show_output(True)

    def _write(self, text: str, rank: int | None = None) -> None:
        if rank is not None:
            text = "".join(f"[{self._job.record.label(rank)}] {line}\n" for line in text.splitlines())
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


class _NoInput(Exception):
    pass
