"""What becomes of a job that others cancel or evict, or whose GPUs they also want."""

import asyncio

from tao_airflow.engine import launching
from tests.support.fake.world import simulated
from tests.support.scenarios import SAVES_ON_STOP

TWO_RANKS = {"num_nodes": 2, "nccl_probe": False}


@simulated
async def test_cancelling_a_finished_job_keeps_its_verdict(world):
    job_id = await world.submit("exit 5")
    await world.pods(job_id, "Failed")
    await world.cancel(job_id)
    outcome = (await world.admin.store.attempt(job_id)).outcome
    assert (outcome.state, outcome.exit_code) == ("ERROR", 5)


@simulated
async def test_a_watcher_takes_a_cancel_from_elsewhere_for_what_it_is(world):
    job_id = await world.submit("echo started; sleep 9000", infra_retries=3)
    watcher = world.watch(job_id)
    await world.until_logged("started")
    await world.cancel(job_id)
    assert (await watcher).id == job_id
    await world.assert_ended(job_id, "CANCELED", "Canceled", ["started"])


@simulated
async def test_cancel_removes_every_rank_and_the_service(world):
    job_id = await world.submit("sleep 9000", **TWO_RANKS)
    await world.pods(job_id, "Running")
    assert list(world.api.objects["services"]) == [job_id]
    await world.cancel(job_id)
    assert world.api.objects["pods"] == world.api.objects["services"] == {}


@simulated
async def test_evicting_one_rank_restarts_the_whole_group_after_the_old_ranks_have_ended(world):
    first = await world.submit(f"{SAVES_ON_STOP}echo started; sleep 100", infra_retries=1, **TWO_RANKS)
    watcher = world.watch(first)
    await world.until_logged("[rank 1] started")
    old_pods = list(world.api.objects["pods"].values())
    await world.evict(old_pods[1])
    await world.api.until(lambda: len(world.jobs_created()) == 2)
    assert all("terminated" in pod["status"]["containerStatuses"][0]["state"] for pod in old_pods)

    last, evicted = await watcher, (await world.admin.store.attempt(first)).outcome
    assert (evicted.reason, evicted.rank) == ("Evicted", 1)
    await world.assert_ended(last.id, "COMPLETE", "Completed", ["started", "started"])


@simulated
async def test_four_whole_cluster_jobs_submitted_together_all_finish(world):
    job_ids = [await world.open("echo ran; sleep 5", key=key, gpu_count=8, **TWO_RANKS) for key in "abcd"]
    for job_id in job_ids:  # As from stores of their own.
        await world.run(lambda ctx, job_id=job_id: launching.submit(ctx, job_id, world.log))
    await asyncio.gather(*map(world.watch, job_ids))
    for job_id in job_ids:
        await world.assert_ended(job_id, "COMPLETE", "Completed", ["ran", "ran"])
