import ast
import io
import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml
from support import ALL_REDUCE, COMPONENT, wait_until

from torchgang._cli.main import main
from torchgang.compat import torchx
from torchgang.compat.torchx import AppDef, AppState, Role, dist, get_runner, macros, specs


@pytest.fixture(autouse=True)
def _no_torchx(tmp_path, monkeypatch, write):
    monkeypatch.setitem(sys.modules, "torchx", None)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("TORCHXCONFIG", raising=False)
    write("main.py", ALL_REDUCE)
    write("component.py", COMPONENT)


@pytest.fixture
def run(capsys):
    def run(line, code=0):
        returned, shown = main(["run", *shlex.split(line)]), capsys.readouterr()
        assert returned == code, shown
        return shown

    return run


@pytest.mark.parametrize(
    ("line", "nodes", "size"),
    [
        ("dist.ddp --entrypoint main.py --nproc_per_node 4", 1, 4),
        ("dist.ddp --entrypoint main.py --rdzv_backend c10d --nnodes 2 --nproc_per_node 4", 2, 4),
        (
            "./component.py:trainer_dist --nnodes 2 --nproc_per_node 2 --rdzv_backend c10d "
            "--rdzv_endpoint localhost:29500",
            2,
            2,
        ),
    ],
)
def test_torchxs_commands(run, write, line, nodes, size):
    """tests/clusters runs them with a real process group."""
    write(
        "main.py",
        "import os\nprint(*map(os.getenv, 'RANK WORLD_SIZE TORCHX_JOB_ID TORCHELASTIC_RUN_ID'.split()))",
    )
    out, err = run(f"-s local_cwd {line}")
    (job_id,) = re.fullmatch(r"local_cwd://torchx/(\S+)\n", out).groups()
    assert sorted(err.splitlines()) == [
        f"worker/{rank // size} [{rank % size}]:{rank} {nodes * size} {out.strip()} {job_id}"
        for rank in range(nodes * size)
    ]


def test_ddp_has_a_group_a_root_cause_and_arguments_that_stay_text(run, write):
    write("main.py", ALL_REDUCE + "    import sys; assert os.environ['RANK'] == '0', sys.argv[1:]\n")
    args = ["--script", "a b", "$HOME", "'\"\n;"]
    err = run(f"-s local_cwd dist.ddp -j 2x1 --script main.py -- {shlex.join(args)}", code=1).err
    assert (
        "main/0 rank 0 of 2: 3" in err
        and "torchgang: rank 1 of 2" in err
        and f"AssertionError: {args}" in err
    )


def test_replicas_get_macros_and_no_ranks():
    said = 'echo "$$1|$$WHO|${unknown}|$$RANK|$${!NAME}|$$TORCHX_PARENT_RUN_ID"; echo second'
    args = ["-c", said, "sh", f"{macros.app_id} $$ {macros.img_root}"]
    env = {"WHO": f"n{macros.replica_id}", "NAME": macros.rank0_env, "unknown": "kept"}
    app = AppDef(
        "two",
        [
            Role("a", "", entrypoint="true"),
            Role("b", "", entrypoint="bash", args=args, env=env, num_replicas=2),
        ],
    )
    with get_runner() as runner:
        handle = runner.run(app, "local_cwd", parent_run_id="parent")
        status, job_id = runner.wait(handle), specs.parse_app_handle(handle).app_id
        assert runner.describe(handle) is app
    status.raise_for_status()
    assert [len(role["replicas"]) for role in json.loads(json.dumps(status.to_json()))["roles"]] == [1, 2]
    other = get_runner()
    assert [*other.log_lines(handle, "b", 1)] == [
        f"{job_id} $ {os.getcwd()}|n1|kept||127.0.0.1|parent\n",
        "second\n",
    ]
    assert [*other.log_lines(handle, "b", regex="^sec", should_tail=True)] == ["second\n"]
    assert [(role.name, role.num_replicas) for role in other.describe(handle).roles] == [("a", 1), ("b", 2)]
    assert other.list("local_cwd")[0].app_handle == handle
    assert other.status("local_cwd://torchx/unknown") is None


