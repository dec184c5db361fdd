"""Sweeps on the fake cluster, where a trial takes five virtual minutes."""

import asyncio
import json
import random
from collections import Counter
from itertools import count
from pathlib import Path

import pytest

from tao_airflow.engine.observer import observe_once
from tao_airflow.engine.watching import stop_job
from tao_airflow.errors import NeedsCredentials
from tao_airflow.reporting.differences import compare
from tao_airflow.state.lease import Host
from tao_airflow.state.outcome import canceled
from tao_airflow.state.reasons import Reason
from tao_airflow.state.sweep import Dimension, Search
from tao_airflow.state.task_ref import TaskRef
from tao_airflow.supervisor.gc_actions import GcOptions
from tao_airflow.supervisor.janitor import Janitor
from tao_airflow.supervisor.sweeps import ensure_sweeps_secret, stop_sweep
from tao_airflow.sweeps.rules import prunes
from tao_airflow.sweeps.status import sweep_status
from tests.support.fake.process import Faults
from tests.support.fake.world import simulate, simulated
from tests.support.sweeps import open_sweep, run_sweep, training

STOP = canceled(Reason.CANCELED, "By the test.")


def states(sweep):
    return Counter(trial.state for trial in sweep.trials)


def shown(world, sweep_id):
    return [trial["state"] for trial in sweep_status(world.admin.store.blocking, sweep_id, world.now())["trials"]]


async def most_at_once(world):
    attempts = [await world.admin.store.attempt(job_id) for job_id in world.jobs_created()]
    spans = [(pod.created_at, pod.ended_at) for attempt in attempts for pod in attempt.pods.values()]
    return max(sum(start <= at < end for start, end in spans) for at, _ in spans)


async def until_running(world, count):
    async def running():
        return sum(pod["status"]["phase"] == "Running" for pod in world.api.objects["pods"].values()) == count

    await world.until(running)


@simulated
async def test_bad_trials_are_pruned_and_the_best_is_complete(world):
    sweep = await run_sweep(world, await open_sweep(world, trials=12, parallel=3))
    assert (sweep.outcome.state, len(sweep.trials), await most_at_once(world)) == ("COMPLETE", 12, 3)
    assert states(sweep).keys() == {"COMPLETE", "PRUNED"}
    best, pruned = sweep.best, [trial for trial in sweep.trials if trial.state == "PRUNED"]
    assert best == min(sweep.trials, key=lambda trial: abs(trial.params["RATE"] - 0.3))
    assert best.value == pytest.approx(abs(best.params["RATE"] - 0.3) + 0.1)
    assert all(trial.gpu_hours < best.gpu_hours * 0.85 for trial in pruned)
    record = await world.admin.store.record(pruned[0].job_id)
    assert (record.state, record.parent_job, pruned[0].reason) == ("CANCELED", sweep.id, "Pruned")
    assert world.jobs_created() == [trial.job_id for trial in sweep.trials]
    assert not any("step=" in line for line in world.lines)


@simulated
async def test_without_early_stop_every_trial_runs_to_its_end_in_the_order_of_the_gate(world):
    sweep_id = await open_sweep(world, job={"gpu_count": 8}, trials=6, parallel=4, early_stop=False)
    sweep = await run_sweep(world, sweep_id)
    assert (states(sweep), await most_at_once(world)) == ({"COMPLETE": 6}, 2)
    assert world.jobs_created() == [trial.job_id for trial in sweep.trials]


@simulated
async def test_failed_and_diverged_trials_do_not_end_it_and_never_win(world):
    commands = {
        1: "exit 3",
        2: training(lambda step: "nan" if step > 1 else 0.001, steps=600, seconds=1),
        3: "echo step=1 loss=0.001; echo step=2 loss=nan",
        4: "echo nothing",
        5: training(lambda step: 5),
    }
    space = {"env_vars": {"RATE": {"choices": list(commands)}}}
    sweep = await run_sweep(world, await open_sweep(world, commands.get, space=space, trials=20))
    found = {trial.params["RATE"]: (trial.state, trial.reason, trial.value) for trial in sweep.trials}
    assert len(sweep.trials) == 5
    assert found == {
        1: ("ERROR", "ExitCode", None),
        2: ("ERROR", "Diverged", None),
        3: ("ERROR", "Diverged", None),
        4: ("ERROR", "NoMetric", None),
        5: ("COMPLETE", "", 5),
    }
    assert sweep.outcome.state == "COMPLETE"
    assert next(trial for trial in sweep.trials if trial.params["RATE"] == 2).gpu_hours * 3600 < 100


