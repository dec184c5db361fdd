"""What tasks take in and give out: failures, the gate, assets, templates and credentials."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tao_airflow.reporting.status import job_status
from tao_airflow.store.store import Store
from tao_airflow_sandbox import images
from tao_airflow_sandbox.airflow_local import LocalAirflow
from tests.support.airflow_api import IS_AIRFLOW_3_2, RENDERED_FIELDS, Run, add_connection, query, trigger
from tests.support.dag_cases import CONNECTION_CANARY, SECRETS, TRAINER, VARIABLE_CANARY
from tests.support.tiers import extended
from tests.support.waiting import eventually
from tests.support.webhook import TOKEN

pytestmark = [pytest.mark.together, pytest.mark.timeout(1800)]
CRASH = """echo 'Traceback (most recent call last):'; echo '  File "train.py", line 9'; echo 'KeyError: 17'; exit 1"""
# Prints the modules that a trigger imports on its event loop.
TRIGGER_PROGRAM = """
import asyncio, json, sys, threading
import airflow.triggers.base

imported = []
sys.addaudithook(
    lambda event, arguments: event == "import"
    and threading.current_thread() is threading.main_thread()
    and imported.append(arguments[0])
)

async def main():
    from tao_airflow.triggers.trigger import TaoTrigger
    assert [event.payload async for event in TaoTrigger(what="end", job_id=sys.argv[1]).run()] == [{}]

