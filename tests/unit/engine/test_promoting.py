"""A promotion's work with jobs on the fake cluster."""

from unittest.mock import patch

import pytest

from tao_airflow.engine.promotion.candidates import Goal, candidate_of
from tao_airflow.engine.promotion.reading import reader_of
from tao_airflow.engine.promotion.rematch import plan_rematch
from tao_airflow.errors import Refused
from tao_airflow.reporting.mlflow.registry import Version
from tests.support.fake.world import simulated

GOAL = Goal("mlflow", "model", "champion", "accuracy", maximizes=True)


@simulated
async def test_the_holder_is_not_scored_by_files_that_were_made_from_the_new_model(world):
    async def run(key, *paths):
        return await world.watch(await world.submit(" ".join(("echo", *paths)), key=key, checkpoint="*.pt"))

    async def plan(key, *paths):
        evaluation = await run(key, f"{new.results_dir}/model.pt", *paths)
        candidate = await candidate_of(world.admin, new.id, GOAL, evaluation=evaluation.id)
        tags = {"tao.job_id": old.id, "tao.checkpoint": f"{old.results_dir}/model.pt"}
        return await plan_rematch(world.admin, candidate, Version("model", "1", "", tags), None)

    world.controllers.report_of = lambda _: 'checkpoint=model.pt\nsaved=1\nstatus=m1 {"accuracy": 0.5}\n'
    old, prepared = await run("old"), await run("prepare")
    new = await run("new", prepared.results_dir)
    exported = await run("export", f"{new.results_dir}/model.pt")
    predicted = await run("predict", f"{exported.results_dir}/model.onnx")

    fair = await plan("fair", prepared.results_dir)
    assert fair.job.command == f"echo {old.results_dir}/model.pt {prepared.results_dir}"
    for derived in (exported, predicted):
        with pytest.raises(Refused, match=f"it reads {derived.results_dir}, which was made from the new model"):
            await plan(derived.id, f"{derived.results_dir}/file")


@simulated
async def test_a_model_that_no_pod_may_read_can_be_registered_by_its_address(world):
    job = await world.watch(await world.submit("echo"))
    refusal = patch("tao_airflow.engine.helper_jobs.idle_pod.idle_pod", side_effect=Refused("No pods/exec."))
    with refusal, pytest.raises(Refused, match=r"cannot be copied to MLflow\. No pods/exec\. .* upload=False"):
        async with reader_of(world.admin, job, f"{job.results_dir}/model.pt", world.log):
            pass
