import shutil
import socket
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

import torchgang as tg
from torchgang._client.detached import mirror
from torchgang._client.detached.cluster import ClusterWatch
from torchgang._records.record import Record

SAMPLES = Path(__file__).parents[1] / "fixtures/records-0.1.0"


@pytest.fixture
def pod(tmp_path, monkeypatch):
    """A head with a record of its own, and what the scheduler has been asked to remove."""
    monkeypatch.setenv("TORCHGANG_HOME", str(tmp_path))
    shutil.copytree(SAMPLES / "queued-on-kubernetes", tmp_path / "jobs/job")
    record, removed = Record.open(shutil.copytree(SAMPLES / "restarted", tmp_path / "pod/job")), []

    def connect():
        ours, theirs = socket.socketpair()
        threading.Thread(target=mirror._answer, args=(theirs, record), daemon=True).start()
        return ours

    monkeypatch.setattr(
        ClusterWatch, "_job", SimpleNamespace(connect=connect, remove=lambda: removed.append(1))
    )
    return record, removed


def test_a_heads_record_is_copied_as_it_grows_and_then_the_cluster_is_left(pod):
    record, removed = pod
    record.update(state=tg.State.RUNNING, ended=None)
    job = tg.attach("job")
    assert job.status().state == "running" and job.logs(0) == "attempt 1 rank 0\n" and not removed
    record.log(1, 0).write_text("attempt 1 rank 0\nthe end\n")
    record.end(tg.State.SUCCEEDED, None)
    assert job.results() == [0, 10] and job.logs(0).endswith("the end\n") and removed == [1]


def test_a_request_reaches_such_a_head(pod, monkeypatch):
    record, removed = pod
    record.update(state=tg.State.RUNNING, ended=None)

    def ask(folder, request, over):
        assert folder == record.folder and request == {"do": "cancel", "kill": False}
        record.end(tg.State.CANCELLED, None)
        return {}

    monkeypatch.setattr("torchgang._records.requests.ask", ask)
    (job := tg.attach("job")).cancel()
    assert job.status().state == "cancelled" and removed == [1]
