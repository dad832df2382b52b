"""The API server as a head reaches it: as its pod's service account, and with the standard library alone."""

import contextlib
import http.client
import json
import os
import ssl
from pathlib import Path
from urllib.parse import urlencode

from torchgang.engines._kubernetes import trouble
from torchgang.engines._kubernetes.api import ACCOUNT, UNTRACKED, Object
from torchgang.engines._kubernetes.objects import GANG


class LostPod:
    """The pod at the end of a link that has closed, which had that address."""

    def __init__(self, gang: str, number: int, address: str) -> None:
        self._gang, self._number, self._address = gang, number, address
        self._names: set[str] | None = None  # it is one of these. A later pod may get its address

    def discard(self, is_silent: bool) -> None:
        """As `Api.discard_pod`, once it has ended or if it is silent, and if that is permitted."""
        if self._names == set():
            return
        with contextlib.suppress(OSError, http.client.HTTPException, KeyError, ValueError):
            found = _request("GET", "?" + urlencode({"labelSelector": f"{GANG}={self._gang}"}))["items"]
            pods = {pod["metadata"]["name"]: pod for pod in found if trouble.number_of(pod) == self._number}
            self._names = set(pods) if self._names is None else self._names & pods.keys()
            for name in sorted(self._names):
                is_dead = is_silent and pods[name]["status"].get("podIP") == self._address
                if (is_dead or trouble.has_ended(pods[name])) and not trouble.is_hopeless(pods[name]):
                    _request("PATCH", f"/{name}", UNTRACKED)
                    _request("DELETE", f"/{name}")
                    self._names.remove(name)


def _request(method: str, rest: str, patch: Object | None = None) -> Object:
    namespace, token = (Path(ACCOUNT, name).read_text().strip() for name in ("namespace", "token"))
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
    trust = ssl.create_default_context(cafile=f"{ACCOUNT}/ca.crt")
    trust.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13's default, which older clusters do not meet
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/strategic-merge-patch+json"}
    with contextlib.closing(http.client.HTTPSConnection(host, port, timeout=5, context=trust)) as server:
        server.request(
            method,
            f"/api/v1/namespaces/{namespace}/pods{rest}",
            json.dumps(patch) if patch else None,
            headers,
        )
        return dict(json.load(server.getresponse()))
