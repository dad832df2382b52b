import concurrent.futures
import contextlib
import importlib
import inspect
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torchgang._spec.checks import refuse, switch
from torchgang._spec.errors import PlacementError, logged, require
from torchgang.engines import Capabilities, JobOptions, NodePlan, Nodes, Pool, RemoteEngine, Resources, option
from torchgang.engines._options import parse_switch, text
from torchgang.engines._shared import packing
from torchgang.engines._shared.hosted import Call, Reservation, by_value, open_hosted
from torchgang.engines._shared.packing import Amounts
from torchgang.engines._shared.reasons import one_line

# Ray's proxy now and then loses the server that it forks for a client.
_LOST_SERVER = "Starting Ray client server failed|Proxy failed to Connect to backend"
_STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")
_LAUNCHED = "ray.io/node-group"  # the label of nodes that KubeRay or Ray's cluster launcher has started
_NODE_ID = "ray.io/node-id"


def _strategy(name: str, value: object) -> str:
    if (strategy := str(value).upper()) not in _STRATEGIES:
        refuse(name, value, f"give one of {', '.join(_STRATEGIES)}")
    return strategy


def _custom_resources(name: str, value: Any) -> dict[str, float]:
    try:
        amounts = {str(key): float(amount) for key, amount in (value or {}).items()}
    except (AttributeError, TypeError, ValueError):
        amounts = {"": 0}
    if not all(amount > 0 for amount in amounts.values()) or amounts.keys() & {"CPU", "GPU", "memory"}:
        refuse(name, value, "give custom resources, each with an amount above 0")
    return amounts


def _switch_or_none(name: str, value: object) -> bool | None:
    return None if value is None else switch(name, value)


@dataclass(frozen=True)
class Ray(RemoteEngine):
    """A Ray cluster. A job is one placement group, and each of its bundles is one node.

    Args:
        address: What `ray.init` gets, if this process has not called it yet. `ray://...` works too.
        strategy: That of the placement group: "PACK", "SPREAD", "STRICT_PACK" or "STRICT_SPREAD".
        resources: Custom resources that each node needs, such as {"accelerator_type:A100": 0.001}.
        autoscaling: Whether a job that is too large waits for more machines. Default: if the cluster's
            machines come from KubeRay or from Ray's cluster launcher.
        python: The nodes' interpreter. Default: that of Ray's workers.
        interface, ports, scratch: As for every `RemoteEngine`.
        start_timeout: Seconds to wait for busy resources, or for the autoscaler.
    """

    address: str | None = option(check=text)
    _: KW_ONLY
    strategy: str = option("PACK", _strategy)
    resources: Mapping[str, float] | None = option(check=_custom_resources, form="table")
    autoscaling: bool | None = option(check=_switch_or_none, parse=parse_switch, flag=True)

    capabilities = Capabilities(detaches=False)

    def plan(self, options: JobOptions, env: Mapping[str, str]) -> Nodes:
        return self._checked(self._grouped(options))

    def plan_elastic(self, options: JobOptions, env: Mapping[str, str]) -> Nodes:
        return self._grouped(options) if self._grows() else super().plan_elastic(options, env)

    def plan_app(self, roles: Sequence[JobOptions], env: Mapping[str, str]) -> Nodes:
        return self._checked(super().plan_app(roles, env))

    def plan_parallel(self, options: JobOptions, env: Mapping[str, str]) -> Iterator[Nodes]:
        nodes = self.plan(options, env)
        if self._grows():
            return itertools.repeat(nodes)
        return packing.copies(nodes, [self._bundle(node.resources) for node in nodes], _machines(self._ray()))

    def open(self) -> Pool:
        ray = self._ray()
        # Ray knows the caller's task only in the caller's thread.
        lent, in_worker = _lent_group(ray), _context(ray) is not None

        def reserve(resources: Sequence[Resources], avoid: frozenset[str]) -> Reservation:
            group = _PlacementGroup(
                ray, [*map(self._bundle, resources)], self.strategy, lent, in_worker, avoid
            )
            group.grows = bool(avoid) and ray.is_initialized() and self._grows()
            return group

        return open_hosted(self, reserve, on_ray=True)

    def describe(self, nodes: Sequence[NodePlan], options: JobOptions, job: str) -> str:
        bundles = "".join(f"    {self._bundle(node.resources)},\n" for node in nodes)
        return f"ray.util.placement_group([\n{bundles}], strategy={self.strategy!r})\n"

    def _bundle(self, resources: Resources) -> dict[str, float]:
        return {**packing.amounts(resources), **(self.resources or {})}

    def _grouped(self, options: JobOptions) -> Nodes:
        ray = self._ray()
        offers = [_spare_bundles(_lent_group(ray)), _free(ray), _machines(ray)]
        return packing.fewest_nodes(options, self._bundle, *offers)

    def _checked(self, nodes: Nodes) -> Nodes:
        ray, needs = self._ray(), [self._bundle(node.resources) for node in nodes]
        machines = _machines(ray)
        if packing.fits(needs, _spare_bundles(_lent_group(ray))) or self._grows():
            return nodes
        roomy = sum(packing.times_in(machine, needs[0]) > 0 for machine in machines)
        if not packing.fits(needs, machines):
            problem = packing.shortage(nodes, needs, machines, "Ray node")
            problem += ", apart from what the calling task holds" if _own_resources(ray) else ""
        elif self.strategy == "STRICT_SPREAD" and roomy < len(nodes):
            problem = f"STRICT_SPREAD needs {len(nodes)} Ray nodes, but {roomy} are large enough"
        elif self.strategy == "STRICT_PACK" and not any(packing.fits(needs, [one]) for one in machines):
            problem = f"STRICT_PACK needs a Ray node for all {len(nodes)} bundles, but none is large enough"
        else:
            return nodes
        raise PlacementError(
            f"{problem}. Use fewer workers, or ask less for each: fractions are allowed. "
            "To wait for an autoscaler, pass Ray(autoscaling=True)."
        )

    def _grows(self) -> bool:
        if self.autoscaling is not None:
            return self.autoscaling
        ray = self._ray()
        return (
            any(_LAUNCHED in node.get("Labels", {}) for node in ray.nodes() if node["Alive"])
            or _has_autoscaler()
        )

    def _ray(self) -> Any:
        ray = require("ray", "on='ray'", "ray")
        for tries_left in (1, 0):
            try:
                if not ray.is_initialized():
                    ray.init(self.address, ignore_reinit_error=True)
                break
            except Exception as error:
                if not tries_left or not re.search(_LOST_SERVER, str(error)):
                    raise PlacementError(f"Ray cannot be reached: {one_line(error)}.") from error
        return ray


