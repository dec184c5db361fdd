"""A looped task group, which Airflow has from 3.4 on, and a DAG that takes its Asset events in batches."""

from airflow.sdk import DAG, Asset, task, task_group

from tao_airflow import TaoJobOperator, TaoJobTaskGroup

MODEL = Asset("looped_model")


@task_group
def rounds():
    TaoJobOperator(task_id="train", job="{{ dag_run.conf.job }}", kubernetes_conn_id="cluster", outlets=[MODEL])


@task
def receive(job_id):
    return job_id


@task_group
def steps():
    job = {"job": "{{ dag_run.conf.job }}", "overrides": {"nccl_probe": False}, "kubernetes_conn_id": "cluster"}
    receive(TaoJobTaskGroup("train", **job).job_id)


@task
def announce(triggering_asset_events=None):
    return [event.extra["job_id"] for event in triggering_asset_events[MODEL]]


with DAG("batched", schedule=[MODEL], max_active_runs=1) as batched:
    announce()

if hasattr(rounds, "loop"):
    batched.timetable.batch_asset_events = True

    with DAG("looped", render_template_as_native_obj=True):
        rounds.loop(max_iterations=2)

    with DAG("looped_group", render_template_as_native_obj=True):
        steps.loop(max_iterations=2)
