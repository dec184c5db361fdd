import json
import subprocess
import sys
from datetime import timedelta

import pytest
from airflow.sdk import DAG, TaskGroup, task

import tao_airflow
from tao_airflow import TaoCapacitySensor, TaoJob, TaoJobOperator, TaoJobSensor, TaoJobTaskGroup
from tao_airflow.errors import InvalidInput
from tao_airflow.state.task_ref import TaskRef
from tao_airflow.testing import run_dag
from tao_airflow.triggers.task_state import stop_for
from tao_airflow.triggers.trigger import TaoTrigger

JOB = {"image": "registry.example/a:1", "command": "dino train", "results_root": "s3://bucket/runs"}
BUILDERS = {
    "operator": lambda **arguments: TaoJobOperator(task_id="train", **arguments),
    "group": lambda **arguments: TaoJobTaskGroup("train", **arguments),
    "partial": lambda **arguments: TaoJobOperator.partial(task_id="train", **arguments).expand(deferrable=[True]),
    "expand": lambda job, **arguments: TaoJobOperator.partial(task_id="train", **arguments).expand(job=[JOB, job]),
}


def dag_in(folder, **arguments):
    dag = DAG("example", **arguments)
    dag.fileloc = str(folder / "example.py")
    return dag


def rendered(job, native=False, **context):
    with DAG("example", render_template_as_native_obj=native):
        operator = TaoJobOperator(task_id="train", job=job)
    operator.render_template_fields(context)
    return operator.job


