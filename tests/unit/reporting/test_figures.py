"""GPU-hours, goodput and causes, where a job was not seen for some of its time."""

import asyncio

import pytest

from tao_airflow.engine.observer import observe_once
from tao_airflow.engine.watching import close_by_force
from tao_airflow.reporting.index import entry_of
from tao_airflow.reporting.listing import list_statuses
from tao_airflow.reporting.status import job_status
from tao_airflow.sweeps.status import sweep_status
from tests.support.fake.api_server import Reply, failure
from tests.support.fake.world import simulate, simulated
from tests.support.sweeps import open_sweep, run_sweep
from tests.unit.engine.test_long_runs import STALE, STEPS, in_turn, status, steps
from tests.unit.sweeps.test_running import start_and_leave

DAY = 86400


async def listed(world):
    return await list_statuses(world.admin.store, world.now(), world.log, state=None, name=None, tags={})


def gpu_seconds(world, job_id, later=0):
    """Alike in the status and in the page's list."""
    store, now = world.admin.store.blocking, world.now() + later
    hours = job_status(store, job_id, now)["attempt_gpu_hours"]
    assert entry_of(store, job_id, now, store.leases.holders(now)).gpu_hours == hours
    return hours * 3600


async def seen_once(world, command, **fields):
    job_id = await world.submit(command, **fields)
    await asyncio.sleep(10)
    await observe_once(world.admin, await world.admin.store.attempt(job_id))
    return job_id


@simulated
async def test_the_attempts_in_a_list_add_up_to_the_job(world):
    in_turn(world, f"sleep 100; {STALE}", f"sleep 200; {STALE}", "sleep 300")
    last = await world.watch(await world.submit("train", gpu_count=2))
    hours = [job["gpu_hours"] for job in await listed(world)]
    assert [each * 3600 for each in hours] == pytest.approx([600, 400, 200], abs=6)
    assert sum(hours) == pytest.approx(status(world, last.id)["gpu_hours"], abs=1e-5)


@simulated
async def test_an_unwatched_job_counts_as_far_as_it_was_seen_and_then_catches_up(world):
    job_id = await seen_once(world, "sleep 200")
    await asyncio.sleep(3000)
    assert gpu_seconds(world, job_id) == gpu_seconds(world, job_id, DAY) == pytest.approx(10, abs=2)
    await world.watch(job_id)
    assert gpu_seconds(world, job_id, DAY) == pytest.approx(200, abs=2)


@simulated
async def test_a_watched_job_counts_up_to_now(world):
    watching = world.watch(job_id := await world.submit("sleep 2000"))
    await asyncio.sleep(1000)
    assert gpu_seconds(world, job_id) == pytest.approx(1000, abs=3)
    await watching


@simulated
async def test_a_sweep_that_nobody_runs_does_not_count_on(world):
    sweep_id = await open_sweep(world, trials=2, parallel=2, early_stop=False)
    await start_and_leave(world, sweep_id, 2)
    await asyncio.sleep(3000)
    before = sweep_status(world.admin.store.blocking, sweep_id, world.now())["gpu_hours"]
    await run_sweep(world, sweep_id)
    assert before < sweep_status(world.admin.store.blocking, sweep_id, world.now())["gpu_hours"] < 0.5


@simulated
async def test_time_without_contact_does_not_count_and_a_forced_close_keeps_the_figure(world):
    job_id = await world.submit(f"{steps(1, 3)}; sleep 9000", **STEPS)
    watching = world.watch(job_id)
    await world.until_logged("step 3")
    world.intercept = lambda method, path: failure(503)
    await asyncio.wait([watching], timeout=2000)
    lost = gpu_seconds(world, job_id)
    await asyncio.sleep(2000)
    assert [status(world, job_id)[key] for key in ("state", "goodput")] == ["UNKNOWN", None]
    await close_by_force(world.admin, job_id, "The test")
    assert 30 < lost == gpu_seconds(world, job_id, 30 * DAY) < 1100
    world.intercept = lambda method, path: None
    watching.cancel()
    await asyncio.gather(watching, return_exceptions=True)
    await world.collect_garbage()


@simulated
async def test_a_rank_that_ended_early_does_not_cut_the_others_short_in_a_forced_close(world):
    in_turn(world, "sleep 9000", "sleep 5")
    job_id = await seen_once(world, "train", num_nodes=2, nccl_probe=False)
    await asyncio.sleep(90)
    await observe_once(world.admin, await world.admin.store.attempt(job_id))
    await asyncio.sleep(1000)
    await close_by_force(world.admin, job_id, "The test")
    assert gpu_seconds(world, job_id) == pytest.approx(105, abs=4)
    await world.collect_garbage()


@simulated
async def test_there_is_no_goodput_without_steps_and_an_attempt_without_any_did_not_train(world):
    in_turn(world, f"sleep 100; {STALE}", steps(1, 10))
    last = await world.watch(first := await world.submit("train", **STEPS))
    assert [status(world, first)[key] for key in ("goodput", "goodput_seconds")] == [None, None]
    assert status(world, last.id)["goodput_seconds"]["training"] == pytest.approx(100, abs=3)


@pytest.mark.parametrize(
    ("event", "reason", "words"),
    [("Preempted", "Preempted", "by pod 7 on"), ("Killing", "Evicted", "anyone saw which")],
)
def test_a_pod_that_was_removed_unseen_has_its_true_cause_and_end(event, reason, words):
    async def scenario(world):
        job_id = await seen_once(world, "sleep 9000", infra_retries=0)
        await world.evict(*await world.pods(job_id, "Running"))
        await asyncio.sleep(3000)
        items = [{"reason": event, "message": "Preempted by pod 7 on node a", "involvedObject": {}}]
        found = Reply(200, {"items": items, "metadata": {"resourceVersion": "1"}})
        world.intercept = lambda method, path: (
            found if "/events" in path and world.admin.store.blocking.attempt(job_id).outcome else None
        )
        outcome = (await world.watch(job_id)).outcome
        assert (outcome.reason, words in outcome.message) == (reason, True)
        assert gpu_seconds(world, job_id) == pytest.approx(10, abs=4)

    simulate(scenario)
