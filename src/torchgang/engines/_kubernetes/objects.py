"""The objects of a gang on Kubernetes. The first Job owns all the others, so that they go together."""

from __future__ import annotations

import base64
import contextlib
import copy
import json
import math
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from torchgang._protocol.startup import NUMBER_VARIABLE, AgentSettings
from torchgang._spec.errors import PlacementError
from torchgang.engines import JobOptions, NodePlan, Resources
from torchgang.engines._kubernetes.api import Api, Object
from torchgang.engines._kubernetes.queues import QUEUE_LABEL, find_scheduler, no_scheduler
from torchgang.engines._shared.bundle import bundle
from torchgang.engines._shared.grouping import runs

if TYPE_CHECKING:
    from torchgang.engines._kubernetes.engine import Kubernetes

GANG, FIRST_NUMBER = "torchgang/gang", "torchgang/first-seat"
HEAD_SOCKET = "/var/run/torchgang-head/socket"
UNSTARTED_KEEP = 300.0  # for the head of a job that could not start, as its pods may hold GPUs
_FILES = "/var/run/torchgang"
_PORT = 29411
_HOST_PORTS = range(20000, 29000)  # below those of NodePorts, and of outgoing connections
_HEAD_VOLUME = "/var/lib/torchgang-head"
# Seconds for which a Job that has ended can be looked at, if no one removes it. A caller may be asleep.
_HEADS_LINGER, _LINGER = 60, 86400
_MOST_LOSSES = 100  # of one pod. torchgang keeps the budget for restarts itself
_DEAD_NODE_TIME = 30  # from a node's being marked as lost to the eviction of its pods. Kubernetes' is 300
_STAYS = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}
_OF_A_HEAD = {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"cpu": "1", "memory": "2Gi"}}
_HIDDEN = "(hidden)"
_PART = 768 << 10  # of the input. A Secret holds 1 MiB
# Comes before the bootstrap, which reads one file.
_JOIN = b"""import glob, sys, tempfile
whole = tempfile.TemporaryFile(dir="/dev/shm", buffering=0)
for part in sorted(glob.glob(sys.argv[-1] + "-*")):
    with open(part, "rb") as file:
        whole.write(file.read())
sys.argv[-1] = "/proc/self/fd/%d" % whole.fileno()
"""