def _has_autoscaler() -> bool:
    """Before Ray 2.49 nodes lack the label. An autoscaler that only watches names a type after each node."""
    with logged("read the status of Ray's autoscaler"):
        status = importlib.import_module("ray.experimental.internal_kv")._internal_kv_get(
            "__autoscaling_status"
        )
        kinds = json.loads(status or "{}").get("autoscaler_report", {}).get("active_nodes", ())
        return any(not re.fullmatch(r"node_[0-9a-f]+", kind) for kind in kinds)
    return False


def _context(ray: Any) -> Any:
    """Return the context of the calling task or actor, or None in a driver."""
    if ray.util.client.ray.is_connected():
        return None
    context = ray.get_runtime_context()
    return context if context.worker.mode == ray.WORKER_MODE else None


def _lent_group(ray: Any) -> Any:
    return _context(ray) and ray.util.get_current_placement_group()


def _spare_bundles(group: Any) -> list[Amounts]:
    """List the bundles that a trial may use. By Ray Tune's rule, it runs in the first itself."""
    if not group:
        return []
    bundles: list[Amounts] = group.bundle_specs
    return bundles[1:] if _own_resources(importlib.import_module("ray")) else bundles


def _own_resources(ray: Any) -> Amounts:
    if context := _context(ray):
        with logged("ask Ray what this task holds"):
            return dict(context.get_assigned_resources())
    return {}


def _machines(ray: Any) -> list[Amounts]:
    """List the machines, less what the caller holds, which is not free before the job has ended."""
    own = _own_resources(ray)
    here = _context(ray).get_node_id() if own else None
    return [
        {name: have - own.get(name, 0) * (node["NodeID"] == here) for name, have in node["Resources"].items()}
        for node in ray.nodes()
        if node["Alive"]
    ]


def _free(ray: Any) -> list[Amounts]:
    with logged("ask Ray for its free resources"):
        if not ray.util.client.ray.is_connected():  # Ray Client cannot tell
            return list(ray._private.state.available_resources_per_node().values())
    return []


