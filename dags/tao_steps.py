"""A pipeline of your own, made of the single operators. They pass the job's id by XCom."""

from airflow.sdk import DAG, chain, task

from tao_airflow import (
    TaoArchiveLogsOperator,
    TaoCapacitySensor,
    TaoCleanupOperator,
    TaoCreateSecretOperator,
    TaoJob,
    TaoJobSensor,
    TaoOpenRecordOperator,
    TaoPreflightOperator,
    TaoSubmitJobOperator,
)

JOB = TaoJob(
    image="sandbox.local/stand-in-trainer:1",
    command="classification_pyt train -e {config_path}",
    spec={"train": {"num_epochs": "{{ params.epochs }}"}},
    volumes=[{"claim": "tao-data", "mount_path": "/data"}],
    results_root="/data/results/{{ dag.dag_id }}",
)


@task
def publish(checkpoint: str, metrics: dict[str, float]) -> None:
    print(f"Publishing {checkpoint}, which reached {metrics}")


with DAG("tao_steps", params={"epochs": 3}, render_template_as_native_obj=True, tags=["tao"], doc_md=__doc__):
    preflight = TaoPreflightOperator(task_id="preflight", job=JOB)
    record = TaoOpenRecordOperator(task_id="record", job=JOB)
    capacity = TaoCapacitySensor(task_id="capacity", job_id=record.output)
    secret = TaoCreateSecretOperator(task_id="secret", job_id=record.output)
    submit = TaoSubmitJobOperator(task_id="submit", job_id=secret.output)
    status = TaoJobSensor(task_id="status", job_id=submit.output, cancel_on_kill=True)
    archive = TaoArchiveLogsOperator(task_id="archive", job_id=record.output)
    cleanup = TaoCleanupOperator(task_id="cleanup", job_id=record.output)

    chain(preflight, record, capacity, secret)
    chain(status, archive.as_teardown(setups=record), cleanup.as_teardown(setups=[record, capacity, secret, submit]))
    publish(status.output["checkpoint"], status.output["metrics"])
