"""The controller's stages for remote nodes, against model nodes."""

from dataclasses import replace

import pytest
from world import World, machine, plan

from torchgang._control import routes
from torchgang._control.interface import CancelRequested, NodeDown, NodePending, Place
from torchgang._control.plans import Resources
from torchgang._protocol.events import Notice, Retrying, Waiting
from torchgang._protocol.messages import Beacon, Collect, Failure, Prepare, Probe, Start, Stop
from torchgang._spec.status import State


def submitted(machines=None, blocked=None, python_version=None, **options):
    world = World()
    world.machines, world.blocked = machines or {}, blocked or world.blocked
    job = plan(remote=True, **{"workers": 2, "workers_per_node": 1, **options})
    role = replace(job.roles[0], program=replace(job.roles[0].program, kind="function"))
    world.submit(replace(job, roles=(role,), python_version=python_version))
    return world


def refusal(world):
    world.settle()
    (report,) = world.outcomes["j"].reports
    assert report.failure.kind == "placement" and not world.orders(Prepare)
    return report.host, report.failure.summary


def harvesting(**options):
    world = submitted(**options)
    world.deliver_all()
    for pair in world.workers():
        world.end_worker(*pair)
    while not world.orders(Collect):
        (world.deliveries() or world.stops())[0]()
    return world


def test_workers_use_the_address_that_peers_reached_and_their_nodes_variables():
    world = submitted(env={"A": "1"})
    world.deliver_all()
    first, second = world.orders(Prepare)
    assert (first.store_host, second.store_host) == ("10.0.0.0", None)
    assert (second.env["GLOO_SOCKET_IFNAME"], second.nccl_interface) == ("eth0", "=eth0")
    assert (second.inherit, second.env["A"]) == (["HOME"], "1")
    assert world.orders(Start)[1].workers[0].env["MASTER_ADDR"] == "10.0.0.0"


def test_nodes_of_one_machine_stay_on_loopback_and_share_its_gpus():
    world = submitted({"n1": machine("n0")}, gpus_per_worker=2)
    world.deliver_all()
    assert not world.orders(Probe) and world.orders(Prepare)[0].store_host == "127.0.0.1"
    seen = [start.workers[0].env["CUDA_VISIBLE_DEVICES"] for start in world.orders(Start)]
    assert seen == ["n0-GPU-aa,n0-7", "n0-MIG-b/1,n0-0"]


def _sharing_a_machine(uuids, request=None):
    """Two nodes that each call their GPU "0"."""
    world = World()
    world.check_gpus = lambda: None  # it goes by their numbers
    world.machines = {f"n{at}": machine("n0", gpus=["0"], gpu_uuids=[uuid]) for at, uuid in enumerate(uuids)}
    job = plan(remote=True, workers=2, workers_per_node=1, gpus_per_worker=1)
    world.submit(
        replace(job, nodes=tuple(replace(node, resources=request or Resources()) for node in job.nodes))
    )
    return world


def test_gpus_are_told_apart_by_uuid_and_what_a_scheduler_has_granted_is_trusted():
    for world in (_sharing_a_machine("ab"), _sharing_a_machine("00", Resources(gpus=1))):
        world.deliver_all()
        assert [start.workers[0].env["CUDA_VISIBLE_DEVICES"] for start in world.orders(Start)] == ["0", "0"]
    assert "need 2 GPUs, but it offers 1" in refusal(_sharing_a_machine("aa"))[1]


@pytest.mark.parametrize(
    ("found", "options", "words"),
    [
        ({"gpus": [], "other_gpus": "AMD's GPUs (ROCm)"}, {"gpus_per_worker": 1}, "it has AMD's GPUs (ROCm)"),
        ({"gpus": ["0"]}, {"backend": "nccl"}, "a GPU for each of its 2 workers, but it has 1"),
    ],
)
def test_a_node_whose_gpus_cannot_serve_is_named(found, options, words):
    host, text = refusal(submitted({"n1": machine("n1", **found)}, workers=4, workers_per_node=2, **options))
    assert host == "n1" and words in text


def test_an_unreachable_pair_is_named_with_the_addresses():
    def blocked(node, address):
        return address.startswith("172.") or (node, address) == ("n2", "10.0.0.1")

    _, text = refusal(submitted(workers=3, blocked=blocked))
    assert text.startswith("n2 cannot reach n1 on port 7. Tried 172.17.0.1 on docker0 (refused), 10.0.0.1 on")


def test_gloo_gets_addresses_of_one_family():
    def choose(*addresses):
        sites = [
            routes.Peer("h", Beacon(1, str(n), dict.fromkeys(own, "e"))) for n, own in enumerate(addresses)
        ]
        fine = {site.beacon.token: dict.fromkeys(site.beacon.addresses, "") for site in sites}
        return routes.choose(sites, [fine] * len(sites))

    assert choose(["10.0.0.1", "fd00::1"], ["fd00::2"]) == ["fd00::1", "fd00::2"]
    with pytest.raises(routes.Unreachable, match="only IPv4 and others only IPv6"):
        choose(["10.0.0.1"], ["fd00::2"])


