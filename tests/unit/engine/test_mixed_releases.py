"""Workers and triggerers are upgraded one at a time, so each meets what an older and a newer release wrote."""

import asyncio
import json
from pathlib import Path

import pytest
from airflow.sdk.module_loading import import_string

from tao_airflow.errors import RetryableError
from tao_airflow.triggers.trigger import TaoTrigger
from tao_airflow.triggers.waits import wait
from tests.support.fake.world import simulate, simulated

SAMPLES = Path(__file__).parents[2] / "samples/triggers-1"
NEW = {"added_later": {"by": "a newer release"}}


def released_trigger(kind, **changes):
    row = json.loads((SAMPLES / f"{kind}.json").read_text())
    return import_string(row["classpath"])(**row["kwargs"] | changes)


def read(world, key):
    return json.loads(world.files[key])


def edit(world, key, change):
    change(stored := read(world, key))
    world.files[key] = json.dumps(stored).encode()


@pytest.mark.parametrize("kind", ["capacity", "preparation", "end"])
def test_a_released_trigger_is_rebuilt_whole_also_with_a_new_argument(kind):
    row = json.loads((SAMPLES / f"{kind}.json").read_text())
    assert released_trigger(kind, **NEW).serialize() == (
        row["classpath"],
        {"each_attempt": False} | row["kwargs"] | NEW,
    )


@simulated
async def test_a_released_trigger_waits_for_capacity(world):
    holder = await world.submit("sleep 9000", gpu_count=8)
    await world.pods(holder, "Running")
    demand = released_trigger("capacity").wait_for.demand | NEW
    waiting = asyncio.create_task(wait(world.admin, released_trigger("capacity", demand=demand).wait_for, world.log))
    await world.until_logged("Capacity: later")
    assert not waiting.done()
    await world.cancel(holder)
    await waiting


@simulated
async def test_a_released_trigger_waits_for_the_end(world):
    job_id = await world.submit("sleep 60; echo done")
    await wait(world.admin, released_trigger("end", job_id=job_id).wait_for, world.log)
    await world.assert_ended(job_id, "COMPLETE", "Completed", ["done"])


@simulated
async def test_a_new_kind_of_wait_and_a_new_format_may_pass(world):
    with pytest.raises(RetryableError, match="Upgrade tao-airflow"):
        await wait(world.admin, TaoTrigger(what="new kind").wait_for, world.log)
    job_id = await world.submit("echo done")
    edit(world, f"runs/{job_id}/run.json", lambda stored: stored.update(format_version=2))
    with pytest.raises(RetryableError, match="Upgrade tao-airflow"):
        await world.watch(job_id)
    edit(world, f"runs/{job_id}/run.json", lambda stored: stored.update(format_version=1))
    await world.watch(job_id)
    await world.assert_ended(job_id, "COMPLETE", "Completed", ["done"])


@pytest.mark.parametrize(("ending", "state"), [("watch", "COMPLETE"), ("cancel", "CANCELED")])
def test_unknown_fields_stop_nothing_and_are_kept(ending, state):
    def places(attempt, record):
        pods = attempt["pods"].values()
        return [attempt, attempt["job"], attempt["job"]["volumes"][0], *pods, record, record["transitions"][0]]

    async def scenario(world):
        job_id = await world.submit("sleep 600")
        await world.pods(job_id, "Running")
        await world.collect_garbage()
        keys = f"runs/{job_id}/run.json", f"jobs/{job_id}.json"
        files = [read(world, key) for key in keys]
        assert len(places(*files)) == 6
        for place in places(*files):
            place |= NEW
        files[0]["wait"] = {"kind": "busy", "reason": "ANewReason", "message": "It is new.", **NEW}
        world.files |= {key: json.dumps(stored).encode() for key, stored in zip(keys, files, strict=True)}

        assert (await getattr(world, ending)(job_id)).outcome.state == state
        assert all(NEW.items() <= place.items() for place in places(*(read(world, key) for key in keys)))

    simulate(scenario)
