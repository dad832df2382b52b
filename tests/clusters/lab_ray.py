"""A Ray cluster: a head with no CPUs beside the caller, and n1 and n2 with 1 CPU and 2 pretended GPUs."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import lab
import psutil

ADDRESS = f"{lab.CALLER}:6379"
CLIENT_ADDRESS = f"ray://{lab.CALLER}:10001"
_TOKEN = os.urandom(32).hex()
_SMALL = ["--object-store-memory=100000000", "--disable-usage-stats", "--block"]
_START = ["-m", "ray.scripts.scripts", "start", *_SMALL]


def quiet_env(home):
    """Without this file Ray probes cloud metadata addresses, even with usage statistics off."""
    assert os.environ.get("LAB_IS_OFFLINE"), "run this through tests/clusters/offline.sh"
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _TOKEN}


def join(node, cpus=1):
    command = [lab.PYTHON, *_START, f"--address={ADDRESS}", f"--node-ip-address={node.address}"]
    (node.folder / "ray.log").unlink(missing_ok=True)
    env = {**quiet_env(node.tmp / "home"), "CUDA_VISIBLE_DEVICES": "4,5"}
    return node.serve("ray", *command, f"--num-cpus={cpus}", "--num-gpus=2", env=env)


def wait_for(node, server):
    node.wait_for(server, "ray", lambda log: "Ray runtime started" in log)


def kill(server):
    """An orderly end takes half a minute."""
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(server.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                process.kill()
    server.kill()
    server.wait()


@contextlib.contextmanager
def cluster(cpus=1, **head_env):
    """Yields the nodes' servers by host. This process is connected as a driver."""
    import ray

    nodes, before = lab.nodes(), dict(os.environ)
    with tempfile.TemporaryDirectory() as home, open(lab.ROOT / "ray-head.log", "w") as log:
        os.environ.update(quiet_env(home), HOME=home, RAY_ADDRESS=ADDRESS, RAY_TMPDIR="/tmp")
        options = [f"--node-ip-address={lab.CALLER}", "--num-cpus=0", "--include-dashboard=false"]
        options += ["--ray-client-server-port=10001", f"--temp-dir=/tmp/ray-{os.urandom(3).hex()}"]
        # gRPC's fork handlers now and then abort the child that is to serve a Ray client.
        env = {**os.environ, "GRPC_ENABLE_FORK_SUPPORT": "0", **head_env}
        command = [sys.executable, *_START, "--head", *options]
        servers = {"head": subprocess.Popen(command, stdout=log, stderr=log, env=env)}
        try:
            servers.update({node: join(node, cpus) for node in nodes})
            for node in nodes:
                wait_for(node, servers[node])
            ray.init(ADDRESS, _node_ip_address=lab.CALLER)
            yield servers
        finally:
            ray.shutdown()
            for server in servers.values():
                kill(server)
            os.environ.clear()
            os.environ.update(before)
