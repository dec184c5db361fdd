"""The process that runs a task or a trigger. It blocks."""

from collections.abc import Callable
from typing import Any

import airflow.sdk
from airflow.listeners import hookimpl
from airflow.sdk import Context
from airflow.sdk._shared.secrets_masker import redact
from airflow.sdk.execution_time import comms, task_runner
from airflow.sdk.execution_time import context as task_context
from airflow.sdk.listener import get_listener_manager
from packaging.version import Version

from tao_airflow.state.task_ref import TaskRef

_TASK_STATE_KEY = "tao_job"


def task_instance_states(task: TaskRef) -> list[str | None]:
    """Empty if its DAG run was deleted."""
    index = task.map_index if task.map_index >= 0 else None
    runs = task_runner.RuntimeTaskInstance.get_task_states(task.dag_id, index, [task.task_id], run_ids=[task.run_id])
    states = list(runs.get(task.run_id, {}).values())
    if not states or task.iteration < 0:
        return states
    # In a loop, those are the last iteration's. Of the others Airflow tells only which have ended.
    ended = task_runner.RuntimeTaskInstance.get_task_breadcrumbs(task.dag_id, task.run_id)
    place = task.task_id, task.region, task.iteration if index is None else index
    if own := [
        row["state"] for row in ended if (row["task_id"], row.get("region_id"), row.get("region_index")) == place
    ]:
        return own
    return states if states == ["deferred"] or not is_dag_run_live(task) else ["running"]


def place_in_loop(instance: Any) -> tuple[int, str]:
    """Its iteration and region, from Airflow 3.4 on. A triggerer is not told the iteration."""
    loop = getattr(getattr(instance, "_ti_context_from_server", None), "loop", None)
    return (loop.index, str(instance.region_id)) if loop else (-1, "")


def is_dag_run_live(task: TaskRef) -> bool:
    count = task_runner.RuntimeTaskInstance.get_dr_count
    return count(task.dag_id, run_ids=[task.run_id], states=["queued", "running"]) > 0


def has_task_state_store(context: Context) -> bool:
    """From Airflow 3.3 on."""
    return "task_state_store" in context


def clear_discards_task_state() -> bool:
    """From Airflow 3.4 on."""
    return Version(airflow.sdk.__version__).release >= (1, 4)


def load_task_state(context: Context) -> dict[str, Any]:
    saved = context["task_state_store"].get(_TASK_STATE_KEY)
    return saved if isinstance(saved, dict) else {}


def save_task_state(context: Context, state: dict[str, Any]) -> None:
    context["task_state_store"].set(_TASK_STATE_KEY, state, retention=task_context.NEVER_EXPIRE)


def masked(text: str) -> str:
    """Without the secrets that Airflow would hide in this task's log."""
    return str(redact(text))


def after_deferral(callback: Callable[[], None]) -> None:
    """Calls it once the task's deferral is saved, before the process exits."""

    class Listener:
        @hookimpl
        def before_stopping(self, component: object) -> None:
            callback()

    # `airflow dags test` has no supervisor, and starts the trigger only when the task has returned.
    if isinstance(getattr(task_runner, "SUPERVISOR_COMMS", None), comms.CommsDecoder):
        get_listener_manager().add_listener(Listener())
