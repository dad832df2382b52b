"""A login node for the test cluster, and a laptop's way to it.

The login node is Slurm's controller, behind a jump host. The laptop has neither Slurm's commands nor the
cluster's home folder, and reaches no compute node.
"""

import contextlib
import dataclasses
import os
from pathlib import Path

import lab
import psutil
from lab_containers import Machine, environment, folder, run, script

import torchgang as tg

LOGIN = "cluster"
WITH_CODE, CODE = "guarded", "246810"  # another name for it, which wants a second factor
SLURM_COMMANDS = ("sbatch", "squeue", "sinfo", "scontrol", "scancel", "srun")


@dataclasses.dataclass
class Site:
    config: Path
    home: Path  # on the cluster
    node: Machine
    jump: Machine

    def engine(self, **options):
        return tg.engines.Slurm(login=LOGIN, ssh_config=self.config, **options)

    def slurm(self, *command):
        return self.node.run("env", f"SLURM_CONF={lab.ROOT}/slurm/slurm.conf", *command)

    def logins(self):
        return (self.node.folder / "sshd.log").read_text().count("Accepted publickey")

    def received(self):
        """The bytes that have crossed the laptop's link to the cluster."""
        return int(self.node.run("cat", "/sys/class/net/login0/statistics/rx_bytes"))

    @contextlib.contextmanager
    def asleep(self):
        """The laptop is silent, and its connections are gone when it wakes."""
        with self.jump.unplugged():
            yield
            self.cut_connections()

    @contextlib.contextmanager
    def profile(self, line):
        before = (path := self.home / ".bash_profile").read_text()
        path.write_text(f"{before}{line}\n")
        try:
            yield
        finally:
            path.write_text(before)

    def cut_connections(self):
        for connection in psutil.Process(self.jump.sshd.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                connection.kill()


def _serve_ssh(host, name, state, *settings):
    settings = [*settings, f"AuthorizedKeysFile={state}/id.pub", "StrictModes=no", "PidFile=none"]
    host.run("mkdir", "-p", "/run/sshd")
    options = [f"-o{setting}" for setting in settings]
    server = host.serve(name, "/usr/sbin/sshd", "-Def", os.devnull, "-h", state / "host", *options)
    host.wait_for(server, name, lambda log: "Server listening" in log)
    return server


def _ask_for_a_code(host, state):
    """Returns sshd's settings for that. Only this host sees these rules for PAM."""
    (state / "pam").mkdir()
    script(state / "check", f'[ "$(tr -d "\\0")" = {CODE} ]')
    (state / "pam/sshd").write_text(
        f"auth requisite pam_exec.so expose_authtok {state}/check\n"
        + "".join(f"{kind} required pam_permit.so\n" for kind in ("auth", "account", "session"))
    )
    host.run("mount", "--bind", state / "pam", "/etc/pam.d")
    return [
        "Port=2222",
        "UsePAM=yes",
        "PermitRootLogin=yes",
        "AuthenticationMethods=publickey,keyboard-interactive",
    ]


@contextlib.contextmanager
def site(cluster):
    with contextlib.ExitStack() as stack:
        state, node = stack.enter_context(folder("login")), cluster.controller
        jump = stack.enter_context(Machine("jump", 29))
        # The login node takes SSH only over a wire of its own from the jump host.
        jump.ip(f"link add login0 type veth peer login0 netns {node._holder.pid}")
        for host, address in ((jump, "10.78.0.1/24"), (node, "10.78.0.2/24")):
            host.ip(f"addr add {address} dev login0")
            host.ip("link set login0 up")
        for host in (node, *cluster.nodes):
            host.ip(f"route add prohibit {lab.CALLER}")
            stack.callback(host.ip, f"route del prohibit {lab.CALLER}")
        home = cluster.shared / "a home"
        home.mkdir()
        (home / ".bash_profile").write_text(
            f"echo Welcome\nexport SLURM_CONF={os.environ['SLURM_CONF']} PATH={lab.PYTHON.parent}:$PATH\n"
        )
        for key in ("id", "host"):
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", state / key)
        jump.sshd = _serve_ssh(jump, "sshd", state)
        node.sshd = _serve_ssh(node, "sshd", state, at_home := f'SetEnv=HOME="{home}"')
        _serve_ssh(node, "sshd-with-code", state, at_home, *_ask_for_a_code(node, state))
        (state / "known_hosts").write_text(f"lab {(state / 'host.pub').read_text()}")
        (state / "config").write_text(
            f"Host jump\n  HostName {jump.address}\nHost {WITH_CODE}\n  Port 2222\n"
            f"Host {LOGIN} {WITH_CODE}\n  HostName 10.78.0.2\n  ProxyJump jump\n"
            f"Host *\n  IdentityFile {state}/id\n  IdentitiesOnly yes\n  IdentityAgent none\n"
            "  HostKeyAlias lab\n"
            f"  UserKnownHostsFile {state}/known_hosts\n  GlobalKnownHostsFile {os.devnull}\n"
        )
        (state / "bin").mkdir()
        for name in SLURM_COMMANDS:
            script(state / "bin" / name, f"echo {name} is not on this laptop >&2; exit 127")
        stack.enter_context(environment(PATH=f"{state}/bin:{os.environ['PATH']}"))
        stack.callback((made := Site(state / "config", home, node, jump)).cut_connections)
        yield made
