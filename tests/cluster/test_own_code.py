"""A user's own code on real pods: shipping, metrics, resuming, and the commands for debugging."""

import asyncio
import hashlib
import os
import pty
import random
import subprocess
import sys

import pytest

from tao_airflow import TaoClient
from tao_airflow.client.types import JobStatus
from tao_airflow.store.progress import read_progress
from tao_airflow_sandbox import images
from tests.support.tao import HELD, least_privileged_kubeconfig
from tests.support.tiers import extended
from tests.support.waiting import eventually

ODD_NAMES = ["-rf", "a b/c'd\"$(e)", "line\nbreak", "é" * 100 + "/long", os.fsdecode(b"\xff")]
# Counts to four, and is held at two in its first attempt.
TRAIN = f"""#!/bin/sh
cat version
step=$(cat "${{TAO_RESUME_FROM:-zero}}")
while [ $((step += 1)) -le "${{STEPS:-4}}" ]; do
  echo "{{\\"step\\": $step, \\"loss\\": 0.$((9 - step))}}" >>"$TAO_METRICS_FILE"
  [ "$NODE_RANK" != 0 ] || echo "$step" >"$TAO_RESULTS_ROOT/step-$step.pt"
  [ "$step" != 2 ] || {{ {HELD}; }}
done
"""
MANY_POINTS = """
import json, os
with open(os.environ["TAO_METRICS_FILE"], "a") as file:
    file.write("not json\\n")
    for step in range(1_000_000):
        file.write('{"step": %d, "loss": %d}\\n' % (step, step % 7))
        if step % 100_000 == 5:
            print(json.dumps({"step": step, "val": step}), file=file)
    file.write('{"step": 1000000, "loss": 0.5}')
"""


@pytest.fixture
def code(tmp_path):
    folder = tmp_path / "code"
    for name, text in {"train.sh": TRAIN, "zero": "0", "version": "first\n", ".env": "A=1"}.items():
        folder.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    (folder / "train.sh").chmod(0o755)
    return folder


@pytest.fixture
def with_shell(tao):
    least_privileged_kubeconfig(tao.space.sandbox, tao.space.name, tao.kubeconfig, shell=True)


def test_a_folder_runs_on_two_nodes_resumes_after_a_lost_pod_and_can_be_run_again(tao, code, tmp_path):
    fields = {"code": "code", "checkpoint": "step-*.pt", "name": "counter", "tags": {"set": "a"}, "grace_period": 1}
    result = tao.cli("submit", tao.file("./train.sh", **fields, num_nodes=2, nccl_probe=False))
    assert "Left out of the code, as they may hold credentials: '.env'" in result.stderr
    watcher = tao.watch(job_id := result.stdout.strip())
    watcher.wait_for("Progress: step 2, loss 0.7")
    (code / "version").write_text("second\n")
    tao.space.kubectl("delete", "pod", tao.pods(job_id)[0]["metadata"]["name"], "--wait=false")
    status = tao.status(watcher.result().id)
    assert (status["state"], status["attempt"], status["metrics"]) == ("COMPLETE", 2, {"loss": 0.5})
    assert (job_id[:8], status["checkpoint"]) == ("counter-", f"/data/results/{job_id}/step-4.pt")
    assert tao.logs(job_id).count("first") == tao.logs(job_id).count("TAO_RESUME_FROM") == 2
    assert "step-2.pt" in tao.logs(job_id, "--rank", "0")  # These ranks do not wait for each other.
    assert status.keys() == JobStatus.__annotations__.keys()

    longer = tao.json("rerun", job_id, "--resume", "--set", "env_vars.STEPS=6", "--set=num_nodes=1", "--wait")
    assert (longer["results_dir"], longer["code"]) == (status["results_dir"], status["code"])
    assert TaoClient().curves(longer["id"])["x"] == [1, 2, 3, 4, 5, 6]
    tao.release()
    edited = TaoClient().rerun(longer["id"], {"code": str(code), "tags.set": "b"}, wait=True)
    assert edited["results_dir"] == f"/data/results/{edited['id']}"
    found = tao.json("diff", job_id, edited["id"])
    assert (found["job"]["env_vars.STEPS"], found["metrics"]) == ([None, "6"], {"loss": [0.5, 0.3]})
    assert "-first\n+second" in found["code"]["version"] in tao.cli("diff", job_id, edited["id"]).stdout
    assert [job["id"] for job in tao.json("list", "--name", "counter", "--tag", "set=b")] == [edited["id"]]

    assert tao.cli("cp", f"{job_id}:checkpoint", str(tmp_path)).stdout == f"{tmp_path}/step-4.pt\n"
    assert (TaoClient().cp(edited["id"], ".", tmp_path / "all") / "step-6.pt").read_text() == "6\n"
    assert "no such file" in tao.cli("cp", f"{job_id}:absent", str(tmp_path), code=1).stderr
    assert "not within the job's results" in tao.cli("cp", f"{job_id}:../other", str(tmp_path), code=2).stderr
    tao.assert_clean()


