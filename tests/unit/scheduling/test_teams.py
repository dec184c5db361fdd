"""Teams at the gate, between processes that share only the store and the cluster."""

import asyncio
import dataclasses
import functools

import pytest

from tao_airflow.engine.planning import plan_job
from tao_airflow.engine.preflight.teams import check_team
from tao_airflow.engine.queueing.prioritizing import prioritize
from tao_airflow.errors import InvalidInput, Refused
from tao_airflow.scheduling.admission.accounts import budget_of
from tao_airflow.state.sites import ClusterRef
from tests.support.fake.world import simulate, simulated
from tests.support.scenarios import SAVES_ON_STOP
from tests.unit.scheduling.test_gate import WHOLE_CLUSTER, join, status

RESUMES = {"checkpoint": "*.pt"}
TRAINS = f"{SAVES_ON_STOP}sleep 600"


def with_teams(text):
    """Makes a test of `async def test_...(world)`. `world.teams` is the file."""

    def decorate(scenario):
        def test(tmp_path):
            simulate(functools.partial(run_with_teams, scenario, tmp_path / "teams.yaml", text))

        return test

    return decorate


async def run_with_teams(scenario, file, text, world):
    world.teams = file
    file.write_text(text)
    world.settings = world.admin.settings = dataclasses.replace(world.settings, teams=str(file))
    await scenario(world)


async def running(world, key, command, **fields):
    job_id, process = await join(world, key, command, **fields)
    await world.pods(job_id, "Running")
    return job_id, process


async def all_ended(*jobs):
    return await asyncio.gather(*(process for _, process in jobs))


@with_teams("teams: {a: {}, b: {}}")
async def test_a_team_that_floods_does_not_keep_another_waiting_and_priority_stays_within_a_team(world):
    first = await running(world, "first", "sleep 100", team="a", **WHOLE_CLUSTER)
    flood = [await join(world, f"a{number}", team="a", priority=number, **WHOLE_CLUSTER) for number in (1, 2, 3)]
    late = await join(world, "late", team="b", priority=-5, **WHOLE_CLUSTER)
    order = [job_id for job_id, _ in (late, *reversed(flood))]
    assert await world.waiting() == order
    await all_ended(first, late, *flood)
    assert world.jobs_created() == [first[0], *order]
    assert not (await world.admin.store.queue(world.now())).holdings


@with_teams("teams: {a: {share: 3}, b: {}}")
async def test_a_burst_is_charged_as_it_is_admitted(world):
    holder = await running(world, "holder", "sleep 100", **WHOLE_CLUSTER)
    jobs = [await join(world, f"{team}{n}", "sleep 200", team=team, gpu_count=4) for team in "ba" for n in range(4)]
    await holder[1]
    await asyncio.sleep(30)
    assert sorted(status(world, job_id)["team"] for job_id in world.jobs_created()[1:]) == ["a", "a", "a", "b"]
    await all_ended(*jobs)


@with_teams("teams: {a: {max_gpus: 4}, b: {}}")
async def test_a_job_waits_for_its_teams_max_gpus_and_keeps_no_node_from_others(world):
    first = await running(world, "first", "sleep 100", team="a", gpu_count=3)
    second = await join(world, "second", team="a", gpu_count=2)
    other = await running(world, "other", "sleep 5", team="b", gpu_count=8)
    assert status(world, second[0])["message"] == "Team a holds 3 GPUs, its max_gpus is 4, and the job needs 2."
    ended, started, _ = await all_ended(first, second, other)
    assert started.submitted_at >= ended.ended_at


@with_teams("teams: {a: {max_gpus: 8}}")
async def test_jobs_that_ran_before_the_queue_was_lost_still_count(world):
    first = await running(world, "first", "sleep 100", team="a", gpu_count=8)
    world.files["queue.json"] = b"\xff"
    second = await join(world, "second", team="a")
    assert await world.waiting() == [second[0]]
    await all_ended(first, second)


