"""Which notices go out, and when, on the fake cluster. `tests/integration/test_notices.py` has the real HTTP."""

import asyncio
import dataclasses
import json
from types import SimpleNamespace

import pytest

from tao_airflow.engine.opening import record_refusal
from tao_airflow.engine.planning import plan_job
from tao_airflow.errors import InvalidInput, Refused, Unavailable
from tao_airflow.job.requester import Requester
from tao_airflow.operators.steps import checks
from tao_airflow.reporting.notices import slack
from tao_airflow.state.checks import Check
from tao_airflow.state.lease import Host
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.reasons import Reason
from tao_airflow.state.task_ref import TaskRef
from tao_airflow.supervisor import submitting
from tao_airflow.supervisor.supervising import supervise
from tao_airflow.triggers.wait_for import WaitFor
from tao_airflow.triggers.waits import wait
from tests.support.fake.process import Faults
from tests.support.fake.world import simulate
from tests.support.gpu_traces import line, row
from tests.support.sweeps import LOG_METRICS, open_sweep, run_sweep, training
from tests.support.webhook import titles
from tests.unit.scheduling.test_gate import WHOLE_CLUSTER, join

CRASH = "echo Segmentation fault; exit 3"


@pytest.fixture
def chat(monkeypatch):
    """No socket can be used on the virtual clock."""
    chat = SimpleNamespace(posts=[], fault=None, seconds=0.2, tries=0)

    async def post(webhook, payload):
        chat.tries += 1
        await asyncio.sleep(chat.seconds)
        if chat.fault:
            raise chat.fault
        chat.posts.append(payload)

    monkeypatch.setenv("AIRFLOW_CONN_CHAT", json.dumps({"conn_type": "http", "host": "http://127.0.0.1/hook"}))
    monkeypatch.setattr(slack, "post", post)
    return chat


def notifying(world, **settings):
    world.settings = dataclasses.replace(world.settings, **{"notify": "chat"} | settings)


def in_turn(world, *commands):
    remaining = iter(commands)
    world.controllers.command_of = lambda pod: next(remaining)


@pytest.mark.parametrize("kind", [Host.WORKER, Host.TRIGGERER, Host.COMMAND, Host.BACKGROUND, Host.JANITOR], ids=str)
def test_every_host_tells_of_a_hang_and_of_the_last_failure_but_not_of_an_eviction(chat, kind):
    async def scenario(world):
        notifying(world)
        in_turn(world, "sleep 900", "echo silent; sleep 9000", CRASH)
        first = await world.submit("train", stall_timeout=100)
        hosts = [world.run(lambda ctx: supervise(ctx, first, world.log), kind) for _ in range(3)]
        hosting = asyncio.gather(*hosts)
        await world.evict(*await world.pods(first, "Running"))
        await hosting
        _, hung, failed = world.jobs_created()
        assert titles(chat.posts) == [f"Job {hung} hung, and is tried again", f"Job {failed} failed"]
        last = await world.admin.store.attempt(failed)
        for part in (last.outcome.message, f"Fix: {last.outcome.suggestion}", f"Owner: {last.user} · Team: default"):
            assert part in chat.posts[1]["text"]

    simulate(scenario)
    assert len(chat.posts) == 2


def test_a_job_that_ends_well_or_is_cancelled_is_no_news(chat):
    async def scenario(world):
        notifying(world)
        await world.watch(await world.submit("echo done"))
        await world.cancel(await world.submit("sleep 900", key="other"))

    world = simulate(scenario)
    assert (chat.tries, [key for key in world.files if key.startswith("notices/")]) == (0, [])


def test_divergence_is_called_so(chat):
    async def scenario(world):
        notifying(world)
        job_id = await world.submit(training(lambda step: 1 if step < 3 else "nan", 60), log_metrics=LOG_METRICS)
        await world.watch(job_id)
        assert titles(chat.posts) == [f"Job {job_id} diverged"]

    simulate(scenario)


def test_idle_gpus_are_told_once_while_the_job_runs(chat):
    async def scenario(world):
        notifying(world)
        sample = "echo @tao-status:{}@" + line([row(0, use=0)]) + "; sleep 10; "
        world.controllers.command_of = lambda pod: sample.format(world.jobs_created()[0]) * 250 + "exit 0"
        watcher = world.watch(job_id := await world.submit("train", gpu_count=1))
        await asyncio.sleep(2200)
        assert (titles(chat.posts), watcher.done()) == ([f"Job {job_id} leaves its GPUs idle"], False)
        await world.collect_garbage()
        assert (await watcher).outcome.state == "COMPLETE"

    simulate(scenario)
    assert len(chat.posts) == 1


