"""What a task saves for its later tries: which job is its own. It survives both a retry and a clear.

Airflow 3.3 keeps it with the task instance. For 3.2 it is kept in our store, where 3.3 finds it after an upgrade.
"""

import asyncio
import hashlib
from typing import Any

import msgspec
from airflow.sdk import Context

from tao_airflow.compat.task_runner import has_task_state_store, load_task_state, save_task_state
from tao_airflow.store.async_store import AsyncStore
from tao_airflow.triggers.task_state import task_ref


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
    if has_task_state_store(context):
        await asyncio.to_thread(save_task_state, context, state)
    else:
        await store.replace_json(_file(context), {"state": state, **_writer(context)})


def _file(context: Context) -> str:
    task = task_ref(context["ti"])
    names = [task.dag_id, task.run_id, task.task_id, task.map_index]
    return f"tasks/{hashlib.sha256(msgspec.json.encode(names)).hexdigest()[:32]}"


def _writer(context: Context) -> dict[str, Any]:
    """Each try has an id of its own. The tries of one DAG run share its start."""
    start = context["dag_run"].start_date
    return {"instance": str(context["ti"].id), "run_start": start.timestamp() if start else None}
