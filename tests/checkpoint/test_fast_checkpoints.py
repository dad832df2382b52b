import io
import os
import signal
import threading
import zipfile
import zlib
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from support import rank, sleep_forever, wait_for_files

import torchgang as tg
from torchgang._checkpoint import checksums
from torchgang._checkpoint.store import Checkpoints, Policy
from torchgang._protocol import series
from torchgang._protocol.messages import Save
from torchgang._worker.checkpoints import states


@pytest.mark.parametrize("size", [0, 1, 8 << 20, (17 << 20) + 3])
def test_a_checksum_from_several_threads_is_the_files_crc(size):
    Path("part").write_bytes(data := os.urandom(size))
    with open("part", "rb") as file:
        assert checksums.matches(file, f"crc32:{size}:{zlib.crc32(data):08x}")
        assert not checksums.matches(file, f"crc32:{size}:{zlib.crc32(data) ^ 1:08x}")


@pytest.mark.parametrize("name", ["", ".steps-0", "../up", "a/b", "a\n", "x" * 101, 5, b"best", Path("best")])
def test_a_name_that_is_unfit_is_refused(name):
    with pytest.raises(tg.UsageError, match="cannot name a series"):
        series.named(name)


def test_a_damaged_pickle_is_not_run_while_its_file_is_being_verified():
    def verify():
        raise LookupError

    states.write({"word": torch.ones(2)}, file := io.BytesIO())
    Path("part").write_bytes(file.getvalue())
    assert getattr(torch.serialization, "get_crc32_options", lambda: True)()
    assert list(states.read("part", "cpu", verify)) == list(torch.load("part", weights_only=True)) == ["word"]
    for damaged in (file.getvalue().replace(b"word", b"ward"), b"N." + file.getvalue()):
        Path("part").write_bytes(damaged)
        with pytest.raises(LookupError):
            states.read("part", "cpu", verify)


def test_room_is_made_by_the_oldest_and_never_by_the_newest_whole_one():
    def store():
        return Checkpoints(Policy(os.path.abspath("saved"), {}, 3, False))

    Path("part").write_bytes(b"1")
    with open("part", "rb") as file:
        for _ in range(3):
            store().commit([(file, f"crc32:1:{zlib.crc32(b'1'):08x}")], Save("job", 0, 0, 1), [{}], bool)
    for number in (2, 3):
        Path(f"saved/torchgang-00000{number}/rank-0.pt").write_bytes(b"2")
    assert not store().make_room("", ())
    Path("saved/torchgang-000003/rank-0.pt").write_bytes(b"1")
    assert [store().make_room("", ()) for _ in range(2)] == [True, False]
    assert sorted(os.listdir("saved")) == ["torchgang-000002", "torchgang-000003"]


@pytest.mark.slow
def test_series_are_kept_apart_and_our_own_go_when_the_job_succeeds(capsys):
    def train(named):
        from torchgang._worker.checkpoints import transfer

        for step in range(4):
            data = b"%d of %d" % (step, rank())
            saving = transfer.save(lambda file: file.write(data), series=".own", per_rank=True, label="a")  # noqa: B023
            if named:
                tg.save_checkpoint(step, name="best", wait=False).result()
            assert saving.result()
        with transfer.find(".own") as stored:
            parts = [open(path, "rb").read() for path in stored.paths([0, 1])]  # noqa: SIM115
        return parts, stored.label, tg.load_checkpoint(), tg.load_checkpoint(name="best")

    job = tg.Gang(workers=2).submit(train, False)
    assert job.result() == ([b"3 of 0", b"3 of 1"], "a", None, None)
    assert "stay in" not in capsys.readouterr().err
    assert tg.Gang(workers=2, checkpoint_dir="saved").run(train, True)[2:] == (None, 3)
    kept = {name: len(os.listdir(f"saved/{name}")) for name in os.listdir("saved")}
    assert kept == {"torchgang-internal-own": 2, "torchgang-named-best": 3}
    with pytest.raises(tg.UsageError, match="differed in `named`"):
        tg.Gang(checkpoint_dir="saved").run(train, False)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["saved", "memory://background"], ids=["directly", "through the link"])
