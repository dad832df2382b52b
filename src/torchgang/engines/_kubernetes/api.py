"""The API server, through the official client's credentials and connections.

Objects stay plain JSON: the client's generated classes take over a second to import.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode

from torchgang._spec.errors import PlacementError

if TYPE_CHECKING:
    from torchgang.engines._kubernetes.engine import Kubernetes

Object = dict[str, Any]
_GROUPS = {"jobs": "apis/batch/v1", "podgroups": "apis/scheduling.volcano.sh/v1beta1"}
_OWN_NAMESPACE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"
_RBAC = "docs/schedulers.md lists the permissions that are needed"
_REMOVAL_TRIES = 180
_STDIN, _STDOUT = b"\0", b"\1"
# Joins its streams to a port of its pod, or to a socket there, once that listens.
_RELAY = """
import os, socket, sys, threading, time
where = ("127.0.0.1", int(sys.argv[1])) if sys.argv[1].isdigit() else sys.argv[1]
for tries in range(3000):
    peer = socket.socket(socket.AF_UNIX if where == sys.argv[1] else socket.AF_INET)
    if not peer.connect_ex(where):
        break
    peer.close()
    time.sleep(0.02)
def carry(source, sink):
    try:
        for data in iter(lambda: os.read(source, 1 << 18), b""):
            while data:
                data = data[os.write(sink, data):]
    finally:
        os._exit(0)
if peer.family == socket.AF_INET:
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
threading.Thread(target=carry, args=(0, peer.fileno())).start()
carry(peer.fileno(), 1)
"""


class Refused(PlacementError):
    """`status` is HTTP's, or 0 if no answer came."""

    def __init__(self, text: str, status: int = 0) -> None:
        super().__init__(text)
        self.status = status

    @property
    def may_pass(self) -> bool:
        return self.status in (0, 429) or self.status >= 500


class Api:
    def __init__(self, kubeconfig: str | None, context: str | None, namespace: str | None) -> None:
        from kubernetes import client, config

        self._settings = client.Configuration()
        self._settings.retries = 2
        try:
            found = kubeconfig or os.environ.get("KUBECONFIG")
            if (
                not found
                and not context
                and os.path.exists(_OWN_NAMESPACE)
                and not os.path.exists(os.path.expanduser("~/.kube/config"))
            ):
                config.load_incluster_config(self._settings)
                with open(_OWN_NAMESPACE) as file:
                    default = file.read().strip()
            else:
                found = found or "~/.kube/config"
                config.load_kube_config(found, context, self._settings)
                contexts, current = config.list_kube_config_contexts(found)
                chosen = next((each for each in contexts if each["name"] == context), current)
                context, default = chosen["name"], chosen["context"].get("namespace")
        except Exception as error:
            # The text of a parser's error may quote a credential.
            why = (
                str(error).rstrip(".") if isinstance(error, config.ConfigException) else type(error).__name__
            )
            raise Refused(
                f"No cluster can be found in {found}: {why}. Check it with `kubectl get pods`."
            ) from None
        self.namespace: str = namespace or default or "default"
        files = found and os.pathsep.join(
            os.path.abspath(os.path.expanduser(path)) for path in found.split(os.pathsep) if path
        )
        self.where = {"kubeconfig": files, "context": context, "namespace": self.namespace}
        self._connections = client.ApiClient(self._settings).rest_client.pool_manager

    @classmethod
    def of(cls, engine: Kubernetes) -> Api:
        return cls(os.fspath(engine.kubeconfig or "") or None, engine.context, engine.namespace)

    def create(self, body: Object) -> Object:
        path = self._path(body["kind"].lower() + "s")
        made: Object = json.loads(self._request("POST", path, body, fieldValidation="Strict").data)
        return made

    def get(self, resource: str, name: str) -> Object | None:
        try:
            return dict(json.loads(self._request("GET", self._path(resource, name)).data))
        except Refused as error:
            if error.status != 404:
                raise
        return None

    def list(self, resource: str, **query: Any) -> Sequence[Object]:
        path = "api/v1/nodes" if resource == "nodes" else self._path(resource)
        return list(json.loads(self._request("GET", path, **query).data)["items"])

    def delete_job(self, name: str) -> None:
        """Delete a Job, and all that it owns."""
        try:
            self._request("DELETE", self._path("jobs", name), propagationPolicy="Background")
        except Refused as error:
            if error.status != 404:
                raise

    def groups(self) -> set[str]:
        return {group["name"] for group in json.loads(self._request("GET", "apis").data)["groups"]}

    def last_lines(self, pod: str) -> str:
        with contextlib.suppress(Refused):
            answer = self._request("GET", self._path("pods", pod) + "/log", container="main", tailLines=20)
            return str(answer.data.decode(errors="replace"))
        return ""

    def watch_pods(self, selector: str) -> Iterator[tuple[str, Object]]:
        """Yield each pod as it is, and then each change, for half a minute."""
        from urllib3.exceptions import HTTPError

        answer = self._request(
            "GET", self._path("pods"), watch="true", labelSelector=selector, timeoutSeconds=30
        )
        with contextlib.closing(answer), contextlib.suppress(HTTPError, OSError):
            rest = b""
            for data in answer.stream():
                *lines, rest = (rest + data).split(b"\n")
                yield from ((event["type"], event["object"]) for event in map(json.loads, lines))

    def connect(self, pod: str, python: str, where: object) -> socket.socket:
        """Connect to a port or a socket in the pod by exec, which needs no route from here to there."""
        import websocket
        from kubernetes.stream import ws_client

        words = [("command", word) for word in (python, "-I", "-c", _RELAY, str(where))]
        query = urlencode([("container", "main"), ("stdin", "true"), ("stdout", "true"), *words])
        url = f"ws{self._settings.host.removeprefix('http')}/{self._path('pods', pod)}/exec?{query}"
        try:
            stream = ws_client.create_websocket(self._settings, url, self._headers())
        except websocket.WebSocketBadStatusException as error:
            raise _refusal(error.status_code, getattr(error, "resp_body", None) or b"", "pods/exec") from None
        except (websocket.WebSocketException, OSError) as error:
            raise self._unreachable(error) from None
        ours, theirs = socket.socketpair()
        threading.Thread(target=_pump, args=(stream, theirs), name="torchgang-exec", daemon=True).start()
        return ours

    def _path(self, resource: str, name: str = "") -> str:
        parts = [_GROUPS.get(resource, "api/v1"), "namespaces", quote(self.namespace, safe=""), resource]
        return "/".join(filter(None, [*parts, quote(name, safe="")]))

    def _headers(self) -> dict[str, str]:
        """Get the credentials anew, as tokens expire."""
        return {
            entry["key"]: entry["value"]
            for entry in self._settings.auth_settings().values()
            if entry["value"]
        }

    def _request(self, method: str, path: str, body: Object | None = None, **query: object) -> Any:
        from urllib3.exceptions import HTTPError

        try:
            answer = self._connections.request(
                method,
                f"{self._settings.host}/{path}?{urlencode(query)}",
                body=body and json.dumps(body).encode(),
                headers={"Content-Type": "application/json", "Accept": "*/*", **self._headers()},
                preload_content="watch" not in query,
                timeout=60 if "watch" in query else 20,
            )
        except (HTTPError, OSError) as error:
            raise self._unreachable(getattr(error, "reason", error)) from None
        if answer.status >= 300:
            raise _refusal(answer.status, answer.data, path)
        return answer

    def _unreachable(self, error: object) -> Refused:
        why = str(error).rpartition(": ")[2].rstrip(".")
        return Refused(
            f"The cluster at {self._settings.host} cannot be reached ({why}). "
            "Check it with `kubectl get pods`."
        )