@dataclass(frozen=True)
class Objects:
    engine: Kubernetes
    name: str
    resources: Sequence[Resources]
    scheduler: str | None
    detached: bool = False
    fewest: int | None = None  # of its pods, for an elastic job
    avoid: Collection[str] = ()  # machines, by their names in the cluster

    def settings(self, identity: str) -> AgentSettings:
        """Return the listeners'. One that no one wants exits with 0, or its Job would start another."""
        own = self.engine.agent_settings()
        own = replace(own, identity=identity, port=self.port(0), port_step=self.port(1) - self.port(0))
        if not self.detached:
            return replace(own, relayed=True, unwanted_code=0)
        patience = self.engine.start_timeout + max(each.grace for each in self.resources)
        return replace(own, relayed=bool(self.engine.head_volume), patience=patience, unwanted_code=0)

    def port(self, number: int) -> int:
        ports = self.engine.agent_settings().ports
        if not (self.engine.pod_patch or {}).get("spec", {}).get("hostNetwork"):
            return ports[0] if ports else _PORT
        # Other pods on the machine, of this gang or of another, have the same address.
        return (
            ports[0] if ports else _HOST_PORTS[zlib.crc32(self.name.encode()) % len(_HOST_PORTS)]
        ) + number

    @property
    def python(self) -> str:
        return self.engine.python or "python3"

    @property
    def owner(self) -> str:
        return f"{self.name}-{'head' if self.detached else 0}"

    def hosts(self) -> list[str]:
        """List the pods' names in the cluster's DNS."""
        groups = enumerate(runs(self.resources))
        return [
            f"{self.name}-{group}-{index}.{self.name}"
            for group, (_, pods) in groups
            for index in range(len(pods))
        ]

    def first(self, identity: str) -> list[Object]:
        """Build the owner, and all that its pods need."""
        names = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {GANG: self.name}}
        service = {**self._object("v1", "Service", self.name), "spec": names}
        claims = [self._claim()] if self.detached and self.engine.head_volume else []
        return [
            self._head() if self.detached else self._jobs()[0],
            *claims,
            *self._secrets(identity),
            service,
        ]

    def rest(self) -> list[Object]:
        groups = [self._pod_group()] if self.scheduler == "volcano" else []
        return [*groups, *self._jobs()[0 if self.detached else 1 :]]

    def _object(self, version: str, kind: str, name: str) -> Object:
        labels = {GANG: self.name, "app.kubernetes.io/managed-by": "torchgang"}
        return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": labels}}

    def _secret_names(self) -> list[str]:
        parts = math.ceil(len(bundle().data) / _PART)
        return [f"{self.name}-{part}" if part else self.name for part in range(parts)]

    def _secrets(self, identity: str) -> Iterator[Object]:
        files, names = bundle().files(self.settings(identity)), self._secret_names()
        rest = files.pop("input")
        files["bootstrap.py"] = _JOIN + files["bootstrap.py"]
        for part, name in enumerate(names):
            size = len(rest) if name == names[-1] else _PART
            files[f"input-{part:02}"], rest = rest[:size], rest[size:]
            data = {key: base64.b64encode(files.pop(key)).decode() for key in list(files)}
            yield {**self._object("v1", "Secret", name), "immutable": True, "data": data}

    def _claim(self) -> Object:
        spec = {
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": self.engine.head_volume}},
            **({"storageClassName": self.engine.storage_class} if self.engine.storage_class else {}),
        }
        return {**self._object("v1", "PersistentVolumeClaim", self.owner), "spec": spec}

    def _pod_group(self) -> Object:
        spec = {"minMember": self.fewest or len(self.resources), "queue": self.engine.queue}
        if priority := (self.engine.pod_patch or {}).get("spec", {}).get("priorityClassName"):
            spec["priorityClassName"] = priority
        return {**self._object("scheduling.volcano.sh/v1beta1", "PodGroup", self.name), "spec": spec}

    def _jobs(self) -> list[Object]:
        return [self._job(group, each, pods) for group, (each, pods) in enumerate(runs(self.resources))]

    def _job(self, group: int, resources: Resources, pods: range) -> Object:
        job = self._object("batch/v1", "Job", f"{self.name}-{group}")
        template = self._template(
            resources, "listener", {NUMBER_VARIABLE: f"JOB_COMPLETION_INDEX+{pods.start}"}
        )
        template["metadata"]["annotations"][FIRST_NUMBER] = str(pods.start)
        limits: Object = {self.engine.gpu_resource: str(resources.gpus)} if resources.gpus else {}
        limits |= {"memory": str(resources.memory)} if resources.memory else {}
        wanted = {**limits, **({"cpu": f"{math.ceil(resources.cpus * 1000)}m"} if resources.cpus else {})}
        template["spec"]["containers"][0]["resources"] = {"requests": wanted, "limits": limits}
        job["spec"] = {
            "completionMode": "Indexed",
            "completions": len(pods),
            "parallelism": len(pods),
            # With one count for all pods, each loss would double the wait for the next pod.
            "backoffLimitPerIndex": _MOST_LOSSES,
            # A pod on a dead node is never seen to fail. A podFailurePolicy would rule this out.
            "podReplacementPolicy": "TerminatingOrFailed",
            **({} if self.detached else {"ttlSecondsAfterFinished": _LINGER}),
        }
        if self.scheduler == "volcano":
            template["metadata"]["annotations"]["scheduling.k8s.io/group-name"] = self.name
            template["spec"]["schedulerName"] = "volcano"
        elif self.scheduler == "kueue":
            job["metadata"]["labels"][QUEUE_LABEL] = self.engine.queue
            job["spec"]["suspend"] = True
        job["spec"]["template"] = template = patched(template, self.engine.pod_patch or {})
        _end_sidecars_with_main(template["spec"])
        _leave_dead_nodes(template["spec"])
        _keep_off(template["spec"], self.avoid)
        if template["spec"].get("hostNetwork"):
            template["spec"].setdefault("dnsPolicy", "ClusterFirstWithHostNet")
        return job

    def _head(self) -> Object:
        engine, own_folder = self.engine, HEAD_SOCKET.rpartition("/")[0]
        orders = {
            "socket": HEAD_SOCKET,
            "folder": _HEAD_VOLUME if engine.head_volume else own_folder,
            "on_volume": bool(engine.head_volume),
            "keep": engine.keep_days and engine.keep_days * 86400,
            "keep_unstarted": UNSTARTED_KEEP,
        }
        template = self._template(self.resources[0], "pod-head", {"TORCHGANG_HEAD": json.dumps(orders)})
        _mount(template["spec"], "torchgang-head", own_folder, {"emptyDir": {}})
        if engine.head_volume:
            claim = {"persistentVolumeClaim": {"claimName": self.owner}}
            _mount(template["spec"], "torchgang-record", _HEAD_VOLUME, claim)
            if engine.run_as_user:
                template["spec"]["securityContext"]["fsGroup"] = engine.run_as_user
        template = patched(template, engine.pod_patch or {})
        template["spec"]["containers"][0]["resources"] = _OF_A_HEAD
        # It stays for days, so it must not keep one of the workers' costly nodes alive.
        placing = "nodeSelector", "affinity", "tolerations", "hostNetwork"
        template = patched(patched(template, {"spec": dict.fromkeys(placing)}), engine.head_patch or {})
        _end_sidecars_with_main(template["spec"])
        spec = {
            "backoffLimit": _MOST_LOSSES if engine.head_volume else 0,
            "podReplacementPolicy": "Failed",  # two heads must never run at once
            "ttlSecondsAfterFinished": _HEADS_LINGER,
            "template": template,
        }
        return {**self._object("batch/v1", "Job", self.owner), "spec": spec}

    def _template(self, resources: Resources, role: str, env: dict[str, str]) -> Object:
        engine = self.engine
        command = [self.python, *bundle().arguments_in(_FILES, role, engine.scratch)]
        if engine.run_as_user:  # whom the image may not know. torch asks for a name, and many for a cache
            env = {**env, "USER": "torchgang", "XDG_CACHE_HOME": "/tmp/cache"}
        container: Object = {
            "name": "main",
            "image": resources.image,
            "command": [word.replace("$", "$$") for word in command],  # or $(NAME) would be expanded
            "env": [{"name": name, "value": value} for name, value in env.items()],
            "volumeMounts": [],
        }
        placing = {
            "serviceAccountName": engine.service_account,
            "nodeSelector": engine.node_selector,
            "tolerations": engine.tolerations,
        }
        spec: Object = {
            "restartPolicy": "Never",
            "subdomain": self.name,
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": math.ceil(resources.grace) + 5,
            **{name: copy.deepcopy(value) for name, value in placing.items() if value},
            "containers": [container],
            "volumes": [],
        }
        if user := engine.run_as_user:
            profile = {"type": "RuntimeDefault"}
            spec["securityContext"] = {"runAsNonRoot": True, "runAsUser": user, "seccompProfile": profile}
            container["securityContext"] = {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
            }
        sources = [{"secret": {"name": name}} for name in self._secret_names()]
        _mount(spec, "torchgang", _FILES, {"projected": {"sources": sources}})
        volumes: Object = {"/dev/shm": {"emptyDir": {"medium": "Memory"}}, **(engine.volumes or {})}
        for number, (path, source) in enumerate(volumes.items()):
            if isinstance(source, str):
                source = {"persistentVolumeClaim": {"claimName": source}}
            _mount(spec, f"volume-{number}" if number else "shm", path, source)
        return {"metadata": {"labels": {GANG: self.name}, "annotations": dict(_STAYS)}, "spec": spec}


