"""Trains a model every night, and reports where it is."""

from airflow.sdk import DAG, task

from tao_airflow import TaoJobTaskGroup


@task
def report(job_id: str, results_dir: str) -> None:
    print(f"Job {job_id} left its results in {results_dir}")


with DAG("tao_train", schedule="@daily", tags=["tao"], doc_md=__doc__):
    train = TaoJobTaskGroup(group_id="train", job="jobs/dino.yaml")
    report(train.job_id, train.results_dir)
