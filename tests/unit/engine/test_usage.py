"""Ended attempts get into the ledger once, with their price, whatever goes wrong."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tao_airflow.engine import watching
from tao_airflow.engine.ending.usage import record_usage
from tao_airflow.reporting.listing import list_statuses
from tao_airflow.reporting.status import latest_status
from tao_airflow.reporting.usage import UsageQuery, report_usage
from tao_airflow.state.usage import Span, Use
from tao_airflow.store.store import Store
from tests.support.fake.process import Faults
from tests.support.fake.world import simulate, simulated
from tests.support.gpu_traces import line, row
from tests.support.scenarios import an_evicted_job_is_retried
from tests.support.stored_jobs import add_job

PRICES = "prices: {H100: 3, A100: 2, default: 1}"


async def entered_hours(world):
    return sum(sum(days.values()) for days in (await world.admin.store.team_hours()).values())


async def listed(world, field):
    jobs = await list_statuses(world.admin.store, world.now(), world.log, state=None, name=None, tags={})
    return sum(job[field] for job in jobs)


async def usage(world, by="team"):
    return await report_usage(world.admin.store, UsageQuery.parse(by, None, None), {}, world.now(), world.log)


def status(world, job_id):
    return world.admin.store.query(latest_status, job_id, world.now())


@pytest.fixture
def teams(tmp_path):
    (tmp_path / "teams.yaml").write_text(PRICES)
    return tmp_path / "teams.yaml"


def use_teams(world, path):
    world.settings = world.admin.settings = replace(world.settings, teams=str(path))


@pytest.mark.parametrize("kind", ["kill", "lost reply"])
def test_a_fault_at_any_step_of_recording_counts_each_hour_once(teams, kind):
    async def scenario(world):
        use_teams(world, teams)
        await an_evicted_job_is_retried(world)
        hours = pytest.approx(await listed(world, "gpu_hours"), abs=1e-5)
        assert await entered_hours(world) == hours != 0
        assert [(row["gpu_hours"], row["cost"]) for row in await usage(world)] == [(hours, hours)]
        assert await listed(world, "cost") == (await status(world, world.jobs_created()[0]))["cost"] == hours

    calls = simulate(scenario).faults.calls
    steps = {at + shift for at, call in enumerate(calls) if " usage/" in call for shift in (-1, 0)}
    assert len(steps) > 8
    for at in steps:
        simulate(scenario, Faults(kind, at))


@pytest.mark.parametrize(("label", "named", "price"), [("H100", "A100", 3), (None, "A100", 2), (None, "T4", 1)])
def test_the_price_is_by_the_label_then_by_nvidia_smi_and_is_fixed_at_the_end(teams, label, named, price):
    async def scenario(world):
        use_teams(world, teams)
        for node in world.api.objects["nodes"].values() if label else ():
            node["metadata"]["labels"]["nvidia.com/gpu.product"] = label
        sample = line([f"{row(0)},name={named}-"])
        world.controllers.command_of = lambda _: f"echo @tao-status:{world.jobs_created()[0]}@{sample}; sleep 900"
        watcher = world.watch(job_id := await world.submit("train", gpu_count=4))
        await asyncio.sleep(450)
        running = await status(world, job_id)
        assert running["cost"] == pytest.approx(price / 2, rel=0.05)
        assert [(row["gpu_hours"], row["cost"]) for row in await usage(world)] == [
            (running["gpu_hours"], running["cost"])
        ]
        ended = await watcher
        teams.write_text("prices: {default: 99}")
        await record_usage(world.admin, ended)
        assert (
            (await usage(world))[0]["cost"] == (await status(world, job_id))["cost"] == pytest.approx(price, rel=0.05)
        )

    simulate(scenario)


@pytest.mark.parametrize(("at_start", "cost"), [(PRICES, pytest.approx(1, rel=0.05)), ("teams: {}", None)])
def test_a_file_that_breaks_stops_neither_the_record_nor_the_status(teams, at_start, cost):
    async def scenario(world):
        use_teams(world, teams)
        teams.write_text(at_start)
        watcher = world.watch(job_id := await world.submit("sleep 900", gpu_count=4))
        await asyncio.sleep(60)
        teams.write_text("prices: [")
        assert (await watcher).outcome.state == "COMPLETE"
        assert (await entered_hours(world), (await status(world, job_id))["cost"]) == (pytest.approx(1, rel=0.05), cost)

    simulate(scenario)


def test_the_hours_are_in_before_the_job_leaves_the_gate(monkeypatch):
    seen, leave_gate = [], watching.leave_gate

    async def leave(ctx, attempt):
        seen.append(list(await ctx.store.team_hours()))
        await leave_gate(ctx, attempt)

    async def scenario(world):
        await world.watch(await world.submit("sleep 60"))

    monkeypatch.setattr(watching, "leave_gate", leave)
    simulate(scenario)
    assert seen == [["default"]]


@simulated
async def test_the_nccl_probe_is_charged_to_its_job(world):
    world.controllers.command_of = lambda _: "sleep 90; echo NCCL_PROBE_OK nccl"
    job_id = await world.open("train", num_nodes=2, gpu_count=2, team="vision", tags={"project": "x"})
    await world.launch(job_id)
    await world.watch(job_id)
    assert await entered_hours(world) == pytest.approx(2 * await listed(world, "gpu_hours"), rel=0.1)
    assert list(await world.admin.store.team_hours()) == ["vision"]
    assert [row["tag:project"] for row in await usage(world, "tag:project")] == ["x"]


@simulated
async def test_a_ledger_that_cannot_be_written_changes_no_verdict_and_the_janitor_makes_up_for_it(world):
    world.files[key := "usage/days/2027-01-15.json"] = b'{"format_version": 2}'
    await world.watch(job_id := await world.submit("sleep 60"))
    await world.assert_ended(job_id, "COMPLETE", "Completed", [])
    await world.until_logged("will record the GPU-hours")
    del world.files[key]
    await world.collect_garbage(dry_run=True)
    assert await entered_hours(world) == 0
    await world.collect_garbage()
    assert await entered_hours(world) == await listed(world, "gpu_hours") > 0


@simulated
async def test_jobs_that_end_together_share_their_writes(world):
    attempts = [add_job(world.admin.store.blocking, f"job-{number}") for number in range(300)]
    async with world.context() as ctx:
        await asyncio.gather(*(record_usage(ctx, each) for each in attempts))
    assert 0 < sum(call.startswith("update usage/") for call in world.faults.calls) <= 6
    assert (await usage(world))[0]["gpu_hours"] == 600


def test_racing_processes_lose_no_hour(tmp_path):
    def add(number):
        use = Use(f"job-{number % 20}", 3600, "vision", None, None, "", {}, None, (Span(0, 3600, 1),))
        Store(str(tmp_path)).ledger.add([use], 3600)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add, range(40)))
    assert Store(str(tmp_path)).ledger.team_hours() == {"vision": {"1970-01-01": 20}}
