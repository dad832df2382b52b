from __future__ import annotations

import concurrent.futures
import contextlib
import importlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torchgang._control.plans import NodePlan, Resources
from torchgang._runtime.placement import Pool
from torchgang._spec.checks import refuse, switch
from torchgang._spec.errors import PlacementError, require
from torchgang._spec.options import JobOptions
from torchgang.engines._shared import packing as packing
from torchgang.engines._shared.hosted import Call, Reservation, by_value, open_pool
from torchgang.engines._shared.packing import Amounts
from torchgang.engines._shared.remote import RemoteEngine, text_option

# Ray's proxy now and then loses the server that it forks for a client.
_LOST_SERVER = "Starting Ray client server failed|Proxy failed to Connect to backend"
_STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")
_LAUNCHED = "ray.io/node-group"  # the label of nodes that KubeRay or Ray's cluster launcher has started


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
        interface: The network interface for training, or several to choose from, with commas.
        ports: The lowest and the highest port that torchgang may listen on.
        scratch: The folder on each node for code and working folders. Default: its temporary folder.
        start_timeout: Seconds to wait for busy resources, or for the autoscaler.
    """

    address: str | None = field(default=None, repr=False)
    strategy: str = field(default="PACK", kw_only=True)
    resources: Mapping[str, float] | None = field(default=None, kw_only=True, hash=False)
    autoscaling: bool | None = field(default=None, kw_only=True)

    shares_pool: ClassVar[bool] = False
    detaches: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        text_option("address", self.address)
        if self.autoscaling is not None:
            switch("autoscaling", self.autoscaling)
        if str(self.strategy).upper() not in _STRATEGIES:
            refuse("strategy", self.strategy, f"give one of {', '.join(_STRATEGIES)}")
        self._settle("strategy", self.strategy.upper())
        try:
            amounts = {str(name): float(amount) for name, amount in (self.resources or {}).items()}
        except (AttributeError, TypeError, ValueError):
            amounts = {"": 0}
        if not all(amount > 0 for amount in amounts.values()) or amounts.keys() & {"CPU", "GPU", "memory"}:
            refuse("resources", self.resources, "give custom resources, each with an amount above 0")
        self._settle("resources", amounts)

    def __repr__(self) -> str:
        return "Ray()"

    def plan(self, options: JobOptions, env: Mapping[str, str]) -> tuple[NodePlan, ...]:
        return self._checked(self._grouped(options))

    def plan_elastic(self, options: JobOptions, env: Mapping[str, str]) -> tuple[NodePlan, ...]:
        return self._grouped(options) if self._grows() else super().plan_elastic(options, env)

    def plan_app(self, roles: Sequence[JobOptions], env: Mapping[str, str]) -> tuple[NodePlan, ...]:
        return self._checked(super().plan_app(roles, env))

    def plan_parallel(self, options: JobOptions, env: Mapping[str, str]) -> Iterator[tuple[NodePlan, ...]]:
        nodes = self.plan(options, env)
        needs, count = [self._bundle(node.resources) for node in nodes], 1
        machines, grows = _machines(self._ray()), self._grows()
        yield nodes
        while grows or packing.fits(needs * (count := count + 1), machines):
            yield nodes

    def open(self) -> Pool:
        ray = self._ray()
        # Ray knows the caller's task only in the caller's thread.
        lent, in_worker = _lent_group(ray), _context(ray) is not None
        return open_pool(self, lambda requests: _Group(self, ray, requests, lent, in_worker))

    def describe(self, nodes: Sequence[NodePlan], options: JobOptions, job: str) -> str:
        bundles = "".join(f"    {self._bundle(node.resources)},\n" for node in nodes)
        return f"ray.util.placement_group([\n{bundles}], strategy={self.strategy!r})\n"

    def _bundle(self, request: Resources) -> dict[str, float]:
        return {**packing.amounts(request), **(self.resources or {})}

    def _grouped(self, options: JobOptions) -> tuple[NodePlan, ...]:
        ray = self._ray()
        offers = [_spare_bundles(_lent_group(ray)), _free(ray), _machines(ray)]
        return packing.fewest_nodes(options, self._bundle, *offers)

    def _checked(self, nodes: tuple[NodePlan, ...]) -> tuple[NodePlan, ...]:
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
        return any(_LAUNCHED in node.get("Labels", {}) for node in self._ray().nodes() if node["Alive"])

    def _ray(self) -> Any:
        ray = require("ray", "on='ray'", "ray")
        for tries_left in (1, 0):
            try:
                if not ray.is_initialized():
                    ray.init(self.address, ignore_reinit_error=True)
                break
            except Exception as error:
                if not tries_left or not re.search(_LOST_SERVER, str(error)):
                    raise PlacementError(f"Ray cannot be reached: {_reason(error)}.") from error
        return ray


def _reason(error: Exception) -> str:
    """Without the frames of a traceback that a server has sent."""
    text = re.sub(r"(?m)^Traceback .*\n(?: .*\n)*", "", str(error))
    return " ".join(text.split())[:500].rstrip(".") or type(error).__name__


def _context(ray: Any) -> Any:
    """None in a driver."""
    if ray.util.client.ray.is_connected():
        return None
    context = ray.get_runtime_context()
    return context if context.worker.mode == ray.WORKER_MODE else None


def _lent_group(ray: Any) -> Any:
    return _context(ray) and ray.util.get_current_placement_group()


def _spare_bundles(group: Any) -> list[Amounts]:
    """By Ray Tune's rule, a trial runs in the first bundle, and the others are for what it starts."""
    if not group:
        return []
    bundles: list[Amounts] = group.bundle_specs
    return bundles[1:] if _own_resources(importlib.import_module("ray")) else bundles


