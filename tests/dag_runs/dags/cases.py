"""The DAGs of the operators' tests. Each takes its job from the run's conf."""

import os
import signal
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG, Asset, get_parsing_context, task, task_group
from airflow.sdk.exceptions import TaskDeferred

from tao_airflow import (
    TaoCancelJobOperator,
    TaoCapacitySensor,
    TaoJobForm,
    TaoJobOperator,
    TaoJobSensor,
    TaoJobTaskGroup,
    TaoNotifier,
    TaoOpenRecordOperator,
    TaoSubmitJobOperator,
    TaoSweepOperator,
)

JOB = "{{ dag_run.conf.job }}"
MODEL = Asset("trained_model")
NOTIFIERS = [TaoNotifier("site_chat"), TaoNotifier("team_chat")]
TIMEOUT = timedelta(seconds=60)


def case(dag_id, *, native=True, default_args=None, **arguments):
    defaults = {"retry_delay": timedelta(seconds=1), "kubernetes_conn_id": "cluster", **(default_args or {})}
    return DAG(dag_id, default_args=defaults, render_template_as_native_obj=native, max_active_runs=64, **arguments)


def interrupt(context):
    """In the first try, acts on the worker just before or after the function that the conf names."""
    if not (where := context["dag_run"].conf.get("interrupt")) or context["ti"].try_number > 1:
        return
    import asyncio

    from tao_airflow.engine import launching
    from tao_airflow.operators.steps import job

    how, when, name = where.split()
    module = launching if name == "submit" else job
    original = getattr(module, name)

    async def interrupted(*arguments, **options):
        result = await original(*arguments, **options) if when == "after" else None
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif how == "unlink":
            await asyncio.to_thread(Path(context["dag_run"].conf["path"]).unlink)
        else:
            await asyncio.to_thread(pause, context)
        return result if when == "after" else await original(*arguments, **options)

    setattr(module, name, interrupted)


def wanted(dag_id):
    """Every task parses this file, and need not build the other cases' groups."""
    return get_parsing_context().dag_id in (None, dag_id)


def pause(context):
    """Until the test has stopped the task."""
    instance = context["ti"]
    context["task"].log.info("Paused for the test.")
    ask = {"dag_id": instance.dag_id, "task_ids": [instance.task_id], "run_ids": [instance.run_id]}
    while instance.get_task_states(**ask)[instance.run_id][instance.task_id] == "running":
        time.sleep(0.5)


def fail(context):
    raise ConnectionError("The chat is down.")


def tell(context):
    lost = context["attempt"]
    context["task"].log.info(
        f"Callback: {lost['id']} was lost to {lost['reason']}, and {context['next_job_id']} follows."
    )


class ExecutesTwice(TaoJobOperator):
    def execute(self, context):
        with suppress(TaskDeferred):
            super().execute(context)
        return super().execute(context)


class SlowToStart(TaoJobOperator):
    """Its second try is signalled before it has looked for its job."""

    def pre_execute(self, context):
        interrupt(context)
        if context["ti"].try_number == 2:
            pause(context)
            self.on_kill()


@task
def receive(value):
    return value


@task
def given(key, dag_run=None):
    return dag_run.conf[key]


for mode, deferrable in {"deferred": True, "blocking": False}.items():
    for suffix, limit in {"": None, "_timeout": TIMEOUT}.items():
        options = {"job": JOB, "deferrable": deferrable, "execution_timeout": limit}
        with case(f"operator_{mode}{suffix}", dagrun_timeout=timedelta(hours=1)):
            TaoJobOperator(task_id="train", pre_execute=interrupt, **options)
        if wanted(f"group_{mode}{suffix}"):
            with case(f"group_{mode}{suffix}", dagrun_timeout=timedelta(hours=1)):
                TaoJobTaskGroup("train", overrides={"nccl_probe": False}, **options)
    # Apart from the tasks that tests kill: Airflow 3.4.0b2's scheduler crashes if a lost task has a callback.
    with case(f"notifying_{mode}"):
        TaoJobOperator(task_id="train", job=JOB, deferrable=deferrable, on_failure_callback=NOTIFIERS)
    with case(f"twice_{mode}"):
        ExecutesTwice(task_id="train", job=JOB, deferrable=deferrable)
    with case(f"observer_{mode}"):
        submit = TaoSubmitJobOperator(task_id="submit", job_id=TaoOpenRecordOperator(task_id="record", job=JOB).output)
        TaoJobSensor(task_id="train", job_id=submit.output, deferrable=deferrable)

