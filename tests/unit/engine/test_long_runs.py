"""Faults over days: the retry budget, hangs, goodput, blamed nodes and outages."""

import asyncio
import logging
import re
from itertools import count

import pytest

from tao_airflow.engine import launching
from tao_airflow.engine.watching import close_by_force, watch_attempt
from tao_airflow.reporting import bad_nodes
from tao_airflow.reporting.status import job_status
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.lease import Host
from tao_airflow.triggers.wait_for import WaitFor
from tao_airflow.triggers.waits import wait
from tests.support import builders
from tests.support.fake.api_server import failure
from tests.support.fake.world import simulate, simulated

STEPS = {"log_metrics": {"step": r"step (\d+)"}}
ECC = "echo RuntimeError: CUDA error: uncorrectable ECC error encountered; exit 1"
STALE = "echo OSError: [Errno 116] Stale file handle; exit 1"


def steps(first, last, seconds=10):
    return "; ".join(f"sleep {seconds}; echo step {step}" for step in range(first, last + 1))


def in_turn(world, *commands):
    remaining = iter(commands)
    world.controllers.command_of = lambda pod: next(remaining)


def status(world, job_id):
    return job_status(world.admin.store.blocking, job_id, world.now())


async def blamed(world):
    return {each["node"]: each["avoided"] for each in await bad_nodes.list_blamed(world.admin.store, world.now())}


async def node_of(world, key, command="echo ran", **fields):
    last = await world.watch(await world.submit(command, key=key, **fields))
    return next(iter(last.pods.values())).node


@simulated
async def test_only_faults_in_a_row_without_progress_end_a_job(world):
    advancing = [f"{steps(step, step)}; {STALE}" for step in range(1, 8)]
    in_turn(world, *advancing, f"{steps(5, 7)}; {STALE}", STALE)
    last = await world.watch(await world.submit("train", infra_retries=2, **STEPS))
    assert (last.number, last.outcome.reason, last.earlier.reached) == (9, "StorageFault", {"step": [7]})


@pytest.mark.parametrize(
    ("error", "reason", "is_at_once"),
    [
        (ECC, "GpuFault", True),
        ("exit 139", "Crash", True),
        ("echo RuntimeError: Connection reset by peer; exit 1", "NcclTransport", False),
        ("echo The others have left; exit 1", "ExitCode", False),
    ],
)
def test_peers_are_stopped_at_once_unless_the_rank_that_failed_may_only_have_lost_them(error, reason, is_at_once):
    async def scenario(world):
        in_turn(world, f"sleep 9; {error}", "sleep 900", "echo done", "echo done")
        job_id = await world.submit("train", num_nodes=2, infra_retries=1, nccl_probe=False)
        await world.watch(job_id)
        first = await world.admin.store.attempt(job_id)
        assert bool(first.seen.condition) != is_at_once  # The Job controller sets it, and then stops them.
        assert (first.outcome.reason, first.outcome.rank) == (reason, 0)

    simulate(scenario)


@simulated
async def test_a_job_that_prints_but_does_not_advance_is_retried_and_its_time_is_accounted_for(world):
    chatter = "; ".join(["sleep 20; echo step 10 is still loading"] * 100)
    in_turn(world, f"sleep 50; {steps(1, 10)}; {chatter}", f"sleep 50; {steps(7, 20)}")
    first = await world.submit("train", progress_timeout=300, stall_timeout=100, **STEPS)
    last = await world.watch(first)

    hung, report = status(world, first), status(world, last.id)
    assert (hung["reason"], hung["err_class"], report["state"]) == ("ProgressTimeout", "ERR_INFRA", "COMPLETE")
    assert "No stacks could be taken. That takes the permission pods/exec" in "\n".join(world.lines)
    expected = {"training": 200, "waiting": 0, "starting": 102, "hanging": 300, "repeated": 40}
    assert report["goodput_seconds"] == pytest.approx(expected, abs=4)
    assert report["goodput"] == pytest.approx(200 / 642, abs=0.01)


@simulated
async def test_a_job_that_never_reports_a_step_is_told_how_to(world):
    last = await world.watch(await world.submit("sleep 9000", progress_timeout=60, infra_retries=0))
    assert (last.outcome.reason, last.outcome.err_class) == ("ProgressTimeout", "ERR_PROGRAM")
    assert "TAO_METRICS_FILE" in last.outcome.suggestion
    assert status(world, last.id)["goodput"] is None


@simulated
async def test_an_outage_of_hours_is_no_hang_and_does_not_end_the_wait(world):
    job_id = await world.submit(steps(1, 80, 100), progress_timeout=300, **STEPS)
    waiting = asyncio.ensure_future(world.run(lambda ctx: wait(ctx, WaitFor("end", job_id), world.log)))
    await world.until_logged("step 1")
    world.intercept = lambda method, path: failure(503)
    await asyncio.sleep(7000)
    assert (status(world, job_id)["state"], waiting.done()) == ("UNKNOWN", False)
    world.intercept = lambda method, path: None
    await waiting
    await world.assert_ended(job_id, "COMPLETE", "Completed", [f"step {step}" for step in range(1, 81)])
    assert status(world, job_id)["goodput"] > 0.99


