import functools
import json
import os
import shutil
import socket
import subprocess
import sys
import time

import lab
import lab_gpus
import lab_ray
import pytest
from support import alive, wait_until
from work import (
    TrainsOnShards,
    check_a_bad_machine_is_replaced,
    saving_when_told,
    started,
    training,
    until_disturbed,
    where,
)

import torchgang as tg
from torchgang.compat import ray_tune
from torchgang.engines import Ray
from torchgang.testing import EngineContract

pytestmark = pytest.mark.cluster


def live_groups():
    import ray

    return [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]


@pytest.fixture(autouse=True)
def _every_group_is_released(ray_cluster):
    yield
    wait_until(lambda: not live_groups(), timeout=20)


class TestContract(EngineContract, TrainsOnShards):
    @pytest.fixture
    def make_engine(self):
        return functools.partial(Ray, lab_ray.ADDRESS)


def test_eight_workers_share_two_cpus_in_one_group_that_is_gone_on_return():
    with tg.Gang(8, on="ray", cpus_per_worker=0.25) as gang:
        results = gang.submit(where()).results()
        (group,) = live_groups()
        assert gang.run(bytes.upper, data := os.urandom(20 << 20)) == data.upper()
    assert not live_groups()
    assert list(group["bundles"].values()) == [{"CPU": 1}] * 2
    assert sorted((host, total) for host, total, _ in results) == [("n1", 8)] * 4 + [("n2", 8)] * 4


def test_fractions_of_a_gpu_are_rays_own():
    import ray

    def device():
        return os.environ["CUDA_VISIBLE_DEVICES"], tg.context().device

    with tg.Gang(2, on="ray", cpus_per_worker=0.5, gpus_per_worker=0.25, warm=False) as gang:
        assert gang.submit(device).results() == [("4", "cuda:0")] * 2
        wait_until(lambda: ray.available_resources().get("GPU") == 3.5)
    whole = tg.Gang(2, on="ray", cpus_per_worker=0.5, gpus_per_worker=1, warm=False)
    assert [(set(gpus), own) for gpus, own in whole.submit(device).results()] == [
        (set("4,5"), f"cuda:{index}") for index in range(2)
    ]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"workers": 3}, "3 workers x 1 CPU = 3 CPUs, but the cluster has 2 CPUs"),
        (
            {"workers": 2, "cpus_per_worker": 0.5, "gpus_per_worker": 8},
            "8 GPUs = 16 GPUs, but the cluster has 4",
        ),
        ({"workers": 1, "cpus_per_worker": 1.5}, "1.5 CPUs, and each must fit on one Ray node"),
        ({"on": Ray(resources={"TPU": 1})}, "1 CPU and 1 TPU, and each must fit"),
    ],
)
def test_an_impossible_request_fails_with_the_arithmetic(options, words):
    with pytest.raises(tg.PlacementError, match=words):
        tg.Gang(**{"on": "ray", **options}).run(int)


def test_a_job_that_waits_says_so_and_gives_its_place_up():
    with tg.Gang(2, on="ray", warm=False) as holder:
        holder.run(int)
        with pytest.raises(tg.PlacementError, match=r"within 3 s. It was waiting for Ray to reserve 1 CPU"):
            tg.Gang(1, on=Ray(start_timeout=3)).run(int)
        assert len(live_groups()) == 1


def test_an_agent_that_cannot_start_says_why():
    with pytest.raises(tg.PlacementError, match=r"n\d: it has no interface ib0"):
        tg.Gang(2, on=Ray(interface="ib0")).run(int)


def test_a_killed_actor_is_replaced_within_the_group(nodes):
    job = tg.Gang(2, on="ray", backend="gloo", max_disruptions=1).submit(until_disturbed(2))
    worker = training(nodes)[0]
    groups = [group["placement_group_id"] for group in live_groups()]
    next(parent for parent in worker.parents() if parent.cmdline()[0].startswith("ray::")).kill()
    assert (job.results(), job.status().attempt) == ([("saved", 2)] * 2, 1)
    assert len(groups) == 1 and not alive(worker)


def test_a_machine_with_hardware_errors_is_replaced(capsys):
    check_a_bad_machine_is_replaced("ray", capsys)