asyncio.run(main())
print(json.dumps(imported))
"""


def test_an_evicted_job_is_retried_and_later_tasks_get_the_last_attempt(dag_cases):
    report = """echo '{"status": "SUCCESS", "kpi": {"mAP": 0.5}}' >>{results_dir}/status.json"""
    report += """; echo '{"step": 1}' >>$TAO_METRICS_FILE"""
    job = {"command": TRAINER + report, "status_file": "status.json", "infra_retries": 1, "secrets": SECRETS}
    case = dag_cases.start("group_with_downstream", counts_tries=True, **job)
    first = case.training()
    dag_cases.evict(first)
    last = case.finish(count=2)

    assert case.wait() == "success"
    assert case.events() == [f"start {first}", f"stop {first}", f"start {last}"]
    assert dag_cases.store.record(last).retry_of == first
    assert [case.xcom(task_id) for task_id in ("receive", "train.archive", "train.cleanup")] == [last] * 3
    assert case.tries("train.status") == 1, case.log("train.status")[-6000:]
    workers_log = next(path for path in case.log_files("train.status") if ".trigger." not in path.name)
    assert "Submitted Job" not in workers_log.read_text()
    assert case.log("train.status").count(f"Callback: {first} was lost to Evicted, and {last} follows.") == 1
    assert "on_attempt_lost_callback failed" in case.log("train.status")
    assert 0 < case.xcom("train.status", "goodput") < 1
    sent = dag_cases.airflow.metrics
    eventually(lambda: "airflow.tao.attempts.ended.COMPLETE.Completed.group_with_downstream:1|c" in sent)
    assert "airflow.tao.attempts.ended.ERROR.Evicted.group_with_downstream:1|c" in sent
    for name in ("goodput.group_with_downstream", "gpu_seconds.group_with_downstream", "gate.wait"):
        eventually(lambda name=name: any(line.startswith(f"airflow.tao.{name}:") for line in sent))

    consumers = "select run_id from dag_run where dag_id = 'model_consumer'"
    ((run_id,),) = eventually(lambda: query(dag_cases.airflow, consumers), 180, "the asset's consumer", interval=1)
    consumer = Run(dag_cases.airflow, "model_consumer", run_id)
    assert consumer.wait() == "success"
    (event,) = consumer.xcom("announce")
    assert (event["job_id"], event["results_dir"]) == (last, f"/data/results/{first}")
    assert event["metrics"] == case.xcom("train.status", "metrics") == {"mAP": 0.5}


@pytest.mark.extended
def test_airflow_dags_test_runs_the_training_dag(dag_cases):
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        shutil.copytree(dag_cases.airflow.home / "dags", home / "dags", ignore=shutil.ignore_patterns("*.py"))
        shutil.copy(dag_cases.airflow.home / "dags" / "tao_train.py", home / "dags")
        environment = dag_cases.sandbox.environment() | {"KUBECONFIG": dag_cases.airflow.environment["KUBECONFIG"]}
        offline = LocalAirflow(home, home / "dags", environment)
        offline.make_home()
        command = [sys.executable, "-m", "airflow", "dags", "test", "tao_train"]
        done = subprocess.run(command, env=offline.environment, capture_output=True, text=True, timeout=600)
        offline.__exit__()

        assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
        (job_id,) = Store(str(home / "tao")).ids()
        assert f"Job {job_id} left its results in /data/results/{job_id}" in done.stdout


@pytest.mark.extended
def test_a_group_hands_on_an_unchanged_jobs_id_and_results(dag_cases):
    def night():
        case = dag_cases.start("group_deferred", "echo trained", cache=True, env_vars={}, data=["/data/unchanged"])
        assert case.wait() == "success", case.log()[-3000:]
        return case

    (dag_cases.sandbox.volume / "unchanged").write_text("data")
    first, cached = night(), night()
    for key in ("return_value", "results_dir"):
        assert cached.xcom("train.status", key) == first.xcom("train.status", key)
    assert f"Nothing has changed since job {first.xcom('train.status')}" in cached.log()


def test_the_gate_waits_in_order_across_dags_without_holding_anything(dag_cases):
    def wait_at_gate(dag_id, task_id, **fields):
        case = dag_cases.start(dag_id, **node, **fields)
        case.wait_for_log("in the queue")
        case.wait_for_task(task_id, "deferred")
        (job_id,) = case.job_ids()
        assert dag_cases.objects(job_id) == []
        return case, job_id

    node = {"gpu_count": 8, "node_selector": {"kubernetes.io/hostname": "gpu-1"}}
    holder = dag_cases.start("operator_deferred", **node)
    holder.training()
    stopped, stopped_id = wait_at_gate("group_deferred", "train.capacity")
    first, _ = wait_at_gate("operator_deferred", "train", released=True)
    urgent, urgent_id = wait_at_gate("group_deferred", "train.capacity", priority=1, secrets=SECRETS)
    sensor, impatient = dag_cases.start("gate", **node), dag_cases.start("gate", queue_timeout=3, **node)
    stopped.mark_task("train.capacity", "failed")
    dag_cases.assert_gone(stopped_id, "TaskStopped")
    assert impatient.wait() == "failed"
    assert "No GPUs came free within queue_timeout (3 s)" in impatient.log()

    holder.release()
    assert (urgent.training(), first.events()) == (urgent_id, [])
    urgent.release()
    for case in (urgent, first):
        case.assert_trained_once()
    assert (sensor.wait(), sensor.xcom("train"), sensor.job_ids()) == ("success", "now", [])


@pytest.mark.extended
def test_a_refused_run_has_a_record_that_says_why(dag_cases):
    case = dag_cases.start("group_deferred", service_account="absent")
    assert case.wait() == "failed"
    status = job_status(dag_cases.store, case.xcom("train.preflight", "job_id"), 0)
    assert (status["state"], status["reason"], status["task"]["run_id"]) == ("ERROR", "PreflightFailed", case.run_id)
    assert "Service account absent does not exist" in status["message"]


@pytest.mark.parametrize("form", ["group_deferred", extended("operator_deferred"), extended("operator_blocking")])
def test_a_program_error_is_explained_and_never_retried(dag_cases, form):
    case = dag_cases.start(form, TRAINER + CRASH, infra_retries=3, counts_tries=True)
    case.finish()

    assert case.wait() == "failed"
    (job_id,) = case.job_ids()
    assert (case.tries(case.watcher), case.task(case.watcher)["max_tries"]) == (1, 2)
    error = case.log(case.watcher).partition("AirflowFailException: ")[2]
    assert re.match(rf"Job {job_id}: ERROR \[ERR_PROGRAM\] \w+: .*KeyError: 17.* \(rank 0 on gpu-\d\)\n", error)
    assert re.search(r"\n  \| KeyError: 17\nFix: \w", error)
    assert len(eventually(lambda: told(dag_cases.airflow, "site_chat", job_id), 600, "the site's notice")) == 1
    if form.startswith("group"):
        assert [case.task(f"train.{step}")["state"] for step in ("archive", "cleanup")] == ["success"] * 2
        assert "To train again" not in error
        case.clear(case.watcher, only_failed=True)
        case.wait_for_task(case.watcher, "failed", try_number=2)
        assert "To train again, also clear the task that opened its record, train.record," in case.log(case.watcher)
        assert case.job_ids() == [job_id]


@pytest.mark.extended
@pytest.mark.parametrize("mode", ["deferred", "blocking"])
def test_an_init_containers_output_shows_live_and_its_failure_is_named(dag_cases, mode):
    script = 'echo "no such bucket"; until [ -e /data/release-$0 ]; do sleep 1; done; exit 7'
    key = os.urandom(4).hex()
    fetch = {"name": "fetch", "image": images.BUSYBOX, "command": ["sh", "-c", script, key]}
    fetch["volumeMounts"] = [{"name": "gate", "mountPath": "/data"}]
    volume = {"name": "gate", "hostPath": {"path": str(dag_cases.sandbox.volume)}}
    case = dag_cases.start(f"operator_{mode}", pod_overlay={"spec": {"initContainers": [fetch], "volumes": [volume]}})
    case.wait_for_log("no such bucket")
    (dag_cases.sandbox.volume / f"release-{key}").touch()

    assert case.wait() == "failed"
    error = case.log().partition("AirflowFailException: ")[2]
    assert re.search(r"fetch.* 7\b", error)
    assert "| no such bucket" in error


def test_a_printed_credential_is_nowhere_in_airflow_or_the_store(dag_cases):
    show = 'echo "$NGC_KEY $HF_TOKEN" | tee "$CASE/seen"; '
    cases = [dag_cases.start(f"notifying_{mode}", show + CRASH, secrets=SECRETS) for mode in ("deferred", "blocking")]
    for case in cases:
        assert case.wait() == "failed"
        assert (case.folder / "seen").read_text() == f"{CONNECTION_CANARY} {VARIABLE_CANARY}\n"
        assert "*** ***" in case.log()
        assert_told_once(dag_cases.airflow, *case.job_ids())

    token = json.loads(dag_cases.kubeconfig)["users"][0]["user"]["token"]
    assert files_holding(dag_cases.airflow.home, CONNECTION_CANARY, TOKEN) == []
    # Airflow 3.2's audit log keeps a Variable's value and a Connection's extras, from the requests that made them.
    audit_log = {"airflow.db", "airflow.db-wal"} if IS_AIRFLOW_3_2 else set()
    assert set(files_holding(dag_cases.airflow.home, VARIABLE_CANARY)) <= audit_log
    assert set(files_holding(dag_cases.airflow.home, token)) - audit_log == {"kubeconfig"}


def told(airflow, conn_id, job_id):
    return [post["text"] for post in airflow.webhooks[conn_id].posts if job_id in post["text"]]


def assert_told_once(airflow, job_id):
    """The task's notifiers post to the site's Connection, and then to the team's."""
    [text] = eventually(
        lambda: told(airflow, "site_chat", job_id) and told(airflow, "team_chat", job_id), 600, "the notices"
    )
    assert (told(airflow, "site_chat", job_id), "c4nary" in text) == ([text], False)
    assert re.match(rf"(?s)Job {job_id} failed\n.*KeyError: 17.*\nFix: .*\nOwner: \w+ · Team: default · Task: ", text)


