import json

import pytest

from tao_airflow.engine import launching
from tao_airflow.engine.submission import manifests_of
from tao_airflow.errors import Refused
from tao_airflow.state.attempt import Phase
from tao_airflow.supervisor.gc_actions import GcOptions
from tao_airflow.supervisor.janitor import Janitor
from tao_airflow_sandbox import images
from tests.support.tao import HELD
from tests.support.tiers import extended
from tests.support.waiting import eventually

TRAINER = """
import signal, subprocess, sys, time
loader = subprocess.Popen(["sleep", "600"])
def save(*_):
    time.sleep(1.5)
    print("checkpoint saved; loader alive:", loader.poll() is None)
    sys.exit(42)
signal.signal(signal.SIGTERM, save)
print("started")
time.sleep(600)
"""
LAUNCHER = "import subprocess; subprocess.run(['python3', '/data/trainer.py'])"


@pytest.mark.parametrize(
    ("command", "exit_code"),
    [
        (["python3", "/data/trainer.py"], 42),
        extended("cd /data && python3 trainer.py; echo went on", 42),
        extended(["python3", "-c", LAUNCHER], 143),
    ],
    ids=["argv", "shell", "launcher that dies"],
)
def test_cancel_lets_the_trainer_save_and_leaves_nothing(tao, monkeypatch, command, exit_code):
    monkeypatch.setenv("MY_KEY", "some-credential")
    (tao.space.volume / "trainer.py").write_text(TRAINER)
    job_id = tao.submit(command, image=images.TRAINER, grace_period=77, secrets={"HF_TOKEN": "env:MY_KEY"})
    eventually(lambda: tao.logs(job_id) == "started\n", what="the trainer to start")
    assert tao.pods(job_id)[0]["spec"]["terminationGracePeriodSeconds"] == 77

    assert tao.json("cancel", job_id)["state"] == "CANCELED"
    assert tao.space.get("jobs") == tao.space.get("pods") == tao.space.get("secrets") == []
    assert tao.logs(job_id) == "started\ncheckpoint saved; loader alive: True\n"
    assert [pod.exit_code for pod in tao.store.attempt(job_id).pods.values()] == [exit_code]
    assert tao.json("cancel", job_id)["state"] == "CANCELED"
    tao.assert_clean()


@pytest.mark.extended
def test_a_watcher_takes_a_cancel_from_elsewhere_for_what_it_is(tao):
    job_id = tao.submit("trap '' TERM; echo started; while :; do sleep 1; done", grace_period=2, infra_retries=3)
    watcher = tao.watch(job_id)
    watcher.wait_for("started")
    tao.cli("cancel", job_id)

    assert (watcher.result().id, watcher.result().outcome.state) == (job_id, "CANCELED")
    assert tao.logs(job_id).startswith("started\n")
    assert "tao-airflow:" not in tao.logs(job_id)
    tao.assert_clean()


def test_a_stop_as_the_container_starts_is_heard(tao):
    """The wrapper is held back until the pod is being deleted, as on a busy node."""
    slow = tao.space.volume / "sh"
    slow.write_text("""#!/bin/ash
if [ $$ = 1 ]; then until [ -e /data/deleting ]; do sleep 0.1; done; else touch /data/deleting; fi
exec /bin/ash "$@"
""")
    slow.chmod(0o755)
    job_id = tao.open("sleep 600", grace_period=60)
    job = tao.start(lambda ctx, log: manifests_of(ctx, tao.store.attempt(job_id))).result()
    container = job.job["spec"]["template"]["spec"]["containers"][0]
    container["command"][0] = container["lifecycle"]["preStop"]["exec"]["command"][0] = "/data/sh"
    for manifest in job.all:
        tao.space.apply(manifest)
    tao.wait_for_pods(job_id, "Running")

    assert tao.json("cancel", job_id)["state"] == "CANCELED"
    assert [pod.exit_code for pod in tao.store.attempt(job_id).pods.values()] == [143]


