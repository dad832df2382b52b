"""Real Slurm: a controller and two nodes, with the caller as the login node. There is no slurmdbd.

The nodes resolve each other's names, but each takes its own for 127.0.1.1. The caller resolves none.
"""

import contextlib
import dataclasses
import shutil
import subprocess
import sys
from pathlib import Path

import lab
from lab_containers import Machine, attempt, environment, folder, run, script

_CONFIG = """
ClusterName=lab
SlurmctldHost={controller.name}({controller.address})
SlurmUser=root
StateSaveLocation=/var/lib/slurmctld
SlurmdSpoolDir=/var/lib/slurmd
SlurmdParameters=config_overrides
ProctrackType=proctrack/cgroup
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
PropagateResourceLimits=NONE
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
GresTypes=gpu
# Only backfill starts heterogeneous jobs.
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=1
# A requeued job waits this long. Slurm takes no less.
AuthInfo=cred_expire=5
KillWait=5
SlurmdTimeout=30
ReturnToService=2
NodeName=DEFAULT CPUs=4 RealMemory=8000 Gres=gpu:2
{nodes}
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=main Nodes=ALL Default=YES
PartitionName=other Nodes=ALL
PartitionName=spare Nodes=ALL GraceTime=120
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
_PREPARE = (
    "mkdir /run/munge /var/lib/slurmctld /var/lib/slurmd; for i in 0 1; do mknod /run/gpu$i c 1 3; done"
)

APPTAINER = Path(shutil.which("apptainer") or "/opt/apptainer/bin/apptainer").parent
# The images are nearly empty, and get these from the node.
MOUNTS = [
    f"{path}:{path}:ro"
    for path in sorted({"/usr", sys.base_prefix, f"{lab.ROOT}/python", f"{lab.ROOT}/packages"})
]
# Stands in for Pyxis: srun takes its options, and has Apptainer do what Enroot would.
_PYXIS = """
import os, sys
words = sys.argv[1:]
if words == ["--help"]:
    sys.exit(print("      --container-image=[USER@][REGISTRY#]IMAGE[:TAG]|PATH"))
end = next(at for at, word in enumerate(words) if not word.startswith("--"))
own = dict(word.partition("=")[::2] for word in words[:end] if "container" in word)
if not own:
    os.execv(SRUN, ["srun", *words])
mounts = [mount.removesuffix(":nofail+silent") for mount in own["--container-mounts"].split(",")]
mounts = [mount for mount in mounts if os.path.exists(mount.split(":")[0])]
inside = ["exec", "--no-privs", "--no-mount=tmp,home,cwd", "--pwd=/"]
os.environ["BY"] = "pyxis"
inside += ["--bind", ",".join(mounts)]
plain = [word for word in words[:end] if "container" not in word and word != "--no-privs"]
os.execv(SRUN, ["srun", *plain, APPTAINER, *inside, own["--container-image"], *words[end:]])
"""


@dataclasses.dataclass
class Slurm:
    nodes: tuple
    controller: Machine
    shared: Path


def _munged(state, name):
    files = ["--key-file", state / "munge.key", "--seed-file", state / f"{name}.seed"]
    return ["/usr/sbin/munged", "--foreground", "--force", *files]


@contextlib.contextmanager
def _munged_on_the_caller(state):
    Path("/run/munge").mkdir(exist_ok=True)
    with open(state / "munged.log", "wb") as log:
        server = subprocess.Popen(_munged(state, "caller"), stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        yield
    finally:
        server.terminate()
        server.wait()


@contextlib.contextmanager
def cluster(size=2):
    with contextlib.ExitStack() as stack:
        state, shared = stack.enter_context(folder("slurm")), stack.enter_context(folder("shared"))
        controller = stack.enter_context(Machine("slurmctl", 30))
        nodes = tuple(
            stack.enter_context(Machine(f"slurm{number}", 30 + number)) for number in range(1, size + 1)
        )
        hosts, config = (controller, *nodes), state / "slurm.conf"
        lines = "\n".join(f"NodeName={node.name} NodeAddr={node.address}" for node in nodes)
        config.write_text(_CONFIG.format(controller=controller, nodes=f"{lines} Features=fast"))
        (state / "gres.conf").write_text("Name=gpu File=/run/gpu[0-1] Flags=nvidia_gpu_env\n")
        (state / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        run("/usr/sbin/mungekey", "--create", "--keyfile", state / "munge.key")
        stack.enter_context(_munged_on_the_caller(state))
        stack.enter_context(environment(SLURM_CONF=config))
        for host in hosts:
            with open(host.folder / "hosts", "a") as names:
                names.writelines(f"{other.address} {other.name}\n" for other in hosts if other is not host)
            host.run("sh", "-ec", _PREPARE)
            server = host.serve("munged", *_munged(state, host.name))
            host.wait_for(server, "munged", lambda log: "work thread" in log)
        env = {"SLURM_CONF": str(config)}
        server = controller.serve("slurmctld", "slurmctld", "-D", env=env)
        controller.wait_for(server, "slurmctld", lambda log: controller.listens(6817))
        for node in nodes:
            node.serve("slurmd", "slurmd", "-D", env=env)
        states = ("sinfo", "--noheader", "--partition", "main", "--format", "%D %t")
        controller.wait_for(server, "slurmctld", lambda log: attempt(run, *states) == f"{size} idle\n")
        yield Slurm(nodes, controller, shared)


def images(parent):
    """A sandbox, a .sif and a .sqsh. Only they have /image, with their `python3` and a `name`."""
    assert (APPTAINER / "apptainer").exists(), "there is no Apptainer. `make test-clusters` installs it"
    sandbox, sif, sqsh = (parent / name for name in ("sandbox", "image.sif", "image.sqsh"))
    if not sandbox.exists():
        for name in (
            "usr",
            "etc",
            "tmp",
            "var/tmp",
            "proc",
            "sys",
            "dev",
            "root",
            "image",
            ".singularity.d/env",
        ):
            (sandbox / name).mkdir(parents=True)
        for name in ("bin", "lib", "lib64"):
            (sandbox / name).symlink_to(f"usr/{name}")
        script(sandbox / "image/python3", f'IN_IMAGE=yes exec {lab.PYTHON} "$@"')
        (sandbox / ".singularity.d/env/10-path.sh").write_text("export PATH=/image:/usr/bin\n")
        (sandbox / "image/name").write_text("sandbox")
        run(
            APPTAINER / "apptainer",
            "build",
            sif,
            sandbox,
            env={"PATH": f"{APPTAINER}:/usr/bin", "HOME": "/tmp"},
        )
        (sandbox / "image/name").write_text("other")
        run(APPTAINER / "mksquashfs", sandbox, sqsh)
    return sandbox, sif, sqsh


def pyxis(parent):
    """Returns a folder for PATH, whose srun acts as if it had Pyxis."""
    (bin := parent / "pyxis").mkdir(exist_ok=True)
    paths = f"SRUN, APPTAINER = {shutil.which('srun')!r}, '{APPTAINER}/apptainer'"
    (bin / "srun").write_text(f"#!{lab.PYTHON}\n{paths}\n{_PYXIS}")
    (bin / "srun").chmod(0o755)
    return bin