with case("slow_to_start"):
    SlowToStart(task_id="train", job=JOB, deferrable=False)

with case("no_retries", default_args={"retries": 0}):
    TaoJobOperator(task_id="train", job=JOB)

for number in (1, 2):
    with case(f"pausable_{number}"):
        TaoJobOperator(task_id="train", job=JOB)

with case("kubeconfig_by_path"):
    TaoJobOperator(task_id="train", job=JOB, kubernetes_conn_id="by_path", retries=0, pre_execute=interrupt)

if wanted("group_with_downstream"):
    with case("group_with_downstream"):
        receive(TaoJobTaskGroup("train", job=JOB, outlets=[MODEL], on_attempt_lost_callback=[fail, tell]).job_id)

with case("model_consumer", schedule=[MODEL]):

    @task
    def announce(triggering_asset_events=None):
        return [event.extra for event in triggering_asset_events[MODEL]]

    announce()

with case("sweep"):
    widths = {"env_vars": {"WIDTH": {"choices": [1, 2, 3]}}}
    goal = {"metric": "score", "direction": "maximize"}
    receive(TaoSweepOperator(task_id="train", job=JOB, space=widths, trials=5, parallel=2, **goal).output["checkpoint"])

with case("cancel"):
    TaoCancelJobOperator(task_id="cancel", job_id="{{ dag_run.conf.job_id }}")

with case("gate"):
    TaoCapacitySensor(task_id="train", job=JOB)

with case("from_xcom"):
    TaoJobOperator(task_id="train", job=given("job"))


@task
def variants(dag_run=None):
    job = dag_run.conf["job"]
    return [job | {"env_vars": job["env_vars"] | {"VARIANT": f"{{{{ 6 * 7 }}}} {number}"}} for number in range(2)]


with case("mapped_operator"):
    TaoJobOperator.partial(task_id="train", kubernetes_conn_id="cluster").expand(job=variants())


@task_group
def each(job):
    TaoJobTaskGroup("train", job=job, overrides={"nccl_probe": False})


if wanted("mapped_group"):
    with case("mapped_group"):
        each.expand(job=variants())

for name, native in {"string": False, "native": True}.items():
    with case(f"templated_{name}", native=native):
        TaoJobOperator(
            task_id="train",
            job={
                "image": "{{ dag_run.conf.job.image }}",
                "command": [
                    "sh",
                    "-c",
                    'x=four; echo "${#x} {{ dag.dag_id }} $A $B"; printf "%s\\n" "$@"',
                    "sh",
                    "007",
                    "${#x}",
                    "{{ dag_run.conf.typed }}",
                    "/specs/train.yaml",
                ],
                "gpu_count": "{{ dag_run.conf.gpus }}",
                "env_vars": "{{ dag_run.conf.env }}",
                "volumes": [{"claim": "tao-data", "mount_path": "/data"}],
                "results_root": "/data/results",
            },
        )

with case("credential_by_jinja", native=False):
    leak = {"env_vars": {"HF_TOKEN": "{{ var.value.hub }}"}}
    TaoJobOperator(task_id="train", job=JOB, overrides=leak)

with case("credential_by_xcom"):

    @task
    def leaky_overrides():
        return {"command": "train --password " + "hunter2"[::-1] * 2}

    TaoJobOperator(task_id="train", job=JOB, overrides=leaky_overrides())

SHOWS_ITS_SPEC = {
    "image": "sandbox.local/busybox:1",
    "command": "cat {config_path}",
    "spec": {"note": "none"},
    "volumes": [{"claim": "tao-data", "mount_path": "/data"}],
    "results_root": "/data/results",
}
form = TaoJobForm(jobs={"Only": SHOWS_ITS_SPEC}, spec={"note": "Any text."})
with case("from_form", params=form.params):
    TaoJobOperator(task_id="train", **form.choose()._asdict())

with case("job_file"):
    TaoJobOperator(task_id="train", job="{{ dag_run.conf.path }}")
