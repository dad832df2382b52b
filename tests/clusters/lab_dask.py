"""A Dask cluster: a scheduler on a host of its own, and a worker of one thread on n1 and n2."""

import contextlib

import lab

ADDRESS = "tcp://10.77.0.20:8786"
_NEEDED = lab.ROOT / "for-dask"
# A PYTHONPATH would reach torchgang's workers too, which must do without.
_DASK = [
    lab.PYTHON,
    "-c",
    f"import sys; sys.path.append({str(_NEEDED)!r}); from dask.__main__ import main; main()",
]


def join(node, threads=1):
    options = ["--host", node.address, f"--nthreads={threads}", "--no-dashboard", "--memory-limit=4GiB"]
    return node.serve("dask", *_DASK, "worker", ADDRESS, *options, env={"CUDA_VISIBLE_DEVICES": "4,5"})


@contextlib.contextmanager
def cluster():
    """Yields a client. The workers have nannies, so they are daemonic, and no route to the caller."""
    import distributed

    master, nodes = lab.host("master"), lab.nodes()
    _NEEDED.mkdir()
    for package in (lab.ROOT / "packages").iterdir():
        if package.name.startswith(("cloudpickle", "psutil")):
            (_NEEDED / package.name).symlink_to(package)
    route = f"prohibit {lab.CALLER}/32"
    servers = [master.serve("dask", *_DASK, "scheduler", "--host", master.address, "--no-dashboard")]
    with contextlib.ExitStack() as stack:
        for node in nodes:
            stack.enter_context(node.changed(f"route add {route}", f"route del {route}"))
            servers.append(join(node))
        for server in servers:
            stack.callback(server.wait)
            stack.callback(server.terminate)
        client = stack.enter_context(distributed.Client(ADDRESS, timeout=120))
        client.wait_for_workers(2, timeout=120)
        yield client