def test_a_job_cancelled_before_its_submit_is_never_submitted(tao):
    job_id = tao.open()
    assert tao.json("cancel", job_id)["state"] == "CANCELED"
    assert tao.start(launching.launch, job_id).result().job_uid is None
    assert tao.space.get("jobs") == []


@pytest.mark.parametrize(("command", "state"), [("echo done", "COMPLETE"), extended("echo done; exit 1", "ERROR")])
def test_an_injected_sidecar_does_not_keep_a_finished_job_alive(tao, command, state):
    sidecar = {"name": "proxy", "image": images.BUSYBOX, "command": ["sh", "-c", "echo proxy; exec sleep 600"]}
    status = tao.run(command, grace_period=1, pod_overlay={"spec": {"containers": [sidecar]}})
    assert (status["state"], tao.logs(status["id"])) == (state, "done\n")
    eventually(lambda: not tao.space.get("pods"), what="the sidecar to be stopped")


@pytest.mark.extended
def test_a_daemon_left_by_the_command_does_not_keep_the_job_alive(tao):
    status = tao.run("sleep 600 & echo done")
    assert (status["state"], tao.logs(status["id"])) == ("COMPLETE", "done\n")


@pytest.mark.parametrize("cascade", ["background", extended("orphan")])
def test_a_job_deleted_by_someone_else_is_unknown_and_leaves_no_pod(tao, cascade):
    job_id = tao.submit(f"trap 'exit 0' TERM; {HELD}")
    watcher = tao.watch(job_id)
    watcher.wait_for("started")
    tao.space.kubectl("delete", "job", job_id, f"--cascade={cascade}", "--wait=false")

    assert watcher.result().outcome.reason == "Vanished"
    assert (tao.status(job_id)["state"], tao.store.record(job_id).terminal_state) == ("UNKNOWN", None)
    assert tao.space.get("pods") == []


def test_a_job_of_the_same_name_with_another_uid_is_neither_adopted_nor_deleted(tao):
    job_id = tao.submit(HELD)
    twin = tao.space.get("job", job_id)
    tao.space.kubectl("delete", "job", job_id, "--cascade=foreground")
    ours = {key: value for key, value in twin["metadata"]["labels"].items() if key.startswith("tao-")}
    template = {"metadata": {"labels": ours}, "spec": twin["spec"]["template"]["spec"]}
    twin |= {
        "metadata": {"name": job_id, "labels": ours},
        "spec": {"suspend": True, "template": template},
        "status": {},
    }
    uid = tao.space.apply(twin)["metadata"]["uid"]

    assert tao.json("cancel", job_id)["state"] == "UNKNOWN"
    assert tao.json("gc")["chores"] == []
    after = tao.space.get("job", job_id)
    assert (after["metadata"]["uid"], after["metadata"].get("deletionTimestamp")) == (uid, None)
    assert "ttlSecondsAfterFinished" not in after["spec"]


def test_a_submit_does_not_adopt_a_strangers_job(tao):
    job_id = tao.open()
    tao.space.kubectl("create", "job", job_id, f"--image={images.BUSYBOX}", "--", "true")
    tao.space.kubectl("create", "secret", "generic", f"tao-creds-{job_id}")
    with pytest.raises(Refused, match="not ours"):
        tao.start(launching.launch, job_id).result()
    assert tao.status(job_id)["state"] == "ERROR"
    assert "deletionTimestamp" not in tao.space.get("job", job_id)["metadata"]
    assert tao.space.get("secret", f"tao-creds-{job_id}")
    tao.assert_clean()