@with_teams("teams: {a: {gpu_hours_per_month: 2}}")
async def test_a_budget_warns_then_admits_only_retries_until_it_is_raised(world):
    first = await running(world, "first", f"{SAVES_ON_STOP}sleep 1200", team="a", gpu_count=8)
    plan = await plan_job(world.admin, world.job("true", team="a"), ClusterRef().conn_id)
    assert (await check_team(world.admin, plan))[0].status == "passed"
    await asyncio.sleep(750)
    assert (await check_team(world.admin, plan))[0].status == "warning"
    assert not (await budget_of(world.admin, "a")).is_spent
    await asyncio.sleep(200)
    second, without_gpus = await join(world, "second", team="a"), await join(world, "cpu", team="a", gpu_count=0)
    assert "Team a has spent its gpu_hours_per_month of 2." in status(world, second[0])["message"]
    await world.evict(*await world.pods(first[0], "Running"))
    retry, _ = await all_ended(first, without_gpus)
    assert (retry.number, retry.outcome.state, await world.waiting()) == (2, "COMPLETE", [second[0]])
    assert (await budget_of(world.admin, "a")).used == pytest.approx(status(world, retry.id)["gpu_hours"], rel=0.01)
    world.teams.write_text("teams: {a: {gpu_hours_per_month: 20}}")
    assert (await second[1]).outcome.state == "COMPLETE"


async def a_guarantee_comes_back(world):
    with world.without_faults():
        older = await running(world, "older", TRAINS, team="b", gpu_count=8, **RESUMES)
        await asyncio.sleep(60)
        younger = await running(world, "younger", TRAINS, team="b", gpu_count=8, **RESUMES)
        behind = await join(world, "behind", team="b", gpu_count=8)
    asked = world.now()
    owed = await join(world, "owed", team="a", gpu_count=8)
    first, resumed, _, served = await all_ended(older, younger, behind, owed)
    assert world.jobs_created() == [older[0], younger[0], owed[0], resumed.id, behind[0]]
    assert (first.number, resumed.outcome.state, resumed.earlier.retries_used) == (1, "COMPLETE", 0)
    return served.submitted_at - asked, younger[0], owed[0]


@with_teams("teams: {a: {guaranteed_gpus: 8}, b: {}}")
async def test_the_borrower_that_loses_least_saves_and_waits_at_its_old_place(world):
    waited, victim, owed = await a_guarantee_comes_back(world)
    assert waited < 15
    assert (await world.output(victim))[-1] == "saved"
    shown = status(world, victim)
    assert shown["reason"] == "Preempted"
    assert f"for the guarantee of job {owed} of team a" in shown["message"]


@with_teams("teams: {a: {guaranteed_gpus: 16}, b: {}, c: {guaranteed_gpus: 4}}")
async def test_nobody_is_stopped_in_vain_or_within_a_guarantee_or_without_a_way_to_resume(world):
    kinds = {"b": RESUMES, "c": RESUMES, "once": RESUMES | {"infra_retries": 0}, "plain": {}}
    holders = [
        await running(world, key, TRAINS, team=key if key == "c" else "b", gpu_count=4, **fields)
        for key, fields in kinds.items()
    ]
    owed = await join(world, "owed", team="a", gpu_count=8)
    assert [attempt.number for attempt in await all_ended(*holders, owed)] == [1] * 5


@with_teams("teams: {a: {guaranteed_gpus: 4}, b: {}}")
async def test_two_claims_stop_one_borrower_and_it_is_then_left_in_peace(world):
    borrower = await running(world, "borrower", TRAINS, team="b", gpu_count=8, **RESUMES)
    other = await running(world, "other", "sleep 2000", team="b", gpu_count=8)
    await all_ended(*[await join(world, key, team="a", gpu_count=2) for key in ("one", "two")])
    await asyncio.sleep(60)
    again = await join(world, "again", team="a", gpu_count=2)
    last, _, served = await all_ended(borrower, other, again)
    assert (last.number, last.outcome.state) == (2, "COMPLETE")
    assert served.submitted_at >= last.ended_at


@with_teams("teams: {a: {guaranteed_gpus: 4}, b: {}}")
async def test_a_job_beyond_its_teams_guarantee_stops_nobody(world):
    borrower = await running(world, "borrower", TRAINS, team="b", **WHOLE_CLUSTER, **RESUMES)
    assert (await all_ended(borrower, await join(world, "large", team="a", gpu_count=5)))[0].number == 1


@with_teams("teams: {a: {max_gpus: 4}}")
async def test_a_broken_file_refuses_new_jobs_and_leaves_the_terms_for_those_under_way(world):
    first = await running(world, "first", "sleep 100", team="a", gpu_count=4)
    second = await join(world, "second", team="a")
    world.teams.write_text("teams:\n  a: {max_gpus: [\n")
    with pytest.raises(InvalidInput, match=r"teams.yaml, line \d"):
        await world.open("true", key="new")
    await asyncio.sleep(40)
    assert await world.waiting() == [second[0]]
    assert [each.outcome.state for each in await all_ended(first, second)] == ["COMPLETE"] * 2


