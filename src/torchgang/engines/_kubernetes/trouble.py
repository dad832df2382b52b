"""What a pod's status, and the cluster's events, mean for the user."""

import contextlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torchgang._protocol.messages import Failure
from torchgang._protocol.startup import ANNOUNCEMENT
from torchgang.engines._kubernetes.api import Api, Object, Refused
from torchgang.engines._kubernetes.objects import FIRST_NUMBER, main_container

_HOPELESS_EXITS = (0, 1, 126, 127, 128)  # a new pod would do the same, or none will come
_IMAGE = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_NO_SUCH_IMAGE = re.compile(
    "InvalidImageName|ErrImageNeverPull|: not found|manifest unknown|name unknown|no match for platform|"
    "access denied|denied:|unauthorized|403 Forbidden|no basic auth",
    re.IGNORECASE,
)
_CONFIGURATION = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_BUSY_NODE = re.compile("timed out|deadline exceeded|is reserved for")
_REFUSED_POD = re.compile("is forbidden|is invalid|denied (the )?request")
_PASSING_REFUSAL = re.compile('exceeded quota|status unknown for quota|serviceaccount "default"')
_SCALING = ("TriggeredScaleUp", "Nominated")  # the cluster autoscaler's word, and Karpenter's
_POWERS = {"m": -1, "": 0, "k": 1, "K": 1, "M": 2, "G": 3, "T": 4, "P": 5, "E": 6}


@dataclass(frozen=True)
class Trouble:
    text: str
    fatal: bool = False
    unschedulable: bool = False
    is_retried: bool = False  # by the kubelet

    @property
    def weight(self) -> tuple[bool, bool]:
        return self.fatal, bool(self.text)


def number_of(pod: Object) -> int | None:
    """Return a pod's number among the nodes, or None for a head."""
    notes = pod["metadata"].get("annotations", {})
    index = notes.get("batch.kubernetes.io/job-completion-index")
    return None if index is None else int(notes.get(FIRST_NUMBER, 0)) + int(index)


def newest(pods: Iterable[Object]) -> dict[int | None, Object]:
    ordered = sorted(pods, key=lambda pod: (not has_ended(pod), pod["metadata"]["creationTimestamp"]))
    return {number_of(pod): pod for pod in ordered}


def has_ended(pod: Object) -> bool:
    return "deletionTimestamp" in pod["metadata"] or has_stopped(pod)


def has_stopped(pod: Object) -> bool:
    """Whether its container has. One that is being deleted may still be saving."""
    return pod["status"].get("phase") in ("Succeeded", "Failed") or "terminated" in _state(pod)


def is_hopeless(pod: Object) -> bool:
    code = _state(pod).get("terminated", {}).get("exitCode")
    return code in _HOPELESS_EXITS and "deletionTimestamp" not in pod["metadata"]


def is_finished(job: Object) -> bool:
    kinds = {each["type"] for each in job["status"].get("conditions", ()) if each["status"] == "True"}
    return "deletionTimestamp" in job["metadata"] or bool(kinds & {"Failed", "FailureTarget", "Complete"})


def has_begun(pod: Object) -> bool:
    return "running" in _state(pod) or has_ended(pod)


def runs(pod: Object) -> bool:
    return "running" in _state(pod) and not has_ended(pod)


def of_pod(pod: Object, api: Api) -> Trouble:
    """Say why a pod does not run."""
    status = pod["status"]
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting = container["state"].get("waiting", {})
        said = f"{waiting.get('reason')}: {waiting.get('message', '')[:500]}".rstrip(".: ")
        if waiting.get("reason") in _IMAGE and _NO_SUCH_IMAGE.search(f"{said} {waiting.get('message')}"):
            fix = "Check its name, and give imagePullSecrets in pod_patch if it is private"
            return Trouble(f"the image {container['image']} cannot be pulled ({said}). {fix}", fatal=True)
        if waiting.get("reason") in _IMAGE:
            return Trouble(f"waiting for the image {container['image']} ({said})", is_retried=True)
        if waiting.get("reason") in _CONFIGURATION and _BUSY_NODE.search(said):
            return Trouble(f"waiting for a container ({said})", is_retried=True)
        if waiting.get("reason") in _CONFIGURATION:
            return Trouble(f"a container cannot be created ({said})", fatal=True)
    if has_ended(pod):
        cause = ending(pod)
        if isinstance(cause, Failure):
            return Trouble(cause.summary, fatal=True)
        code = _state(pod).get("terminated", {}).get("exitCode")
        lines = api.last_lines(pod["metadata"]["name"]).splitlines() if code == 1 else []
        said = next((line for line in reversed(lines) if line and ANNOUNCEMENT not in line), "")
        return Trouble(f"{cause}: {said.rstrip('.')}" if said else cause, fatal=is_hopeless(pod))
    for condition in status.get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            why = (condition.get("message") or condition.get("reason", "")).partition(" preemption:")[0]
            return Trouble(f"waiting for a node: {why.rstrip('. ')}", unschedulable=True)
    return Trouble("waiting for a pod to be scheduled" if "nodeName" not in pod["spec"] else "")