def test_retries_and_the_status_of_a_failure(write):
    write("fails.py", "import sys, time; time.sleep(600 * (sys.argv[1] == '0')); raise KeyError(sys.argv[1])")
    role = Role(
        "r", "", entrypoint="python", args=["fails.py", macros.replica_id], num_replicas=2, max_retries=1
    )
    with get_runner() as runner:
        status = runner.wait(runner.run(AppDef("x", [role]), "local_cwd"))
    assert (status.state, status.num_restarts, status.is_terminal()) == (AppState.FAILED, 1, True)
    first, second = status.roles[0].replicas
    assert (
        first.state == AppState.CANCELLED
        and "KeyError" in json.loads(second.structured_error_msg)["message"]["message"]
    )
    with pytest.raises(specs.AppStatusError, match=r"r\[1\]: FAILED"):
        status.raise_for_status()


def test_cancel_and_close_end_an_app():
    with get_runner() as runner:
        first, second = (runner.run_component("utils.sh", ["sleep", "600"], "local_cwd") for _ in range(2))
        wait_until(lambda: runner.status(first).state == AppState.RUNNING)
        runner.cancel(first)
        assert runner.status(first).state == AppState.CANCELLED and not runner.status(second).is_terminal()
    assert runner.status(second).state == AppState.CANCELLED


def test_a_components_arguments_are_converted(run):
    err = run("-s local_cwd component.py:typed -n 3 --on True --sizes 1,2 --env a=1,b=2.5 -- -n x").err
    assert err == "say/0 (('-n', 'x'), 3, True, [1, 2], {'a': 1.0, 'b': 2.5})\n"


def test_the_config_files_and_their_order(run, write, monkeypatch):
    write("home/.torchxconfig", "[component:utils.echo]\nmsg = 100% home\n")
    text = (
        "[cli:run]\nscheduler=local_cwd\ncomponent=utils.echo\n[local_cwd]\nlog_dir=None\nprepend_cdw=True\n"
    )
    Path(".torchxconfig").write_bytes(
        (text + "[component:utils.echo]\nmsg=here\n").replace("\n", "\r\n").encode("utf-8-sig")
    )
    err = run("").err
    assert "echo/0 100% home" in err and "Did you mean 'prepend_cwd'" in err and "log_dir" not in err
    assert "echo/0 given" in run("-- --msg given").err
    monkeypatch.setenv("TORCHXCONFIG", ".torchxconfig")
    assert "echo/0 here" in run("utils.echo").err
    monkeypatch.setenv("TORCHXCONFIG", "missing")
    assert "cannot be read" in run("utils.echo", code=2).err


def test_a_request_on_the_standard_input(run, monkeypatch):
    request = {
        "scheduler": "local_cwd",
        "scheduler_args": {},
        "component_name": "utils.echo",
        "component_args": {"msg": "hi"},
    }
    monkeypatch.setattr(sys, "stdin", io.StringIO(json.dumps(request)))
    assert run("--stdin").err == "echo/0 hi\n"


def test_what_goes_to_kubernetes(run):
    cfg = "queue=q,scheduler=volcano,service_account=me,priority_class=high,image_repo=unused"
    mounts = "type=volume,src=claim,dst=/data,readonly"
    out = run(
        f"-s kubernetes -cfg {cfg} --dryrun dist.spmd --script main.py -j 2 -h aws_p4d.24xlarge --image i "
        f"--mounts {mounts} --env A=hush"
    ).out
    *_, group, job = yaml.safe_load_all(out.partition("REQUEST ===\n")[2])
    pod = job["spec"]["template"]["spec"]
    assert group["spec"] == {"minMember": 2, "queue": "q", "priorityClassName": "high"} and "hush" not in out
    assert (job["metadata"]["namespace"], pod["serviceAccountName"], [*pod["nodeSelector"].values()]) == (
        "default",
        "me",
        ["p4d.24xlarge"],
    )
    (container,) = pod["containers"]
    assert container["resources"]["limits"] == {
        "nvidia.com/gpu": "8",
        "vpc.amazonaws.com/efa": "4",
        "memory": str(1132416 << 20),
    }
    assert (container["resources"]["requests"]["cpu"], container["image"]) == ("95900m", "i")
    assert {"name": "mount-0", "mountPath": "/data", "readOnly": True} in container["volumeMounts"]


def test_what_goes_to_slurm():
    cfg = {"partition": "p", "time": "5", "mail-type": "END", "comment": "a b"}
    script = repr(
        get_runner().dryrun(dist.ddp(script="main.py", j="1:3x4", cpu=8, gpu=2, memMB=512), "slurm", cfg)
    )
    wanted = [
        "nodes=1-3",
        "cpus-per-task=8",
        "gres=gpu:2",
        "mem=512M",
        "partition=p",
        "mail-type=END",
        'comment="a b"',
    ]
    assert [line for line in wanted if f"#SBATCH --{line}\n" not in script] == []