class _PlacementGroup(Reservation):
    def __init__(
        self,
        ray: Any,
        bundles: list[dict[str, float]],
        strategy: str,
        lent: Any,
        in_worker: bool,
        avoid: frozenset[str],
    ) -> None:
        self._module, self._bundles, self._strategy, self._in_worker = ray, bundles, strategy, in_worker
        self._lent = bool(lent) and packing.fits(self._bundles, _spare_bundles(lent))
        self._in_trial, self._avoid = bool(lent), avoid
        self._group = lent if self._lent else None
        self._guard: Any = None

    @property
    def _ray(self) -> Any:
        if not self._module.is_initialized():  # or the next call would start a new cluster
            raise ConnectionError("this process has been disconnected from it")
        return self._module

    def heals(self, index: int, avoid: frozenset[str], ending: str) -> bool:
        """Ray moves a bundle only when its machine is dead."""
        if self._lent:
            return True
        if ending.endswith(by_value("_shared/host")["DRAINED"]):
            return False
        if not avoid or self._group is None:
            return True
        places = self._ray.util.placement_group_table(self._group).get("bundles_to_node_id", {})
        return places.get(index) not in self._ids_of(avoid)

    def _ids_of(self, hosts: frozenset[str]) -> list[str]:
        nodes = self._ray.nodes() if hosts else ()
        return [node["NodeID"] for node in nodes if node["Alive"] and node["NodeManagerHostname"] in hosts]

    def take(self, timeout: float) -> str | None:
        if self._lent:
            return None
        if self._group is None:
            self._group = self._create()
            self._ready = self._group.ready()
            self._granted = self._ready.future()
        with contextlib.suppress(concurrent.futures.TimeoutError):
            self._granted.result(timeout)
            return None
        total = {name: sum(each.get(name, 0) for each in self._bundles) for name in self._bundles[0]}
        reason = f"waiting for Ray to reserve {packing.describe(total)}"
        if not packing.fits(self._bundles, machines := _machines(self._ray)):
            have = {name: sum(each.get(name, 0) for each in machines) for name in total}
            return f"{reason}. It has {packing.describe(have)}, so its autoscaler must add machines"
        return reason + (". If trials hold them all, reserve them with each trial" if self._in_trial else "")

    def _create(self) -> Any:
        ray = self._ray
        selectors = {}
        if (bad := self._ids_of(self._avoid)) and "bundle_label_selector" in inspect.signature(
            ray.util.placement_group
        ).parameters:
            selectors["bundle_label_selector"] = [{_NODE_ID: f"!in({','.join(bad)})"}] * len(self._bundles)
        group = ray.util.placement_group(self._bundles, self._strategy, **selectors)
        if self._in_worker:
            kind = ray.remote(by_value("_ray/cleanup_guard")["GroupGuard"])
            self._guard = kind.options(
                num_cpus=0, lifetime="detached", scheduling_strategy="DEFAULT"
            ).remote()
            self._lifeline = self._guard.never.remote()
            self._guard.watch.remote([self._lifeline], group)
        return group

    def open(self, index: int) -> tuple[Call, dict[str, str], Callable[[], object]]:
        ray, bundle = self._ray, dict(self._bundles[index])
        where = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(
            self._group, -1 if self._lent else index
        )
        own = {
            "num_cpus": bundle.pop("CPU"),
            "num_gpus": bundle.pop("GPU", 0),
            "memory": bundle.pop("memory", None),
        }
        kind = ray.remote(by_value("_shared/host")["AgentParent"])
        actor = kind.options(**own, resources=bundle, scheduling_strategy=where, max_restarts=0).remote()

        def call(method: str, *args: object) -> Any:
            answer = self._ray and getattr(actor, method).remote(*args)
            return answer.future().result()  # a thread inside `ray.get` would crash `ray.shutdown`

        users = ray.get_runtime_context().runtime_env.get("env_vars") or {}
        env = {name: value for name, value in users.items() if name.endswith(("_NUM_THREADS", "_THRESHOLD_"))}
        if own["num_gpus"]:
            env["CUDA_VISIBLE_DEVICES"] = call("ray_gpus")
        return call, env, lambda: self._ray.kill(actor)

    def free(self) -> None:
        if self._group is not None and not self._lent:
            self._ray.util.remove_placement_group(self._group)
        if self._guard is not None:
            self._ray.kill(self._guard)

    def explain(self, error: Exception) -> str:
        return f"Ray says: {one_line(error)}"
