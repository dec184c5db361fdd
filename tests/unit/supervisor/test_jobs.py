"""The one loop under each of its hosts, and what happens when a host dies."""

import asyncio

import pytest

from tao_airflow.reporting.status import job_status
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.lease import LEASE_SECONDS, Host
from tao_airflow.state.task_ref import TaskRef
from tao_airflow.supervisor import background, handover, supervising
from tao_airflow.supervisor.gc_actions import GcOptions
from tao_airflow.supervisor.janitor import Janitor
from tao_airflow.supervisor.supervising import supervise
from tests.support.fake.api_server import failure
from tests.support.fake.world import simulate, simulated

STALE = "echo OSError: [Errno 116] Stale file handle; exit 1"
TASK = TaskRef("", "dag", "run", "train")


def status(world, job_id):
    return job_status(world.admin.store.blocking, job_id, world.now())


def unwatched(world):
    return list(handover.find_unwatched(world.admin.store.blocking, world.now()))


def host(world, kind, job_id):
    return asyncio.ensure_future(world.run(lambda ctx: supervise(ctx, job_id, world.log), kind))


def in_turn(world, *commands):
    remaining = iter(commands)
    world.controllers.command_of = lambda pod: next(remaining)


async def of_a_task(world, command):
    job_id = await world.submit(command)
    await world.admin.store.update_attempt(job_id, lambda attempt: setattr(attempt, "origin", TASK))
    return job_id


@pytest.mark.parametrize("kind", [Host.WORKER, Host.TRIGGERER, Host.COMMAND, Host.BACKGROUND, Host.JANITOR], ids=str)
def test_every_host_retries_an_eviction_and_a_hang_with_the_secret_of_the_first_attempt(kind):
    async def scenario(world):
        in_turn(world, "sleep 900", "echo silent; sleep 9000", "echo done")
        first = await world.submit("train", stall_timeout=100)
        hosting = host(world, kind, first)
        await world.evict(*await world.pods(first, "Running"))
        await hosting
        assert [status(world, each)["reason"] for each in world.jobs_created()] == [
            "Evicted",
            "StallTimeout",
            "Completed",
        ]
        assert [name for plural, name in world.api.created if plural == "secrets"] == [f"tao-creds-{first}"]

    simulate(scenario)


@simulated
async def test_the_status_names_the_watcher_and_says_when_there_is_none(world):
    job_id = await world.submit("sleep 900")
    assert (status(world, job_id)["watched_by"], unwatched(world)) == (None, [job_id])
    assert status(world, job_id)["warnings"][0].startswith(f"Nobody is watching {job_id}")

    hosting = host(world, Host.BACKGROUND, job_id)
    await asyncio.sleep(5 * LEASE_SECONDS)
    assert status(world, job_id)["watched_by"].startswith("background process (process ")
    assert (status(world, job_id)["warnings"], unwatched(world)) == ([], [])

    world.faults.store_refuses = ("update",)  # As if it had died: it renews its lease no longer.
    await asyncio.sleep(LEASE_SECONDS + 1)
    assert unwatched(world) == [job_id]
    world.faults.store_refuses = ()
    await hosting
    assert [key for key in world.files if key.startswith("leases/")] == []


@simulated
async def test_a_dags_job_is_not_called_unwatched_between_two_tasks_and_a_person_does_not_adopt_it(world):
    job_id = await of_a_task(world, "sleep 900")
    onlooker = host(world, Host.COMMAND, job_id)
    assert (status(world, job_id)["warnings"], unwatched(world)) == ([], [])
    await asyncio.sleep(LEASE_SECONDS + 1)
    assert "Its task or the janitor takes over" in status(world, job_id)["warnings"][0]
    assert await world.collect_garbage() == []
    await onlooker


@simulated
async def test_the_janitor_retries_a_dags_job_while_its_triggerer_is_down(world):
    in_turn(world, "sleep 900", "echo done")
    job_id = await of_a_task(world, "train")
    await world.evict(*await world.pods(job_id, "Running"))
    await asyncio.sleep(2 * LEASE_SECONDS)

    def collect(ctx):
        return Janitor(ctx, GcOptions(watch_for=600), task_end=lambda _: asyncio.sleep(0)).collect()

    await world.run(collect, Host.JANITOR)
    await asyncio.sleep(2 * LEASE_SECONDS)
    await world.run(collect, Host.JANITOR)
    assert (await world.admin.store.latest_attempt(job_id)).outcome.state == "COMPLETE"


@simulated
async def test_the_janitor_stops_a_retry_that_was_opened_as_its_job_was_cancelled(world):
    first = await world.submit(STALE)
    hosting = asyncio.ensure_future(supervise(world.admin, first, world.log))
    await world.until_logged("Starting attempt 2")
    hosting.cancel()

    def unlink(attempt):
        attempt.retried_by, attempt.retries_blocked = None, True

    retry = (await world.admin.store.latest_attempt(first)).id
    await world.admin.store.update_attempt(first, unlink)
    assert (retry, "stop") in [(each.subject, each.action) for each in await world.collect_garbage()]
    assert world.jobs_created() == [first]


