"""Old jobs on the fake cluster: what is deleted, what is kept, and what a kill or a race leaves."""

import asyncio
import dataclasses
from datetime import timedelta

import pytest

from tao_airflow.engine.opening import open_attempt
from tao_airflow.engine.rerunning import plan_rerun
from tao_airflow.errors import InvalidInput
from tao_airflow.job.ages import parse_age
from tao_airflow.reporting.index import INDEX_FILE, JobIndex
from tao_airflow.state.task_ref import TaskRef
from tao_airflow.store.promoted import PromotedModel, update_promoted
from tao_airflow.store.store import Store
from tao_airflow.supervisor.gc_actions import GcOptions
from tao_airflow.supervisor.housekeeping.results import delete_results
from tao_airflow.supervisor.janitor import Janitor
from tao_airflow.supervisor.selecting import cancel_each, select
from tests.support.fake.process import MemoryBackend
from tests.support.fake.world import simulate, simulated
from tests.support.sweeps import open_sweep, run_sweep, training

OF_THE_STORE = ("store.json", "places.json", "janitor.json", "queue.json", "usage/")


def of_jobs(files):
    return {key: data for key, data in files.items() if not key.startswith(OF_THE_STORE)}


pytestmark = pytest.mark.usefixtures("no_registries")


@pytest.fixture
def code(tmp_path):
    (tmp_path / "train.py").write_text("print(1)")
    return [str(tmp_path / "train.py")]


async def finished(world, key="old", **fields):
    return (await world.watch(await world.submit("echo done", key=key, **fields))).id


async def gc(world, older_than=0, run_is_live=None, **options):
    options = GcOptions(older_than=older_than, **options)
    actions = await world.run(lambda ctx: Janitor(ctx, options, run_is_live=run_is_live).collect())
    assert not [each for each in actions if each.failed]
    return {each.subject: each for each in actions}


def with_removers(world):
    """Their pods succeed. Returns the arguments that each was given."""
    usual, removed = world.controllers.command_of, []

    def command_of(pod):
        if not pod["metadata"]["name"].startswith("tao-results-"):
            return usual(pod)
        removed.append(pod["spec"]["containers"][0]["args"][2:])
        return 'echo "bytes":7'

    world.controllers.command_of = command_of
    return removed


def promote(store, job_id, source="s3://elsewhere/model"):
    update_promoted(store, [PromotedModel("mlflow_default", "http://mlflow", "detector", "3", job_id, source)])


def test_a_job_and_a_sweep_go_whole_wherever_the_process_is_killed(code):
    async def scenario(world):
        first = await world.submit("echo started; sleep 12", code=code, infra_retries=1)
        watcher = world.watch(first)
        await world.evict(*await world.pods(first, "Running"))
        assert (await watcher).number == 2
        sweep_id = await open_sweep(world, trials=1, job={"code": code})
        await run_sweep(world, sweep_id)
        files = dict(world.files)

        planned = await gc(world, dry_run=True)
        assert (world.files, len(planned)) == (files, 3)
        total = sum(map(len, of_jobs(files).values()))
        assert sum(each.bytes for each in planned.values()) == total

        world.faults.calls.clear()
        assert await gc(world) == planned
        writes = [at for at, call in enumerate(world.faults.calls) if call.startswith(("update", "create", "delete"))]
        for at in writes:
            world.files.update(files)
            world.faults.calls, world.faults.kind, world.faults.at = [], "kill", at
            await gc(world)
            assert of_jobs(world.files) == {}, world.faults.calls[at]
        assert world.kills == len(writes) > 20
        with pytest.raises(InvalidInput, match=r"There is no job .* may have been deleted"):
            await world.admin.store.latest_attempt(first)

    simulate(scenario)


@pytest.mark.parametrize("dies", [False, True])
def test_code_survives_a_job_that_comes_at_any_point_of_its_removal(code, dies):
    class Died(Exception):
        pass

    async def scenario(world):
        stored = (await world.admin.store.attempt(await finished(world, code=code))).code
        store = world.admin.store.blocking
        archive, steps = store.code.read(stored), 0

        class Interrupted(MemoryBackend):
            def _io(self, what):
                nonlocal steps
                if (steps := steps + 1) == comes_at:
                    store.code.add_user(stored, "newcomer")
                    store.code.put(stored, archive)
                if steps > comes_at:
                    assert store.code.read(stored) == archive
                if dies and steps == dies_at:
                    raise Died
                return super()._io(what)

        janitor = Store("/store", Interrupted(world.files, store.backend._process)).code
        for comes_at in range(1, 6):
            for dies_at in range(comes_at + 1, 8):  # noqa: B007
                steps = 0
                world.files.pop(f"code/users/{stored.sha256}.newcomer", None)
                try:
                    janitor.remove(stored.sha256, "newcomer".__eq__)
                except Died:
                    store.code.finish_removals("newcomer".__eq__)
                assert [key for key in world.files if ".tar.gz" in key] == [f"code/{stored.sha256}.tar.gz"]
        await gc(world)

    simulate(scenario)


