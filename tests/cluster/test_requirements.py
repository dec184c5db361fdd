"""`requirements` and what is left out of the code, on real pods."""

import json
import shutil
import subprocess

import pytest

from tao_airflow_sandbox import images
from tests.support import wheels
from tests.support.tao import HELD, least_privileged_kubeconfig
from tests.support.tiers import extended
from tests.support.waiting import eventually

LOCAL = ["--no-index", "--find-links /data/wheels"]
SHOW = """python3 -c 'import os, six; print("six", six.__version__, "as", os.getuid())'"""


@pytest.fixture
def with_pip(tao):
    shutil.copytree(wheels.wheels(), tao.space.volume / "wheels")
    return {
        "image": images.TRAINER,
        "env_vars": {"PYTHONPATH": f"{images.CACHE_MOUNT}/{wheels.pip().name}"},
        "pod_overlay": {"spec": {"securityContext": {"runAsUser": 1234}}},
        "grace_period": 1,
    }


@pytest.mark.parametrize("place", ["bucket", extended("volume")])
def test_all_ranks_and_attempts_get_the_same_versions_without_root(tao, with_pip, place, request, monkeypatch):
    if place == "bucket":
        minio = request.getfixturevalue("minio")
        monkeypatch.setenv("AIRFLOW_CONN_LAKE", minio.connection(f"http://{tao.space.sandbox.expose(minio.port)}"))
        with_pip |= {"results_root": f"s3://{minio.bucket()}/runs", "s3_conn_id": "lake"}
    (newest := tao.space.volume / "wheels" / wheels.wheel("six-1.17.0").name).unlink()
    fields = {"requirements": [*LOCAL, "six"], "num_nodes": 2, "nccl_probe": False, **with_pip}
    watcher = tao.watch(job_id := tao.submit(f'echo "$({SHOW}) in $TAO_JOB_ID"; {HELD}', **fields))

    def await_both_ranks(attempt):
        eventually(lambda: tao.logs(attempt, "--exact").count(f"six 1.16.0 as 1234 in {attempt}") == 2, interval=1)

    await_both_ranks(job_id)
    shutil.copy(wheels.wheel("six-1.17.0"), newest)
    tao.evict(tao.pods(job_id)[0])
    await_both_ranks(eventually(lambda: tao.store.attempt(job_id).retried_by))
    tao.cli("cancel", job_id)
    watcher.result()


def test_a_bad_requirement_fails_every_rank_at_once(tao, with_pip):
    status = tao.run("true", requirements=[*LOCAL, "sixx"], num_nodes=2, nccl_probe=False, **with_pip)
    assert (status["reason"], status["err_class"], status["attempt"]) == ("BadRequirements", "ERR_PROGRAM", 1)
    assert "No matching distribution found for sixx" in status["message"]


@pytest.mark.extended
@pytest.mark.parametrize(("package", "answer"), [("six", "six 1.17.0 as 1234"), ("sixx", "No module named 'six'")])
def test_a_copy_of_the_pod_has_the_packages_and_opens_also_without_them(tao, with_pip, package, answer):
    least_privileged_kubeconfig(tao.space.sandbox, tao.space.name, tao.kubeconfig, shell=True)
    job_id = tao.run("true", requirements=[*LOCAL, package], **with_pip)["id"]
    assert answer in json.dumps(tao.json("shell", job_id, after=["sh", "-c", SHOW], code=None))


def test_a_module_that_was_left_out_is_named_and_can_be_added_in_its_place(tao, tmp_path):
    files = {".gitignore": "log*\n*_pb2.py", "pkg/__init__.py": "", "pkg/logs.py": "", "pkg/api_pb2.py": ""}
    files |= {"train.py": "from pkg import logs, api_pb2", "conf/a.txt": "both"}
    for name, text in files.items():
        (tmp_path / "repo" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "repo" / name).write_text(text)
    subprocess.run("git init -q && git add --force pkg/logs.py", shell=True, cwd=tmp_path / "repo", check=True)
    status = tao.run("python3 train.py && cmp a.txt conf/a.txt", image=images.TRAINER, code="repo")
    assert (status["reason"], "needs pkg/api_pb2.py" in status["message"]) == ("NotShipped", True)
    code = json.dumps([str(tmp_path / name) for name in ("repo", "repo/pkg/api_pb2.py", "repo/conf/a.txt")])
    assert tao.json("rerun", status["id"], "--set", f"code={code}", "--wait")["state"] == "COMPLETE"
