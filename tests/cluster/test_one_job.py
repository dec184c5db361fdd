import base64
import json
import os
import pty
import re
import signal
from contextlib import suppress
from itertools import pairwise

import pytest

from tao_airflow.state.task_ref import TaskRef
from tao_airflow_sandbox import images
from tests.support.tao import HELD
from tests.support.tiers import extended
from tests.support.waiting import eventually

CANARY = "c4nary-Zx9/+q=7 $(HOME)"


def test_a_tao_job_leaves_results_metrics_and_a_record(tao):
    job = tao.file("dino train -e {config_path}", image=images.TRAINER, gpu_count=2, spec={"train": {"num_epochs": 2}})
    result = tao.cli("submit", job, "--wait")
    job_id = result.stdout.strip()
    status = tao.status(job_id)

    assert (status["state"], status["backend_ref"]) == ("COMPLETE", f"{tao.space.name}/{job_id}")
    assert status["checkpoint"] == f"/data/results/{job_id}/train/dino_model_latest.pth"
    assert (tao.space.volume / status["checkpoint"].removeprefix("/data/")).exists()
    assert 0 < status["metrics"]["val_mAP"] <= 1
    assert "Progress: epoch 1 of 0 to 1" in result.stderr
    (copy,) = (tao.space.volume / "results" / job_id / "tao-logs" / job_id).glob("*.log")
    assert tao.logs(job_id) == copy.read_text()
    assert tao.logs(job_id, "--tail", "1") == "Execution status: PASS\n"
    assert tao.store.record(job_id).transitions[0].state == "PENDING"
    assert [job["id"] for job in tao.json("list")] == [job_id]
    assert tao.space.get("job", job_id)["spec"]["ttlSecondsAfterFinished"] == 3600
    tao.assert_clean()


@pytest.mark.parametrize("image", [images.BUSYBOX, extended(images.TRAINER)])
def test_a_credential_is_only_in_its_secret_even_when_printed(tao, monkeypatch, image):
    monkeypatch.setenv("AIRFLOW_VAR_HF", CANARY)
    monkeypatch.setenv("AIRFLOW_CONN_NGC", json.dumps({"conn_type": "generic", "password": "first-line\nsecond-line"}))
    monkeypatch.setenv("MY_KEY", "from-the-environment")
    secrets = {"HF_TOKEN": "variable:hf", "NGC_KEY": "connection:ngc.password", "WANDB_API_KEY": "env:MY_KEY"}
    command = f'printf %s "$HF_TOKEN" | wc -c; echo "a${{HF_TOKEN}}b $NGC_KEY $WANDB_API_KEY" >&2; {HELD}; exit 3'
    job_id = tao.submit(command, image=image, secrets=secrets)
    watcher = tao.watch(job_id)
    watcher.wait_for("started")

    secret = tao.space.get("secret", f"tao-creds-{job_id}")
    assert base64.b64decode(secret["data"]["HF_TOKEN"]).decode() == CANARY
    assert secret["metadata"]["ownerReferences"][0]["uid"] == tao.space.get("job", job_id)["metadata"]["uid"]
    seen = tao.space.kubectl("get", "jobs,pods,configmaps,events", "-o", "json") + tao.space.kubectl(
        "logs", f"job/{job_id}"
    )
    tao.release()
    assert watcher.result().outcome.exit_code == 3

    assert tao.logs(job_id) == f"{len(CANARY)}\na***b ***\n*** ***\nstarted\nreleased\n"
    files = [path for root in (tao.store.folder, tao.space.volume) for path in root.rglob("*") if path.is_file()]
    seen += watcher.log + "".join(path.read_text() for path in files)
    assert [word for word in ("c4nary", "first-line", "second-line", "from-the-environment") if word in seen] == []
    tao.assert_clean()


def test_a_submit_that_the_cluster_refuses_leaves_no_secret(tao, monkeypatch):
    monkeypatch.setenv("MY_KEY", CANARY)
    job = tao.file(secrets={"HF_TOKEN": "env:MY_KEY"}, pod_overlay={"spec": {"hostNetwrok": True}})
    result = tao.cli("submit", job, code=1)

    assert "hostNetwrok" in result.stderr
    assert tao.status(result.stdout.strip())["state"] == "ERROR"
    assert tao.space.get("secrets") == tao.space.get("jobs") == []
    tao.assert_clean()


def test_text_reaches_the_process_byte_for_byte(tao):
    words = [
        "$$",
        "$(date)",
        "$(NODE_RANK)",
        "${job_id}",
        "{{ x }}",
        "a: b # c",
        "'\"\\n",
        "é😀\u2028",
        "",
        "*",
        "train.yaml",
    ]
    env = {f"V{number}": word for number, word in enumerate(words)}
    script = 'printf "%s|" "$@" ' + " ".join(f'"${name}"' for name in env)
    status = tao.run(["sh", "-c", script, "sh", *words], env_vars=env)
    assert tao.logs(status["id"]) == "".join(f"{word}|" for word in words * 2) + "\n"


def test_the_pod_has_its_folder_its_shared_memory_and_no_service_links(tao):
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "master"}, "spec": {"ports": [{"port": 80}]}}
    tao.space.apply(service)
    command = (
        'cd {results_dir} && echo "$PWD $TAO_JOB_ID $MASTER_PORT $NVIDIA_VISIBLE_DEVICES"; df -k /dev/shm | tail -1'
    )
    status = tao.run(command, gpu_count=0, shm_size="96Mi")
    first, second = tao.logs(status["id"]).splitlines()
    assert first == f"/data/results/{status['id']} {status['id']} 29500 void"
    assert second.split()[:2] == ["tmpfs", str(96 * 1024)]