@pytest.mark.parametrize("seconds", [6, 300])
def test_a_trial_is_stopped_before_the_step_after_the_one_that_decided(seconds):
    async def scenario(world):
        losses = iter([0.1, 0.9])

        def command_of(rate):
            loss = next(losses)
            steps = (f"sleep {seconds}; echo step={step}; sleep 0.5; echo loss={loss}" for step in range(1, 21))
            return "sleep 3000; " + "; ".join(steps)

        sweep = await run_sweep(world, await open_sweep(world, command_of, trials=2, parallel=1))
        assert (sweep.trials[1].state, sweep.trials[1].curve[-1][0]) == ("PRUNED", 2)

    simulate(scenario)


@pytest.mark.parametrize(
    ("key", "is_pruned"),
    [
        *[(key, False) for key in ("EPOCHS", "train.num_epochs", "/trainer/max_steps", "numTrainEpochs", "N_ITER")],
        *[(key, True) for key in ("LR", "WARMUP_STEPS", "train.optim.lr_steps", "gradient_accumulation_steps")],
    ],
)
def test_nothing_is_pruned_where_the_length_of_training_varies(key, is_pruned):
    assert prunes(Search([Dimension("spec", key, [1, 9])], "loss", "minimize", 2, 1, None, True, 1)) == is_pruned


@pytest.mark.parametrize(("command", "told"), [("exit 3", "ExitCode"), ("echo no metric", "reported no loss")])
def test_trials_that_all_fail_alike_end_it(command, told):
    async def scenario(world):
        sweep = await run_sweep(world, await open_sweep(world, lambda rate: command, trials=50))
        assert (sweep.outcome.state, sweep.outcome.reason, states(sweep)) == ("ERROR", "TrialsFailed", {"ERROR": 4})
        assert told in sweep.outcome.message

    simulate(scenario)


@pytest.mark.parametrize("parallel", [1, 3])
def test_the_gpu_hours_hold(parallel):
    async def scenario(world):
        keys = {"trials": 100, "parallel": parallel, "max_gpu_hours": 1.5, "early_stop": False}
        sweep = await run_sweep(world, await open_sweep(world, job={"gpu_count": 4}, **keys))
        assert 1.0 < sum(trial.gpu_hours for trial in sweep.trials) <= 1.5
        assert (sweep.outcome.state, sweep.trials[-1].reason) == ("COMPLETE", "BudgetSpent")

    simulate(scenario)


@simulated
async def test_the_gpu_hours_hold_for_trials_that_take_their_grace_period(world):
    def command_of(rate):
        return f"trap '' TERM; {training(lambda step: 1, steps=60)}"

    sweep_id = await open_sweep(world, command_of, {"gpu_count": 8}, trials=3, parallel=2, max_gpu_hours=2)
    assert 1.4 < sum(trial.gpu_hours for trial in (await run_sweep(world, sweep_id)).trials) <= 2


@simulated
async def test_trials_that_ended_unwatched_cost_only_what_they_used(world):
    sweep_id = await open_sweep(world, trials=6, parallel=2, max_gpu_hours=1.5, early_stop=False)
    running = asyncio.create_task(run_sweep(world, sweep_id))
    await until_running(world, 2)
    await asyncio.sleep(60)
    running.cancel()
    await asyncio.sleep(3600)
    assert states(await run_sweep(world, sweep_id)) == {"COMPLETE": 6}


@pytest.mark.parametrize(("failing", "parallel", "started"), [(range(4), 8, 20), (range(1, 20), 1, 9)])
def test_a_run_of_failures_does_not_lose_the_complete_trials(failing, parallel, started):
    async def scenario(world):
        numbers = count()

        def command_of(rate):
            return "exit 3" if next(numbers) in failing else training(lambda step: rate, steps=2)

        sweep = await run_sweep(world, await open_sweep(world, command_of, trials=20, parallel=parallel))
        assert (sweep.outcome.state, len(sweep.trials)) == ("COMPLETE", started)
        assert ("Trials 1 to 8 all failed" in sweep.outcome.message) == (started < 20)

    simulate(scenario)


@simulated
async def test_a_misnamed_metric_costs_one_trial(world):
    sweep = await run_sweep(world, await open_sweep(world, metric="val_loss", trials=9))
    assert (sweep.outcome.reason, len(sweep.trials)) == ("TrialsFailed", 1)
    assert "reported no val_loss, only loss" in sweep.outcome.message


