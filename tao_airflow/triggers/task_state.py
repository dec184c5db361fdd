"""Asks Airflow what has become of a task, since a signal or a cancelled trigger does not tell."""

import asyncio
from typing import Any

from tao_airflow.compat.task_runner import place_in_loop, task_instance_states
from tao_airflow.configuration import airflow_option
from tao_airflow.state.outcome import Outcome, canceled
from tao_airflow.state.reasons import Reason
from tao_airflow.state.task_ref import TaskRef

ENDED = ("failed", "success", "skipped", "upstream_failed", "removed")
_ABSENT = "deleted"


def task_ref(instance: Any, task_id: str | None = None) -> TaskRef:
    map_index = -1 if instance.map_index is None else instance.map_index
    base_url = airflow_option("api", "base_url")
    return TaskRef(
        base_url, instance.dag_id, instance.run_id, task_id or instance.task_id, map_index, *place_in_loop(instance)
    )


async def state_of(task: TaskRef) -> str | None:
    return next(iter(await asyncio.to_thread(task_instance_states, task)), _ABSENT)


async def why_stopped(task: TaskRef, *, success_stops: bool) -> Outcome | None:
    return stop_for(task, await state_of(task), success_stops=success_stops)


def stop_for(task: TaskRef, state: str | None, *, success_stops: bool) -> Outcome | None:
    """None if the task goes on elsewhere: its worker is shutting down, or its trigger has moved.

    A cleared task whose next try has begun looks the same. That try stops the old job itself.
    """
    if state in (None, "restarting"):
        return canceled(Reason.TASK_CLEARED, f"Task {task.task_id} was cleared.")
    if state in (*ENDED, _ABSENT) and (success_stops or state != "success"):
        return canceled(Reason.TASK_STOPPED, f"Task {task.task_id} was stopped; its state is {state}.")
    return None