@pytest.mark.extended
def test_exit_zero_after_a_final_failure_is_an_error_and_an_earlier_failure_is_not(tao):
    job = {"command": "dino train -e {config_path}", "image": images.TRAINER, "results_dir": "/data/run"}
    failing = {"train": {"num_epochs": 2}, "stand_in": {"fail_at_epoch": 1, "exit_zero_on_failure": True}}
    failed = tao.run(**job, spec=failing)
    assert (failed["state"], failed["reason"], failed["err_class"]) == ("ERROR", "StatusFailure", "ERR_PROGRAM")

    assert tao.run("true", results_dir="/data/run", status_file="train/status.json")["state"] == "COMPLETE"
    lines = ['{"status": "FAILURE"}', '{"status": "RUNNING", "kpi": {"acc": "0.5"}}']
    append = ["sh", "-c", 'printf "%s\\n" "$@" >>/data/run/train/status.json', "sh", *lines]
    recovered = tao.run(append, results_dir="/data/run", status_file="train/status.json")
    assert (recovered["state"], recovered["metrics"]) == ("COMPLETE", {"acc": 0.5})


@pytest.mark.extended
def test_progress_shows_in_status_while_the_job_runs(tao):
    spec = {"train": {"num_epochs": 500}, "stand_in": {"seconds_per_epoch": 0.5}}
    job_id = tao.submit("classification_pyt train -e {config_path}", image=images.TRAINER, spec=spec)
    tao.watch(job_id).wait_for("Progress: epoch")

    status = eventually(lambda: (status := tao.status(job_id))["metrics"].get("train_loss") and status)
    assert (status["state"], status["progress"]["max_epoch"]) == ("RUNNING", 499)
    assert status["progress"]["eta"]
    assert "@tao-status" not in tao.logs(job_id)


def test_ctrl_c_detaches_and_the_job_can_be_attached_again(tao):
    process = tao.spawn("submit", tao.file(HELD), "--wait")
    job_id = process.stdout.readline().strip()
    assert "started\n" in iter(process.stderr.readline, "")
    process.send_signal(signal.SIGINT)
    said = process.stderr.read()

    assert process.wait() == 130
    assert f"tao-airflow status {job_id} --wait" in said
    assert f"tao-airflow cancel {job_id}" in said
    assert "Traceback" not in said
    assert tao.status(job_id)["state"] == "RUNNING"
    follower = tao.spawn("logs", job_id, "--follow")
    assert follower.stdout.readline() == "started\n"
    tao.release()
    assert follower.stdout.read() == "released\n"
    assert tao.status(job_id, "--wait")["state"] == "COMPLETE"


def test_a_terminal_shows_the_state_live_and_the_id_on_a_line_of_its_own(tao, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "26")  # The state is cut to fit, and the clock is not.
    ours, theirs = pty.openpty()
    process = tao.spawn("submit", tao.file(HELD), "--wait", output=theirs)
    os.close(theirs)
    shown = b""
    with os.fdopen(ours, "rb", 0) as terminal, suppress(OSError):  # A terminal's way to say that it is closed.
        while chunk := terminal.read(65536):
            shown += chunk
            if re.search(rb"0:\d\d:\d\d\S* RUNNING: ", shown):
                tao.release()

    assert process.wait() == 0
    # What stays of a line is what was written since it was last erased.
    lines = [re.sub(r"\x1b\[[\d;?]*\w|\r", "", line.rpartition("\x1b[2K")[2]) for line in shown.decode().split("\n")]
    assert {*tao.store.ids(), "started", "released", "state: COMPLETE"} <= set(lines)
    assert not [line for line, after in pairwise(lines) if line.startswith("PENDING") and line == after]


@pytest.mark.extended
def test_following_a_log_ends_when_its_reader_does(tao):
    follower = tao.spawn("logs", tao.submit("while echo line; do sleep 0.2; done"), "--follow")
    assert follower.stdout.readline() == "line\n"
    follower.stdout.close()
    assert (follower.wait(120), follower.stderr.read()) == (1, "")


def test_the_command_line_leaves_the_next_attempt_of_a_dags_job_to_its_task(tao, monkeypatch):
    monkeypatch.setenv("MY_KEY", "some-credential")
    job_id = tao.launch(f"trap 'exit 1' TERM; {HELD}", infra_retries=1, secrets={"HF_TOKEN": "env:MY_KEY"})
    tao.store.update_attempt(job_id, lambda run: setattr(run, "origin", TaskRef("", "dag", "run", "train")))
    with monkeypatch.context() as laptop:
        laptop.delenv("MY_KEY")
        viewer = tao.spawn("status", job_id, "--wait", "--json")
    assert "started\n" in iter(viewer.stderr.readline, "")
    tao.evict(tao.pods(job_id)[0])
    assert any("has not been submitted yet" in line for line in iter(viewer.stderr.readline, ""))
    assert tao.store.latest_attempt(job_id).is_due_for_submit

    tao.release()
    last = tao.watch(job_id).result()
    assert (last.number, last.outcome.state) == (2, "COMPLETE")
    assert (json.loads(viewer.stdout.read())["id"], viewer.wait()) == (last.id, 0)