@pytest.mark.parametrize("what", ["gate", "end"])
def test_a_long_wait_is_told_once(chat, what):
    async def scenario(world):
        notifying(world, notify_after_waiting=600)
        holders = [world.watch(await world.submit("sleep 1500", key=key, gpu_count=8)) for key in "ab"]
        job_id = await world.open("echo done", gpu_count=8)
        if what == "end":
            await world.admin.store.update_attempt(job_id, lambda attempt: attempt.request_submit())
        waiting = asyncio.ensure_future(world.run(lambda ctx: wait(ctx, WaitFor(what, job_id), world.log)))
        await asyncio.sleep(550)
        assert chat.posts == []
        await asyncio.gather(waiting, *holders)
        await world.cancel(job_id)
        assert [title.split(" for ")[0] for title in titles(chat.posts)] == [f"Job {job_id} has waited"]

    simulate(scenario)


def test_a_sweep_fails_once_and_not_with_each_trial(chat):
    async def scenario(world):
        notifying(world)
        sweep = await run_sweep(world, await open_sweep(world, lambda _: CRASH, trials=6, parallel=2))
        assert (titles(chat.posts), len(sweep.trials) > 3) == ([f"Sweep {sweep.id} failed"], True)

    simulate(scenario)
    assert len(chat.posts) == 1


def test_a_refused_run_is_told_from_a_dag_and_from_the_command_line(chat, monkeypatch):
    async def refusing(*_):
        return [Check("claim", "failed", "Claim data does not exist.")]

    async def of_a_task(ctx):
        outcome, task = Outcome("ERROR", Reason.PREFLIGHT_FAILED, "No claim."), TaskRef("http://air/x/", "d", "r", "t")
        return await record_refusal(ctx, await plan_job(ctx, job, "kubernetes_default"), "key", task, outcome)

    async def of_a_command(ctx):
        with pytest.raises(Refused):
            await submitting.open_checked(ctx, await plan_job(ctx, job, "kubernetes_default"), print)

    async def scenario(world):
        nonlocal job
        notifying(world)
        job = world.job("train", name="big")
        refused = await world.run(of_a_task)
        await world.collect_garbage()
        await world.run(of_a_command)
        await world.run(of_a_command)
        assert titles(chat.posts) == [f"Job {refused.id} was refused", "Job big was refused"]
        assert chat.posts[0]["text"].endswith(f"\nhttp://air/x/plugin/tao-jobs/x/tao/jobs/{refused.id}")

    job = None
    monkeypatch.setattr("tao_airflow.engine.clusters.checking.preflight", refusing)
    simulate(scenario)


@pytest.mark.parametrize(
    ("text", "fields", "error", "team", "cause"),
    [
        ("teams: {a: {users: [ada], max_gpus: 2}}", {"gpu_count": 3}, Refused, "a", "max_gpus is 2"),
        ("teams: {a: {users: [ada]}, b: {users: [bo]}}", {"team": "b"}, Refused, "a", "b does not list"),
        ("teams: {a: {max_gpu: 2}}", {}, InvalidInput, "default", "max_gpu is not a known key"),
    ],
)
def test_what_the_teams_file_keeps_out_is_told_and_from_a_dag_has_a_record(
    chat, tmp_path, monkeypatch, text, fields, error, team, cause
):
    async def push(**values):
        pushed.update(values)

    async def scenario(world):
        async def of_a_task(ctx, step):
            context, requester = {"ti": SimpleNamespace(id="one")}, Requester("ada", "d")
            run = SimpleNamespace(ctx=ctx, context=context, requester=requester, push=push, log=world.log)
            with pytest.raises(error, match=cause):
                await step(checks.CheckSteps(run), job, "kubernetes_default")

        async def of_a_command(ctx):
            with pytest.raises(error, match=cause):
                await submitting.planned(ctx, plan_job(ctx, job, "kubernetes_default"), world.log)

        notifying(world, teams=str(file))
        job = world.job("train", name="big", **fields)
        await world.run(lambda ctx: of_a_task(ctx, checks.CheckSteps.dry_run))
        assert (pushed, chat.posts) == ({}, [])
        for _ in range(2):
            await world.run(lambda ctx: of_a_task(ctx, checks.CheckSteps.plan))
            await world.run(of_a_command)
        refused = await world.admin.store.attempt(pushed["job_id"])
        assert (refused.user, refused.team, refused.outcome.reason) == ("ada", team, Reason.NOT_SUBMITTED)
        assert titles(chat.posts) == [f"Job {refused.id} was refused", "Job big was refused"]
        assert all(cause in post["text"] and f"Owner: ada · Team: {team}" in post["text"] for post in chat.posts)
        file.write_text("teams:")

    pushed, file = {}, tmp_path / "teams.yaml"
    file.write_text(text)
    monkeypatch.setenv("LOGNAME", "ada")
    monkeypatch.setattr(checks, "task_ref", lambda _: TaskRef("http://air/x/", "d", "r", "t"))
    simulate(scenario)


