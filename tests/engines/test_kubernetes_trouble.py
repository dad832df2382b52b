"""Which of a cluster's troubles are waited out. The API server is a stand-in here."""

import http.server
import json
import queue
import threading
import types
from unittest import mock
from urllib.parse import urlsplit

import pytest

from torchgang.engines import Kubernetes, Resources
from torchgang.engines._kubernetes import credentials, pod_gang, trouble
from torchgang.engines._kubernetes.api import Api, Refused
from torchgang.engines._kubernetes.objects import Objects
from torchgang.engines._kubernetes.pods import Pods
from torchgang.engines._shared.identity import new_identity

pytest.importorskip("kubernetes")
JOB = {"kind": "Job", "metadata": {"name": "j", "uid": "1"}, "spec": {}, "status": {}}
QUOTA_CONFLICT = 'Operation cannot be fulfilled on resourcequotas "q": the object has been modified'


class Server(http.server.BaseHTTPRequestHandler):
    """Answers by a path's last part, from a list whose last entry stays."""

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answers = self.server.answers.get(urlsplit(self.path).path.rpartition("/")[2], [(404, "not found")])
        status, body = answers.pop(0) if answers[1:] else answers[0]
        if self.headers["Authorization"] != f"Bearer {self.server.token}":
            status, body = 401, "Unauthorized"
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps({"message": body} if status > 299 else body).encode())

    do_GET = do_POST = answer

    def log_message(self, *args):
        pass


@pytest.fixture
def cluster(tmp_path):
    """Its kubeconfig has no current context."""
    with http.server.HTTPServer(("127.0.0.1", 0), Server) as server:

        def log_in(token):
            config = {
                "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
                "users": [{"name": "u", "user": {"token": token}}],
                "contexts": [{"name": "lab", "context": {"cluster": "c", "user": "u", "namespace": "team"}}],
            }
            (tmp_path / "kubeconfig").write_text(json.dumps(config))

        server.answers, server.token, server.log_in = {}, "first", log_in
        log_in("first")
        server.api = Api(str(tmp_path / "kubeconfig"), "lab", None)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def listed(*items):
    return [(200, {"items": items})]


def events(*pairs):
    return listed(
        *(
            {"reason": why, "message": text, "metadata": {"resourceVersion": at}}
            for at, (why, text) in enumerate(pairs)
        )
    )


def pod(**status):
    metadata = {"name": "p", "creationTimestamp": ""}
    main = {"name": "main", "resources": {"requests": {"nvidia.com/gpu": "8"}}}
    return {"metadata": metadata, "spec": {"containers": [{"name": "proxy"}, main]}, "status": status}


@pytest.fixture
def diagnose(cluster, monkeypatch):
    """Says what a gang makes of its pods at that second."""
    clock = types.SimpleNamespace(monotonic=lambda: 1.0)
    monkeypatch.setattr(pod_gang, "time", clock)
    gang = pod_gang.PodGang(cluster.api, Objects(Kubernetes(), "g", [], None), threading.Condition())

    def at(second, *pods):
        clock.monotonic, gang.pods = lambda: second, dict(enumerate(pods))
        return gang.diagnose({None: "j"}, queued=False)

    return at


def test_a_creation_is_tried_until_it_has_worked_once(cluster):
    refusals = [
        (409, QUOTA_CONFLICT),
        (429, "Too many requests"),
        (403, "exceeded quota: q"),
        (504, "Timeout"),
    ]
    cluster.answers = {"jobs": [*refusals, (409, 'jobs.batch "j" already exists')], "j": [(200, JOB)]}
    told, unborn = [], {"kind": "Job", "metadata": {"name": "j"}}
    assert (
        cluster.api.insist(lambda: cluster.api.create(unborn), 60, told.append, lambda seconds: None) == JOB
    )
    assert [text in reason for (_, text), reason in zip(refusals, told, strict=True)] == [True] * 4
    cluster.answers = {"jobs": [(403, 'User "u" cannot create resource "jobs"'), (200, JOB)]}
    with pytest.raises(Refused, match="permissions"):
        cluster.api.insist(lambda: cluster.api.create(unborn), 60, told.append)


def test_an_expired_token_is_waited_out_and_read_again(cluster, monkeypatch):
    monkeypatch.setattr("torchgang.engines._kubernetes.api._RENEWAL_PAUSE", 0)
    cluster.answers, told = {"j": [(200, JOB)]}, []
    assert cluster.api.get("jobs", "j") and cluster.api.namespace == "team"
    cluster.token = "second"
    assert cluster.api.insist(
        lambda: cluster.api.get("jobs", "j"), 5, told.append, lambda _: cluster.log_in("second")
    )
    assert "Log in to the cluster again" in told[0]


@pytest.mark.parametrize("scales", [False, True])
def test_an_autoscaler_gets_its_time(cluster, diagnose, scales):
    pending = pod(conditions=[{"type": "PodScheduled", "status": "False", "message": "Insufficient gpu"}])
    node = {"metadata": {}, "status": {"allocatable": {}}}
    cluster.answers = {"events": events(), "nodes": listed(node)}
    assert not any(diagnose(second, pending).fatal for second in (500, 524, 560))  # it has had a long queue
    cluster.answers["events"] = events(*[("TriggeredScaleUp", "")] * scales)
    assert diagnose(620, pending).fatal != scales


