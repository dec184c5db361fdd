"""Workers and triggerers come and go, and the work runs once. Only a clear or an eviction trains again."""

import json
import os
import signal
import sqlite3
import time
from contextlib import closing, contextmanager
from datetime import UTC, datetime

import pytest
from airflow.triggers.base import BaseTrigger

from tests.support.airflow_api import HAS_LOOPS, query, trigger
from tests.support.dag_cases import SECRETS
from tests.support.tiers import extended
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(1800)
together = pytest.mark.together


@together
@pytest.mark.parametrize("form", [extended("group_deferred"), extended("operator_deferred"), "no_retries"])
def test_clearing_a_finished_task_trains_again(dag_cases, form):
    case = dag_cases.start(form, counts_tries=form == "no_retries")
    case.finish()
    first = case.assert_trained_once()
    (case.folder / "release").unlink()
    case.clear(case.watcher)
    second = case.finish(count=2)

    assert (case.wait(), case.xcom(case.watcher)) == ("success", second)
    assert first != second
    assert case.events() == [f"start {first}", f"start {second}"]
    assert [dag_cases.store.record(job_id).state for job_id in case.job_ids()] == ["COMPLETE", "COMPLETE"]


@together
@pytest.mark.parametrize(
    ("dag_id", "task_id"), [extended("mapped_group", "each.train.status"), ("mapped_operator", "train")]
)
def test_mapped_tasks_each_get_a_job_and_their_xcom_is_not_rendered(dag_cases, dag_id, task_id):
    case = dag_cases.start(dag_id, 'echo "$VARIANT"')

    assert case.wait() == "success", case.log()[-3000:]
    ids = [case.xcom(task_id, map_index=index) for index in range(2)]
    assert sorted(ids) == sorted(case.job_ids())
    assert [dag_cases.output(job_id) for job_id in ids] == [["{{ 6 * 7 }} 0"], ["{{ 6 * 7 }} 1"]]
    assert [dag_cases.store.attempt(job_id).owner.map_index for job_id in ids] == [0, 1]
    assert case.task(task_id, 1)["max_tries"] == 2


@together
@pytest.mark.parametrize(
    "where",
    [extended("before open_attempt"), extended("after open_attempt"), extended("before submit"), "after submit"],
)
def test_a_worker_killed_on_its_way_to_the_submit_is_made_up_for(dag_cases, where):
    case = dag_cases.start("operator_deferred", secrets=SECRETS, conf={"interrupt": f"kill {where}"}, counts_tries=True)
    case.finish()

    job_id = case.assert_trained_once()
    assert case.task("train")["try_number"] == 2
    assert dag_cases.requests(job_id, "create") == 1


@together
@pytest.mark.parametrize("form", [extended("group_blocking"), "operator_blocking"])
def test_a_watching_worker_may_be_terminated_and_killed(dag_cases, form):
    case = dag_cases.start(form)
    case.training()
    worker = case.task(case.watcher)["pid"]
    os.kill(worker, signal.SIGTERM)
    case.wait_for_log("The job is left running.")
    os.kill(worker, signal.SIGKILL)
    case.wait_for_task(case.watcher, "running", try_number=2)
    case.release()

    case.assert_trained_once()


@together
@pytest.mark.parametrize("mode", ["deferred", extended("blocking")])
def test_execute_may_be_called_twice_in_one_try(dag_cases, mode):
    case = dag_cases.start(f"twice_{mode}", released=True)
    assert dag_cases.requests(case.assert_trained_once(), "create") == 1


@together
def test_a_job_deleted_before_the_task_resumes_is_still_a_success(dag_cases):
    case = dag_cases.start("pausable_1")
    job_id = case.training()
    case.pause_dag()
    case.release()
    case.wait_for_task("train", "scheduled")
    dag_cases.sandbox.kubectl("delete", "job", job_id, "--namespace", "tao", "--cascade=foreground")
    case.pause_dag(False)

    assert case.wait() == "success"
    assert (case.xcom("train"), case.xcom("train", "results_dir")) == (job_id, f"/data/results/{job_id}")
    assert case.xcom("train", "status")["state"] == "COMPLETE"
    assert dag_cases.output(job_id) == ["training began", "training ended"]


@together
def test_a_task_stopped_between_two_attempts_holds_nothing(dag_cases):
    case = dag_cases.start("pausable_2", infra_retries=1, secrets={"OF_THE_WORKER": "env:AIRFLOW_HOME"})
    job_id = case.training()
    case.pause_dag()
    # With the Secret, the trigger would start the next attempt itself. Only a worker can make a new one.
    dag_cases.sandbox.call("DELETE", f"/api/v1/namespaces/tao/secrets/tao-creds-{job_id}")
    dag_cases.evict(job_id)
    case.wait_for_task("train", "scheduled")
    case.mark_task("train", "failed")
    case.pause_dag(False)

    assert case.wait() == "failed"
    [unsubmitted] = set(case.job_ids()) - {job_id}
    assert dag_cases.kinds(unsubmitted) == set()
    eventually(lambda: dag_cases.kinds(job_id) <= {"jobs"}, what="all but the failed Job to be gone", interval=1)
    assert all("ttlSecondsAfterFinished" in job["spec"] for _, job in dag_cases.objects(job_id))