@pytest.mark.parametrize("teller", ["watcher", "janitor"])
def test_a_long_wait_is_told_with_what_the_job_waits_for_by_then(chat, tmp_path, teller):
    async def scenario(world):
        (file := tmp_path / "teams.yaml").write_text("teams: {default: {max_gpus: 8, gpu_hours_per_month: 0.1}}")
        notifying(world, teams=str(file), notify_after_waiting=100, notify="chat" * (teller == "watcher"))
        holder = world.watch(await world.submit("sleep 60", key="holder", gpu_count=8))
        job_id, waiter = await join(world, "waiter", gpu_count=8)
        assert "max_gpus" in (await world.admin.store.attempt(job_id)).wait.message
        await asyncio.sleep(220)
        notifying(world)
        await world.collect_garbage()
        [text] = [post["text"] for post in chat.posts if "has waited" in post["text"]]
        assert "has spent its gpu_hours_per_month" in text
        await world.cancel(job_id)
        await asyncio.gather(holder, waiter)

    simulate(scenario)


def test_a_budget_is_told_at_four_fifths_and_when_spent_and_anew_once_it_is_raised(chat, tmp_path):
    def allow(world, hours):
        (path := tmp_path / f"{hours}.yaml").write_text(f"teams: {{vision: {{gpu_hours_per_month: {hours}}}}}")
        notifying(world, teams=str(path))

    async def train(world, seconds, key):
        await world.watch(await world.submit(f"sleep {seconds}", key=key, gpu_count=8, team="vision"))
        return [title.removeprefix("Team vision has used ").split(" of")[0] for title in titles(chat.posts)]

    async def scenario(world):
        allow(world, 1)
        assert await train(world, 200, "a") == []
        assert await train(world, 180, "b") == ["four fifths"]
        assert await train(world, 100, "c") == ["four fifths", "all"]
        await world.collect_garbage()
        allow(world, 1.25)
        await world.collect_garbage()
        assert titles(chat.posts)[2:] == ["Team vision has used four fifths of its budget"]

    simulate(scenario)


def test_a_slow_webhook_delays_no_attempt(chat):
    def starts(notify):
        async def scenario(world):
            notifying(world, notify=notify)
            in_turn(world, "echo silent; sleep 9000", "sleep 60")
            last = await world.watch(await world.submit("train", stall_timeout=100))
            times.append((last.submitted_at, last.ended_at, last.outcome.state))

        simulate(scenario)

    times, chat.seconds = [], 10
    starts("")
    starts("chat")
    assert (times[1], len(chat.posts)) == (pytest.approx(times[0], abs=1), 1)


@pytest.mark.parametrize(("late", "told"), [(3600, 2), (90000, 0)])
def test_the_janitor_sends_what_a_dead_webhook_missed_for_a_day(chat, late, told):
    async def scenario(world):
        notifying(world)
        chat.fault = Unavailable("It is down.")
        for key in "ab":
            assert (await world.watch(await world.submit(CRASH, key=key))).outcome.reason == "Crash"
        assert [(each.action, each.failed) for each in await world.collect_garbage()] == [("skip", False)]
        chat.fault, now = None, world.now
        world.now = lambda: now() + late
        assert (len(await world.collect_garbage(dry_run=True)), chat.posts) == (2, [])
        await world.collect_garbage()

    world = simulate(scenario)
    assert (len(chat.posts), [key for key in world.files if key.startswith("notices/un")]) == (told, [])


@pytest.mark.parametrize("still_waits", [True, False])
def test_a_wait_that_a_dead_webhook_missed_is_told_only_while_it_lasts(chat, still_waits):
    async def scenario(world):
        notifying(world, notify_after_waiting=20)
        chat.fault = Unavailable("It is down.")
        holder = world.watch(await world.submit("sleep 100", key="holder", **WHOLE_CLUSTER))
        job_id, waiter = await join(world, "waiter")
        await asyncio.sleep(30)
        await world.collect_garbage()
        assert chat.tries
        if not still_waits:
            await waiter
        chat.fault = None
        await world.collect_garbage()
        assert [title.split(" for ")[0] for title in titles(chat.posts)] == [f"Job {job_id} has waited"] * still_waits
        await asyncio.gather(holder, waiter)

    simulate(scenario)


def test_nothing_is_read_or_written_without_the_setting_and_setting_it_tells_of_no_old_job(chat):
    async def scenario(world):
        await world.watch(job_id := await world.submit(CRASH))
        await world.collect_garbage()
        assert [call for call in world.faults.calls if "notices" in call] == []
        notifying(world)
        await world.watch(job_id)

    simulate(scenario)
    assert chat.tries == 0


@pytest.mark.parametrize("kind", ["kill", "lost reply"])
def test_a_fault_at_any_of_its_calls_loses_no_notice_and_repeats_none(chat, kind):
    async def scenario(world):
        notifying(world)
        with world.without_faults():
            job_id = await world.submit(CRASH)
        await world.watch(job_id)
        with world.without_faults():
            await asyncio.sleep(180)
            await world.collect_garbage()

    calls = simulate(scenario).faults.calls
    ours = [at for at, call in enumerate(calls) if "notices" in call]
    for at in (ours[0] - 1, ours[1] - 1, *ours):
        chat.posts.clear()
        simulate(scenario, Faults(kind, at))
        assert len(chat.posts) == 1, (kind, at, calls[at])