@simulated
async def test_an_evicted_trial_is_retried_and_stays_one_trial(world):
    sweep_id = await open_sweep(world, job={"infra_retries": 1}, trials=1)
    running = asyncio.create_task(run_sweep(world, sweep_id))
    await until_running(world, 1)
    await world.evict(next(iter(world.api.objects["pods"].values())))
    [trial] = (await running).trials
    assert (trial.state, trial.job_id) == ("COMPLETE", world.jobs_created()[1])


async def start_and_leave(world, sweep_id, count):
    running = asyncio.create_task(run_sweep(world, sweep_id))
    await until_running(world, count)
    running.cancel()
    await asyncio.sleep(5)
    return await world.admin.store.sweep(sweep_id)


@pytest.mark.parametrize("is_watched", [True, False])
def test_a_stop_ends_the_running_and_the_waiting_trials(is_watched):
    async def scenario(world):
        sweep_id = await open_sweep(world, job={"gpu_count": 8}, trials=9, parallel=3)
        running = asyncio.create_task(run_sweep(world, sweep_id))
        await until_running(world, 2)
        await world.until(world.waiting)
        await asyncio.sleep(10)
        assert shown(world, sweep_id) == ["RUNNING", "RUNNING", "PENDING"]
        if not is_watched:
            running.cancel()
        sweep = await world.run(lambda ctx: stop_sweep(ctx, sweep_id, STOP))
        await asyncio.wait([running])
        assert shown(world, sweep_id) == ["CANCELED"] * 3
        assert (sweep.outcome, states(sweep), len(world.jobs_created())) == (STOP, {"PRUNED": 3}, 2)
        assert await world.admin.store.active_ids() == await world.waiting() == []

    simulate(scenario)


@simulated
async def test_trials_are_compared_as_their_sweep_compares_them(world):
    sweep = await run_sweep(world, await open_sweep(world, trials=3, direction="maximize", early_stop=False))
    store = world.admin.store.blocking
    compared = compare(store, [store.attempt(trial.job_id) for trial in sweep.trials], "", world.now())
    assert (compared["best"]["job_id"], compared["keys"]) == (sweep.best.job_id, ["env_vars.RATE"])


@simulated
async def test_the_janitor_stops_a_sweep_whose_task_has_ended(world):
    sweep_id, task = await open_sweep(world, trials=9, parallel=2), TaskRef("", "dag", "run", "sweep")
    await world.admin.store.update_sweep(sweep_id, lambda sweep: setattr(sweep, "origin", task))
    await start_and_leave(world, sweep_id, 2)
    for state, expected in ((None, None), ("failed", "Abandoned")):
        await Janitor(world.admin, GcOptions(), task_end=lambda _, s=state: asyncio.sleep(0, s)).collect()
        sweep = await world.admin.store.sweep(sweep_id)
        assert (sweep.outcome and sweep.outcome.reason) == expected
    assert states(sweep) == {"PRUNED": 2}


@simulated
async def test_with_the_workers_secret_a_trigger_submits_every_trial_and_puts_a_preempted_one_back(world):
    sweep_id = await open_sweep(world, job={"gpu_count": 8}, trials=5, parallel=3, early_stop=False)
    with pytest.raises(NeedsCredentials):
        await run_sweep(world, sweep_id, Host.TRIGGERER)
    sweep = await world.admin.store.sweep(sweep_id)
    await world.run(lambda ctx: ensure_sweeps_secret(ctx, sweep))
    running = asyncio.create_task(run_sweep(world, sweep_id, Host.TRIGGERER))
    await until_running(world, 2)
    await world.evict(next(iter(world.api.objects["pods"].values())))
    assert (states(await running), len(world.jobs_created())) == ({"COMPLETE": 5}, 6)
    assert [name for plural, name in world.api.created if plural == "secrets"] == [f"tao-creds-{sweep_id}"]


@simulated
async def test_a_trial_that_is_pruned_just_after_its_eviction_has_not_failed(world):
    sweep_id = await open_sweep(world, trials=1, early_stop=False)
    await start_and_leave(world, sweep_id, 1)
    (trial,) = (await world.admin.store.sweep(sweep_id)).trials
    await world.evict(next(iter(world.api.objects["pods"].values())))
    while not (await world.admin.store.attempt(trial.job_id)).outcome:
        await world.run(lambda ctx: observe_once(ctx, ctx.store.blocking.attempt(trial.job_id)))
        await asyncio.sleep(1)
    stopped = await world.run(lambda ctx: stop_job(ctx, trial.job_id, canceled(Reason.PRUNED, "It is behind.")))

    (trial,) = (await run_sweep(world, sweep_id)).trials
    assert (stopped.outcome.reason, trial.state, trial.reason) == ("Evicted", "PRUNED", "Pruned")


