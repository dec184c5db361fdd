"""What an operator needs to know of itself, and Airflow keeps private."""

from pathlib import Path
from typing import Any

from airflow.sdk import DAG, BaseOperator, Context


def is_being_unmapped(task: BaseOperator) -> bool:
    """Whether Airflow is making it from a mapped task, with arguments that come from XCom."""
    return bool(getattr(task, "_BaseOperator__from_mapped", False))


def with_defaults(partial: Any, given: dict[str, Any], **defaults: Any) -> Any:
    """Airflow 3.2 gives a mapped task BaseOperator's defaults, and not those of its own class."""
    parents = filter(None, (partial.kwargs.get("dag"), partial.kwargs.get("task_group")))
    chosen = {*given, *(given.get("default_args") or ()), *(name for each in parents for name in each.default_args)}
    partial.kwargs.update({name: value for name, value in defaults.items() if name not in chosen})
    return partial


def bundle_path(context: Context) -> Path | None:
    bundle = getattr(context["ti"], "bundle_instance", None)
    return Path(bundle.path) if bundle else None


def mapped_group_id(task: Any) -> str | None:
    """Of the closest mapped group. Airflow gives some tasks a proxy of it, so the groups themselves do not compare."""
    group = task.get_closest_mapped_task_group()
    return None if group is None else str(group.group_id)


def loop_gate_ids(dag: DAG) -> set[str]:
    """The tasks that decide whether a looped group goes on, from Airflow 3.4 on."""
    return {group.gate_task_id for group in dag.task_group_dict.values() if hasattr(group, "gate_task_id")}
