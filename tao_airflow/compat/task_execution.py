"""What it takes to run a task outside Airflow, for `tao_airflow.testing`."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from airflow.sdk import DAG, Context
from airflow.sdk.bases.operator import ExecutorSafeguard
from airflow.sdk.definitions.mappedoperator import MappedOperator
from airflow.sdk.definitions.param import process_params
from airflow.sdk.definitions.xcom_arg import PlainXComArg
from airflow.sdk.execution_time import macros
from airflow.sdk.execution_time.context import OutletEventAccessors, set_current_context


@contextmanager
def resolving_xcoms(resolve: Callable[[Any, str, Any], Any]) -> Iterator[None]:
    """`resolve` gets the task that pushed the XCom, its key, and the task instance that asks."""
    with patch.object(PlainXComArg, "resolve", lambda self, context: resolve(self.operator, self.key, context["ti"])):
        yield


def standard_context(dag: DAG, task: Any, conf: dict[str, Any]) -> dict[str, Any]:
    params = process_params(dag, task, conf, suppress_exception=False)
    return {"dag": dag, "task": task, "params": params, "macros": macros, "outlet_events": OutletEventAccessors()}


def map_length(task: Any, context: Mapping[str, Any]) -> int | None:
    """How many instances it has. None if it is not mapped, by itself or by a group."""
    inputs = [group._expand_input for group in task.iter_mapped_task_groups()]
    inputs += [task._get_specified_expand_input()] if isinstance(task, MappedOperator) else []
    if not inputs:
        return None

    def length(value: Any) -> int:
        return len(value.resolve(context) if hasattr(value, "resolve") else value)

    values = [each.value for each in inputs]
    return math.prod(
        length(one) for value in values for one in (value.values() if isinstance(value, dict) else [value])
    )


def execute(task: Any, context: Context, *, instead: Callable[[], Any] | None) -> tuple[Any, Any]:
    """Renders and runs a copy of it. Returns that, and its result."""
    instance: Any = context["ti"]
    context["task"] = instance.task = task.prepare_for_execution()
    with set_current_context(context), patch.object(ExecutorSafeguard, "test_mode", new=True):
        instance.task.render_template_fields(context)  # A mapped task puts the task that it makes in its own place.
        running = instance.task
        return running, instead() if instead else running.execute(context)