def test_trials_run_side_by_side_and_the_extra_machines_are_given_back():
    def trial(x):
        time.sleep(0.5)
        return {"loss": x, "host": socket.gethostname()}

    with tg.Gang(1, on="ray", warm=False) as gang:
        study = gang.tune(trial, {"x": range(6)}, minimize="loss", sampler="grid")
        hosts = {each.result()["host"] for each in study.trials}
        assert len(live_groups()) == 1
    assert hosts == {"n1", "n2"} and study.best_params == {"x": 0}


def test_the_old_tune_interface_runs_on_ray_and_its_files_come_back(tmp_path):
    def train(config, checkpoint_dir=None):
        import torch.distributed as dist

        with ray_tune.distributed_checkpoint_dir(step=1) as folder, open(f"{folder}/state", "w") as file:
            file.write(socket.gethostname())
        open("note", "w").close()
        ray_tune.report(size=dist.get_world_size())

    trainable = ray_tune.DistributedTrainableCreator(train, num_workers=8, num_cpus_per_worker=0.25)
    analysis = ray_tune.run(trainable, metric="size", mode="max", local_dir=tmp_path / "results")
    assert analysis.best_result["size"] == 8
    with open(f"{analysis.best_checkpoint}/state") as file:
        assert file.read() in ("n1", "n2")
    assert os.path.exists(f"{analysis.best_logdir}/worker_0/note")


def in_a_worker(body):
    """The nodes have no torchgang, so a caller there is given one."""
    folder = lab.ROOT / "for-callers"
    if not folder.exists():
        shutil.copytree(os.path.dirname(tg.__file__), folder / "torchgang")
        for name in ("cloudpickle", "pathspec"):
            (folder / name).symlink_to(lab.ROOT / "packages" / name)
    source = f"import sys, os\nsys.path.append({str(folder)!r})\nos.chdir('/tmp/home')\n"
    source += f"import torchgang as tg\n{body}"

    def run(*_):
        exec(source, names := {})
        return names["value"]

    return run


SIZE = "lambda: int(__import__('os').environ['WORLD_SIZE'])"


def test_from_inside_a_task_whose_own_cpu_is_counted_and_whose_death_frees_the_group():
    import ray

    def task(body):
        return ray.remote(num_cpus=0.5, max_retries=0)(in_a_worker(body)).remote()

    gang = "tg.Gang(3, on='ray', cpus_per_worker=0.5, warm=False)"
    assert ray.get(task(f"value = {gang}.run({SIZE})")) == 3
    with pytest.raises(Exception, match=r"has 1.5 CPUs, apart from what the calling task holds"):
        ray.get(task("tg.Gang(2, on='ray').run(int)"))
    with pytest.raises(ray.exceptions.WorkerCrashedError):
        ray.get(task(f"with {gang} as gang:\n  gang.run(int)\n  os._exit(1)"))


def test_from_inside_a_tune_trial_that_has_reserved_room_for_the_gang(tmp_path):
    from ray import tune

    run = in_a_worker(
        f"value = {{'size': tg.Gang(3, on='ray', cpus_per_worker=0.5, warm=False).run({SIZE})}}"
    )
    trainable = tune.with_resources(lambda config: run(), tune.PlacementGroupFactory([{"CPU": 0.5}] * 4))
    results = tune.Tuner(trainable, run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0)).fit()
    assert results[0].metrics["size"] == 3


def test_the_command_line_over_ray_client(write, cli):
    write("train.py", "import os, socket; print('on', socket.gethostname(), os.environ['WORLD_SIZE'])")
    done = cli("--on=ray", "-o", f"address={lab_ray.CLIENT_ADDRESS}", "--nnodes=2", "train.py")
    assert "on n1 2" in done.stdout and "on n2 2" in done.stdout