@with_teams("teams: {a: {max_priority: 5}}")
async def test_prioritize_moves_a_waiting_job_within_its_limit_also_if_the_queue_is_lost(world):
    holder = await running(world, "holder", "sleep 100", team="a", **WHOLE_CLUSTER)
    first, second = [await join(world, key, team="a", **WHOLE_CLUSTER) for key in ("first", "second")]
    with pytest.raises(Refused, match="has max_priority 5"):
        await prioritize(world.admin, second[0], 6)
    with pytest.raises(Refused, match="has passed the gate"):
        await prioritize(world.admin, holder[0], 1)
    await prioritize(world.admin, second[0], 5)
    assert await world.waiting() == [second[0], first[0]]
    world.files["queue.json"] = b"\xff"
    await all_ended(holder, first, second)
    assert world.jobs_created() == [holder[0], second[0], first[0]]


@pytest.mark.parametrize("gpu_count", [0, 1, 4])
def test_gpus_that_an_overlay_asks_for_count_toward_the_budget_and_cost(tmp_path, gpu_count):
    async def scenario(world):
        _, process = await running(world, "job", "sleep 900", team="a", gpu_count=gpu_count, pod_overlay=overlay)
        ended = status(world, (await process).id)
        assert (ended["gpu_hours"], ended["cost"]) == pytest.approx((1, 3), rel=0.02)
        assert (await budget_of(world.admin, "a")).used == pytest.approx(1, rel=0.02)

    resources = {key: {"nvidia.com/gpu": 4} for key in ("limits", "requests")}
    overlay = {"spec": {"containers": [{"name": "tao", "resources": resources}]}}
    with_teams("{teams: {a: {gpu_hours_per_month: 9}}, prices: {default: 3}}")(scenario)(tmp_path)


@simulated
async def test_a_start_is_foreseen_only_as_far_as_the_ends_are_known(world):
    began, bounded = world.now(), {"run_timeout": 1000, "grace_period": 0}
    holder = await running(world, "holder", "sleep 100", **WHOLE_CLUSTER, **bounded)
    jobs = [await join(world, key, **WHOLE_CLUSTER, **fields) for key, fields in (("a", bounded), ("b", {}), ("c", {}))]
    await asyncio.sleep(70)
    starts = [entry.likely_start for entry in (await world.admin.store.queue(world.now())).entries.values()]
    assert [start and start - began for start in starts] == [
        pytest.approx(1040, abs=45),
        pytest.approx(2050, abs=45),
        None,
    ]
    assert status(world, jobs[0][0])["likely_start"]
    await all_ended(holder, *jobs)


@with_teams("teams: {a: {}, b: {}}")
async def test_a_large_job_empties_one_node_at_first_and_then_more_until_it_starts(world):
    endless = await running(world, "endless", "sleep 1200", team="b", gpu_count=1)
    filler = await running(world, "filler", "sleep 30", team="b", gpu_count=7)
    brief = await running(world, "brief", "sleep 300", team="b", gpu_count=4)
    await filler[1]
    large = await join(world, "large", team="a", gpu_count=8)
    early = await running(world, "early", "sleep 700", team="b", gpu_count=4)
    await asyncio.sleep(650)
    late = await join(world, "late", team="b", gpu_count=4)
    ended, *_ = await all_ended(endless, brief, early, late)
    assert world.jobs_created()[-3:] == [early[0], large[0], late[0]]
    assert (await large[1]).ended_at < ended.ended_at


@with_teams("teams: {a: {guaranteed_gpus: 8}, b: {}}")
async def test_what_one_borrower_has_given_back_stays_free_while_another_saves(world):
    plain = await running(world, "plain", "sleep 200", team="b", gpu_count=3)
    filler = await running(world, "filler", "sleep 20", team="b", gpu_count=5)
    saves_slowly = "trap 'sleep 40; exit 143' TERM; sleep 100"
    commands = {"quick": f"{SAVES_ON_STOP}sleep 100", "slow": saves_slowly}
    borrowers = [await running(world, key, each, team="b", gpu_count=4, **RESUMES) for key, each in commands.items()]
    await filler[1]
    owed = await join(world, "owed", team="a", gpu_count=8)
    served, *ended = await all_ended(owed, plain, *borrowers)
    assert [attempt.number for attempt in ended] == [1, 2, 2]
    assert served.submitted_at < ended[0].ended_at
