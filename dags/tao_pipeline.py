"""Trains, evaluates and exports a model, and builds its TensorRT engine. A second DAG runs on each new model."""

from typing import Any

from airflow.sdk import DAG, Asset, Param, task

from tao_airflow import TaoPipelineTaskGroup

MODEL = Asset("dino_model")

with DAG(
    "tao_pipeline",
    params={"min_map": Param(0.5, "A model below this is not exported.", type="number", minimum=0, maximum=1)},
    tags=["tao"],
    doc_md=__doc__,
):
    TaoPipelineTaskGroup(
        group_id="dino",
        job="jobs/dino.yaml",
        threshold="test_mAP50 >= {{ params.min_map }}",
        # For the stand-in only. With TAO's -pyt image, the -deploy image is found without this.
        stage_overrides={"gen_trt_engine": {"image": "sandbox.local/stand-in-trainer:1"}},
        outlets=[MODEL],
    )


@task
def announce(triggering_asset_events: Any = None) -> list[str]:
    models = [event.extra for event in triggering_asset_events[MODEL]]
    for model in models:
        print(f"The new engine {model['engine']} reached {model['metrics']}")
    return [model["engine"] for model in models]


with DAG("tao_new_model", schedule=[MODEL], tags=["tao"], doc_md=__doc__):
    announce()