@pytest.mark.parametrize("has_labels", [True, False])
def test_an_autoscaler_gets_time(write, python, has_labels):
    head = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"  # as Ray's pretended cloud has it
    kinds = {"ray.head.default": ({}, 0), "big": ({"CPU": 3}, 1)}
    cloud = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
    config = {
        "cluster_name": "lab",
        "max_workers": 1,
        "provider": {"type": "external", "module": cloud, "head_node_id": head, "launch_multiple": True},
        "available_node_types": {
            name: {"resources": resources, "node_config": {}, "max_workers": most}
            for name, (resources, most) in kinds.items()
        },
        "head_node_type": "ray.head.default",
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{
            f"{when}_commands": []
            for when in ("setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
        },
    }
    config["provider"].update(use_node_id_as_ip=True, disable_node_updaters=True)
    write("cluster.json", json.dumps(config))
    write(
        "caller.py",
        f"import torchgang as tg\nprint('size', tg.Gang(3, on='ray', warm=False, timeout=30).run({SIZE}))",
    )
    start = "ray start --head --num-cpus=0 --include-dashboard=false --autoscaling-config=$PWD/cluster.json"
    alone = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-ec"]
    alone += [f'ip link set lo up; {start} --object-store-memory=100000000; RAY_ADDRESS=auto "$@"', "alone"]
    env = {
        "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
        "RAY_TMPDIR": f"/tmp/r{os.urandom(2).hex()}",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_NODE_TYPE_NAME": "ray.head.default",  # as `ray up` and KubeRay set it
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": head,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head,
    }
    if not has_labels:  # as before Ray 2.49, where only the autoscaler's status tells
        del env["RAY_NODE_TYPE_NAME"]
        env["RAY_enable_autoscaler_v2"] = "0"
        caller = """
            import time, ray, torchgang as tg
            from ray.experimental.internal_kv import _internal_kv_get
            ray.init()
            while b"ray.head" not in (_internal_kv_get("__autoscaling_status") or b""):
                time.sleep(0.1)
            nodes = tg.engines.Ray().plan(tg.engines.JobOptions(workers=3), {})
            print("size", sum(node.workers for node in nodes))
        """
        write("caller.py", caller)
    assert "size 3" in python("caller.py", prefix=alone, env=env).stdout


def test_in_a_ray_job_a_gang_has_only_the_gpus_that_ray_has_reserved(python, write):
    import ray

    @ray.remote(num_gpus=1, num_cpus=0)
    class Other:
        def gpu(self):
            return socket.gethostname(), int(ray.get_gpu_ids()[0])

    driver = f"""
        import lab_gpus, ray, torchgang as tg
        # Ray's job supervisor sets this, and the job's actors inherit it.
        ray.init(runtime_env={{"env_vars": {{"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}}})
        on = tg.engines.Ray(python="{lab_gpus.python()}")
        print(lab_gpus.placed(on, 3, workers_per_node=1, cpus_per_worker=0.25, gpus_per_worker=1, code=()))
    """
    other = Other.remote()
    try:
        free = sorted(
            {(host, gpu) for host in ("n1", "n2") for gpu in (4, 5)} - {ray.get(other.gpu.remote())}
        )
        said = python(write("driver.py", driver), env={"PYTHONPATH": str(lab.CHECKOUT / "tests/clusters")})
        assert said.stdout.endswith(f"{(free, 'nccl')}\n")
    finally:
        ray.kill(other)


def test_a_node_that_is_drained_gives_notice_and_another_is_asked_for():
    import ray

    host = lab.host("master")  # the cluster's own nodes stay as they are
    lab_ray.wait_for(host, server := lab_ray.join(host, cpus=2))
    try:
        (node,) = (each["NodeID"] for each in ray.nodes() if each["NodeManagerHostname"] == "master")
        job = tg.Gang(1, on="ray", cpus_per_worker=2, max_disruptions=1, warm=False).submit(
            saving_when_told()
        )
        started(job, 1)
        drain = [
            "drain-node",
            f"--node-id={node}",
            "--reason=DRAIN_NODE_REASON_PREEMPTION",
            "--reason-message=x",
        ]
        subprocess.run([sys.executable, "-m", "ray.scripts.scripts", *drain], check=True)
        wait_until(lambda: "waiting for Ray" in (job.status().reason or ""))
        assert job.checkpoint() == "saved in time"
        job.cancel()
    finally:
        lab_ray.kill(server)
        wait_until(lambda: ray.cluster_resources()["CPU"] == 2)