def _refusal(status: int, body: bytes, what: str) -> Refused:
    said = f"HTTP {status} for {what}"
    with contextlib.suppress(ValueError, KeyError, TypeError):
        said = json.loads(body)["message"]
    advice = {401: "Log in to the cluster again", 403: _RBAC if "quota" not in said else ""}.get(status)
    return Refused(
        ". ".join(filter(None, [f"Kubernetes says: {said[:800].rstrip('.')}", advice])) + ".", status
    )


def _pump(stream: Any, local: socket.socket) -> None:
    """Move bytes both ways, with neither holding up the other. TLS is safe in one thread only."""
    import websocket

    arrived = b""
    local.setblocking(False)
    with contextlib.suppress(websocket.WebSocketException, OSError), local:
        while True:
            buffered = not arrived and getattr(stream.sock, "pending", bool)()
            poll = select.poll()
            poll.register(local, select.POLLIN | (select.POLLOUT if arrived else 0))
            poll.register(stream.sock, 0 if arrived else select.POLLIN)
            events = dict(poll.poll(0 if buffered else None))
            if events.get(local.fileno(), 0) & ~select.POLLOUT:
                if not (data := local.recv(1 << 18)):
                    break
                stream.send_binary(_STDIN + data)
            if not arrived and (buffered or stream.sock.fileno() in events):
                kind, frame = stream.recv_data_frame(control_frame=True)
                if kind == websocket.ABNF.OPCODE_CLOSE:
                    break
                if kind == websocket.ABNF.OPCODE_BINARY and frame.data[:1] == _STDOUT:
                    arrived = frame.data[1:]
            with contextlib.suppress(BlockingIOError):
                arrived = arrived and arrived[local.send(arrived) :]
    stream.shutdown()


def main(args: Sequence[str]) -> None:
    """Delete a Job, for a cleanup guard."""
    for _ in range(_REMOVAL_TRIES):
        try:
            Api(**json.loads(args[0])).delete_job(args[1])
            return
        except Refused as error:
            if not error.may_pass:
                raise
        time.sleep(10)
