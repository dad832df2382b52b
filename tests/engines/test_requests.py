"""What is sent to Slurm, Kubernetes and Docker. tests/clusters sends it to the real ones."""

import base64
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import torchgang as tg
from torchgang._cli.main import main
from torchgang.engines import Docker, Kubernetes, Resources, Slurm
from torchgang.engines._kubernetes.objects import Objects, patched
from torchgang.engines._shared.bundle import bundle

ODD = "a b'\"$(touch hacked)`touch hacked`\n$HOME\\"


def test_a_batch_script_keeps_text_as_text(tmp_path, write, monkeypatch):
    (folder := tmp_path / ODD).mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TORCHGANG_HOME", str(tmp_path / ODD.rstrip("\\")))
    write("bin/srun", f"#!{sys.executable}\nimport os, sys; print(repr([os.getcwd(), *sys.argv]))").chmod(
        0o755
    )
    script = tg.Gang(
        on=Slurm(scratch=ODD, setup=f"PATH={tmp_path}/bin:$PATH", python=sys.executable)
    ).dry_run()
    spool = Path(next(word for word in shlex.split(script) if word.endswith("/claim"))).parent
    spool.mkdir(parents=True)
    subprocess.run(["bash", "-c", script], cwd=tmp_path, check=True)
    words = eval((spool / "output").read_text())
    assert words[0] == str(folder) and ODD in words and ODD.rstrip("\\") in words[-1]
    assert not list(tmp_path.rglob("hacked"))


@pytest.mark.parametrize(
    "engine",
    [
        Slurm(setup="export HF_TOKEN='so hush'; true", sbatch={"export": "ALL,API_KEY=hush"}),
        Docker("image", run_args=["-e", "A=hush", "--env=B=hush", "-eC=hush"]),
        Kubernetes(
            "image",
            pod_patch={"spec": {"containers": [{"name": "main", "env": [{"name": "A", "value": "hush"}]}]}},
        ),
    ],
    ids=repr,
)
@pytest.mark.parametrize("detach", [False, True])
def test_a_dry_run_has_no_secret(engine, detach):
    text = tg.Gang(2, workers_per_node=1, on=engine, env={"TOKEN": "hush"}, detach=detach).dry_run()
    assert "torchgang" in text and "hush" not in text and "PRIVATE KEY" not in text


def test_docker_gets_each_containers_share():
    gang = tg.Gang(
        4, workers_per_node=2, on=Docker(ODD, gpus="4,5,6,7"), gpus_per_worker=1, cpus_per_worker=0.5
    )
    words = shlex.split(gang.dry_run())
    assert [word for word in words if word.startswith(("--gpus", "--cpus"))] == [
        *("--cpus=1.0", '--gpus="device=4,5"', "--cpus=1.0", '--gpus="device=6,7"')
    ]
    assert words.count(ODD) == 2


def test_an_app_is_one_job_for_each_role_with_one_owner():
    roles = [tg.Role("a", print, image="other"), tg.Role("b", print, workers=3, gpus_per_worker=2)]
    first, *others = yaml.safe_load_all(tg.dry_run(tg.App("x", roles), on=Kubernetes("image")))
    assert [*dict.fromkeys(other["kind"] for other in others)] == ["Secret", "Service", "Job"]
    assert {other["metadata"]["ownerReferences"][0]["name"] for other in others} == {
        first["metadata"]["name"]
    }
    containers = [job["spec"]["template"]["spec"]["containers"][0] for job in (first, others[-1])]
    assert [(each["image"], each["resources"]["limits"]) for each in containers] == [
        ("other", {}),
        ("image", {"nvidia.com/gpu": "2"}),
    ]
    assert (others[-1]["spec"]["completions"], others[-2]["spec"]["clusterIP"]) == (3, "None")


def test_a_patch_merges_by_name_and_removes_with_none():
    base = {"containers": [{"name": "main", "image": "a", "args": ["x"]}], "subdomain": "s"}
    patch = {"containers": [{"name": "side"}, {"name": "main", "args": ["y"]}], "subdomain": None}
    assert patched(base, patch) == {
        "containers": [{"name": "main", "image": "a", "args": ["y"]}, {"name": "side"}]
    }


def test_the_head_keeps_off_the_workers_nodes():
    engine = Kubernetes(
        "i", node_selector={"pool": "a100"}, head_patch={"spec": {"priorityClassName": "high"}}
    )
    head, *_, job = (
        each.get("spec") for each in yaml.safe_load_all(tg.Gang(on=engine, detach=True).dry_run())
    )
    assert job["template"]["spec"].keys() ^ head["template"]["spec"].keys() == {
        "nodeSelector",
        "tolerations",
        "priorityClassName",
    }


def test_sbatch_options_add_to_the_gpus(write, capsys):
    flags = [
        "--on=slurm",
        "-osbatch.gres=tmp:10G",
        "-osbatch.exclusive=false",
        "--gpus-per-worker=1",
        "--dry-run",
    ]
    assert main(["run", *flags, str(write("a.py", ""))]) == 0
    assert "--gres=gpu:1,tmp:10G\n" in (script := capsys.readouterr().out) and "exclusive" not in script


def test_torchgang_is_spread_over_secrets_that_hold_it():
    objects = Objects(Kubernetes("i"), "g", [Resources()], None)
    secrets = [each["data"] for each in objects.first("key") if each["kind"] == "Secret"]
    files = [{name: base64.b64decode(text) for name, text in secret.items()} for secret in secrets]
    assert all(sum(map(len, each.values())) < 2**20 for each in files)
    whole = b"".join(data for each in files for name, data in each.items() if name.startswith("input"))
    assert whole == bundle().agent_input(objects.settings("key"))


def test_engine_options_from_the_command_line(write, capsys):
    options = [
        "image=i",
        "node_selector.disk=ssd",
        'tolerations={"operator": "Exists"}',
        "volumes./data=claim",
    ]
    assert (
        main(
            [
                "run",
                "--on=kubernetes",
                "--dry-run",
                *(f"-o{each}" for each in options),
                str(write("a.py", "")),
            ]
        )
        == 0
    )
    pod = next(yaml.safe_load_all(capsys.readouterr().out))["spec"]["template"]["spec"]
    assert (pod["nodeSelector"], pod["tolerations"][-1]) == ({"disk": "ssd"}, {"operator": "Exists"})
    assert pod["volumes"][-1]["persistentVolumeClaim"] == {"claimName": "claim"}


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: Slurm(partition="a\n#SBATCH --uid=0"), "line break"),
        (lambda: Slurm(sbatch={"comment": "a\nb"}), "line break"),
        (lambda: Slurm(sbatch={"nodes": 2}), "torchgang sets this itself"),
        (lambda: Slurm(time="2h"), "give minutes"),
        (lambda: Kubernetes(pod_patch={"containers": []}), "a pod's template"),
        (lambda: Kubernetes(volumes={"claim": "/data"}), "each path with its claim"),
        (lambda: Kubernetes(scheduler="kueue"), "beside a `queue`"),
        (lambda: tg.Gang(on="docker").run(print), "needs an image"),
    ],
)
def test_a_wrong_option_is_refused(make, text):
    with pytest.raises(tg.UsageError, match=text):
        make()
