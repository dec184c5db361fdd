"""Asks Airflow what has become of a task, since a signal or a cancelled trigger does not tell."""

import asyncio
from typing import Any

from tao_airflow.lifecycle.configuration import airflow_option
from tao_airflow.model.run import Outcome, TaskRef

CLEARED = "TaskCleared"
ENDED = ("failed", "success", "skipped", "upstream_failed", "removed")
_ABSENT = "deleted"


def task_ref(instance: Any, task_id: str | None = None) -> TaskRef:
    map_index = -1 if instance.map_index is None else instance.map_index
    base_url = airflow_option("api", "base_url")
    return TaskRef(base_url, instance.dag_id, instance.run_id, task_id or instance.task_id, map_index)


async def state_of(task: TaskRef) -> str | None:
    def ask() -> dict[str, Any]:
        from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

        index = task.map_index if task.map_index >= 0 else None
        return RuntimeTaskInstance.get_task_states(task.dag_id, index, [task.task_id], run_ids=[task.run_id])

    states = (await asyncio.to_thread(ask)).get(task.run_id, {})
    state: str | None = next(iter(states.values()), _ABSENT)
    return state


async def why_stopped(task: TaskRef, *, success_stops: bool = True) -> Outcome | None:
    return stop_for(task, await state_of(task), success_stops=success_stops)


def stop_for(task: TaskRef, state: str | None, *, success_stops: bool) -> Outcome | None:
    """None if the task goes on elsewhere: its worker is shutting down, or its trigger has moved.

    A cleared task whose next try has begun looks the same. That try stops the old job itself.
    """
    if state in (None, "restarting"):
        return Outcome("CANCELED", CLEARED, f"Task {task.task_id} was cleared.")
    if state in (*ENDED, _ABSENT) and (success_stops or state != "success"):
        return Outcome("CANCELED", "TaskStopped", f"Task {task.task_id} was stopped; its state is {state}.")
    return None
