"""Parts of the transport and the storage, without processes."""

import io
import os
import struct
import zipfile
import zlib
from pathlib import Path
from unittest import mock

import pytest
import torch

from torchgang._checkpoint import opening
from torchgang._checkpoint.checksums import FillingChecksum
from torchgang._checkpoint.store import Checkpoints, Policy
from torchgang._node.supervisor.checkpoints import handler, loader
from torchgang._protocol import messages as m
from torchgang._runtime.snapshots import HeldSnapshots
from torchgang._worker.checkpoints import outlet, states
from torchgang.engines._spark import checkpoints as on_spark


def store(keep=3):
    return Checkpoints(Policy(os.path.abspath("saved"), {}, keep, False))


def commit(checkpoints, state, series=""):
    torch.save(state, data := io.BytesIO())
    path = Path("saved", checkpoints.staging(), "part-1")
    path.write_bytes(data := data.getvalue())
    path.chmod(0o600)
    part = "part-1", f"crc32:{len(data)}:{zlib.crc32(data):08x}"
    return checkpoints.commit([part], m.Save("job", 0, 0, 1, series=series), [{}], bool)


@pytest.mark.parametrize("step", [3, 1 << 20])
def test_the_node_puts_the_true_crcs_into_torchs_zip_file(step, monkeypatch):
    monkeypatch.setattr(outlet, "_buffer", None)
    monkeypatch.setattr(outlet, "_MOST_MARKS", 7)
    monkeypatch.setattr(outlet, "Reply", mock.Mock())
    looks_like_a_header = torch.tensor([*b"PK\3\4", *bytes(26)], dtype=torch.uint8)
    state = [torch.rand(999), torch.empty(0), looks_like_a_header, torch.zeros(4)]
    with open("buffer", "w+b") as buffer:
        channel = mock.Mock(key=("job", 0), assignment=mock.Mock(buffer_fd=buffer.fileno()))
        states.write(state, file := outlet.Buffered(channel, "", False, False))
        file.finish()
        told = [call.args[0] for call in channel.send.call_args_list]
        data = memoryview(bytearray(buffer.read(told[-1].size)))
    checksum = FillingChecksum([mark for each in told for mark in each.marks])
    for start in range(0, len(data), step):
        checksum.fill_and_add(data[start : start + step])
    assert str(checksum) == f"crc32:{len(data)}:{zlib.crc32(data):08x}"
    Path("part").write_bytes(data)
    with zipfile.ZipFile("part") as archive:
        assert archive.testzip() is None
        for each in filter(lambda each: each.file_size, archive.infolist()):
            assert archive.read(each) + b"PK\7\10" + struct.pack("<I", each.CRC) in bytes(data)
    assert all(map(torch.equal, state, torch.load("part", weights_only=True, mmap=True)))


def test_what_is_written_after_a_save_has_failed_is_no_part_of_the_next():
    channel = mock.Mock(key=("job", 0))
    (file := outlet.Streamed(channel)).release()
    assert file.write(b"late") == 4 and not channel.writer().called


def test_a_part_that_a_node_has_written_is_as_readable_as_its_manifest():
    folder = Path("saved", commit(store(), 1))
    assert (folder / "rank-0.pt").stat().st_mode == (folder / "manifest.json").stat().st_mode


def test_the_caller_finds_a_checkpoint_that_replaces_the_last_one_while_it_looks(monkeypatch):
    def finish_the_second(*args):
        if not os.path.exists(manifest):
            os.rename("aside", manifest)
            writer.prune("", ())
        return open_part(*args)

    writer, open_part = store(keep=1), Checkpoints.open_part
    commit(writer, "first")
    os.rename(manifest := f"saved/{commit(writer, 'second')}/manifest.json", "aside")
    monkeypatch.setattr(Checkpoints, "open_part", finish_the_second)
    assert opening.newest("saved", "", "cpu") == "second"


def test_over_spark_connect_the_users_series_come_back_before_our_own(monkeypatch):
    checkpoints, log = store(), mock.Mock()
    names = [commit(checkpoints, bytes(50_000), series) for series in (".own", "best")]
    monkeypatch.setattr(on_spark, "_MOST_SENT", 80_000)
    on_spark.send_back("job", checkpoints, log, is_last_stage=True)
    assert log.publish.call_args_list[0].args[0].name == f"{names[1]}/rank-0.pt"


def test_a_node_lets_go_of_its_copy_before_it_fetches_another():
    loads = loader.PartLoader(mock.Mock(), mock.Mock())
    loads.load(m.Load("job", 0, 0, 2, 1, "first", 0, "", False))
    loads._latest.file = mock.Mock()
    loads.forget(m.Forget("job", 0, 0, 1))
    loads.load(m.Load("job", 0, 0, 4, 3, "second", 0, "", False))
    assert list(loads._copies) == [("second", 0, "")]


def test_storage_that_does_not_answer_a_node_is_named(monkeypatch):
    reactor, uplink = mock.Mock(), mock.Mock()
    monkeypatch.setattr(handler, "PartSaver", mock.Mock())
    node = handler.CheckpointHandler(reactor, uplink, ("job", 0), mock.Mock())
    os.close(node.buffer_for(0))
    node.from_worker(m.Filled("job", 0, 0, 1, "", False, 0, False, []))
    with node._link.writing():
        for _ in range(99):
            reactor.later.call_args.args[1]()
    assert ["has not answered" in call.args[0].text for call in uplink.send.call_args_list] == [True]


@pytest.mark.parametrize("fate", ["stored", "one is missing", "one is abandoned", "refused"])
def test_the_last_snapshot_is_asked_for_unless_storage_has_all_of_it(fate):
    reactor, link, said, label = mock.Mock(), mock.Mock(closed=False), [], "[0, 5, 0]"
    snapshots = HeldSnapshots(reactor, said.append)
    snapshots.begin_attempt(2)
    snapshots.hear(save := m.Save("job", 0, 0, 1, True, ".steps", label), link)
    if fate != "one is missing":
        snapshots.hear(m.Save("job", 0, 1, 1, True, ".steps", label, abandoned="abandoned" in fate), link)
    if fate == "refused":
        snapshots.refused(save)
    snapshots.hear(m.SnapshotsHeld("job", 0, [m.HeldSnapshot(".steps", label, 2, False)] * 2, True), link)
    snapshots.longest_silence = 2
    snapshots.finish(True, True, then := mock.Mock())
    assert isinstance(link.send.call_args.args[0], m.StoreSnapshots) == (fate != "stored")
    if fate != "stored":
        for _ in range(3):
            reactor.later.call_args.args[1]()
        assert said[-1].startswith("gave up on the last snapshot")
    assert then.call_count == 1
