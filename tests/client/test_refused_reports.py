"""A tracker that will never take some reports."""

from unittest import mock

import pytest

from torchgang._protocol.measures import Measure
from torchgang._tracking.base import Refused, Subject
from torchgang._tracking.mlflow import MlflowRun
from torchgang._tracking.trackers import Trackers

ALL = {(step, name) for step in range(700) for name in "abc"}


@pytest.mark.parametrize("bad", [set(), {(3, "b")}, {each for each in ALL if each[1] == "b"}, ALL])
def test_all_else_arrives_once_and_a_loss_is_told(bad):
    def log(measures):
        values = [(each.step, name) for each in measures for name in each.values]
        if len(values) > 1000 or bad.intersection(values):
            raise Refused("not\nthat")
        taken.extend(values)

    taken, said, run = [], [], mock.Mock(place="the tracker", log=mock.Mock(side_effect=log))
    trackers = Trackers(said.append)
    trackers.open([run])
    trackers.log([Measure(step, dict.fromkeys("abc", 1)) for step in range(700)])
    trackers.close("succeeded")
    trackers.wait()
    assert sorted(taken) == sorted(ALL - bad) and run.close.called and run.log.call_count <= 200
    assert [text.partition(",")[0] for text in said] == ["the tracker has refused reports (not that)"][
        : len(bad)
    ]


@pytest.mark.parametrize(("code", "is_down"), [("413", False), ("413", True), ("429", False)])
def test_mlflows_unexplained_error_is_final_only_while_it_takes_other_requests(code, is_down, monkeypatch):
    client = mock.Mock()
    client.log_batch.side_effect = OSError(code)
    client.set_tag.side_effect = OSError("503") if is_down else None
    monkeypatch.setattr(MlflowRun, "_client", lambda run: client)
    run = MlflowRun("", Subject("job", "id", {}), id="run")
    for expected in (OSError, OSError, OSError if is_down or code == "429" else Refused):
        with pytest.raises(expected):
            run._log_batch(client, metrics=[])
