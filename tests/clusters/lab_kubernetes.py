"""Real Kubernetes: a control plane with CoreDNS, two nodes, and an etcd for rendezvous.

The caller is like a laptop. It has no route to the pods, and neither they nor their nodes have one to it.
"""

import contextlib
import dataclasses
import functools
import json
import resource
import subprocess
import sys
from pathlib import Path

import lab
from lab_containers import (
    CONTAINERD_SOCKET,
    IMAGE,
    OTHER_IMAGE,
    PAUSE_IMAGE,
    RUNC,
    Machine,
    attempt,
    environment,
    folder,
    images,
    run,
    start_containerd,
)

BIN = lab.ROOT / "kubernetes-programs/bin"
_STATE = lab.ROOT / "kubernetes"
_KUBECONFIG, _CERTIFICATE, _KEY = _STATE / "kubeconfig", _STATE / "tls.crt", _STATE / "tls.key"
_SERVICES = "10.96.0.0/16"
# A kubelet would set these for the whole machine, so each node gets copies that it is content with.
_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}
_CRI = """
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "{pause}"
  restrict_oom_score_adj = true  # root may lack CAP_SYS_RESOURCE
  cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{cni}"}}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  options = {{BinaryName = "{runc}"}}
"""
_COREFILE = f"""
.:53 {{
  kubernetes cluster.local in-addr.arpa ip6.arpa {{
    kubeconfig {_KUBECONFIG} lab
  }}
}}
"""


@dataclasses.dataclass
class Kubernetes:
    control: Machine
    hosts: tuple  # of the nodes
    etcd: str
    api_server: subprocess.Popen
    image: str = IMAGE
    other_image: str = OTHER_IMAGE

    @property
    def nodes(self):
        return [host.name for host in self.hosts]

    def kubectl(self, *args, input=None):
        """Always as the administrator, whatever a test has put in KUBECONFIG."""
        return run(BIN / "kubectl", "--kubeconfig", _KUBECONFIG, *args, input=input)

    @contextlib.contextmanager
    def without_api_server(self):
        self.api_server.kill()
        self.api_server.wait()
        try:
            yield
        finally:
            self.api_server = _serve_api(self.control)
            ready = functools.partial(attempt, self.kubectl, "get", "--raw", "/readyz")
            self.control.wait_for(self.api_server, "apiserver", lambda log: ready())

    @contextlib.contextmanager
    def without_node(self, name):
        """Its cable is pulled at the switch, so it keeps its routes. It gets no new pods either."""
        self.kubectl("cordon", name)
        lab._ip(f"link set to-{name} down")
        try:
            yield
        finally:
            lab._ip(f"link set to-{name} up")
            self.kubectl("uncordon", name)

    def kubeconfig_for(self, service_account, namespace="default"):
        token = self.kubectl("create", "token", service_account, "--namespace", namespace).strip()
        path = _STATE / f"kubeconfig-{namespace}-{service_account}"
        return _write_kubeconfig(path, self.control, {"token": token}, namespace)


def _write(path, value):
    path.write_text(json.dumps(value))
    return path


def _write_kubeconfig(path, control, user, namespace="default"):
    server = {"server": f"https://{control.address}:6443", "certificate-authority": str(_CERTIFICATE)}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "lab", "cluster": server}],
        "users": [{"name": "lab", "user": user}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab", "namespace": namespace}}],
        "current-context": "lab",
    }
    return _write(path, config)


@functools.cache
def _mount_programs():
    """They lie in the checkout, which the hosts do not see."""
    source = Path(sys.prefix, "kubernetes")
    assert source.exists(), f"{source} is missing: `make test-clusters` installs it"
    BIN.parent.mkdir()
    run("mount", "--bind", source, BIN.parent)


def _start_etcd(on, address, *options):
    url = f"http://{address}:2379"
    options += ("--listen-client-urls", url, "--advertise-client-urls", url)
    options += ("--listen-peer-urls", "http://127.0.0.1:2380", "--data-dir", "/var/lib/etcd")
    return on.serve("etcd", "etcd", *options)


def _start_api_server(control):
    # One certificate is the authority, the server and the administrator.
    names = f"subjectAltName=IP:{control.address},IP:10.96.0.1,DNS:kubernetes.default.svc"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", 7, "-addext", names]
    run(*command, "-subj", "/O=system:masters/CN=admin", "-keyout", _KEY, "-out", _CERTIFICATE)
    _write_kubeconfig(
        _KUBECONFIG, control, {"client-certificate": str(_CERTIFICATE), "client-key": str(_KEY)}
    )
    _start_etcd(control, "127.0.0.1")
    return _serve_api(control)


def _serve_api(control):
    options = {
        "etcd-servers": "http://127.0.0.1:2379",
        "advertise-address": control.address,
        "service-cluster-ip-range": _SERVICES,
        "authorization-mode": "RBAC",
        "tls-cert-file": _CERTIFICATE,
        "tls-private-key-file": _KEY,
        "client-ca-file": _CERTIFICATE,
        "kubelet-client-certificate": _CERTIFICATE,
        "kubelet-client-key": _KEY,
        "kubelet-preferred-address-types": "InternalIP",
        "service-account-key-file": _CERTIFICATE,
        "service-account-signing-key-file": _KEY,
        "service-account-issuer": "https://kubernetes.default.svc",
    }
    words = [f"--{name}={value}" for name, value in options.items()]
    return control.serve("apiserver", BIN / "kube-apiserver", *words)