@contextmanager
def stalled(airflow, name):
    """Never while it writes, since SQLite's one lock would stall all of Airflow with it."""
    processes = airflow.processes(name)
    with closing(sqlite3.connect(airflow.home / "airflow.db", timeout=60)) as database:
        database.execute("begin immediate")
        for process in processes:
            process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


def test_triggerers_may_restart_die_and_stall(dag_cases, airflow):
    cases = [dag_cases.start(form, counts_tries=True) for form in ("operator_deferred", "group_deferred")]
    for case in cases:
        case.training()

    def wait_until_said(text, since):
        """By time, since a trigger that comes back to a triggerer overwrites its earlier log there."""

        def said(case):
            lines = [line for line in case.raw_log(case.watcher).split("\n")[:-1] if text in line]
            return any(datetime.fromisoformat(json.loads(line)["timestamp"]) > since for line in lines)

        eventually(lambda: all(map(said, cases)), 240, f"{text!r} in the logs", interval=0.5)

    # The database is one heartbeat of 5 s behind.
    fresh = "select 1 from job where job_type = 'TriggererJob' and latest_heartbeat > datetime('now', '-12 seconds')"
    try:
        for end in (airflow.stop, airflow.kill):
            end("triggerer")
            since = datetime.now(UTC)
            airflow.start("triggerer")
            wait_until_said("RUNNING: ", since)
        with stalled(airflow, "triggerer"):
            since = datetime.now(UTC)
            airflow.start("triggerer-2")
            wait_until_said("RUNNING: ", since)
            eventually(lambda: query(airflow, fresh), 120, "the second triggerer's heartbeat")
        # Airflow 3.3 takes the loss of these triggers for a user's stop.
        if hasattr(BaseTrigger, "on_kill") and not HAS_LOOPS:
            wait_until_said("invoking on_kill", since)
        wait_until_said("trigger completed", since)
    finally:
        airflow.stop("triggerer-2")
        airflow.start("triggerer")

    for case in cases:
        case.release()
    for case in cases:
        case.assert_trained_once()
        assert case.tries(case.watcher) == 1


@pytest.mark.extended
def test_a_cleared_group_does_not_wait_at_the_gate_for_its_own_old_job(dag_cases, airflow):
    case = dag_cases.start("group_deferred", gpu_count=8, node_selector={"kubernetes.io/hostname": "gpu-2"})
    old = case.training()
    case.clear("train.capacity")
    case.wait_for_task("train.capacity", "success", try_number=2)
    assert dag_cases.store.attempt(old).outcome is None

    airflow.stop("triggerer")  # It would stop the old job itself.
    try:
        case.clear()
        case.wait_for_task("train.capacity", "success", try_number=3)
        case.assert_stopped(old, "TaskCleared")
    finally:
        airflow.start("triggerer")
    case.release()
    assert case.wait() == "success"
    assert case.events() == [f"start {old}", f"stop {old}", f"start {case.xcom(case.watcher)}"]


@pytest.mark.extended
def test_stops_and_timeouts_hold_while_the_triggerer_is_down(dag_cases, airflow):
    forgotten, live = dag_cases.start("operator_deferred"), dag_cases.start("operator_deferred")
    forgotten_id, live_id = forgotten.training(), live.training()
    timed = dag_cases.start("operator_deferred_timeout")
    timed.wait_for_task("train", "deferred", "failed")
    deferred_at = time.time()
    airflow.stop("triggerer")
    try:
        forgotten.mark_task("train", "failed")
        just_deferred = dag_cases.start("operator_deferred")
        just_deferred.wait_for_task("train", "deferred")
        just_deferred.mark_task("train", "failed")
        just_deferred.assert_stopped_early("TaskStopped")

        for dry_run in (True, False):
            assert dag_cases.store.attempt(forgotten_id).outcome is None
            sweep = trigger(airflow, "tao_janitor", {"dry_run": dry_run})
            assert sweep.wait() == "success", sweep.log()
            chores = "\n".join(sweep.xcom("sweep"))
            assert f"{forgotten_id}: stop (Its task operator_deferred.train has ended as failed.)" in chores
            assert f"{live_id}: stop" not in chores
        forgotten.assert_stopped(forgotten_id, "Abandoned")
        eventually(lambda: time.time() > deferred_at + 60, 90, what="the execution_timeout to pass")
        said_before = timed.log().count("RUNNING: ")
    finally:
        airflow.start("triggerer")

    live.release()
    live.assert_trained_once()
    assert timed.wait() == "failed"
    timed.assert_stopped_early("ExecutionTimeout")
    # A trigger whose clock began again would have watched the job first.
    assert timed.log().count("RUNNING: ") == said_before