@simulated
async def test_a_wait_through_an_outage_ends_when_the_job_is_closed_by_force(world):
    job_id = await world.submit("echo started; sleep 3000")
    waiting = asyncio.ensure_future(world.run(lambda ctx: wait(ctx, WaitFor("end", job_id), world.log)))
    await world.until_logged("started")
    world.intercept = lambda method, path: failure(503)
    await asyncio.sleep(1000)
    await close_by_force(world.admin, job_id, "The test")
    await asyncio.wait_for(waiting, 1000)
    world.intercept = lambda method, path: None
    await world.collect_garbage()


@pytest.mark.parametrize(("fault", "each_attempt", "jobs"), [(STALE, False, 3), (ECC, True, 2), (STALE, True, 1)])
def test_the_trigger_submits_retries_with_the_secret_that_the_worker_made(fault, each_attempt, jobs):
    async def scenario(world):
        in_turn(world, fault, STALE, "echo done")
        first = await world.submit("train", infra_retries=2)
        await world.run(
            lambda ctx: wait(ctx, WaitFor("end", first, each_attempt=each_attempt), world.log), Host.TRIGGERER
        )
        assert len(world.jobs_created()) == jobs
        assert (await world.watch(first)).outcome.state == "COMPLETE"

    simulate(scenario)


def test_a_retried_request_is_logged_once_with_its_cause(caplog):
    async def scenario(world):
        tries = count()
        world.intercept = lambda _, path: failure(503, "etcd is down") if "quotas" in path and next(tries) < 4 else None
        await world.submit("echo done")
        await world.watch(*world.jobs_created())

    with caplog.at_level(logging.WARNING):
        simulate(scenario)
    [line] = caplog.messages
    assert re.match("GET /api/v1/\\S+ is being tried again", line)
    assert "503: etcd is down" in line


@simulated
async def test_all_jobs_avoid_a_blamed_node_until_it_is_forgiven_or_its_time_is_up(world):
    world.settings = type(world.settings)(store="/store", namespace="tao", avoid_node_for=600)
    assert await node_of(world, "finds", ECC, infra_retries=0) == "gpu-1"
    [node] = await bad_nodes.list_blamed(world.admin.store, world.now())
    assert (node["node"], node["avoided"], node["evidence"][0]["reason"]) == ("gpu-1", True, "GpuFault")
    assert await node_of(world, "avoids") == "gpu-2"

    both = await world.watch(await world.submit("echo ran", key="both", num_nodes=2, gpu_count=8, nccl_probe=False))
    assert (both.outcome.state, both.avoidance.must_avoid_blamed) == ("COMPLETE", False)

    await asyncio.sleep(600)
    assert (await node_of(world, "later"), await blamed(world)) == ("gpu-1", {})


@simulated
async def test_a_job_at_the_gate_learns_of_a_blame_and_of_its_end(world):
    commands = {"gpu-1": f"sleep 60; {ECC}", "gpu-2": "sleep 9000"}
    world.controllers.command_of = lambda pod: commands[pod["spec"]["nodeName"]]
    holders = [await world.submit("train", key=key, gpu_count=8, infra_retries=0) for key in "ab"]
    waiter = await world.open("train", key="waits", gpu_count=8)
    launched = world.launch(waiter)
    await world.watch(holders[0])
    await world.until_logged("It avoids gpu-1")
    await asyncio.sleep(300)
    assert "It avoids gpu-1" in status(world, waiter)["message"]
    assert waiter not in world.jobs_created()

    commands["gpu-1"] = "echo ran"
    await bad_nodes.forgive(world.admin.store, "gpu-1", world.now())
    await asyncio.wait_for(launched, 10)
    assert (await world.watch(waiter)).outcome.state == "COMPLETE"
    await world.cancel(holders[1])


@simulated
async def test_a_fault_that_follows_the_job_blames_no_node(world):
    for name in ("gpu-3", "gpu-4"):
        world.api.add("nodes", builders.node(name))
    last = await world.watch(await world.submit(ECC, infra_retries=3))
    assert (last.number, await blamed(world)) == (4, {})


@pytest.mark.parametrize("retries", range(1, 6))
def test_a_fault_that_follows_the_job_leaves_a_blamed_node_avoided(retries):
    async def scenario(world):
        await node_of(world, "finds", ECC, infra_retries=0)
        await node_of(world, "brings", ECC, infra_retries=retries)
        assert await blamed(world) == {"gpu-1": True}

    simulate(scenario)


@simulated
async def test_broken_jobs_cannot_condemn_more_than_a_fifth_of_the_nodes(world):
    for number in range(8):
        world.api.add("nodes", builders.node(f"more-{number}"))
    for key in "abcdefg":
        await node_of(world, key, ECC, infra_retries=0)
    assert len(await blamed(world)) > sum((await blamed(world)).values()) == 2


@pytest.mark.parametrize(("seconds", "probes_again"), [(100, False), (4000, True)])
def test_a_retry_probes_nccl_again_only_if_its_workaround_is_old(seconds, probes_again):
    async def scenario(world):
        job_id = await world.open(f"sleep {seconds}; {STALE}", num_nodes=2, infra_retries=1)
        await world.admin.store.update_attempt(job_id, Attempt.mark_probed, {"NCCL_P2P_DISABLE": "1"}, world.now())
        await world.launch(job_id)
        assert "NCCL_P2P_DISABLE=1" in status(world, job_id)["warnings"][0]
        await world.run(lambda ctx: watch_attempt(ctx, ctx.store.blocking.attempt(job_id)))
        retry = await world.admin.store.latest_attempt(job_id)
        assert launching.is_unprobed(retry) == probes_again
        await world.cancel(job_id)

    simulate(scenario)