def _start_controllers(control):
    common = ["--kubeconfig", _KUBECONFIG, "--leader-elect=false", "--secure-port=0"]
    control.serve("scheduler", BIN / "kube-scheduler", *common)
    options = ["--root-ca-file", _CERTIFICATE, "--service-account-private-key-file", _KEY]
    options += ["--flex-volume-plugin-dir", "/var/lib/flex"]
    control.serve("controllers", BIN / "kube-controller-manager", *common, *options)
    corefile = _STATE / "Corefile"
    corefile.write_text(_COREFILE)
    control.serve("coredns", BIN / "coredns", "-conf", corefile)


def _prepare_node(node, pods, others):
    for other in others:
        other.ip(f"route add {pods} via {node.address}")
    node.ip(f"route add {_SERVICES} dev eth0")
    node.ip(f"route add unreachable {lab.CALLER}")
    cni = node.folder / "cni"
    cni.mkdir()
    bridge = {"type": "bridge", "isDefaultGateway": True, "hairpinMode": True}
    bridge["ipam"] = {"type": "host-local", "subnet": pods}
    _write(cni / "pods.conflist", {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]})
    for name, value in _SYSCTLS.items():
        copy = _write(node.folder / name.replace("/", "."), value)
        node.run("mount", "--bind", copy, f"/proc/sys/{name}")
    start_containerd(node, settings=_CRI.format(pause=PAUSE_IMAGE, cni=cni, runc=RUNC))
    node.run("ctr", "--namespace", "k8s.io", "images", "import", images())


def _start_node(node, control):
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{CONTAINERD_SOCKET}",
        "authentication": {"x509": {"clientCAFile": str(_CERTIFICATE)}},
        "clusterDNS": [control.address],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "oomScoreAdj": 0,
        "failSwapOn": False,
        "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        "protectKernelDefaults": True,
        "volumePluginDir": "/var/lib/flex",
        "imageGCHighThresholdPercent": 100,  # a collected image could not be pulled again
        "evictionHard": {"memory.available": "100Mi"},
    }
    options = ["--config", _write(node.folder / "kubelet.json", settings), "--node-ip", node.address]
    server = node.serve("kubelet", BIN / "kubelet", "--kubeconfig", _KUBECONFIG, *options)
    options = ["--cluster-cidr=10.244.0.0/16", "--oom-score-adj=0"]
    options.append("--conntrack-max-per-core=0")  # or it sets the size of the whole machine's table
    node.serve("proxy", BIN / "kube-proxy", "--kubeconfig", _KUBECONFIG, *options)
    return server


@contextlib.contextmanager
def cluster():
    with contextlib.ExitStack() as stack:
        stack.enter_context(folder(_STATE.name))
        stack.enter_context(environment(KUBECONFIG=_KUBECONFIG, KUBECACHEDIR=_STATE / "cache"))
        _mount_programs()
        control = stack.enter_context(Machine("control", 50))
        api_server = _start_api_server(control)
        store = stack.enter_context(Machine("etcd", 53))
        etcd = _start_etcd(store, store.address, "--enable-v2")
        nodes = tuple(stack.enter_context(Machine(f"kube{n}", 50 + n, own_pids=True)) for n in (1, 2))
        for number, node in enumerate(nodes, 1):
            others = [host for host in (control, store, *nodes) if host is not node]
            _prepare_node(node, f"10.244.{number}.0/24", others)
        cluster = Kubernetes(control, nodes, f"{store.address}:2379", api_server)

        def succeeds(*args):
            return lambda log: attempt(cluster.kubectl, *args) is not None

        control.wait_for(api_server, "apiserver", succeeds("get", "--raw", "/readyz"))
        _start_controllers(control)
        kubelets = [_start_node(node, control) for node in nodes]
        gpus = {"nvidia.com/gpu": "2"}
        patch = json.dumps({"status": {"capacity": gpus, "allocatable": gpus}})
        for node, kubelet in zip(nodes, kubelets, strict=True):
            node.wait_for(kubelet, "kubelet", lambda log: "Successfully registered node" in log)
            node.wait_for(kubelet, "kubelet", succeeds("wait", "node", node.name, "--for=condition=Ready"))
            cluster.kubectl("patch", "node", node.name, "--subresource=status", "--patch", patch)
        # No pod starts until the controllers have made these, and lifted the new nodes' taints.
        defaults = succeeds("get", "serviceaccount/default", "configmap/kube-root-ca.crt")
        control.wait_for(api_server, "controllers", defaults)
        taints = ("get", "nodes", "--output", "jsonpath={..taints}")
        control.wait_for(api_server, "controllers", lambda log: not cluster.kubectl(*taints))
        store.wait_for(etcd, "etcd", lambda log: store.listens(2379))
        yield cluster