def test_a_rerun_keeps_its_code_when_the_job_is_deleted_during_its_preflight(code):
    async def scenario(world):
        old = await finished(world, code=code)
        plan = await plan_rerun(world.admin, old, {}, resume=False)
        assert (await gc(world))[old].action == "delete"
        await world.launch(new := (await open_attempt(world.admin, plan, "new")).id)
        assert (await world.watch(new)).outcome.state == "COMPLETE"

    simulate(scenario)


@pytest.mark.parametrize(
    "use",
    [
        lambda old: {"parent_job": old},
        lambda old: {"env_vars": {"FROM": f"/data/results/{old}/model.pt"}},
        lambda old: {"spec": {"weights": [f"/data/results/{old}"]}},
        lambda old: {"results_root": None, "results_dir": f"/data/results/{old}"},
    ],
)
def test_what_a_live_job_uses_is_kept_until_it_ends(use):
    async def scenario(world):
        removed, old, other = with_removers(world), await finished(world), await finished(world, "other")
        live = await world.open("echo", key="live", **use(old))
        done = await gc(world, results=True)
        assert (done[old].action, done[old].why) == ("keep", f"Job {live} uses it and has not finished.")
        assert removed == [[f"/data/results/{other}", other]]
        await world.cancel(live)
        await gc(world, results=True)
        assert (await world.admin.store.ids(), removed[1:]) == ([], [[f"/data/results/{old}", old]])

    simulate(scenario)


@pytest.mark.parametrize("need", ["a promotion", "a job"])
def test_a_need_that_arises_after_the_decision_is_seen(need, monkeypatch):
    async def scenario(world):
        old, store = await finished(world), world.admin.store.blocking
        live = await world.open("echo", key="live", parent_job=old)
        later = {key: world.files.pop(key) for key in list(world.files) if live in key}
        begin = type(store.removals).begin

        def racing(self, removal):
            promote(store, old) if need == "a promotion" else world.files.update(later)
            begin(self, removal)

        monkeypatch.setattr(type(store.removals), "begin", racing)
        assert ((await gc(world))[old].action, store.has_attempt(old), store.removals.names()) == ("keep", True, [])
        if store.has_attempt(live):
            await world.cancel(live)

    simulate(scenario)


@simulated
async def test_a_resumed_job_is_as_old_as_its_last_part_and_loses_its_folder_once(world):
    removed, old = with_removers(world), await finished(world)
    await asyncio.sleep(1000)
    plan = await plan_rerun(world.admin, old, {}, resume=True)
    await world.launch(new := (await open_attempt(world.admin, plan, "new")).id)
    await world.watch(new)
    assert await gc(world, 500, results=True) == {}
    [alone] = await delete_results(world.admin, [old], world.log)
    assert f"it holds the results of job {new}" in str(alone.error)

    assert (await gc(world, results=True, dry_run=True))[f"/data/results/{old}"].bytes == 7
    await gc(world, results=True)
    assert (removed[1:], await world.admin.store.ids()) == ([[f"/data/results/{old}", old, new]], [])


@simulated
async def test_a_job_stays_while_its_results_cannot_go(world):
    removed, shared = with_removers(world), {"results_root": None, "results_dir": "/data/nightly"}
    old = await finished(world, **shared)
    await asyncio.sleep(1000)
    new = await finished(world, "new", **shared)
    assert f"it holds the results of job {new}" in (await gc(world, 500, results=True))[old].why
    assert ((await gc(world, 500))[old].action, removed) == ("delete", [])

    world.controllers.command_of = lambda _: "exit 1"
    [action] = await Janitor(world.admin, GcOptions(older_than=0, results=True)).collect()
    assert (action.failed, await world.admin.store.ids()) == (True, [new])


