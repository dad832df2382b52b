"""A port on the loopback, through which an editor speaks the Debug Adapter Protocol with a pause."""

import contextlib
import re
import select
import socket

from torchgang._client.debugging.attendance import Attendance, Debuggable
from torchgang._control.attempt.pauses import headline
from torchgang._os.peers import is_own_user
from torchgang._protocol.debugging import LONGEST_TEXT
from torchgang._protocol.messages import Pause
from torchgang._spec.errors import Error, UsageError, say

_HEADER = b"Content-Length:"
_DISCONNECT = re.compile(r'"command"\s*:\s*"disconnect"')
_LOOK_EVERY, _GREETING_TIME = 0.01, 10.0


def listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        raise UsageError(f"--port {port} cannot be used ({error}). Give another, or 0 for any.") from None


def serve(job: Debuggable, listener: socket.socket, rank: int | None) -> bool:
    """Serve editors while the rank, or any, is paused. Return whether one has let it go on."""
    with contextlib.closing(Attendance(job)) as link:
        link.receive(None)
        told = None
        while pauses := [pause for pause in link.pauses.values() if rank in (None, pause.rank)]:
            pause = min(pauses, key=lambda each: not each.after_failure)
            if pause != told:
                told, port = pause, listener.getsockname()[1]
                say(f"{headline(pause)}. Attach your editor to 127.0.0.1:{port}")
            link.receive(0)
            if select.select([listener], [], [], 0.1)[0]:
                with listener.accept()[0] as editor:
                    if _is_users_editor(editor):
                        told = None
                        if _relay(link, pause, editor):
                            return True
        return False


def _is_users_editor(connection: socket.socket) -> bool:
    """Other users of this machine can reach its loopback, and so can a web page, which would speak HTTP."""
    connection.settimeout(_GREETING_TIME)
    with contextlib.suppress(OSError):
        if is_own_user(connection) and connection.recv(len(_HEADER), socket.MSG_PEEK) == _HEADER:
            connection.settimeout(None)
            return True
    say("refused a connection that is not from an editor of yours")
    return False


def _relay(link: Attendance, pause: Pause, editor: socket.socket) -> bool:
    """Return whether the pause is over. It stays if the editor goes without a word."""
    tag, is_ready, has_said_goodbye, latest = link.send(pause.id, "attach"), False, False, ""
    with contextlib.suppress(ConnectionError):
        while pause.id in link.pauses:
            for reply in link.receive(0 if is_ready else _LOOK_EVERY):
                if reply.get("tag") == tag:
                    if "error" in reply:
                        raise Error(f"Rank {pause.rank} stays in pdb, as {reply['error']}.")
                    is_ready = True
                    editor.sendall(reply["text"].encode("latin-1"))
            if is_ready and select.select([editor], [], [], _LOOK_EVERY)[0]:
                if not (text := editor.recv(LONGEST_TEXT).decode("latin-1")):
                    break
                latest = latest[-40:] + text
                has_said_goodbye |= bool(_DISCONNECT.search(latest))
                link.send(pause.id, "dap", text)
    if has_said_goodbye:
        link.send(pause.id, "detach")
    return has_said_goodbye or pause.id not in link.pauses