def files_holding(home, *words):
    """By grep, since closing the database file here would drop this process's SQLite locks."""
    patterns = [f"--regexp={word}" for word in words]
    found = subprocess.run(["grep", "-rlsF", *patterns, "."], cwd=home, capture_output=True, text=True)
    return [line.removeprefix("./") for line in found.stdout.splitlines()]


@pytest.mark.parametrize(
    ("dag_id", "field", "value"),
    [
        ("credential_by_jinja", "env_vars.HF_TOKEN", VARIABLE_CANARY),
        extended("credential_by_xcom", "command", "2retnuh"),
    ],
    ids=["jinja", "xcom"],
)
def test_a_credential_that_arrives_late_is_refused_and_not_shown(dag_cases, dag_id, field, value):
    case = dag_cases.start(dag_id)

    assert (case.wait(), case.job_ids()) == ("failed", [])
    task = case.task("train")
    assert f"A literal credential is in {field}" in case.log("train")
    assert task["try_number"] == 1
    ((rendered,),) = case.query(f"select rendered_fields from {RENDERED_FIELDS}", "task_id = 'train'")
    assert field.rpartition(".")[2] in str(json.loads(rendered)["overrides"])
    assert value not in rendered + case.raw_log("train")


@pytest.mark.parametrize("rendering", ["string", extended("native")])
def test_templates_are_rendered_once_and_other_text_is_kept(dag_cases, rendering):
    conf = {"gpus": 2, "env": {"A": "{{ 6 * 7 }}", "B": 1}, "typed": "{{ dag }}"}
    case = dag_cases.start(f"templated_{rendering}", conf=conf)

    assert case.wait() == "success", case.log()[-3000:]
    job_id = case.xcom("train")
    first_line = f"4 templated_{rendering} {{{{ 6 * 7 }}}} 1"
    assert dag_cases.output(job_id) == [first_line, "007", "${#x}", "{{ dag }}", "/specs/train.yaml"]
    assert dag_cases.pod(job_id)["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "2"


def test_a_job_from_xcom_is_not_rendered(dag_cases):
    case = dag_cases.start("from_xcom", "echo '{{ var.value.hub }} {% raw %}'")
    assert case.wait() == "success", case.log()[-3000:]
    assert dag_cases.output(case.xcom("train")) == ["{{ var.value.hub }} {% raw %}"]


def test_a_template_typed_into_a_form_is_refused(dag_cases):
    run = trigger(dag_cases.airflow, "from_form", {"note": "is {{ 6 * 7 }}"})
    assert (run.wait(), run.task("train")["state"]) == ("failed", "upstream_failed")
    assert "note holds braces" in run.log()


def test_a_job_file_outside_the_bundle_is_refused(dag_cases):
    case = dag_cases.start("job_file", conf={"path": "../passwords.json"})
    assert (case.wait(), case.task("train")["try_number"]) == ("failed", 1)
    assert "passwords.json is outside the folders that DAGs may read" in case.log()


def test_a_job_that_can_never_fit_fails_at_once(dag_cases):
    case = dag_cases.start("gate", gpu_count=9)
    assert (case.wait(), case.task("train")["try_number"]) == ("failed", 1)
    assert "can never start on this cluster" in case.log()
    assert "DEFERRED" not in case.log()


@pytest.mark.extended
def test_a_kubeconfig_that_only_the_worker_has_is_named(dag_cases):
    path = dag_cases.airflow.home.parent / f"{dag_cases.airflow.home.name}-kubeconfig"
    path.write_text(dag_cases.kubeconfig)
    add_connection(dag_cases.airflow, "by_path", "kubernetes", {"kube_config_path": str(path)})
    conf = {"interrupt": "unlink after submit", "path": str(path)}
    case = dag_cases.start("kubeconfig_by_path", released=True, conf=conf)
    try:
        assert case.wait() == "failed"
    finally:
        path.write_text(dag_cases.kubeconfig)  # For the janitor, which settles the job.
    assert f"The kubeconfig {path} does not exist on the triggerer" in case.log()


def test_a_trigger_imports_nothing_heavy_on_the_event_loop(dag_cases):
    case = dag_cases.start("observer_deferred", TRAINER + CRASH)
    job_id = case.training()
    case.mark_task("train", "failed")
    case.wait_for_log("trigger completed", after_end=True)
    case.release()
    connection = json.dumps({"conn_type": "kubernetes", "extra": {"kube_config": dag_cases.kubeconfig}})
    environment = dag_cases.airflow.environment | {"AIRFLOW_CONN_CLUSTER": connection}
    done = subprocess.run(
        [sys.executable, "-c", TRIGGER_PROGRAM, job_id], env=environment, capture_output=True, text=True, timeout=300
    )

    assert done.returncode == 0, done.stderr
    assert dag_cases.store.record(job_id).state == "ERROR"
    imported = set(json.loads(done.stdout.splitlines()[-1]))
    light = {
        f"tao_airflow{part}" for part in ("", ".concurrency", ".triggers", ".triggers.trigger", ".triggers.wait_for")
    }
    assert {name for name in imported - light if name.partition(".")[0] not in sys.stdlib_module_names} == set()