def main_container(spec: Object) -> Object:
    """Find it among those that a webhook may have put before it."""
    return next(dict(each) for each in spec["containers"] if each["name"] == "main")


def _end_sidecars_with_main(spec: Object) -> None:
    """Make them Kubernetes' own kind. Any other keeps its pod, and so the GPUs, when `main` has ended."""
    if sidecars := [{**each, "restartPolicy": "Always"} for each in spec["containers"][1:]]:
        spec["initContainers"] = [*spec.get("initContainers", ()), *sidecars]
        del spec["containers"][1:]


def _leave_dead_nodes(spec: Object) -> None:
    given = spec.setdefault("tolerations", [])
    for key in ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"):
        if all(each.get("key") != key for each in given):
            soon = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": _DEAD_NODE_TIME}
            given.insert(0, {"key": key, **soon})  # the first that matches counts


def _keep_off(spec: Object, machines: Collection[str]) -> None:
    if not machines:
        return
    affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    required = affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", {})
    rules = [{"key": "metadata.name", "operator": "NotIn", "values": [name]} for name in sorted(machines)]
    for term in required.setdefault("nodeSelectorTerms", [{}]):  # any one of them would do
        term["matchFields"] = [*term.get("matchFields", ()), *rules]


def _mount(spec: Object, name: str, path: str, source: Any) -> None:
    spec["volumes"].append({**copy.deepcopy(source), "name": name})
    spec["containers"][0]["volumeMounts"].append({"name": name, "mountPath": path})


