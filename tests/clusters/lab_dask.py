"""A Dask cluster: a scheduler on a host of its own, and a worker of one thread on n1 and n2."""

import contextlib

import lab

ADDRESS = "tcp://10.77.0.20:8786"


@contextlib.contextmanager
def cluster():
    """Yields a client. The workers have nannies, so they are daemonic, and no route to the caller."""
    import distributed

    master, nodes, needed = lab.host("master"), lab.nodes(), lab.ROOT / "for-dask"
    needed.mkdir()
    for package in (lab.ROOT / "packages").iterdir():
        if package.name.startswith(("cloudpickle", "psutil")):
            (needed / package.name).symlink_to(package)
    # A PYTHONPATH would reach torchgang's workers too, which must do without.
    main = f"import sys; sys.path.append({str(needed)!r}); from dask.__main__ import main; main()"
    dask, route = [lab.PYTHON, "-c", main], f"prohibit {lab.CALLER}/32"
    servers = [master.serve("dask", *dask, "scheduler", "--host", master.address, "--no-dashboard")]
    with contextlib.ExitStack() as stack:
        for node in nodes:
            stack.enter_context(node.changed(f"route add {route}", f"route del {route}"))
            options = ["--host", node.address, "--nthreads=1", "--no-dashboard", "--memory-limit=4GiB"]
            servers.append(
                node.serve("dask", *dask, "worker", ADDRESS, *options, env={"CUDA_VISIBLE_DEVICES": "4,5"})
            )
        for server in servers:
            stack.callback(server.wait)
            stack.callback(server.terminate)
        client = stack.enter_context(distributed.Client(ADDRESS, timeout=120))
        client.wait_for_workers(2, timeout=120)
        yield client