def _own_resources(ray: Any) -> Amounts:
    with contextlib.suppress(Exception):
        held: Amounts = _context(ray).get_assigned_resources()
        return held
    return {}


def _machines(ray: Any) -> list[Amounts]:
    """Less what the caller holds, which is not free before the job has ended."""
    own = _own_resources(ray)
    here = _context(ray).get_node_id() if own else None
    return [
        {name: have - own.get(name, 0) * (node["NodeID"] == here) for name, have in node["Resources"].items()}
        for node in ray.nodes()
        if node["Alive"]
    ]


def _free(ray: Any) -> list[Amounts]:
    with contextlib.suppress(Exception):  # Ray Client cannot tell
        if not ray.util.client.ray.is_connected():
            return list(ray._private.state.available_resources_per_node().values())
    return []


class _Group(Reservation):
    heals = True

    def __init__(
        self, engine: Ray, ray: Any, requests: Sequence[Resources], lent: Any, in_worker: bool
    ) -> None:
        self._engine, self._module, self._in_worker = engine, ray, in_worker
        self._bundles = [engine._bundle(request) for request in requests]
        self._lent = bool(lent) and packing.fits(self._bundles, _spare_bundles(lent))
        self._in_trial = bool(lent)
        self._group = lent if self._lent else None
        self._janitor: Any = None

    @property
    def _ray(self) -> Any:
        if not self._module.is_initialized():  # or the next call would start a new cluster
            raise ConnectionError("this process has been disconnected from it")
        return self._module

    def take(self, patience: float) -> str | None:
        if self._lent:
            return None
        if self._group is None:
            self._group = self._create()
            self._ready = self._group.ready()
            self._granted = self._ready.future()
        with contextlib.suppress(concurrent.futures.TimeoutError):
            self._granted.result(patience)
            return None
        total = {name: sum(each.get(name, 0) for each in self._bundles) for name in self._bundles[0]}
        reason = f"waiting for Ray to reserve {packing.describe(total)}"
        if not packing.fits(self._bundles, machines := _machines(self._ray)):
            have = {name: sum(each.get(name, 0) for each in machines) for name in total}
            return f"{reason}. It has {packing.describe(have)}, so its autoscaler must add machines"
        return reason + (". If trials hold them all, reserve them with each trial" if self._in_trial else "")

    def _create(self) -> Any:
        ray = self._ray
        group = ray.util.placement_group(self._bundles, self._engine.strategy)
        if self._in_worker:
            kind = ray.remote(by_value("_ray/cleanup_guard")["Janitor"])
            self._janitor = kind.options(
                num_cpus=0, lifetime="detached", scheduling_strategy="DEFAULT"
            ).remote()
            self._lifeline = self._janitor.never.remote()
            self._janitor.watch.remote([self._lifeline], group)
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
        kind = ray.remote(by_value("_shared/host")["Host"])
        actor = kind.options(**own, resources=bundle, scheduling_strategy=where, max_restarts=0).remote()

        def call(method: str, *args: object) -> Any:
            answer = self._ray and getattr(actor, method).remote(*args)
            return answer.future().result()  # a thread inside `ray.get` would crash `ray.shutdown`

        users = ray.get_runtime_context().runtime_env.get("env_vars") or {}
        env = {name: value for name, value in users.items() if name.endswith("_NUM_THREADS")}
        if own["num_gpus"]:
            env["CUDA_VISIBLE_DEVICES"] = call("ray_gpus")
        return call, env, lambda: self._ray.kill(actor)

    def free(self) -> None:
        if self._group is not None and not self._lent:
            self._ray.util.remove_placement_group(self._group)
        if self._janitor is not None:
            self._ray.kill(self._janitor)

    def explain(self, error: Exception) -> str:
        return f"Ray says: {_reason(error)}"
