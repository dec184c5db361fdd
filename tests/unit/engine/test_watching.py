"""Timeouts, outages and races, which take minutes to hours on a real clock."""

import asyncio

import pytest

from tao_airflow.engine import launching
from tao_airflow.engine.observer import Observer, observe_once
from tao_airflow.errors import Unavailable
from tao_airflow.state.attempt import Attempt, Phase
from tao_airflow.state.outcome import Wait
from tao_airflow.state.reasons import Reason
from tao_airflow.supervisor.jobs import look_after_job
from tests.support.fake.api_server import failure
from tests.support.fake.world import simulate, simulated
from tests.support.scenarios import SAVES_ON_STOP


@simulated
async def test_a_silent_job_is_stopped_at_its_stall_timeout(world):
    job_id = await world.submit("echo started; sleep 100; echo alive; sleep 9000", stall_timeout=300, infra_retries=0)
    began = world.now()
    await world.watch(job_id)
    assert world.now() - began == pytest.approx(400, abs=10)
    await world.assert_ended(job_id, "ERROR", "StallTimeout", ["started", "alive"])


@simulated
async def test_an_outage_is_no_stall(world):
    job_id = await world.submit("echo started; sleep 250; echo alive; sleep 250; echo done", stall_timeout=300)
    watcher = world.watch(job_id)
    await world.until_logged("started")
    world.intercept = lambda method, path: failure(503)
    await asyncio.sleep(400)
    world.intercept = lambda method, path: None
    await watcher
    await world.assert_ended(job_id, "COMPLETE", "Completed", ["started", "alive", "done"])


@simulated
async def test_a_lasting_outage_leaves_the_job_running_for_the_next_watcher(world):
    job_id = await world.submit("echo started; sleep 3000; echo done")
    watcher = asyncio.ensure_future(world.run(lambda ctx: look_after_job(ctx, job_id, world.log, world.log)))
    await world.until_logged("started")
    world.intercept = lambda method, path: failure(503)
    with pytest.raises(Unavailable, match="which was left running"):
        await watcher
    assert (await world.admin.store.record(job_id)).state == "UNKNOWN"

    world.intercept = lambda method, path: None
    await world.watch(job_id)
    await world.assert_ended(job_id, "COMPLETE", "Completed", ["started", "done"])


@simulated
async def test_queue_timeout_ends_a_wait_at_the_gate_and_one_in_the_scheduler(world):
    late = await world.open("echo ran", gpu_count=8, queue_timeout=600)
    holders = [await world.submit("sleep 9000", key=key, gpu_count=8) for key in "ab"]
    await world.pods(holders[-1], "Running")
    await world.run(lambda ctx: launching.submit(ctx, late, world.log))  # As if others took its GPUs after the gate.
    watcher = world.watch(late)
    gated = await world.submit("echo ran", key="gated", gpu_count=8, queue_timeout=600)
    await watcher
    for job_id in (late, gated):
        await world.assert_ended(job_id, "ERROR", "QueueTimeout", [])
    assert gated not in world.jobs_created()
    for holder in holders:
        await world.cancel(holder)


@simulated
async def test_a_partly_placed_job_gives_its_gpus_back_until_all_its_pods_fit(world):
    job_id = await world.open("sleep 900", num_nodes=2, gpu_count=8, nccl_probe=False)
    holder = await world.submit("sleep 9000", key="holder", gpu_count=8)
    await world.pods(holder, "Running")
    await world.run(lambda ctx: launching.submit(ctx, job_id, world.log))
    watcher = world.watch(job_id)
    await world.until_logged("Position 1 in the queue")
    await asyncio.sleep(5)
    assert [pod["metadata"]["labels"]["job-name"] for pod in await world.pods(holder, "Running")] == [holder]
    assert await world.cluster.items("Pod", "tao", labelSelector=f"job-name={job_id}") == []

    await world.cancel(holder)
    last = await watcher
    assert (last.id, last.outcome.state, last.earlier.retries_used) == (job_id, "COMPLETE", 0)


@simulated
async def test_two_watchers_agree_and_archive_each_line_once(world):
    job_id = await world.submit("; ".join(f"echo {number}; sleep 7" for number in range(20)))
    first = world.watch(job_id)
    await asyncio.sleep(30)
    assert await world.watch(job_id) == await first
    await world.assert_ended(job_id, "COMPLETE", "Completed", [str(number) for number in range(20)])


@simulated
async def test_retries_end_at_their_limit(world):
    job_id = await world.submit("sleep 9000", infra_retries=2)
    watcher = world.watch(job_id)
    for _ in range(3):
        attempt = await world.admin.store.latest_attempt(job_id)
        await world.evict(*await world.pods(attempt.id, "Running"))
        await asyncio.sleep(30)
    last = await watcher
    assert (last.number, last.outcome.reason, len(world.jobs_created())) == (3, "Evicted", 3)


@pytest.mark.parametrize("delay", [step / 4 for step in range(20)])
def test_a_cancel_at_any_moment_after_an_eviction_leaves_nothing_running(delay):
    async def scenario(world):
        first = await world.submit(f"{SAVES_ON_STOP}sleep 9000", infra_retries=3)
        watcher = world.watch(first)
        await world.evict(*await world.pods(first, "Running"))
        await asyncio.sleep(delay)
        await world.cancel(first)
        assert (await watcher).phase == Phase.CLEANED_UP
        assert len(world.jobs_created()) <= 2

    simulate(scenario)


@simulated
async def test_a_dry_run_of_the_janitor_writes_nothing(world):
    job_id = await world.submit("echo done")
    await world.pods(job_id, "Succeeded")
    before = dict(world.files)
    assert [(each.subject, each.action) for each in await world.collect_garbage(dry_run=True)] == [(job_id, "settle")]
    assert world.files == before
    await world.collect_garbage()


@simulated
async def test_an_older_wait_saved_by_another_observer_does_not_time_out_a_running_job(world):
    job_id, ctx = await world.submit("sleep 9000"), world.admin
    await world.pods(job_id, "Running")
    attempt, snapshot = await observe_once(ctx, await ctx.store.attempt(job_id))
    observer = Observer(ctx, attempt, world.log)
    await observer.report(await observer.assess(snapshot))
    await ctx.store.update_attempt(job_id, Attempt.set_wait, Wait("stuck", Reason.STARTING, "Long ago."), 1.0)
    await observer.save()
    await observer.report(await observer.assess(snapshot))
    assert (observer.attempt.outcome, observer.attempt.wait) == (None, None)
    await world.cancel(job_id)