@simulated
async def test_retries_after_a_services_fault_wait_longer_each_time_and_hold_no_place(world):
    first = await world.submit(STALE)
    hosting = host(world, Host.BACKGROUND, first)
    await world.until_logged("BackingOff")
    assert await world.waiting() == []
    await hosting
    attempts = [await world.admin.store.attempt(each) for each in world.jobs_created()]
    pauses = [new.submitted_at - old.ended_at for old, new in zip(attempts, attempts[1:], strict=False)]  # noqa: RUF007
    assert [least <= pause <= 1.25 * least + 3 for least, pause in zip((15, 60, 240), pauses, strict=True)] == [
        True
    ] * 3


@pytest.mark.parametrize(("retries", "why"), [(0, "infra_retries is 0."), (1, "is 1, and they are used up.")])
def test_the_status_says_why_a_fault_that_may_pass_is_not_retried(retries, why):
    async def scenario(world):
        await host(world, Host.BACKGROUND, await world.submit(STALE, infra_retries=retries))
        *retried, last = [status(world, each)["message"] for each in world.jobs_created()]
        assert (len(retried), last.endswith(why)) == (retries, True)
        assert "Stale file handle. It is not tried again" in last
        assert not any("not tried again" in message for message in retried)

    simulate(scenario)


@pytest.mark.parametrize("retries", [0, 3])
def test_a_dry_run_says_whether_a_job_that_has_ended_will_run_again(retries):
    async def scenario(world):
        in_turn(world, "sleep 900", "echo done")
        job_id = await world.submit("train", infra_retries=retries)
        await world.evict(*await world.pods(job_id, "Running"))
        await asyncio.sleep(2 * LEASE_SECONDS)
        [action] = await world.run(lambda ctx: Janitor(ctx, GcOptions(dry_run=True)).collect(), Host.COMMAND)
        assert (action.action, "another attempt follows" in action.why.lower()) == ("settle", bool(retries))
        await host(world, Host.BACKGROUND, job_id)

    simulate(scenario)


@simulated
async def test_a_refusal_of_a_retry_ends_the_job_and_not_its_host(world):
    first = await world.submit(STALE)
    world.intercept = lambda method, path: failure(403, "no") if method == "POST" and "/jobs" in path else None
    await host(world, Host.BACKGROUND, first)
    assert (await world.admin.store.latest_attempt(first)).outcome.reason == "NotSubmitted"


def test_one_jobs_error_ends_no_other_jobs_care_and_is_logged(tmp_path, monkeypatch, capsys):
    async def scenario(world):
        buggy, damaged, healthy = [await world.submit("sleep 60", key=key) for key in "abc"]
        whole, world.files[key] = world.files[key := f"runs/{damaged}/run.json"], b"damaged"
        failures = iter([ZeroDivisionError("a bug")])

        async def supervise_with_a_bug(ctx, job_id, log):
            if job_id == buggy and (error := next(failures, None)):
                raise error
            await supervise(ctx, job_id, log)

        monkeypatch.setattr(supervising, "supervise", supervise_with_a_bug)
        for job_id in (buggy, damaged, healthy):
            (tmp_path / job_id).touch()
        await world.run(lambda ctx: background.serve(ctx, tmp_path), Host.BACKGROUND)
        assert [status(world, each)["state"] for each in (buggy, healthy)] == ["COMPLETE"] * 2
        log = capsys.readouterr().out
        assert "ZeroDivisionError: a bug" in log
        assert f"{healthy}: It has ended: COMPLETE Completed" in log
        assert f"{damaged}: This process cannot look after it. /store/{key} is damaged" in log
        world.files[key] = whole
        await world.collect_garbage()

    simulate(scenario)


def test_the_background_gives_a_dags_job_back_to_its_trigger(tmp_path):
    async def scenario(world):
        job_id = await of_a_task(world, "sleep 900")
        (tmp_path / job_id).touch()
        trigger = host(world, Host.TRIGGERER, job_id)
        await world.run(lambda ctx: background.serve(ctx, tmp_path), Host.BACKGROUND)
        assert status(world, job_id)["watched_by"].startswith("triggerer")
        await trigger

    simulate(scenario)


@simulated
async def test_a_job_that_a_later_task_is_to_submit_needs_no_watcher(world):
    job_id = await world.open("echo ran")
    assert unwatched(world) == []
    await world.admin.store.update_attempt(job_id, Attempt.request_submit)
    assert unwatched(world) == [job_id]
    await host(world, Host.COMMAND, job_id)
    assert status(world, job_id)["state"] == "COMPLETE"
