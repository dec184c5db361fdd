"""The stock operator with Airflow's retries at no delay. Each try makes a Job with a new name."""

from datetime import timedelta

from airflow.providers.cncf.kubernetes.operators.job import KubernetesJobOperator
from airflow.sdk import DAG

with DAG("stock_retrying", render_template_as_native_obj=True):
    KubernetesJobOperator(
        task_id="train",
        name="stock",
        namespace="tao",
        pod_template_file="{{ dag_run.conf['pod'] }}",
        completion_mode="Indexed",
        completions=2,
        parallelism=2,
        backoff_limit=0,
        kubernetes_conn_id="stock",
        deferrable=True,
        wait_until_job_complete=True,
        discover_pods_retry_number=50,
        retries=100,
        retry_delay=timedelta(0),
    )