def test_a_checkpoint_of_an_unknown_format_that_does_not_load_gives_way_to_the_one_before(tao):
    command = (
        'cd "$TAO_RESULTS_ROOT"; [ -z "$TAO_RESUME_FROM" ] || exec grep whole "$TAO_RESUME_FROM"\n'
        f"echo whole >1.state; echo wh >2.state; {HELD}"
    )
    watcher = tao.watch(job_id := tao.submit(command, checkpoint="*.state"))
    watcher.wait_for("started")
    tao.evict(tao.pods(job_id)[0])
    status = tao.status(watcher.result().id)
    assert (status["state"], status["attempt"], status["checkpoint"][-8:]) == ("COMPLETE", 3, "/1.state")
    assert "No checkpoint was saved after the stop." in tao.status(job_id, "--exact")["message"]
    assert "It had resumed from 2.state and made no step" in watcher.log
    assert status["warnings"][0].startswith("The checkpoint 2.state is passed over")


@pytest.mark.parametrize(("image", "megabytes"), [(images.BUSYBOX, 3), extended(images.TRAINER, 100)])
def test_odd_names_links_and_much_code_arrive_whole_for_any_user(tao, code, image, megabytes):
    data = random.Random(1).randbytes(megabytes << 20)
    for name, content in {"data": data, **dict.fromkeys(ODD_NAMES, b"odd")}.items():
        (code / name).parent.mkdir(exist_ok=True)
        (code / name).write_bytes(content)
    (code / "link").symlink_to(code / "data")
    tao.space.volume.chmod(0o777)
    command = "sha256sum link; find . -type f -size 3c -exec cat {} + | grep -o odd | wc -l"
    status = tao.run(command, image=image, code="code", pod_overlay={"spec": {"securityContext": {"runAsUser": 1234}}})
    assert tao.logs(status["id"]) == f"{hashlib.sha256(data).hexdigest()}  link\n{len(ODD_NAMES)}\n"
    tao.assert_clean()


@pytest.mark.extended
def test_a_million_points_are_thinned_and_a_bad_line_gets_one_warning(tao):
    watcher = tao.watch(tao.submit(["python3", "-c", MANY_POINTS], image=images.TRAINER))
    status = tao.status(job_id := watcher.result().id)
    assert status["metrics"] == {"loss": 0.5, "val": 900_005}
    assert watcher.log.count("Line 1 of TAO_METRICS_FILE is left out") == len(status["warnings"]) == 1
    assert len(read_progress(tao.store, job_id)) <= 5001
    assert sum(value is not None for value in TaoClient().curves(job_id)["series"]["val"]) == 10
    assert tao.logs(job_id) == ""


def test_a_shell_takes_its_own_right_and_reaches_a_running_pod_and_a_copy_of_an_ended_one(tao, code):
    fields = {"code": "code", "secrets": {"KEY": "env:PATH"}, "num_nodes": 2, "nccl_probe": False}
    job_id = tao.submit(HELD, **fields, env_vars={"WORD": "hello"})
    tao.wait_for_pods(job_id, "Running", 2)
    assert "tao-airflow rbac --shell" in tao.cli("shell", job_id, "--", "true", code=1).stderr
    least_privileged_kubeconfig(tao.space.sandbox, tao.space.name, tao.kubeconfig, shell=True)
    eventually(lambda: tao.logs(job_id).count("started") == 2)
    result = tao.json(
        "shell", job_id, "--rank", "1", code=1, after=["sh", "-c", "echo $NODE_RANK; cat version; exit 3"]
    )
    assert result == {"exit_code": 3, "stdout": "1\nfirst\n", "stderr": ""}

    terminal, program = pty.openpty()
    command = [sys.executable, "-m", "tao_airflow.cli", "shell", job_id]
    with subprocess.Popen(command, stdin=program, stdout=program) as process:
        os.close(program)
        seen = os.read(terminal, 1000)  # The prompt.
        os.write(terminal, b"[ -t 0 ] && echo $WORD-$((6 * 7)); exit\n")
        while b"hello-42" not in seen:
            seen += os.read(terminal, 1000)
        assert process.wait(60) == 0
    os.close(terminal)

    tao.release()
    tao.status(job_id, "--wait")
    before = sorted(tao.space.volume.rglob("*"))

    async def in_a_notebook():
        return TaoClient().shell(job_id, 'cat version; echo "$WORD $TAO_RESULTS_ROOT ${KEY:+key}"')

    assert asyncio.run(in_a_notebook())["stdout"] == f"first\nhello /data/results/{job_id} key\n"
    assert sorted(tao.space.volume.rglob("*")) == before
    tao.assert_clean()


@pytest.mark.extended
def test_a_copy_of_a_pod_goes_by_itself_when_its_user_is_killed(tao, with_shell):
    process = tao.spawn("shell", tao.run()["id"], "--", "sh", "-c", "echo inside; sleep 600")
    assert process.stdout.readline() == "inside\n"
    process.kill()
    eventually(lambda: not tao.space.get("pods", selector="tao-airflow/role=shell"), 150, "the copy to go", interval=2)
    tao.assert_clean()
