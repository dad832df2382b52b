import os

import pytest
from support import rank

import torchgang as tg

pytestmark = pytest.mark.slow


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
