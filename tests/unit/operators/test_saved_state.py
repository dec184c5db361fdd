"""What a task remembers under Airflow 3.2, which has no task state store, and under 3.4, where a clear empties it."""

import asyncio
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from tao_airflow.operators.steps.own_job import load_state, save_state
from tao_airflow.store.async_store import AsyncStore
from tao_airflow.store.store import Store

STATE = {"max_tries": 2, "key": "first", "id": "job"}
CLEARED = STATE | {"max_tries": None}
# As first released. Its name is that of the task in `context`.
SAMPLE = (
    "tasks/5d519fac1cd58105cf3782ca7c07b707.json",
    '{"format_version":1,"value":{"state":{"max_tries":2,"key":"first","id":"job"},'
    '"instance":"first","run_start":1767225600.0}}',
)


def context(instance="first", day=1, map_index=-1, **more):
    ti = SimpleNamespace(id=instance, dag_id="dag", run_id="run", task_id="train", map_index=map_index)
    return {"ti": ti, "dag_run": SimpleNamespace(start_date=datetime(2026, 1, day, tzinfo=UTC)), **more}


@pytest.fixture
def store(tmp_path):
    store = AsyncStore(Store(str(tmp_path)), 0)
    yield store
    store.close()


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        pytest.param([context()], STATE, id="resumed"),
        pytest.param([context("second")], STATE, id="retried"),
        pytest.param([context(day=2)], STATE, id="resumed in a run that was queued again"),
        pytest.param([context("second"), context("second", day=2)], STATE, id="retried, and then the same"),
        pytest.param([context("second", day=2)], CLEARED, id="in a new run with the old id"),
        pytest.param([context("other", map_index=0)], {}, id="another task"),
        pytest.param([context("second", task_state_store={})], STATE, id="after an upgrade to 3.3"),
    ],
)
def test_a_task_finds_its_own_job_and_a_new_run_only_stops_the_old_one(store, later, expected, monkeypatch):
    monkeypatch.setattr("tao_airflow.operators.steps.own_job.save_task_state", lambda *_: None)
    asyncio.run(save_state(store, context(), STATE))
    assert [asyncio.run(load_state(store, each)) for each in later][-1] == expected


def test_the_first_format_opens(store, tmp_path):
    (tmp_path / "tasks").mkdir()
    (tmp_path / SAMPLE[0]).write_text(SAMPLE[1])
    assert asyncio.run(load_state(store, context())) == STATE


def in_iteration(index, instance):
    made = context(instance, task_state_store={})
    made["ti"].region_id, made["ti"]._ti_context_from_server = "r", SimpleNamespace(loop=SimpleNamespace(index=index))
    return made


@pytest.mark.parametrize(
    ("earlier", "later", "expected"),
    [
        pytest.param(context(task_state_store={}), context("second", task_state_store={}), CLEARED, id="cleared"),
        pytest.param(in_iteration(0, "first"), in_iteration(0, "second"), CLEARED, id="cleared in a loop"),
        pytest.param(in_iteration(0, "first"), in_iteration(1, "second"), {}, id="the next iteration"),
    ],
)
def test_a_task_knows_its_old_job_when_a_clear_has_discarded_its_state(store, earlier, later, expected, monkeypatch):
    monkeypatch.setattr("tao_airflow.operators.steps.own_job.save_task_state", lambda *_: None)
    monkeypatch.setattr("tao_airflow.operators.steps.own_job.clear_discards_task_state", lambda: True)
    asyncio.run(save_state(store, earlier, STATE))
    assert asyncio.run(load_state(store, later)) == expected
