"""The objects of a gang on Kubernetes. The first Job owns all the others, so that they go together."""

from __future__ import annotations

import base64
import contextlib
import copy
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from torchgang._protocol.startup import NUMBER_VARIABLE, UNWANTED
from torchgang._spec.errors import PlacementError
from torchgang.engines import JobOptions, NodePlan, Resources
from torchgang.engines._kubernetes.api import Api, Object
from torchgang.engines._shared.bundle import bundle
from torchgang.engines._shared.grouping import runs

if TYPE_CHECKING:
    from torchgang.engines._kubernetes.engine import Kubernetes

GANG, FIRST_NUMBER = "torchgang/gang", "torchgang/first-seat"
HEAD_SOCKET = "/var/run/torchgang-head/socket"
UNSTARTED_KEEP = 300.0  # for the head of a job that could not start, as its pods may hold GPUs
_FILES = "/var/run/torchgang"
_PORT = 29411
_SCHEDULERS = {"volcano": "scheduling.volcano.sh", "kueue": "kueue.x-k8s.io"}
HOPELESS_EXITS = [1, UNWANTED, 126, 127, 128]  # a new pod would do the same
_LINGER = 60  # seconds for which a Job that has ended can be looked at, if no one removes it
_OF_A_HEAD = {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"cpu": "1", "memory": "2Gi"}}
_HIDDEN = "(hidden)"


def find_scheduler(engine: Kubernetes, api: Api) -> str | None:
    if not engine.queue or engine.scheduler:
        return engine.scheduler
    groups = api.groups()
    return next((name for name, group in _SCHEDULERS.items() if group in groups), None)


def no_scheduler(engine: Kubernetes) -> str:
    return (
        f"the cluster has neither Volcano nor Kueue, so queue={engine.queue!r} is not used. "
        f"Pods start one by one, and are given back unless all run within {engine.start_timeout:g} s"
    )


@dataclass(frozen=True)
class Objects:
    engine: Kubernetes
    name: str
    resources: Sequence[Resources]
    scheduler: str | None
    detached: bool = False
    fewest: int | None = None  # of its pods, for an elastic job

    @property
    def port(self) -> int:
        return (self.engine.agent_settings().ports or [_PORT])[0]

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
        settings = replace(self.engine.agent_settings(), identity=identity, port=self.port)
        data = {name: base64.b64encode(data).decode() for name, data in bundle().files(settings).items()}
        secret = {**self._object("v1", "Secret", self.name), "immutable": True, "data": data}
        names = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {GANG: self.name}}
        service = {**self._object("v1", "Service", self.name), "spec": names}
        return [self._head() if self.detached else self._jobs()[0], secret, service]

    def rest(self) -> list[Object]:
        groups = [self._pod_group()] if self.scheduler == "volcano" else []
        return [*groups, *self._jobs()[0 if self.detached else 1 :]]

    def _object(self, version: str, kind: str, name: str) -> Object:
        labels = {GANG: self.name, "app.kubernetes.io/managed-by": "torchgang"}
        return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": labels}}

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
        hopeless = {"containerName": "main", "operator": "In", "values": HOPELESS_EXITS}
        job["spec"] = {
            "completionMode": "Indexed",
            "completions": len(pods),
            "parallelism": len(pods),
            "backoffLimit": 1000,  # torchgang keeps the budget for restarts itself
            "podFailurePolicy": {"rules": [{"action": "FailJob", "onExitCodes": hopeless}]},
            **({} if self.detached else {"ttlSecondsAfterFinished": _LINGER}),
        }
        if self.scheduler == "volcano":
            template["metadata"]["annotations"]["scheduling.k8s.io/group-name"] = self.name
            template["spec"]["schedulerName"] = "volcano"
        elif self.scheduler == "kueue":
            job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] = self.engine.queue
            job["spec"]["suspend"] = True
        job["spec"]["template"] = patched(template, self.engine.pod_patch or {})
        return job

    def _head(self) -> Object:
        orders = json.dumps(
            {"socket": HEAD_SOCKET, "keep": self.engine.keep_days * 86400, "keep_unstarted": UNSTARTED_KEEP}
        )
        template = self._template(self.resources[0], "pod-head", {"TORCHGANG_HEAD": orders})
        template["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"] = "false"
        _mount(template["spec"], "torchgang-head", HEAD_SOCKET.rpartition("/")[0], {"emptyDir": {}})
        template = patched(template, self.engine.pod_patch or {})
        template["spec"]["containers"][0]["resources"] = _OF_A_HEAD
        # It stays for days, so it must not keep one of the workers' costly nodes alive.
        template = patched(template, {"spec": dict.fromkeys(("nodeSelector", "affinity", "tolerations"))})
        template = patched(template, self.engine.head_patch or {})
        spec = {"backoffLimit": 0, "ttlSecondsAfterFinished": _LINGER, "template": template}
        return {**self._object("batch/v1", "Job", self.owner), "spec": spec}

    def _template(self, resources: Resources, role: str, env: dict[str, str]) -> Object:
        engine = self.engine
        command = [self.python, *bundle().arguments_in(_FILES, role, engine.scratch)]
        container = {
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
        spec = {
            "restartPolicy": "Never",
            "subdomain": self.name,
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": math.ceil(resources.grace) + 5,
            **{name: copy.deepcopy(value) for name, value in placing.items() if value},
            "containers": [container],
            "volumes": [],
        }
        _mount(spec, "torchgang", _FILES, {"secret": {"secretName": self.name}})
        volumes: Object = {"/dev/shm": {"emptyDir": {"medium": "Memory"}}, **(engine.volumes or {})}
        for number, (path, source) in enumerate(volumes.items()):
            if isinstance(source, str):
                source = {"persistentVolumeClaim": {"claimName": source}}
            _mount(spec, f"volume-{number}" if number else "shm", path, source)
        return {"metadata": {"labels": {GANG: self.name}, "annotations": {}}, "spec": spec}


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
