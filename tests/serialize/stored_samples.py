"""Writes samples of all that a user's pickle can hold of torchgang: `python stored_samples.py FOLDER`.

It uses only the public interface, so any release can run it. `tests/fixtures/pickles-*` are its output.
"""

import contextlib
import functools
import importlib
import io
import os
import pickle
import random
import shutil
import sys
import tempfile
from pathlib import Path

import torchgang as tg
from torchgang import engines
from torchgang.compat import ray_tune
from torchgang.compat.torchx import specs

PUBLIC = [
    "torchgang",
    "torchgang.engines",
    "torchgang.integrations.lightning",
    "torchgang.compat.horovod",
    "torchgang.compat.horovod.torch",
    "torchgang.compat.multiprocessing",
    "torchgang.compat.pyspark",
    "torchgang.compat.ray_tune",
    "torchgang.compat.torchx.components.dist",
    "torchgang.compat.torchx.components.utils",
    "torchgang.compat.torchx.runner",
    "torchgang.compat.torchx.specs",
]


def public_names():
    found = {}
    for module in map(importlib.import_module, PUBLIC):
        for name in module.__all__:
            value = getattr(module, name)
            if callable(value) and "<" not in getattr(value, "__qualname__", "<"):
                found[module.__name__, name] = value
    return found


def comparable():
    """Values that are equal to those that any release makes."""
    role = specs.Role(
        "trainer",
        "image",
        resource=specs.Resource(1, 0, 512),
        retry_policy=specs.RetryPolicy.REPLICA,
        mounts=[specs.BindMount("/a", "/b"), specs.VolumeMount("v", "/c"), specs.DeviceMount("/d", "/d")],
    )
    replica = specs.ReplicaStatus(0, specs.AppState.RUNNING, "trainer", "host")
    return {
        "context": tg.Context(1, 4, 1, 2, 0, 2, "default", 0),
        "status": tg.Status(tg.State.RUNNING, 1, "a reason"),
        "module": tg.module("package.train"),
        "space": [tg.uniform(0, 1), tg.loguniform(1e-4, 1), tg.randint(1, 9)],
        "app": tg.App("app", [tg.Role("trainer", "train.py", workers=2)]),
        "capabilities": engines.Capabilities(detaches=False),
        "local": engines.Local(),
        "ssh": engines.SSH(["me@first:2222 slots=2", "second"]),
        "docker": engines.Docker("image", volumes=["/a:/b"]),
        "slurm": engines.Slurm(partition="gpu", sbatch={"mem": "4G"}),
        "kubernetes": engines.Kubernetes("image", namespace="team", keep_days=7.0),
        "ray": engines.Ray(resources={"disk": 1}),
        "dask": engines.Dask(),
        "spark": engines.Spark(include_driver=True),
        "app def": specs.AppDef("app", [role]),
        "app status": specs.AppStatus(specs.AppState.RUNNING, roles=[specs.RoleStatus("trainer", [replica])]),
        "app handle": specs.parse_app_handle("local_cwd://session/app"),
        "scheduler": ray_tune.ASHAScheduler(max_t=9),
    }


def arguments():
    """Of a job with checkpoints, which is resumed only if their digests are still the same."""
    import pyarrow

    values = comparable()
    plain = [values[name] for name in ("context", "status", "module", "space", "local", "app def")]
    return *plain, tg.report, tg.shard(pyarrow.table({"x": [1, 2, 3, 4]}))


def keep(context, status, module, space, engine, app, function, shard):
    """Returns the checkpoint that is there. Else it makes the samples, as a checkpoint and as the result."""
    if (saved := tg.load_checkpoint()) is not None:
        return saved
    samples = {"names": public_names(), "comparable": comparable(), **others(shard)}
    tg.save_checkpoint(samples)
    return samples


def others(shard):
    import torch

    from torchgang.compat.horovod.torch import Compression
    from torchgang.integrations.lightning import GangCallback

    errors = [tg.UsageError("wrong"), tg.JobFailed("failed", kind="hang", rank=3)]
    return {
        "tensor": torch.arange(4.0),
        "errors": errors,
        "resources": specs.named_resources,
        "data": [shard, shard.batches(2), torch.utils.data.DataLoader(shard, batch_size=2).dataset],
        "callback": GangCallback(save_each_epoch=True),
        "compression": [Compression.none, Compression.fp16],
    }


def reduced():
    """What needs one of torchgang's reducers. Earlier releases lose or refuse these."""
    import torch

    weight = torch.ones(2, requires_grad=True)
    weight.sum().backward()
    normed = torch.nn.Linear(2, 2)
    torch.nn.utils.parametrize.register_parametrization(normed, "weight", torch.nn.Tanh())
    return {
        "gradient": weight,
        "parametrized": normed,
        "script": torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)),
        "cached": functools.lru_cache(7)(abs),
        "singleton": random.random.__self__,
    }


def fail():
    raise specs.AppStatusError(comparable()["app status"], "it has failed")


def score(rate):
    return rate


def report_rate(config, checkpoint_dir=None):
    with ray_tune.distributed_checkpoint_dir(step=0) as folder:
        Path(folder, "state").write_text("saved")
    ray_tune.report(loss=config["rate"])


def own_classes_in(value):
    """Those of torchgang. Optuna's own objects differ from one release of it to the next."""
    found = set()

    class Finder(pickle.Pickler):
        def reducer_override(self, part):
            if isinstance(part, type) and part.__module__.startswith("torchgang"):
                found.add(part)
            return NotImplemented

    Finder(io.BytesIO()).dump(value)
    return sorted(found, key=str)


def store(path, function, *args, gang=None):
    job = (gang or tg.Gang(1)).submit(function, *args)
    with contextlib.suppress(tg.JobFailed):
        job.result()
    record = Path(os.environ["TORCHGANG_HOME"], "jobs", job.id)
    shutil.copy(next(record.rglob(f"rank-0{path.suffix}")), path)


def same(value):
    return value


@contextlib.contextmanager
def decorated():
    """A library's decorator, so this travels as its statement."""
    yield "entered"


def main(folder):
    import stored_samples as own  # so that the functions have the names that the tests give them

    store(folder / "samples.value", own.keep, *arguments(), gang=tg.Gang(1, checkpoint_dir=folder / "saved"))
    store(folder / "error.exception", own.fail)
    study = tg.Gang(1).tune(own.score, {"rate": [0.5]}, minimize=True, trials=1, show="nothing")
    study.optuna = own_classes_in(study.optuna)
    trainable = ray_tune.DistributedTrainableCreator(own.report_rate, num_workers=1)
    analysis = ray_tune.run(trainable, config={"rate": 0.5}, local_dir="ray", verbose=0)
    store(folder / "searches.value", own.same, {"study": study, "analysis": analysis, "trainable": trainable})
    bytecode = f"python-{sys.version_info[0]}.{sys.version_info[1]}.value"
    store(folder / bytecode, own.same, {"decorated": decorated, "domain": ray_tune.uniform(2, 2)})
    if "--no-reducers" not in sys.argv:
        store(folder / "reduced.value", own.reduced)


if __name__ == "__main__":
    (target := Path(sys.argv[1]).absolute()).mkdir(parents=True)
    with tempfile.TemporaryDirectory() as home:
        os.environ["TORCHGANG_HOME"] = home
        os.chdir(home)
        main(target)
