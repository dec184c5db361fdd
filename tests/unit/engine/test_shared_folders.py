"""Jobs with the same `results_dir`: what each is told of the earlier ones."""

import pytest

from tao_airflow.engine.rerunning import plan_rerun
from tao_airflow.errors import InvalidInput, Refused
from tao_airflow.pod.resuming import earlier_variables
from tao_airflow.reporting.status import job_status
from tao_airflow.state.stored_job import job_of
from tests.support.fake.world import simulated

FIXED = {"results_root": None, "results_dir": "/data/nightly"}


async def run(world, key, command="echo train 1", report="saved_any=1", **fields):
    world.controllers.report_of = lambda _: report
    return await world.watch(await world.submit(command, key=key, **FIXED | fields))


def told(attempt):
    variables = earlier_variables(job_of(attempt), attempt, attempt.results_dir)
    return variables.get("TAO_RUN_EARLIER"), bool(variables.get("TAO_RUN_REPEATS"))


@simulated
async def test_only_a_program_that_has_saved_there_is_kept_from_any_checkpoint(world):
    assert told(await run(world, "own", results_root="/data/runs", results_dir=None)) == (None, False)
    assert told(await run(world, "monday")) == ("refuse", False)
    for day in "12":
        assert told(await run(world, day, f"echo evaluate {day}", report="")) == ("refuse", False)
    assert told(await run(world, "tuesday", "echo train 2")) == ("refuse", True)


@simulated
async def test_resume_names_the_last_job_that_saved_there(world):
    first = await run(world, "first")
    await run(world, "reader", "echo evaluate", report="")
    refused = await run(world, "refused", "exit 1", report="note=EarlierCheckpoint")
    assert (refused.outcome.reason, refused.number) == ("EarlierCheckpoint", 1)
    plan = await world.run(lambda ctx: plan_rerun(ctx, refused.id, {}, resume=True))
    assert (plan.resumes, plan.job.resume) == ("", True)
    second, third = [await run(world, key, resume=True) for key in ("second", "third")]
    lineage = [job_status(world.admin.store.blocking, each.id, world.now())["resumed_from"] for each in (second, third)]
    assert (lineage, third.training_id, told(third)) == ([first.id, second.id], first.id, ("continue", False))
    assert not (await world.run(lambda ctx: plan_rerun(ctx, third.id, {}, resume=False))).job.resume
    with pytest.raises(InvalidInput, match="resume goes on"):
        world.job("echo", resume=True)


@simulated
async def test_two_jobs_do_not_save_the_same_checkpoints_at_once(world):
    job = FIXED | {"checkpoint": "*.pt"}
    first = await world.submit("sleep 30", **job)
    assert await world.open("sleep 30", **job) == first
    with pytest.raises(Refused, match=f"Job {first} has not ended"):
        await world.open("sleep 30", key="other", **job)
    assert (await run(world, "beside", checkpoint="other/*.pt")).outcome.state == "COMPLETE"
    await world.watch(first)


@simulated
async def test_a_retry_is_checked_only_if_no_attempt_has_run(world):
    first = await world.submit("echo started; sleep 12", **FIXED)
    watcher = world.watch(first)
    await world.evict(*await world.pods(first, "Running"))
    assert told(await watcher) == ("", False)
