"""`auto_resume` with real trainers. tests/resume/test_auto_logic.py has its decisions."""

import re
import shutil
from pathlib import Path

import lab
import pyarrow
import pytest
import trainers
from trainers import KILL, NOTICE

import torchgang as tg

pytestmark = pytest.mark.cluster
PRELOAD = {"TORCHGANG_PRELOAD": "pytorch_lightning,transformers.trainer"}
BEST = {
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 2,
    "save_total_limit": 2,
    "load_best_model_at_end": True,
    "metric_for_best_model": "age",
    "greater_is_better": False,
    "eval_on_start": True,
}


@pytest.fixture
def run(capsys, tmp_path):
    """Gives what the ranks have found with the job's reports, and the first step of each attempt."""
    (scratch := tmp_path / "scratch").mkdir()

    def run(workers, program, faults=(), *, gang=(), fresh=True, **options):
        for folder in ("out", "logs-0", "logs-1") if fresh else ():
            shutil.rmtree(folder, ignore_errors=True)
        env = {**PRELOAD, "TMPDIR": scratch}
        given = {"auto_resume": True, "max_restarts": len(faults), "env": env, **dict(gang)}
        job = tg.Gang(workers, **given).submit(program, faults, **options)
        found, run.rows = zip(*job.results(), strict=True)
        out, run.said = capsys.readouterr()
        assert job.status().attempt == len(faults) and not list(scratch.glob("torchgang-*"))
        return (found, job.metrics()), re.findall(r"first step: (.*)", out)

    return run


@pytest.mark.parametrize(("workers", "options"), [(3, {}), (1, {"callback": True, "finds": True})])
def test_lightning_ends_as_it_would_without_faults_or_auto_resume(run, workers, options):
    calm, _ = run(workers, trainers.lightning, gang={"auto_resume": False}, **options)
    epoch = 12 // workers
    faults = [((0, 1), KILL, 0), ((0, epoch - 1), NOTICE, 0), ((0, epoch + 2), KILL, workers - 1)]
    faults += [((0, "after"), KILL, 0), ((1, 1), NOTICE, 0), ((1, "after"), KILL, 0)]
    firsts = ["0 0", "0 1", f"0 {epoch}", f"0 {epoch + 2}", "1 0", "1 2"]
    assert run(workers, trainers.lightning, faults, **options) == (calm, firsts)


@pytest.mark.parametrize(("workers", "options"), [(3, {"save_strategy": "no", "tied": True}), (1, BEST)])
def test_hugging_face_ends_as_it_would_without_faults_or_auto_resume(run, workers, options):
    calm, _ = run(workers, trainers.hugging_face, gang={"auto_resume": False}, **options)
    faults = [((1,), KILL, 0), ((3,), NOTICE, 0), ((5,), KILL, workers - 1), (("after",), KILL, 0)]
    assert run(workers, trainers.hugging_face, faults, **options) == (calm, ["0", "1", "4", "5"])


@pytest.mark.parametrize("program", [trainers.lightning, trainers.hugging_face])
def test_a_shard_keeps_its_order_and_a_save_follows_each_of_the_users(run, program):
    options = {"data": tg.shard(pyarrow.table({"x": range(48), "labels": range(48)})), "often": False}
    if program is trainers.lightning:
        faults, firsts = [((0, 8), KILL, 1), ((0, 9), NOTICE, 0)], ["0 0", "0 6", "0 10"]
    else:
        faults, firsts = [((8,), KILL, 1), ((9,), NOTICE, 0)], ["0", "7", "10"]
        options["save_steps"] = 7
    calm, _ = run(2, program, gang={"auto_resume": False}, **options)
    assert run(2, program, faults, **options) == (calm, firsts)


@pytest.mark.parametrize("program", [trainers.lightning, trainers.hugging_face])
def test_a_new_job_with_more_workers_and_none_of_the_files_does_the_rest(run, program, capsys):
    is_lightning = program is trainers.lightning
    options = {} if is_lightning else {**BEST, "eval_steps": 3, "save_steps": 3}
    gang = {"checkpoint_dir": "saved", "force_resume": True, "max_restarts": 0}
    with pytest.raises(tg.JobFailed):  # halfway through the second epoch
        run(2, program, [((0, 9) if is_lightning else (9,), KILL, 0)], gang=gang, **options)
    capsys.readouterr()
    (found, _), _ = run(3, program, gang=gang, **options, **{} if is_lightning else {"resume": True})
    assert "auto_resume goes on from step 9" in run.said
    if is_lightning:
        assert len(run.rows[0]) == 8 + 16 + 32 and found[0][0][3] == (["epoch=0-step=6.ckpt"], 6)
    else:  # it stops early, and loads weights that only the first job had
        assert len(run.rows[0]) == 12 and "checkpoint-3" in found[0][-1] and found[0][0] == found[2][0]


@pytest.mark.parametrize(("library", "first"), [("lightning", "0 14"), ("transformers", "5")])
def test_format_1_resumes(run, library, first):
    stored = Path(__file__).parents[1] / "fixtures/auto-resume-v1" / library
    label, part = stored.with_suffix(".json").read_text(), stored.with_suffix(".tar").read_bytes()

    def work(faults):
        from torchgang._worker.checkpoints import transfer

        transfer.save(lambda file: file.write(part), series=".auto-0", per_rank=True, label=label).result()
        return (trainers.lightning if library == "lightning" else trainers.hugging_face)(faults, often=False)

    assert run(1, work)[1] == [first]


def test_a_script_on_hosts_that_share_no_files(write, cli, nodes, run):
    write(
        "train.py",
        """
        import trainers
        faults = [((4,), trainers.KILL, 1)]
        print(f"found {trainers.hugging_face(faults, save_strategy='no')[0]}\\n", end="")
        """,
    )
    for name in ("trainers.py", "../support.py"):
        shutil.copy(Path(__file__).parent / name, ".")
    hosts = ["--on=ssh", "-o", "hosts=n1,n2", "-o", f"config={lab.ssh_config()}", "--nnodes=2"]
    hosts += ["--env", f"PYTHONPATH={lab.path_with_psutil()}"]
    out = cli(*hosts, "--auto-resume", "--max-restarts=1", "train.py").stdout
    assert re.findall(r"first step: (.*)", out) == ["0", "4"]
    (calm, _), _ = run(2, trainers.hugging_face, gang={"auto_resume": False}, save_strategy="no")
    assert sorted(re.findall(r"found (.*)", out)) == sorted(map(str, calm))
