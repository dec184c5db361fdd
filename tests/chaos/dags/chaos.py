from datetime import timedelta

from airflow.sdk import DAG, task

from tao_airflow import TaoJobOperator, TaoSweepOperator


@task
def jobs(mode, dag_run=None):
    return dag_run.conf[mode]


with DAG("chaos", default_args={"retries": 30, "retry_delay": timedelta(seconds=1)}, max_active_tasks=64):
    for mode, at_once in (("deferred", 10), ("blocking", 3)):
        operator = TaoJobOperator.partial(task_id=mode, deferrable=mode == "deferred", max_active_tis_per_dag=at_once)
        operator.expand(job=jobs.override(task_id=f"{mode}_jobs")(mode))
    TaoSweepOperator(
        task_id="sweep",
        job=jobs.override(task_id="sweep_job")("sweep"),
        space={"env_vars": {"RATE": {"low": 0.0, "high": 1.0}}},
        metric="loss",
        trials="{{ dag_run.conf.trials }}",
        parallel=2,
    )