@pytest.mark.parametrize("build", ["operator", "group"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"job": JOB | {"gpu_cuont": 2}}, "gpu_count"),
        ({"job": JOB | {"gpu_count": -1}}, "gpu_count"),
        ({"job": JOB | {"gpu_count": "{{ params.gpus }}", "memory": "lots"}}, "memory"),
        ({"job": JOB, "overrides": {"num_nodes": 0}}, "num_nodes"),
        ({"job": JOB, "overrides": ["gpu_count"]}, "overrides must be a mapping"),
        ({"job": "jobs/missing.yaml"}, "Cannot read .*missing.yaml"),
        ({"job": "../elsewhere.yaml"}, "outside the folders that DAGs may read"),
        ({"job": 7}, "int"),
        ({"job": JOB | {"env_vars": {"HF_TOKEN": "s3cr3t-Value9"}}}, r"literal credential is in env_vars\.HF_TOKEN"),
    ],
)
def test_bad_input_fails_when_the_dag_is_parsed(build, arguments, message, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW__CORE__DAGS_FOLDER", str(tmp_path))
    with dag_in(tmp_path), pytest.raises(InvalidInput, match=f"(?s)^Task train.*{message}") as error:
        BUILDERS[build](**arguments)
    assert "s3cr3t" not in str(error.value)


def test_job_files_are_read_from_the_bundle_and_the_listed_folders(tmp_path, monkeypatch):
    for folder in ("dags", "jobs"):
        (tmp_path / folder).mkdir()
    (tmp_path / "jobs" / "a.json").write_text(json.dumps(JOB))
    (tmp_path / "dags" / "link.json").symlink_to(tmp_path / "jobs" / "a.json")
    monkeypatch.setenv("AIRFLOW__CORE__DAGS_FOLDER", str(tmp_path / "dags"))
    with dag_in(tmp_path / "dags"), pytest.raises(InvalidInput, match="outside the folders"):
        TaoJobOperator(task_id="train", job="link.json")

    monkeypatch.setenv("AIRFLOW__TAO__JOB_FOLDERS", str(tmp_path / "jobs"))
    with dag_in(tmp_path / "dags"):
        assert TaoJobOperator(task_id="train", job=tmp_path / "jobs" / "a.json").job == str(tmp_path / "jobs/a.json")


def test_a_bad_id_or_sensor_mode_fails_when_the_dag_is_parsed():
    with pytest.raises(InvalidInput, match="is not a job id"):
        TaoJobSensor(task_id="status", job_id="../etc")
    with pytest.raises(InvalidInput, match="cannot use mode='reschedule'"):
        TaoCapacitySensor(task_id="gate", job=JOB, mode="reschedule")


@pytest.mark.parametrize("native", [False, True])
def test_shell_text_survives_rendering(native):
    command = ["sh", "-c", "echo ${#x} {{ word }} {# kept #}", "007", "${#x}", "/specs/train.yaml", "run.json"]
    job = rendered(TaoJob(**JOB | {"command": command}), native, word="{{ 6 * 7 }}")
    assert job["command"] == [*command[:2], "echo ${#x} {{ 6 * 7 }} {# kept #}", *command[3:]]


@pytest.mark.parametrize("job", [JOB | {"command": "{{ word }}"}, TaoJob(**JOB | {"command": "{{ word }}"})])
@pytest.mark.parametrize(("source", "command"), [("author", "rendered"), ("xcom", "{{ word }}")])
def test_a_mapped_job_is_rendered_only_if_the_author_wrote_it(job, source, command):
    with DAG("example") as dag:
        mapped = TaoJobOperator.partial(task_id="train").expand(job=task(lambda: [job], task_id="jobs")())
    operator = mapped.unmap({"job": job})
    from_xcom = {id(job)} if source == "xcom" else set()
    assert (
        operator.render_template(operator.job, {"word": "rendered"}, dag.get_template_env(), from_xcom)["command"]
        == command
    )


@pytest.mark.parametrize("native", [False, True])
def test_a_whole_job_that_arrives_with_a_credential_is_not_shown(native):
    job = rendered("{{ given }}", native, given=JOB | {"env_vars": {"HF_TOKEN": "s3cr3t-Value9"}})
    assert "<redacted>" in str(job)
    assert "s3cr3t" not in str(job)


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize(("default_args", "retries"), [({}, 2), ({"retries": 0}, 0), ({"retries": 5}, 5)])
def test_retries_are_two_unless_the_dag_says_otherwise(build, default_args, retries):
    with DAG("example", default_args=default_args) as dag:
        BUILDERS[build](job=JOB)
    assert {each.retries for each in dag.tasks} == {retries}


@pytest.mark.parametrize(("fields", "probe"), [({}, []), ({"num_nodes": 2}, ["nccl_probe"])])
def test_the_group_is_a_chain_with_setups_and_teardowns(fields, probe):
    with DAG("example") as dag:
        group = TaoJobTaskGroup("train", job=JOB | fields, execution_timeout=timedelta(days=1))
        group >> task(lambda: None, task_id="after")()

    def named(tasks):
        return [each.task_id.removeprefix("train.") for each in tasks]

    assert named(each for each in dag.tasks if each.is_setup) == ["record", "capacity", "secret", *probe, "submit"]
    assert named(each for each in dag.tasks if each.is_teardown) == ["archive", "cleanup"]
    assert named(each for each in dag.tasks if each.execution_timeout) == ["status"]
    assert named(dag.get_task("after").upstream_list) == ["status"]


@pytest.mark.parametrize("state", ["running", "deferred", "scheduled", "queued", "up_for_retry"])
def test_a_task_that_goes_on_never_stops_its_job(state):
    assert stop_for(TaskRef("", "dag", "run", "train"), state, success_stops=True) is None


def test_the_success_of_a_submit_does_not_stop_its_job():
    submit = TaskRef("", "dag", "run", "submit")
    assert stop_for(submit, "success", success_stops=False) is None
    assert stop_for(submit, "skipped", success_stops=False).state == "CANCELED"


def test_a_trigger_is_rebuilt_with_its_deadline():
    trigger = TaoTrigger(what="end", job_id="dino-train-3fa9c2", deadline=1e9, owns_job=True)
    _, arguments = trigger.serialize()
    assert TaoTrigger(**json.loads(json.dumps(arguments))).wait_for == trigger.wait_for


def test_parsing_a_dag_loads_no_kubernetes_client():
    program = f"""
import sys
from airflow.sdk import DAG
from tao_airflow import {", ".join(set(tao_airflow.__all__) - {"TaoClient"})}
with DAG("example"):
    TaoJobTaskGroup("group", job={JOB})
    TaoJobOperator(task_id="operator", job={JOB})
print([name for name in ("kubernetes", "kubernetes_asyncio", "aiohttp") if name in sys.modules])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "[]"


@pytest.mark.parametrize(
    ("variable", "given", "expected"),
    [("", None, True), ("False", None, False), ("false", True, True), ("1", False, False)],
)
def test_a_sites_default_deferrable_holds_where_a_task_does_not_choose(monkeypatch, variable, given, expected):
    monkeypatch.setenv("AIRFLOW__OPERATORS__DEFAULT_DEFERRABLE", variable)
    with DAG("example") as dag:
        TaoJobOperator(task_id="train", job=JOB, deferrable=given)
        TaoJobTaskGroup("group", job=JOB | {"num_nodes": 2}, deferrable=given)
    waiting = ("train", "group.capacity", "group.submit", "group.status")
    assert {dag.get_task(name).deferrable for name in waiting} == {expected}


def test_a_mapped_tasks_retries_come_from_itself_or_any_group_around_it():
    def mapped(task_id, **arguments):
        return TaoJobOperator.partial(task_id=task_id, **arguments).expand(job=[JOB]).retries

    with DAG("example"):
        assert (mapped("own", retries=0), mapped("defaults", default_args={"retries": 4})) == (0, 4)
        with TaskGroup("outer", default_args={"retries": 3}), TaskGroup("inner"):
            assert mapped("nested") == 3


@pytest.mark.parametrize("build", ["operator", "group"])
@pytest.mark.parametrize(("picked", "state"), [("second", "success"), (["second"], "failed")])
def test_the_connection_may_be_an_xcom(build, picked, state):
    with DAG("example") as dag:
        BUILDERS[build](job=JOB, kubernetes_conn_id=task(lambda: picked, task_id="pick")())
    run = run_dag(dag)
    assert run.state == state
    assert all("must be a Connection's id" in str(error) for error in run.errors.values())
    assert dag.get_task("pick").downstream_task_ids & {"train", "train.record"}


@pytest.mark.parametrize("name", ["IFS", "PWD", "tao_code"])
def test_a_variable_that_the_pods_shell_would_change_is_refused(name):
    with DAG("example"), pytest.raises(InvalidInput, match=f"{name}.*belongs to the shell"):
        TaoJobOperator(task_id="train", job=JOB | {"env_vars": {name: "1"}})