def patched(base: Any, patch: Any) -> Any:
    """Merge a patch. Dicts merge, and None removes a key. Lists grow, and entries of one name merge."""
    if isinstance(base, dict) and isinstance(patch, dict):
        merged = {**base, **{key: patched(base.get(key), value) for key, value in patch.items()}}
        return {key: value for key, value in merged.items() if value is not None}
    if (
        isinstance(base, list)
        and isinstance(patch, list)
        and all(isinstance(item, dict) for item in base + patch)
    ):
        changes = {item["name"]: item for item in patch if "name" in item}
        known = {item["name"] for item in base if "name" in item}
        added = [copy.deepcopy(item) for item in patch if item.get("name") not in known]
        return [patched(item, changes.get(item.get("name"), {})) for item in base] + added
    return copy.deepcopy(patch)


def owned(body: Object, owner: Object) -> Object:
    reference = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        **{key: owner["metadata"][key] for key in ("name", "uid")},
    }
    return {**body, "metadata": {**body["metadata"], "ownerReferences": [reference]}}


def render(engine: Kubernetes, nodes: Sequence[NodePlan], options: JobOptions, job: str) -> str:
    import yaml

    scheduler: str | None = engine.scheduler
    namespace, remark = engine.namespace, ""
    if engine.queue and not scheduler:
        remark = "# The cluster cannot be asked whether it has Volcano or Kueue. Name one with `scheduler`.\n"
        with contextlib.suppress(PlacementError):
            scheduler = find_scheduler(engine, Api.of(engine))
            remark = "" if scheduler else f"# {no_scheduler(engine).capitalize()}.\n"
    resources, name = [node.resources for node in nodes], f"torchgang-{job[-8:]}"
    gangs = [Objects(engine, name, resources, scheduler, options.detach, fewest_pods(nodes, options))]
    if options.fewest_workers and not options.detach:
        gangs = [
            Objects(engine, f"{name[:-1]}{index:x}", [each], scheduler)
            for index, each in enumerate(resources)
        ]
    documents = []
    for gang in gangs:
        owner, *others = json.loads(json.dumps([*gang.first(""), *gang.rest()]))
        unborn = {"metadata": {"name": gang.owner, "uid": "(its own, once it is created)"}}
        documents += [_hide(body, namespace) for body in (owner, *(owned(other, unborn) for other in others))]
    return remark + str(yaml.safe_dump_all(documents, sort_keys=False))


def fewest_pods(nodes: Sequence[NodePlan], options: JobOptions) -> int | None:
    return options.fewest_workers and math.ceil(options.fewest_workers / nodes[0].workers)


def _hide(body: Object, namespace: str | None) -> Object:
    if namespace:
        body["metadata"]["namespace"] = namespace
    if body["kind"] == "Secret":
        body["stringData"] = dict.fromkeys(body.pop("data"), _HIDDEN)
    pod = body.get("spec", {}).get("template", {}).get("spec", {})
    for container in (*pod.get("containers", ()), *pod.get("initContainers", ())):
        for variable in container.get("env", ()):
            if "value" in variable and not variable["name"].startswith("TORCHGANG_"):
                variable["value"] = _HIDDEN
    return body
