"""Takes over jobs that nobody watches, stops those whose task has ended, and removes what dead processes left."""

from airflow.sdk import DAG, Param

from tao_airflow import TaoJanitorOperator

with DAG(
    "tao_janitor",
    schedule="*/10 * * * *",
    max_active_runs=1,
    params={"dry_run": Param(False, type="boolean", description="Only say what would be done.")},
    tags=["tao"],
    doc_md=__doc__,
):
    TaoJanitorOperator(task_id="sweep", dry_run="{{ params.dry_run }}", retries=0)