def test_the_survey_grows_linearly_and_misses_no_one():
    dialled = [routes.peers(index, 1000) for index in range(1000)]
    assert max(map(len, dialled)) <= 16 and {peer for peers in dialled for peer in peers} == set(range(1000))


@pytest.mark.parametrize(
    ("found", "options", "said"),
    [
        (
            {"python_version": "3.12"},
            {"python_version": "3.11"},
            "/py is Python 3.12, but the caller is 3.11",
        ),
        ({"has_torch": False}, {}, "/py has no torch. Run `/py -m pip install torch`"),
        ({"gpus": ["0"]}, {"gpus_per_worker": 2}, "need 2 GPUs, but it offers 1"),
        ({"cpus": 2}, {"cpus_per_worker": 4}, "it has 2 CPUs, but cpus_per_worker=4"),
        ({"memory": 1 << 30}, {"memory_per_worker": "2GiB"}, "need 2 GiB, but it has 1.0"),
    ],
)
def test_an_unfit_node_is_named(found, options, said):
    host, text = refusal(submitted({"n1": machine("n1", **found)}, **options))
    assert host == "n1" and said in text


def test_another_python_will_do_for_importable_code():
    world = submitted({"n1": machine("n1", python_version="3.12")})
    world.settle()
    assert world.outcomes["j"].state is State.SUCCEEDED


def test_a_login_that_fails_is_not_tried_again_but_an_agent_that_died_is_replaced():
    world = submitted()
    world.handle(NodeDown("n1", world.agents["n1"], "wrong key"))
    assert refusal(world) == (None, "wrong key")
    assert len([effect for effect in world.effects if isinstance(effect, Place)]) == 2

    world = submitted()
    world.deliveries()[0]()
    world.lose("n0")
    world.settle()
    assert world.outcomes["j"].state is State.SUCCEEDED


def test_a_reason_to_wait_is_told_once():
    world = submitted()
    for node in ("n0", "n1"):
        world.handle(NodePending(node, world.agents[node], "busy"))
    assert [effect for effect in world.effects if isinstance(effect, Waiting)] == [Waiting("j", "busy")]


@pytest.mark.parametrize(
    ("outputs", "asked"), [(None, [["/"], ["/"]]), ("a", [["a"], ["a"]]), ([], [[], []])]
)
def test_what_is_asked_of_each_node_at_the_end(outputs, asked):
    assert [order.patterns for order in harvesting(outputs=outputs).orders(Collect)] == asked


@pytest.mark.parametrize(("outputs", "state"), [(None, State.SUCCEEDED), ("model.pt", State.FAILED)])
def test_a_node_that_is_lost_with_named_outputs_fails_the_job(outputs, state):
    world = harvesting(outputs=outputs)
    world.links["n1", world.agents["n1"]].clear()
    world.lose("n1")
    world.settle()
    assert world.outcomes["j"].state is state


@pytest.mark.parametrize(("outputs", "state"), [(None, State.SUCCEEDED), ("model.pt", State.CANCELLED)])
def test_an_interrupt_cuts_the_return_of_files_short(outputs, state):
    world = harvesting(outputs=outputs)
    world.handle(CancelRequested("j"))
    assert [order.signal for order in world.orders(Stop)] == ["SIGKILL"] * 2
    world.settle()
    assert world.outcomes["j"].state is state


def failed_once(writers, **options):
    """Until the nodes are asked for their files, or the job restarts."""
    world = submitted(max_restarts=1, **options)
    world.writers = writers
    world.deliver_all()
    world.end_worker(*world.workers()[0], Failure("exception", "planted", 0))
    while not world.orders(Collect) and not told(world, Retrying):
        (world.deliveries() or world.stops())[0]()
    return world


def told(world, kind):
    return [effect for effect in world.effects if isinstance(effect, kind)]


@pytest.mark.parametrize(("writers", "outputs"), [(set(), None), ({"n1"}, [])])
def test_a_restart_without_files_waits_for_nothing_more(writers, outputs):
    world = failed_once(writers, outputs=outputs)
    assert told(world, Retrying) and not world.orders(Collect)
    world.settle()
    assert not any(order.sharing.incoming for order in world.orders(Prepare))


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_restart_waits_for_the_nodes_that_have_files_and_says_so(is_lost):
    world = failed_once({"n1"})
    assert [(order.node, order.last) for order in world.orders(Collect)] == [(1, False)]
    for _ in range(3):
        world.advance(2)
    assert len(told(world, Notice)) == 1 and not told(world, Retrying)
    if is_lost:
        world.links["n1", world.agents["n1"]].clear()
        world.lose("n1")
    world.settle()
    assert [order.sharing.incoming for order in world.orders(Prepare)] == [False, False, True, True]
    assert world.outcomes["j"].state is State.SUCCEEDED


def test_a_job_that_is_cancelled_before_its_restart_still_waits_for_its_last_files():
    world = failed_once({"n0", "n1"})
    world.handle(CancelRequested("j"))
    for link in world.links.values():
        world.handle(link.popleft())
    assert not world.outcomes
    world.settle()
    assert (world.outcomes["j"].state, world.outcomes["j"].attempt) == (State.CANCELLED, 0)