@pytest.mark.parametrize(
    ("message", "fatal"),
    [
        ("dial tcp: i/o timeout", False),
        ("429 Too Many Requests - Server message: toomanyrequests", False),
        ("failed to resolve reference: docker.io/library/x:1: not found", True),
        ("pull access denied, repository does not exist", True),
    ],
)
def test_only_a_pull_that_cannot_work_is_final(diagnose, message, fatal):
    state = {"waiting": {"reason": "ErrImagePull", "message": message}}
    found = diagnose(2, pod(containerStatuses=[{"name": "main", "image": "x", "state": state}]))
    assert found.fatal == fatal and message in found.text


@pytest.mark.parametrize(
    ("history", "fatal"),
    [
        ([("FailedCreate", 'pods "p" is forbidden: no such account')], True),
        ([("FailedCreate", 'pods "p" is forbidden: no such account'), ("SuccessfulCreate", "")], False),
        ([("FailedCreate", QUOTA_CONFLICT)], False),
        ([("FailedCreate", "Internal error occurred: failed calling webhook")], False),
        ([("FailedCreate", 'pods "p" is forbidden: exceeded quota: q')], False),
    ],
)
def test_only_a_refusal_that_still_holds_is_final(cluster, history, fatal):
    cluster.answers = {"events": events(*history)}
    assert (trouble.from_events(cluster.api, "j") or trouble.Trouble("")).fatal == fatal


def test_a_suspended_job_says_why(cluster, diagnose):
    job = {**JOB, "spec": {"suspend": True}}
    cluster.answers = {"j": [(200, job)]}
    assert "give the engine's `queue` option" in diagnose(10).text
    job["metadata"] = {**JOB["metadata"], "labels": {"kueue.x-k8s.io/queue-name": "q"}}
    group = {"name": "kueue.x-k8s.io", "preferredVersion": {"groupVersion": "kueue.x-k8s.io/v1beta2"}}
    condition = {"type": "QuotaReserved", "status": "False", "message": "insufficient quota for gpu"}
    cluster.answers |= {
        "apis": [(200, {"groups": [group]})],
        "workloads": listed({"status": {"conditions": [condition]}}),
    }
    assert diagnose(60).text == "waiting in the queue q: insufficient quota for gpu"


def test_a_pod_keeps_the_users_rules_beside_ours():
    terms = [{"matchExpressions": [{"key": zone, "operator": "Exists"}]} for zone in "ab"]
    affinity = {
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    }
    engine = Kubernetes(
        pod_patch={"spec": {"affinity": affinity, "containers": [{"name": "proxy"}]}},
        tolerations=[{"key": "node.kubernetes.io/not-ready"}],
    )
    (job,) = Objects(engine, "g", [Resources()], None, detached=True, avoid={"bad"}).rest()
    spec = job["spec"]["template"]["spec"]
    (required,) = spec["affinity"]["nodeAffinity"].values()
    ours = {"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["bad"]}]}
    assert required["nodeSelectorTerms"] == [term | ours for term in terms]
    assert (
        spec["initContainers"] == [{"name": "proxy", "restartPolicy": "Always"}]
        and not spec["containers"][1:]
    )
    assert [each.get("tolerationSeconds") for each in spec["tolerations"]] == [30, None]


@pytest.mark.parametrize(
    ("location", "given", "has_own", "expected"),
    [
        (
            "s3://b/run",
            {},
            False,
            {"AWS_ACCESS_KEY_ID": "mine", "AWS_SESSION_TOKEN": "mine", "AWS_REGION": "mine"},
        ),
        (
            "s3://b/run",
            {"AWS_ACCESS_KEY_ID": "job", "X": ""},
            False,
            {"AWS_ACCESS_KEY_ID": "job", "AWS_REGION": "mine"},
        ),
        ("s3://b/run", {}, True, {"AWS_REGION": "mine"}),
        ("gs://b/run", {}, False, {}),
        ("/data/run", {"AWS_REGION": "job"}, False, {}),
    ],
)
def test_a_head_gets_only_its_stores_keys_and_from_one_source(location, given, has_own, expected):
    names = (
        "AWS_ACCESS_KEY_ID",
        "AWS_SESSION_TOKEN",
        "AWS_REGION",
        "AWS_PROFILE",
        "AZURE_STORAGE_KEY",
        "HF_TOKEN",
    )
    assert credentials.for_head(location, given, dict.fromkeys(names, "mine"), has_own) == expected


def test_a_dial_that_hangs_does_not_hold_up_the_pods_replacement():
    dialed, ended = queue.SimpleQueue(), threading.Event()

    def connect(name, *args):
        dialed.put(name)
        ended.wait()
        raise OSError

    pods = Pods(Kubernetes(), mock.Mock(connect=connect), [], new_identity(), {})
    try:
        for name in ("dead", "new"):
            pods._dial(mock.Mock(), 0, mock.Mock(), {"metadata": {"name": name}})
            assert dialed.get(timeout=30) == name
    finally:
        ended.set()


def test_an_outage_is_over_when_the_server_says_that_a_pod_is_gone():
    pods, gang = Pods(Kubernetes(), None, [], new_identity(), {}), mock.Mock()
    gang.look_at.side_effect = [Refused("away"), None]
    for is_out in (True, False):
        with pytest.raises(OSError):
            pods._redial(gang, "p", None)
        assert bool(pods._outage) == is_out