@simulated
async def test_the_janitor_holds_a_sweep_whose_process_died_to_its_budget(world):
    sweep_id = await open_sweep(world, trials=9, parallel=2, max_gpu_hours=0.1, early_stop=False)
    await start_and_leave(world, sweep_id, 2)
    status = await world.admin.store.query(sweep_status, sweep_id, world.now())
    assert status["warnings"][0].startswith(f"Nobody is watching {sweep_id}")
    actions = await world.run(lambda ctx: Janitor(ctx, GcOptions(watch_for=600)).collect(), Host.JANITOR)
    assert [(each.subject, each.action) for each in actions] == [(sweep_id, "watch")]
    status = await world.admin.store.query(sweep_status, sweep_id, world.now())
    assert (status["warnings"], len(status["trials"])) == ([], 2)
    assert 0 < status["gpu_hours"] <= 0.1


def test_mlflow_learns_of_each_trials_end_although_the_sweep_changes_hands(monkeypatch):
    async def track(ctx, either_id):
        is_over = either_id.startswith("sweep.") or (await ctx.store.latest_attempt(either_id)).is_over
        await asyncio.sleep(0.3)
        if is_over:
            await ctx.store.call(ctx.store.blocking.mark_tracked, either_id)

    async def scenario(world):
        sweep_id = await open_sweep(world, job={"tracking": {"experiment": "e"}}, trials=5, parallel=2)
        running = asyncio.create_task(run_sweep(world, sweep_id))
        while not any(line.startswith("Trial") and " is COMPLETE" in line for line in world.lines):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        running.cancel()
        await run_sweep(world, sweep_id)
        assert await world.admin.store.call(world.admin.store.blocking.untracked_ids) == []

    monkeypatch.setattr("tao_airflow.reporting.mlflow.runs.track", track)
    simulate(scenario)


@simulated
async def test_a_damaged_trial_is_stopped_and_the_others_go_on(world):
    sweep_id = await open_sweep(world, trials=3, parallel=2, early_stop=False)
    first, _ = (await start_and_leave(world, sweep_id, 2)).trials
    key = f"runs/{first.job_id}/run.json"
    whole, world.files[key] = world.files[key], b"damaged"
    sweep = await run_sweep(world, sweep_id)
    assert [trial.state for trial in sweep.trials] == ["ERROR", "COMPLETE", "COMPLETE"]
    world.files[key] = whole
    assert (await world.watch(first.job_id)).outcome.reason == "Abandoned"


@simulated
async def test_a_stored_sweep_goes_on_and_keeps_its_trials(world):
    stored = json.loads((Path(__file__).parents[2] / "samples/sweep-1.json").read_text())
    world.files[key := f"sweeps/{stored['id']}.json"] = json.dumps(stored).encode()
    world.controllers.command_of = lambda pod: training(lambda step: 0.1, steps=4)
    assert (await run_sweep(world, stored["id"])).best.number == 2
    ended = json.loads(world.files[key])
    assert (ended["search"], ended["job"], ended["trials"][:2]) == (stored["search"], stored["job"], stored["trials"])


@simulated
async def test_two_processes_at_once_run_each_trial_once(world):
    sweep_id = await open_sweep(world, trials=8, parallel=2)
    sweep, same = await asyncio.gather(run_sweep(world, sweep_id), run_sweep(world, sweep_id))
    assert (sweep, await most_at_once(world)) == (same, 2)
    assert world.jobs_created() == [trial.job_id for trial in sweep.trials]


@pytest.mark.parametrize("kind", ["kill", "lost reply"])
def test_no_trial_is_lost_or_run_twice_wherever_a_fault_strikes(kind):
    async def scenario(world):
        def command_of(rate):
            started.append(rate)
            return training(lambda step: rate + 1 / step, steps=4, seconds=2)

        started = []
        sweep = await run_sweep(world, await open_sweep(world, command_of, trials=3, parallel=2))
        assert sorted(started) == sorted(trial.params["RATE"] for trial in sweep.trials)
        assert (len(started), sweep.outcome.state, states(sweep)["ERROR"]) == (3, "COMPLETE", 0)
        assert sorted(await world.admin.store.ids()) == sorted(world.jobs_created())

    calls = simulate(scenario).faults.calls
    own = [at for at, call in enumerate(calls) if "sweeps/" in call and not call.startswith("read")]
    for at in {*own, *random.Random(kind).sample(range(len(calls)), 25)}:
        simulate(scenario, Faults(kind, at))
