"""Many jobs in one process, as in a triggerer."""

import asyncio

from tao_airflow.engine.launching import launch
from tao_airflow.engine.logs import follower
from tao_airflow.state.sites import ClusterRef
from tao_airflow.state.updates import no_log
from tao_airflow.supervisor.supervising import supervise
from tests.support.fake.api_server import Reply
from tests.support.fake.world import simulate, simulated


async def run_together(world, jobs, command, **fields):
    """Returns the states in which they end."""
    ids = [await world.open(command, f"key-{number}", gpu_count=0, **fields) for number in range(jobs)]
    async with world.context() as ctx:
        await asyncio.gather(*(launch(ctx, each, no_log) for each in ids))
        ctx.shared_watches = True
        await asyncio.gather(*(supervise(ctx, each, no_log) for each in ids))
        return {(await ctx.store.attempt(each)).outcome.state for each in ids}


@simulated
async def test_logs_that_close_at_once_are_not_all_reopened_while_the_pods_watch_lags(world):
    handle, opened_at = world.api.handle, []

    async def late(events):
        async for event in events:
            if b"terminated" in event:
                await asyncio.sleep(opened_at[0] + 63 - world.now())
            yield event

    def lagging(method, path, query, body):
        reply = handle(method, path, query, body)
        if path.endswith("/log"):
            opened_at.append(world.now())
        return Reply(200, late(reply.body)) if "watch" in query and path.endswith("/pods") else reply

    world.api.handle = lagging
    assert await run_together(world, 100, "sleep 60; echo done") == {"COMPLETE"}
    assert 100 < len(opened_at) < 200


@simulated
async def test_a_read_does_not_wait_behind_a_crowds_clean_up(world):
    answered = []
    world.intercept = lambda method, path: answered.append(method)
    async with world.context() as ctx:
        api = ctx.clusters[ClusterRef()]
        deleting = [api.delete("ConfigMap", world.namespace, f"job-{number}") for number in range(100)]
        await asyncio.gather(*deleting, api.get("Job", world.namespace, "other"))
    assert answered.index("GET") < 20


def test_a_job_that_prints_while_its_log_waits_to_be_reopened_is_not_taken_for_hung(monkeypatch):
    monkeypatch.setattr(follower, "_MAX_REOPENINGS_PER_SECOND", 0.05)

    async def scenario(world):
        opened = []

        async def nothing():
            await asyncio.sleep(1)
            return
            yield

        def closing_the_third(method, path, *rest):
            """The second has brought nothing, so the job is known to be quiet."""
            opened.append(path)
            return Reply(200, nothing()) if path.endswith("/log") and opened.count(path) == 3 else None

        world.intercept = closing_the_third
        command = "; ".join(["echo step; sleep 25"] * 5)
        assert await run_together(world, 4, command, stall_timeout=30, infra_retries=0) == {"COMPLETE"}

    simulate(scenario)