def ending(pod: Object) -> str | Failure:
    name, status, end = pod["metadata"]["name"], pod["status"], _state(pod).get("terminated", {})
    if end.get("reason") == "OOMKilled":
        limit = main_container(pod["spec"]).get("resources", {}).get("limits", {}).get("memory")
        at = f" at its limit of {quantity(limit) / 2**20:.0f} MiB" if limit else ""
        return Failure("out_of_memory", f"the pod {name} was OOMKilled{at}. Raise memory_per_worker")
    if "not found" in end.get("message", "") or "no such file" in end.get("message", ""):
        command = main_container(pod["spec"])["command"][0]
        return f"the image has no {command}. Name its interpreter with the engine's `python` option"
    disruptions = (
        each.get("message") for each in status.get("conditions", ()) if each["type"] == "DisruptionTarget"
    )
    if why := status.get("message") or next(disruptions, None) or end.get("message"):
        return f"the pod {name} has ended: {why[:500].rstrip('. ')}"
    if "deletionTimestamp" in pod["metadata"]:
        return f"the pod {name} was deleted"
    if end.get("exitCode") == 0:
        return f"the pod {name} has left, as one does whose caller stays away (TORCHGANG_CALLER_TIMEOUT)"
    if end:
        return f"the pod {name} has exited with code {end['exitCode']}"
    return f"the link to the pod {name} has closed"


def from_events(api: Api, name: str) -> Trouble | None:
    """Say why a pod is slow to start, or why a Job has none."""
    for event in reversed(_events(api, name)):
        said = event.get("message", "")[:600].rstrip(".")
        if event.get("reason") in ("SuccessfulCreate", "Pulled"):
            return None  # what came before is over
        if event.get("reason") == "FailedCreate":
            if not _REFUSED_POD.search(said) or _PASSING_REFUSAL.search(said):
                return Trouble(f"waiting for {'quota' if 'quota' in said else 'a pod to be created'}: {said}")
            fix = ". Give the engine's `run_as_user` option" if 'PodSecurity "restricted' in said else ""
            return Trouble(f"no pod can be created: {said}{fix}", fatal=True)
        if event.get("reason") in ("Pulling", "FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox"):
            return Trouble(f"waiting for a pod to start: {said}")
    return None


def never_fits(api: Api, pod: Object) -> str:
    """Say why no node could ever take the pod. Empty if one could, if one is being added, or if unknown."""
    if any(event.get("reason") in _SCALING for event in _events(api, pod["metadata"]["name"])):
        return ""
    try:
        nodes = api.list("nodes")
    except Refused:
        return ""
    selector = pod["spec"].get("nodeSelector", {}).items()
    offers = [
        node["status"]["allocatable"]
        for node in nodes
        if selector <= node["metadata"].get("labels", {}).items()
    ]
    if not offers:
        return f"none of the {len(nodes)} nodes has the labels {dict(selector)}. Correct node_selector"
    for resource, amount in main_container(pod["spec"]).get("resources", {}).get("requests", {}).items():
        most = max((offer.get(resource, "0") for offer in offers), key=quantity)
        if quantity(amount) > quantity(most):
            return (
                f"a pod needs {quantity(amount):,.15g} of {resource}, but the largest node has "
                f"{quantity(most):,.15g}, and no autoscaler is adding one. "
                "Ask for less, or put fewer workers on each node"
            )
    return ""


def quantity(text: str) -> float:
    found = re.fullmatch(r"([\d.]+(?:e\d+)?)([mkKMGTPE]?)(i?)", text)
    return float(found[1]) * float(1024 if found[3] else 1000) ** _POWERS[found[2]] if found else 0.0


def _state(pod: Object) -> Object:
    statuses = pod["status"].get("containerStatuses", ())
    return next((status["state"] for status in statuses if status["name"] == "main"), {})


def _events(api: Api, name: str) -> Sequence[Object]:
    with contextlib.suppress(Refused):  # they only add detail
        events = api.list("events", fieldSelector=f"involvedObject.name={name}")
        return sorted(events, key=lambda event: int(event["metadata"]["resourceVersion"]))
    return []
