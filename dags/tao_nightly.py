"""Each night: retrain if the bucket has new digits, and make the model MLflow's champion if it beats today's on them.

It runs as it is after `make up`. See docs/nightly.md.
"""

from datetime import datetime

from airflow.sdk import DAG

from tao_airflow import TaoPipelineTaskGroup, TaoPromoteOperator

DATA = "/data/nightly-digits"
NIGHTLY = {
    "inputs": {DATA: "s3://datasets/digits/"},  # Compared with the bucket before every job.
    "s3_conn_id": "datasets",
    "spec_values": {
        "dataset.root_dir": DATA,
        "dataset.train_dataset.images_dir": f"{DATA}/train",
        "dataset.val_dataset.images_dir": f"{DATA}/val",
        "dataset.test_dataset.images_dir": f"{DATA}/held_out",
    },
    "cache": True,  # If nothing has changed, no job takes a GPU.
    "tracking": {"experiment": "nightly-digits"},
}

with DAG(
    "tao_nightly",
    schedule="@daily",
    start_date=datetime(2026, 1, 1),  # Without one, the first run would wait for midnight.
    catchup=False,
    max_active_runs=1,
    is_paused_upon_creation=True,
    tags=["tao"],
    doc_md=__doc__,
):
    model = TaoPipelineTaskGroup(
        "model", job="jobs/digits.yaml", overrides=NIGHTLY, stages=["train", "evaluate", "export"]
    )
    TaoPromoteOperator(
        task_id="promote", name="nightly-digits", metric="val_acc_1", minimum=0.8,
        job_id=model.job_id, evaluation=model.evaluation, source=model.onnx_file,
    )  # fmt: skip
