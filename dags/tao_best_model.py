"""When new digits arrive: search for a better classifier, and make it the champion if it beats today's on that data."""

from airflow.sdk import DAG, Asset, Param

from tao_airflow import TaoPipelineTaskGroup, TaoPromoteOperator, TaoSweepOperator

JOB, MODEL, METRIC = "jobs/digits.yaml", "digits", "val_acc_1"
SPACE = {"spec": {"train.optim.lr": {"low": 1e-4, "high": 1e-2, "log": True}}}

with DAG(
    "tao_best_model", schedule=[Asset("digits")], params={"trials": Param(12, type="integer", minimum=1)},
    max_active_runs=1, is_paused_upon_creation=True, tags=["tao"], doc_md=__doc__,
) as dag:  # fmt: skip
    if hasattr(dag.timetable, "batch_asset_events"):  # Airflow 3.4 would run one sweep for each update of the data.
        dag.timetable.batch_asset_events = True
    sweep = TaoSweepOperator(
        task_id="sweep", job=JOB, space=SPACE, metric=METRIC, trials="{{ params.trials }}", parallel=2,
        overrides={"tracking": {"experiment": MODEL}},
    )  # fmt: skip
    winner = TaoPipelineTaskGroup(
        "winner", job=JOB, overrides=sweep.output["overrides"], from_checkpoint=sweep.output["checkpoint"],
        stages=["evaluate", "export"],
    )  # fmt: skip
    TaoPromoteOperator(
        task_id="promote", name=MODEL, job_id=sweep.output["job_id"], source=winner.onnx_file,
        metric=METRIC, evaluation=winner.evaluation,
    )  # fmt: skip