@simulated
async def test_a_sweep_keeps_its_trials_and_what_it_may_read(world):
    base = await finished(world)
    space = {
        "env_vars": {"RATE": {"low": 0.0, "high": 1.0}, "FROM": {"choices": [f"/data/results/{base}/model.pt", "none"]}}
    }
    sweep_id = await open_sweep(world, lambda _: training(abs, steps=1), trials=2, parallel=1, space=space)
    removed, running = with_removers(world), asyncio.ensure_future(run_sweep(world, sweep_id))

    async def first_trial():
        return next((each.job_id for each in (await world.admin.store.sweep(sweep_id)).trials if each.value), None)

    trial = await world.until(first_trial)
    assert {key: each.action for key, each in (await gc(world)).items()} == {base: "keep", sweep_id: "keep"}
    [refused] = await delete_results(world.admin, [trial], world.log)
    assert f"its sweep {sweep_id} has not finished" in str(refused.error)

    last = (await running).trials[1].job_id
    promote(world.admin.store.blocking, "an-export", f"pvc://data/results/{trial}/model.onnx")
    assert (await gc(world))[sweep_id].why.startswith("Version 3 of the model detector was promoted from it")
    folders = await delete_results(world.admin, [sweep_id], world.log)
    assert ([bool(each.error) for each in folders], removed) == ([True, False], [[f"/data/results/{last}", last]])
    await delete_results(world.admin, [trial], world.log, force=True)
    assert (await gc(world))[sweep_id].action == "delete"


@simulated
async def test_a_dags_job_stays_while_its_run_may_go_on(world):
    task, store = TaskRef("http://airflow", "nightly", "run", "train"), world.admin.store
    old = await finished(world)
    await store.update_attempt(old, lambda attempt: setattr(attempt, "origin", task))
    await store.replace_json(f"tasks/{task.digest}", {"state": {"id": old}})

    def run_is(live):
        return lambda _: asyncio.sleep(0, live)

    assert "Its DAG run run of nightly has not ended" in (await gc(world, run_is_live=run_is(True)))[old].why
    assert "for 7 days" in (await gc(world))[old].why
    assert (await gc(world, run_is_live=run_is(False), dry_run=True))[old].action == "delete"
    await store.update_attempt(old, lambda attempt: setattr(attempt, "ended_at", world.now() - 8 * 86400))
    await gc(world)
    assert of_jobs(world.files) == {}


@simulated
async def test_keep_for_is_applied_by_the_janitor_and_empties_the_index(world):
    old = await finished(world)
    await asyncio.sleep(3600)
    new, damaged = await finished(world, "new"), await finished(world, "damaged")
    await JobIndex(world.admin).entries(within=10)
    world.files[f"runs/{damaged}/run.json"] = b"{"
    assert await gc(world, None) == {}

    world.settings = dataclasses.replace(world.settings, keep_for="30")
    [refusal] = await world.collect_garbage()
    assert (refusal.failed, "[tao] keep_for is '30'" in refusal.why) == (True, True)
    world.settings = dataclasses.replace(world.settings, keep_for="30min")
    assert list(await gc(world, None)) == [old]
    assert {row[0] for row in await world.admin.store.read_json(INDEX_FILE)} == {new, damaged}


@simulated
async def test_a_tag_cancels_its_sweeps_and_unfinished_jobs(world):
    tags = {"project": "demo"}
    await finished(world, tags=tags)
    tagged, other = await world.submit("sleep 600", key="a", tags=tags), await world.open("sleep 600", key="b")
    await world.pods(tagged, "Running")
    sweep_id = await open_sweep(world, job={"tags": tags}, trials=5, parallel=1)
    running = asyncio.ensure_future(run_sweep(world, sweep_id))
    await asyncio.sleep(20)

    chosen = await select(world.admin, [], ["project=demo"], live=True)
    assert chosen == [sweep_id, tagged]
    ends = await cancel_each(world.admin, [*chosen, "gone-123456"], "the test", world.log, force=False)
    assert ([ends[each]["state"] for each in chosen], type(ends["gone-123456"])) == (["CANCELED"] * 2, InvalidInput)
    assert (len((await running).trials), (await world.admin.store.attempt(other)).outcome) == (1, None)
    await world.cancel(other)


@pytest.mark.parametrize(("age", "seconds"), [("30d", 2592000), (" 1.5H", 5400), ("0", 0), (timedelta(minutes=1), 60)])
def test_an_age(age, seconds):
    assert parse_age(age, "It") == seconds


@pytest.mark.parametrize("age", ["30", 30, "6m", "-1d", "", "d", "1e3s", "1d2h", timedelta(days=-1)])
def test_an_age_that_could_be_misread_is_refused(age):
    with pytest.raises(InvalidInput, match="as in 30d"):
        parse_age(age, "It")