def test_ddp_in_each_signature():
    (old,) = dist.ddp("x", entrypoint="main.py", nnodes=2).roles
    assert (old.name, old.entrypoint, old.num_replicas, old.resource) == (
        "worker",
        "python",
        2,
        specs.NULL_RESOURCE,
    )
    assert "--rdzv_backend etcd " in dist.ddp(script="main.py", rdzv_endpoint="host:2379").roles[0].args[1]
    app = torchx.components.dist.ddp(m="pkg.train", name="trial/", j="4", debug=True)
    (new,) = app.roles
    assert (app.name, new.name, new.num_replicas, new.resource) == (
        "train",
        "train",
        1,
        specs.Resource(2, 0, 1024),
    )
    assert (new.env["TORCHX_TRACKING_EXPERIMENT_NAME"], new.env["TORCH_DISTRIBUTED_DEBUG"]) == (
        "trial",
        "DETAIL",
    )


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("dist.ddp --script main.py", "need an image.*-s local_cwd"),
        ("-s kubernets utils.echo", "Did you mean 'kubernetes'"),
        ("-s local_cwd dist.dpp", "Did you mean 'dist.ddp'"),
        ("-s local_cwd dist.ddp", "one of --script, -m and --entrypoint"),
        ("-s local_cwd dist.ddp --script none.py", "'none.py' does not exist"),
        ("-s local_cwd dist.ddp --script main.py -j 2x", "NODESx"),
        ("-s local_cwd dist.ddp --script main.py -j 2 --nnodes 2", "Leave out --nnodes"),
        ("-s local_cwd dist.ddp --script main.py --cpu many", "--cpu='many': give a whole number"),
        ("-s local_cwd dist.ddp --script main.py --lr 1", "go after `--`"),
        ("-s local_cwd dist.ddp --script main.py -h gpu.smal", "Did you mean 'gpu.small'"),
        ("-s local_cwd component.py:trainer", "Did you mean 'trainer_dist'"),
        ("-s local_cwd component.py:typed", "needs --n"),
        ("-s local_cwd broken.py:x", r"ZeroDivisionError.*\(broken.py:2\)"),
        ("-s local_cwd -cfg oops utils.echo", "NAME=VALUE"),
        ("-s local_cwd utils.binary --entrypoint none", "'none' was not found"),
    ],
)
def test_a_wrong_command_line(run, write, line, text):
    write("broken.py", "def x():\n    1 / 0\n")
    assert re.search(text, run(line, code=2).err)


def test_the_commands_that_start_nothing(run, capsys):
    def output(line, code=0):
        assert main(line.split()) == code
        return "".join(capsys.readouterr())

    handle = run("-s local_cwd utils.echo --num_replicas 2").out
    assert (
        ast.literal_eval(re.sub(r"<Retry.*>", "0", output(f"describe {handle}")))["roles"][0]["num_replicas"]
        == 2
    )
    assert "does not exist" in output("describe local_cwd://torchx/unknown", 1)
    assert "partition (default: None)" in output("runopts slurm") and "prepend_cwd" in output("runopts")
    assert "Did you mean 'slurm'" in output("runopts slurn", 2)
    assert " 1. dist.ddp\n" in output("builtins")
    Path("mine.py").write_text(output("builtins --print utils.echo"))
    assert run("-s local_cwd mine.py:echo --msg mine").err == "echo/0 mine\n"
    assert output("configure --print -s slurm,local_cwd") == "[slurm]\n\n[local_cwd]\n\n"
    Path(".torchxconfig").write_text("[slurm]\npartition = mine")
    output("configure --all")
    assert Path(".torchxconfig").read_text().startswith("[slurm]\npartition = mine\n[local_docker]\n")
    assert run("-s local_cwd utils.echo").err == "echo/0 hello world\n"
    assert "--partition=mine" in run("-s slurm --dryrun utils.echo").out
    for scheduler in ("kubernetes", "local_docker"):
        assert run(f"-s {scheduler} --dryrun utils.echo --image i").err == ""


def test_parse_nnodes():
    assert [*map(dist.parse_nnodes, ("2", "1x2", "1:2x3", "0:2x1"))] == [
        (1, 1, 2, "1"),
        (1, 1, 2, "1"),
        (1, 2, 3, "1:2"),
        (0, 2, 1, "0:2"),
    ]
    for wrong in ("1:2", "2x", "x2", "1:2:3x1"):
        with pytest.raises(ValueError, match="NODESx"):
            dist.parse_nnodes(wrong)
