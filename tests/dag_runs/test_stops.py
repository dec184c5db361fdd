"""Whatever stops a task frees its GPUs, and keeps the trainer's last words."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.support.dag_cases import SECRETS
from tests.support.tiers import extended

pytestmark = [pytest.mark.together, pytest.mark.timeout(1800)]
FORMS = ["group_deferred", "group_blocking", "operator_deferred", "operator_blocking"]
MAIN_FORMS = [form if form == "operator_deferred" else extended(form) for form in FORMS]
MODES = ["deferred", extended("blocking")]
# Each action is in `make test` once. A group costs eight tasks where an operator costs one.
MAIN_STOPS = {
    "mark_failed": "group_deferred",
    "mark_success": "operator_blocking",
    "run_marked_failed": "operator_deferred",
    "dagrun_timeout": "operator_blocking",
}


def run_out_of_time(case):
    """Ages the run, since no fixed dagrun_timeout suits both a quiet and a busy machine."""
    long_ago = datetime.now(UTC) - timedelta(hours=2)
    case.query(f"update dag_run set start_date = '{long_ago:%Y-%m-%d %H:%M:%S.%f}'")


ACTIONS = {
    "mark_failed": (lambda case: case.mark_task(case.watcher, "failed"), "failed"),
    "mark_success": (lambda case: case.mark_task(case.watcher, "success"), "success"),
    "run_marked_failed": (lambda case: case.mark("failed"), "failed"),
    "dagrun_timeout": (run_out_of_time, "failed"),
}


@pytest.mark.parametrize("form", MAIN_FORMS)
def test_a_clear_stops_the_old_job_before_the_new_one_starts(dag_cases, form):
    case = dag_cases.start(form, secrets=SECRETS)
    old = case.training()
    case.clear(case.watcher)
    case.assert_stopped(old, "TaskCleared")
    case.release()

    assert case.wait() == "success"
    new = case.xcom(case.watcher)
    assert case.job_ids() == [old, new]
    assert case.events() == [f"start {old}", f"stop {old}", f"start {new}"]


@pytest.mark.parametrize("form", MAIN_FORMS)
def test_execution_timeout_stops_the_job_and_is_not_retried(dag_cases, form):
    case = dag_cases.start(f"{form}_timeout", secrets=SECRETS)

    assert case.wait() == "failed"
    assert "longer than its timeout" in case.log(case.watcher)
    assert case.tries(case.watcher) == 1
    case.assert_stopped_early("ExecutionTimeout")
    assert [event.split()[0] for event in case.events()] in ([], ["start", "stop"])


@pytest.mark.parametrize(
    ("form", "action"),
    [(form, action) if MAIN_STOPS[action] == form else extended(form, action) for form in FORMS for action in ACTIONS],
)
def test_a_stop_saves_the_logs_and_removes_everything(dag_cases, form, action):
    stop, run_state = ACTIONS[action]
    ranks = 2 if action == "mark_failed" else 1
    case = dag_cases.start(form, secrets=SECRETS, num_nodes=ranks)
    job_id = case.training()
    assert dag_cases.kinds(job_id) == {"jobs", "pods", "secrets", "configmaps", *["services"] * (ranks > 1)}
    stop(case)

    case.assert_stopped(job_id, "TaskStopped")
    assert case.wait() == run_state
    assert case.job_ids() == [job_id]


@pytest.mark.parametrize("where", [extended("after open_attempt"), "after submit"])
@pytest.mark.parametrize("mode", MODES)
def test_a_stop_around_the_submit_is_not_lost(dag_cases, mode, where):
    case = dag_cases.start(f"operator_{mode}", secrets=SECRETS, conf={"interrupt": f"pause {where}"})
    case.wait_for_log("Paused for the test.")
    case.mark_task("train", "failed")

    case.assert_stopped_early("TaskStopped")
    assert dag_cases.requests(case.job_ids()[0], "create") == (where == "after submit")


@pytest.mark.extended
def test_a_stop_that_comes_before_a_retry_has_found_its_job_is_not_lost(dag_cases):
    case = dag_cases.start("slow_to_start", conf={"interrupt": "kill after submit"})
    case.wait_for_log("Paused for the test.")
    case.mark_task("train", "failed")
    case.assert_stopped_early("TaskStopped")


@pytest.mark.parametrize("mode", MODES)
def test_a_lone_sensor_only_observes_and_the_cancel_operator_stops(dag_cases, mode):
    case = dag_cases.start(f"observer_{mode}", secrets=SECRETS)
    job_id = case.training()
    case.mark_task("train", "failed")
    case.wait_for_log("trigger completed" if mode == "deferred" else "was stopped; its state is failed", after_end=True)
    assert dag_cases.store.attempt(job_id).outcome is None
    assert dag_cases.requests(job_id, "delete") == 0

    for _ in range(2):
        cancel = dag_cases.start("cancel", conf={"job_id": job_id})
        assert (cancel.wait(), cancel.xcom("cancel")) == ("success", job_id)
        assert "pods" not in dag_cases.kinds(job_id)
        case.assert_stopped(job_id, "Canceled")
