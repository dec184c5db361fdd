"""Which job or sweep is a task's own: a retry of the task goes on with it, and a clear stops it.

Airflow 3.3 keeps that with the task instance. For 3.2 it is kept in our store, where 3.3 finds it after an upgrade.
From 3.4 on a clear discards what Airflow keeps, so our store has a copy.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from airflow.sdk import Context

from tao_airflow.compat.task_runner import (
    clear_discards_task_state,
    has_task_state_store,
    load_task_state,
    save_task_state,
)
from tao_airflow.operators.steps.execution import Execution
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.ids import is_sweep_id
from tao_airflow.state.outcome import canceled
from tao_airflow.state.reasons import Reason
from tao_airflow.state.sweep import Sweep
from tao_airflow.store.async_store import AsyncStore
from tao_airflow.store.store import Store
from tao_airflow.supervisor.supervising import stop_job_or_sweep
from tao_airflow.triggers.task_state import task_ref

Opened = TypeVar("Opened", Attempt, Sweep)


async def find_own(run: Execution) -> str | None:
    """The id of what an earlier try has opened. After a clear there is none, nor once it was deleted for its age."""
    async with run.finding_job:
        state = await load_state(run.ctx.store, run.context)
        if is_sweep_id(either_id := str(state.get("id", ""))) and await run.ctx.store.query(Store.has_sweep, either_id):
            run.job_id, stop = either_id, (await run.ctx.store.sweep(either_id)).stop
        elif either_id and await run.ctx.store.find_attempt(either_id):
            run.job_id, stop = either_id, (await run.ctx.store.latest_attempt(either_id)).outcome
        else:
            return None
    if _is_of_this_try(run, state) and not (stop and stop.reason == Reason.TASK_CLEARED):
        return run.job_id
    kind = "sweep" if is_sweep_id(either_id) else "job"
    run.log(f"The task was cleared. Making sure that its earlier {kind} {either_id} has ended.")
    await stop_job_or_sweep(run.ctx, either_id, canceled(Reason.TASK_CLEARED, f"Task {run.task.task_id} was cleared."))
    run.job_id = ""
    await _save(run, key=str(run.context["ti"].id))
    return None


async def open_own(run: Execution, open_with_key: Callable[[str], Awaitable[Opened]]) -> Opened:
    """The key fixes the id, so it is saved before anything is made under that id."""
    state = await load_state(run.ctx.store, run.context)
    key: str = state["key"] if _is_of_this_try(run, state) else str(run.context["ti"].id)
    await _save(run, key=key)
    async with run.finding_job:
        run.job_id = (opened := await open_with_key(key)).id
    await _save(run, key=key, id=opened.id)
    return opened


async def let_go_of_own(run: Execution) -> None:
    """For a task that is done with its job, and may open another."""
    await _save(run, key=f"after/{run.job_id}")
    run.job_id = ""


def _is_of_this_try(run: Execution, state: dict[str, Any]) -> bool:
    """Or of one that it retries. Only a clear raises max_tries."""
    return bool(state) and state["max_tries"] == run.context["ti"].max_tries


async def _save(run: Execution, **fields: str) -> None:
    await save_state(run.ctx.store, run.context, {"max_tries": run.context["ti"].max_tries, **fields})


async def load_state(store: AsyncStore, context: Context) -> dict[str, Any]:
    if has_task_state_store(context) and (state := await asyncio.to_thread(load_task_state, context)):
        return state
    if not (saved := await store.read_json(_file(context))):
        return {}
    state, writer = dict(saved["state"]), _writer(context)
    if saved["instance"] == writer["instance"]:
        return state
    if saved["run_start"] != writer["run_start"]:
        # The DAG run was cleared, or deleted and made again under its id, which our store outlives.
        return state | {"max_tries": None}
    await save_state(store, context, state)  # A retry takes it over.
    return state


async def save_state(store: AsyncStore, context: Context, state: dict[str, Any]) -> None:
    if not has_task_state_store(context):
        await store.replace_json(_file(context), {"state": state, **_writer(context)})
        return
    await asyncio.to_thread(save_task_state, context, state)
    if clear_discards_task_state():  # So whoever reads this copy was cleared.
        await store.replace_json(_file(context), {"state": state | {"max_tries": None}, **_writer(context)})


def _file(context: Context) -> str:
    return f"tasks/{task_ref(context['ti']).digest}"


def _writer(context: Context) -> dict[str, Any]:
    """Each try has an id of its own. The tries of one DAG run share its start."""
    start = context["dag_run"].start_date
    return {"instance": str(context["ti"].id), "run_start": start.timestamp() if start else None}