def test_gc_settles_only_what_this_store_owns_and_a_dry_run_changes_nothing(tao, monkeypatch, tmp_path):
    monkeypatch.setenv("MY_KEY", "some-credential")
    with monkeypatch.context() as other_airflow:
        other_airflow.setenv("TAO_STATE_DIR", str(tmp_path / "other"))
        theirs = tao.submit()
    finished, live = tao.submit("echo result >{results_dir}/model"), tao.submit(HELD)
    unsubmitted = tao.open(secrets={"HF_TOKEN": "env:MY_KEY"})
    tao.start(lambda ctx, log: launching.ensure_secret(ctx, unsubmitted)).result()
    labels = {"tao-airflow/store": tao.store.identity, "tao-airflow/job-id": "lost-run-abc123"}
    tao.space.apply(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "lost-run-abc123", "labels": labels}}
    )
    tao.space.kubectl("wait", "--for=condition=Complete", f"job/{finished}", f"job/{theirs}", "--timeout=90s")
    expected = {finished: "settle", live: "watch", unsubmitted: "stop"}
    expected[f"ConfigMap {tao.space.name}/lost-run-abc123"] = "delete"

    def stored():
        return {path: path.read_bytes() for path in tao.store.folder.rglob("*.json")}

    before = stored()
    planned = tao.json("gc", "--dry-run", "--unsubmitted-after", "0")["chores"]
    assert {chore["subject"]: chore["action"] for chore in planned} == expected
    assert stored() == before
    assert len(tao.space.get("secrets")) == 1

    done = tao.json("gc", "--unsubmitted-after", "0")["chores"]
    assert {chore["subject"]: chore["action"] for chore in done} == expected
    assert (tao.store.record(finished).state, tao.store.record(unsubmitted).state) == ("COMPLETE", "CANCELED")
    assert tao.store.active_ids() == [live]
    assert tao.space.get("secrets") == []
    assert {each["metadata"]["name"] for each in tao.space.get("configmaps")} == {"kube-root-ca.crt", live, theirs}
    assert "ttlSecondsAfterFinished" not in tao.space.get("job", theirs)["spec"]
    assert (tao.space.volume / "results" / finished / "model").read_text() == "result\n"
    assert [chore["subject"] for chore in tao.json("gc")["chores"]] == [live]


def test_gc_counts_neither_the_wait_at_the_gate_nor_a_retired_cluster_against_anyone(tao):
    job_id = tao.open()
    tao.store.update_attempt(job_id, lambda run: setattr(run, "requested_at", run.requested_at - 3 * 86400))
    tao.store.update_json("places", lambda known: [*known, ["retired", "", "old"]])

    [chore] = tao.json("gc")["chores"]
    assert (chore["subject"], chore["action"], chore["failed"]) == ("namespace old", "skip", False)
    assert "places.json" in chore["why"]
    assert tao.store.attempt(job_id).outcome is None


@pytest.mark.extended
def test_gc_during_a_failed_attempts_last_grace_period_does_not_prevent_its_retry(tao):
    fault = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
    slow_to_stop = f"trap 'touch /data/stopping; {HELD}; exit 1' TERM; touch /data/up; sleep 600 & wait"
    crash = f"until [ -e /data/up ]; do sleep 0.1; done; echo '{fault}'; exit 1"
    command = f"[ ! -e /data/stopping ] || exit 0; if [ $NODE_RANK = 0 ]; then {slow_to_stop}; else {crash}; fi"
    job_id = tao.submit(command, num_nodes=2, nccl_probe=False, infra_retries=1)
    eventually((tao.space.volume / "stopping").exists, 90)

    sweep = tao.start(lambda ctx, log: Janitor(ctx, GcOptions()).collect())
    eventually(lambda: tao.store.attempt(job_id).outcome, what="the janitor to find the failure")
    assert tao.store.attempt(job_id).phase == Phase.ENDING
    tao.release()
    assert [each.action for each in sweep.result()] == ["settle", "watch"]
    last = tao.watch(job_id).result()
    assert (last.number, last.outcome.state) == (2, "COMPLETE")


def test_a_job_is_not_taken_for_vanished_when_the_credentials_lead_to_another_cluster(tao):
    job_id = tao.open()
    elsewhere = {"cluster_marks": ["https://elsewhere.example"], "job_uid": "some-uid"}
    path = tao.store.folder / "runs" / job_id / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | elsewhere))

    assert "elsewhere.example" in tao.cli("status", job_id).stderr
    assert "Nothing was changed" in tao.cli("cancel", job_id, code=1).stderr
    assert tao.store.attempt(job_id).outcome is None
