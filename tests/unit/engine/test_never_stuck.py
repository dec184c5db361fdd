"""Refusals, outages and damage that must neither change an outcome nor hold up another job."""

import asyncio
import json

import pytest

from tao_airflow.engine import launching, secret_values
from tao_airflow.engine.contact import is_cluster_gone
from tao_airflow.engine.observer import observe_once
from tao_airflow.engine.stopping import request_stop
from tao_airflow.engine.watching import close_by_force
from tao_airflow.errors import InvalidInput, StopNotRecorded, Unavailable, WrongCluster
from tao_airflow.reporting.status import job_status
from tao_airflow.state.outcome import canceled
from tao_airflow.state.reasons import Reason
from tao_airflow.state.sites import ClusterRef
from tests.support.fake.api_server import failure
from tests.support.fake.world import simulate, simulated

CANCELED = canceled(Reason.CANCELED, "By the test.")


def status(world, job_id):
    return job_status(world.admin.store.blocking, job_id, world.now())


async def running(world, command="sleep 9000", **fields):
    job_id = await world.submit(command, **fields)
    await world.pods(job_id, "Running")
    return job_id


@pytest.mark.parametrize("refusal", [failure(403, "See the guidelines."), failure(422, "fluid"), failure(503)], ids=str)
@pytest.mark.parametrize(("verb", "plural"), [("PATCH", "jobs"), ("DELETE", "secrets")])
def test_a_refused_clean_up_is_a_warning_and_the_janitors_work(verb, plural, refusal):
    async def scenario(world):
        job_id = await world.submit("echo done")
        world.intercept = lambda method, path: refusal if method == verb and f"/{plural}/" in path else None
        assert (await world.watch(job_id)).outcome.state == status(world, job_id)["state"] == "COMPLETE"
        assert "left to the janitor" in status(world, job_id)["warnings"][0]
        assert not world.api.objects["configmaps"]
        assert [(each.subject, each.failed) for each in await world.collect_garbage()] == [(job_id, True)]

        world.intercept = lambda method, path: None
        await world.collect_garbage()
        assert status(world, job_id)["warnings"] == []

    simulate(scenario)


@simulated
async def test_a_refused_clean_up_does_not_block_the_next_attempt(world):
    first = await running(world, "sleep 60", infra_retries=1)
    world.intercept = lambda method, path: failure(403) if method == "DELETE" else None
    watcher = world.watch(first)
    await world.evict(*await world.pods(first, "Running"))
    assert ((await watcher).number, watcher.result().outcome.state) == (2, "COMPLETE")
    world.intercept = lambda method, path: None
    await world.collect_garbage()


