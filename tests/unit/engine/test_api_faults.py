"""An API server that refuses while it starts, and requests that race."""

import asyncio

import pytest

from tao_airflow.state.sites import ClusterRef
from tests.support.fake.api_server import Reply, failure
from tests.support.fake.world import simulate, simulated


@simulated
async def test_the_403_of_a_starting_api_server_does_not_end_a_watch(world):
    job_id = await world.submit("echo started; sleep 3000; echo done")
    watcher = world.watch(job_id)
    await world.until_logged("started")
    refusals = iter([failure(403, "forbidden")] * 6)
    world.intercept = lambda method, path: not path.endswith("/log") and next(refusals, None)
    await watcher
    assert next(refusals, None) is None
    await world.assert_ended(job_id, "COMPLETE", "Completed", ["started", "done"])


@pytest.mark.parametrize("has_read", ["no rules", "the cluster's rules"])
def test_a_process_that_first_meets_a_starting_api_server_waits_for_it(has_read):
    refusals = []

    def intercept(method, path):
        is_review = path.endswith("reviews")
        if not refusals or (path == "/version" and has_read != "no rules"):
            return is_review and Reply(201, {"status": {"allowed": True}})
        if path in ("/version", "/readyz"):
            refusals.pop()
        if has_read == "no rules":
            return failure(403, "forbidden")
        if is_review:
            return Reply(201, {"status": {"allowed": False}})
        return failure(500, "informer-sync failed") if path == "/readyz" else failure(403, "forbidden")

    async def scenario(world):
        world.intercept = intercept
        refusals.extend([None] * 4)
        assert await world.run(lambda ctx: ctx.clusters[ClusterRef()].items("Job", "tao")) == []
        refusals.extend([None] * 4)
        assert await world.run(lambda ctx: ctx.clusters[ClusterRef()].allowed("list", "batch", "jobs", "tao"))

    simulate(scenario)


@simulated
async def test_a_first_submit_does_not_look_for_a_lost_job(world):
    job_id, handle, asked = await world.open("echo ran"), world.api.handle, []
    world.api.handle = lambda method, path, *rest: asked.append((method, path)) or handle(method, path, *rest)
    await world.launch(job_id)
    assert [method for method, path in asked if "/jobs" in path] == ["POST", "POST"]
    await world.watch(job_id)


@simulated
async def test_racing_submits_make_one_job(world):
    job_id = await world.open("echo ran")
    racers = await asyncio.gather(*(world.launch(job_id) for _ in range(4)))
    assert {racer.job_uid for racer in racers} == {world.api.objects["jobs"][job_id]["metadata"]["uid"]}
    await world.watch(job_id)
    assert world.jobs_created() == [job_id]
    await world.assert_ended(job_id, "COMPLETE", "Completed", ["ran"])
