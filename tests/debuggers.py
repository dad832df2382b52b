"""A user at a terminal, and an editor that speaks the Debug Adapter Protocol."""

import itertools
import json
import os
import re
import socket
import sys

import pexpect
import psutil
from support import wait_until


class Terminal:
    """Python, on a real pseudo-terminal."""

    def __init__(self, *args, env=None):
        env = {**os.environ, "TERM": "dumb", **(env or {})}
        self.process = pexpect.spawn(sys.executable, [*map(str, args)], env=env, encoding="utf-8", timeout=90)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.close(force=True)

    def until(self, pattern=r"\[rank \d+\] (\(\w+\)|ipdb>|>>>) "):
        """All that is shown up to the pattern, with it."""
        self.process.expect(pattern)
        return re.sub(r"\x1b\[[\d;?]*[a-zA-Z]|\r", "", self.process.before + self.process.after)

    def type(self, line, *pattern):
        self.process.sendline(line)
        return self.until(*pattern).partition("\n")[2]

    def interrupt(self):
        """Python's readline misses a signal that comes while it still echoes a key."""
        wait_until(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_SLEEPING)
        self.process.sendintr()

    def end(self):
        text = self.process.read().replace("\r", "")
        self.process.close()
        return self.process.exitstatus, text


class DapClient:
    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=90)
        self._file, self._numbers, self._unread = self.socket.makefile("rb"), itertools.count(1), []

    def attach(self):
        self.ask("initialize", adapterID="debugpy", pathFormat="path", linesStartAt1=True)
        self.ask("attach", request="attach")
        self.event("initialized")
        self.ask("configurationDone")

    def ask(self, command, **arguments):
        request = {"seq": next(self._numbers), "type": "request", "command": command, "arguments": arguments}
        body = json.dumps(request).encode()
        self.socket.sendall(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        response = self._next("request_seq", request["seq"])
        assert response["success"], response
        return response.get("body")

    def event(self, name):
        return self._next("event", name).get("body")

    def stop(self):
        """Wait for the next stop, and return its thread and its innermost frame."""
        thread = self.event("stopped")["threadId"]
        return thread, self.ask("stackTrace", threadId=thread)["stackFrames"][0]

    def value(self, expression, frame):
        return self.ask("evaluate", expression=expression, frameId=frame["id"], context="watch")["result"]

    def close(self):
        self._file.close()
        self.socket.close()

    def _next(self, key, value):
        while not (found := [each for each in self._unread if each.get(key) == value]):
            size = int(self._file.readline().split(b":")[1])
            self._file.readline()
            self._unread.append(json.loads(self._file.read(size)))
        self._unread.remove(found[0])
        return found[0]


def port_of(terminal):
    return int(re.search(r"(\d+)\s*$", terminal.until(r"127\.0\.0\.1:\d+\s"))[1])