@pytest.mark.parametrize(("outage", "is_secret_kept"), [(300, False), (2000, False), (2000, True)])
def test_an_outage_of_the_secrets_backend_does_not_end_a_job(monkeypatch, outage, is_secret_kept):
    async def scenario(world):
        monkeypatch.setattr(secret_values, "find_variable", lambda _: "value")
        first = await running(world, "sleep 60", infra_retries=1, secrets={"KEY": "variable:key"})
        back_at = world.now() + outage
        if not is_secret_kept:
            await world.cluster.delete("Secret", world.namespace, f"tao-creds-{first}")
        monkeypatch.setattr(secret_values, "find_variable", lambda _: "value" if world.now() > back_at else None)
        await world.evict(*await world.pods(first, "Running"))
        tries = [await asyncio.gather(world.watch(first), return_exceptions=True) for _ in range(3)]
        assert sum("backend may be down" in str(each) for each in tries) == (0 if is_secret_kept else outage // 900)
        assert (tries[-1][0].number, tries[-1][0].outcome.state) == (2, "COMPLETE")

    simulate(scenario)


@simulated
async def test_a_reference_that_never_had_a_value_is_refused_at_once(world):
    job_id = await world.open("sleep 1", secrets={"KEY": "env:NOT_SET_ANYWHERE"})
    with pytest.raises(InvalidInput, match="has no value"):
        await world.run(lambda ctx: launching.launch(ctx, job_id, world.log))
    assert status(world, job_id)["reason"] == "NotSubmitted"


@pytest.mark.parametrize("failing", [("create", "update"), ("create", "update", "read", "list")], ids=["full", "down"])
def test_a_cancel_frees_the_gpus_without_the_store_and_is_recorded_later(failing):
    async def scenario(world):
        first = await running(world, infra_retries=3)
        watcher = world.watch(first)
        await world.evict(*await world.pods(first, "Running"))
        await world.until_logged("Starting attempt 2")
        second = (await world.admin.store.latest_attempt(first)).id
        await world.pods(second, "Running")

        world.faults.store_refuses = failing
        with pytest.raises(StopNotRecorded, match=second):
            await world.run(lambda ctx: request_stop(ctx, first, CANCELED))
        await asyncio.sleep(10)
        assert not world.api.objects["pods"]

        world.faults.store_refuses = ()
        last = await watcher
        assert (last.id, last.outcome, len(world.jobs_created())) == (second, CANCELED, 2)

    simulate(scenario)


@pytest.mark.parametrize(
    "content", [b"", b'{"format_version": 1, "value": [7]', b"[]", b"\xff\x00", b'{"value": [7], "lines": ""}']
)
@pytest.mark.parametrize("name", ["progress.json", "00000001", "record", "places.json"])
def test_a_job_with_a_damaged_file_is_still_finished(name, content):
    async def scenario(world):
        job_id = await running(world, "echo one; sleep 60; echo two")
        watcher = world.watch(job_id)
        await asyncio.sleep(30)
        watcher.cancel()
        keys = {"progress.json": f"runs/{job_id}/progress.json", "record": f"jobs/{job_id}.json"}
        key = keys.get(name) or next(key for key in world.files if key.endswith(name))
        world.files[key] = content
        await world.pods(job_id, "Succeeded")

        said = " ".join(map(str, await world.collect_garbage()))
        assert status(world, job_id)["state"] == "COMPLETE"
        assert (await world.output(job_id))[-2:] == ["one", "two"]
        assert world.files[f"{key}.damaged"] == content if name == "record" else "damaged" in said
        await world.watch(await world.submit("echo next", key="next"))

    simulate(scenario)


@simulated
async def test_a_damaged_attempt_is_named_holds_up_no_other_and_can_be_cancelled(world):
    damaged, other = await running(world), await world.submit("echo done", key="other")
    await world.pods(other, "Succeeded")
    key = f"runs/{damaged}/run.json"
    whole = world.files[key]
    for content in (b"{", json.dumps(json.loads(whole) | {"job": {"volumes": 7}}).encode()):
        world.files[key] = content
        assert (damaged, True) in [(each.subject, each.failed) for each in await world.collect_garbage()]
    assert status(world, other)["state"] == "COMPLETE"

    world.files[key] = b"{"
    with pytest.raises(StopNotRecorded, match="is damaged"):
        await world.run(lambda ctx: request_stop(ctx, damaged, CANCELED))
    world.files[key] = whole
    assert (await world.watch(damaged)).outcome == CANCELED


@simulated
async def test_a_dead_cluster_costs_one_ping_and_its_jobs_can_be_closed(world):
    lost = [await running(world, key=str(number), gpu_count=0) for number in range(20)]
    for job_id in lost:
        await world.admin.store.update_attempt(job_id, lambda each: setattr(each, "cluster", ClusterRef("dead")))
    healthy = await world.submit("echo done")
    await world.pods(healthy, "Succeeded")
    world.dead_clusters, began = {ClusterRef("dead")}, world.now()

    actions = await world.collect_garbage()
    assert world.now() - began < 30
    assert {each.subject for each in actions if each.failed and "--force" in each.why} == set(lost)
    assert [status(world, job_id)["state"] for job_id in (lost[0], healthy)] == ["UNKNOWN", "COMPLETE"]

    attempt = await world.admin.store.attempt(lost[0])
    with pytest.raises(Unavailable, match="--force"):
        await world.run(lambda ctx: is_cluster_gone(ctx, attempt, force=False))
    for job_id in lost[1:]:
        await world.run(lambda ctx, job_id=job_id: close_by_force(ctx, job_id, "The test"))
    assert [status(world, lost[1])[key] for key in ("state", "reason")] == ["CANCELED", "ClusterGone"]

    world.dead_clusters = set()
    assert [each.action for each in await world.collect_garbage()] == ["watch", *["delete"] * 19]
    assert status(world, lost[0])["state"] == "RUNNING"
    await world.cancel(lost[0])


@pytest.mark.parametrize("namespace", [{"tao": {"metadata": {"name": "tao", "uid": "other"}}}, {}], ids=str)
def test_another_cluster_at_the_same_address_is_not_the_jobs(namespace):
    async def scenario(world):
        job_id = await running(world)
        attempt, real = await world.admin.store.attempt(job_id), dict(world.api.objects)
        world.api.objects |= {"namespaces": namespace, "jobs": {}, "pods": {}}
        with pytest.raises(WrongCluster, match="without its namespace tao"):
            await observe_once(world.admin, attempt)
        world.api.objects |= real
        assert (await world.cancel(job_id)).outcome.reason == "Canceled"

    simulate(scenario)