def test_a_background_save_outlives_its_worker_and_passes_through_short_memory(place):
    def train():
        from torchgang._worker.checkpoints import outlet

        weights = torch.arange(10_000_000, dtype=torch.int32)
        if tg.context().attempt == 0:
            for _ in range(2):
                tg.save_checkpoint(weights.add_(1), wait=False)
            weights.zero_()
            os.kill(os.getpid(), signal.SIGKILL)
        assert tg.load_checkpoint().equal(weights + 2)
        outlet.memory.spare = lambda: 0
        tg.save_checkpoint(weights + 3, wait=False)
        assert outlet._buffer.size < weights.nbytes / 2 and tg.load_checkpoint().equal(weights + 3)
        tg.save_checkpoint(weights + 4, wait=False)

    job = tg.Gang(1, checkpoint_dir=place, max_restarts=1).submit(train)
    job.result()
    assert job.checkpoint()[-1] == 10_000_003
    for number in (2, 4):
        with fsspec.open(f"{place}/torchgang-00000{number}/rank-0.pt") as file:
            assert zipfile.ZipFile(file).testzip() is None


@pytest.mark.slow
def test_all_ranks_get_the_same_checkpoint_though_one_part_is_damaged_or_one_rank_is_late(capsys):
    def train():
        import torch.distributed as dist

        if tg.context().attempt == 0:
            for step in range(2):
                assert tg.save_checkpoint((step, torch.zeros(99)), per_rank=True)
                assert tg.save_checkpoint(step, name="other")
            if rank() == 0:
                part = Path("saved/torchgang-000002/rank-1.pt")
                part.write_bytes(part.read_bytes().replace(bytes(396), b"1" * 396))
                raise RuntimeError("again")
            sleep_forever()
        if rank():
            wait_for_files("ahead")
        seen = [tg.load_checkpoint()[0], tg.load_checkpoint(name="other")]
        if rank() == 0:
            assert all(tg.save_checkpoint(step, name="other") for step in (2, 3, 4))
            assert tg.load_checkpoint(name="best") is None and tg.save_checkpoint("new", name="best")
            Path("ahead").touch()
        dist.barrier()
        seen += [tg.load_checkpoint(name="other"), tg.load_checkpoint(name="best")]
        dist.barrier()
        tg.save_checkpoint(["in the background", torch.zeros(10 << 20)], name="best", wait=False)
        dist.barrier()
        return [*seen, tg.load_checkpoint(name="best")[0]]

    gang = tg.Gang(2, backend="gloo", checkpoint_dir="saved", keep_checkpoints=2, max_restarts=1)
    assert gang.submit(train).results() == [[0, 1, 4, "new", "in the background"]] * 2
    assert capsys.readouterr().err.count("torchgang-000002: rank-1.pt is damaged") == 1
    assert len(os.listdir("saved/torchgang-named-other")) == 2


@pytest.mark.slow
def test_no_rank_waits_for_a_background_save_that_its_worker_has_left(capsys):
    class Leaves:
        def __reduce__(self):
            Path("begun").touch()
            os._exit(0)

    def train():
        if rank():
            wait_for_files("begun")
            Path("loaded").write_text(tg.load_checkpoint())
        tg.save_checkpoint("whole")
        tg.save_checkpoint(Leaves(), wait=False)

    tg.Gang(2).submit(train).wait()
    assert Path("loaded").read_text() == "whole" and "a checkpoint was cut short" in capsys.readouterr().err


@pytest.mark.slow
def test_a_failed_background_save_is_reported_and_one_that_is_stuck_does_not_hold_a_cancel(capsys):
    class Flaky(MemoryFileSystem):
        protocol = "flaky"

        def _open(self, path, *args, **options):
            if "named-broken" in path:
                raise OSError("the bucket is gone")
            if "named-stuck" in path:
                Path("stuck").touch()
                resume.wait()
            return super()._open(path, *args, **options)

    def fail():
        stored = tg.save_checkpoint(1, name="broken", wait=False).result()
        tg.save_checkpoint(2, name="broken", wait=False)
        return stored

    def stick():
        savings = [tg.save_checkpoint(torch.ones(size), name="stuck", wait=False) for size in (1, 10 << 20)]
        assert not any(saving.done() for saving in savings)
        Path("went on").touch()

    resume = threading.Event()
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    gang = tg.Gang(1, checkpoint_dir="flaky://a", grace_period=0)
    assert gang.run(fail) is False
    assert capsys.readouterr().err.count("the bucket is gone. The one before it stands") == 2
    job = gang.submit(stick)
    try:
        wait_for_files("stuck", "went on")
        job.cancel()
        assert job.wait().state in ("cancelled", "succeeded")
        assert "gave up on a checkpoint, as the job is being stopped" in capsys.readouterr().err
    finally:
        resume.set()
