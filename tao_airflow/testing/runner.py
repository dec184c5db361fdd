"""Runs a DAG's tasks one after the other, in this process."""

import json
import os
import tempfile
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from graphlib import TopologicalSorter
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowSkipException, DownstreamTasksSkipped, TaskDeferred

from tao_airflow.compat import task_execution
from tao_airflow.compat.operators import mapped_group_id
from tao_airflow.errors import InvalidInput
from tao_airflow.job.kubeflow import without_cluster
from tao_airflow.job.model import TaoJob
from tao_airflow.operators.base import JobSpecOperator, TaoTask
from tao_airflow.operators.steps import steps
from tao_airflow.testing.outcomes import ChosenEnding, Completes, Ending, Fails
from tao_airflow.testing.steps import StepsWithoutCluster
from tao_airflow.testing.trigger_rules import state_without_running

_RETURN_VALUE = "return_value"
_WORST_FIRST = ("failed", "upstream_failed", "success", "skipped")


@dataclass
class DagRunResult:
    """A mapped task has the worst of its instances' states, and a list of XComs."""

    state: str = "success"
    states: dict[str, str] = field(default_factory=dict)
    errors: dict[str, BaseException] = field(default_factory=dict)  # Why each failed task failed.
    jobs: dict[str, list[TaoJob]] = field(default_factory=dict)  # As submitted, by the task that watched them.
    _xcoms: dict[str, dict[int, dict[str, Any]]] = field(default_factory=dict, repr=False)

    def xcom(self, task_id: str, key: str = _RETURN_VALUE) -> Any:
        instances = self._xcoms.get(task_id, {})
        if -1 in instances or not instances:
            return instances.get(-1, {}).get(key)
        return [values[key] for _, values in sorted(instances.items()) if key in values]


def run_dag(
    dag: DAG,
    outcomes: Mapping[str, ChosenEnding] | None = None,
    *,
    conf: Mapping[str, Any] | None = None,
    variables: Mapping[str, str] | None = None,
    logical_date: datetime | None = None,
) -> DagRunResult:
    """Tasks that run no job really run, once, unless `outcomes` names them.

    :param outcomes: By task id or group id. A function is given the job. A job that is not named completes.
    :param conf: The run's conf, which also sets its params.
    :param variables: Airflow Variables.
    """
    if unknown := sorted((outcomes or {}).keys() - dag.task_dict.keys() - dag.task_group_dict.keys()):
        raise InvalidInput(
            f"DAG {dag.dag_id} has no task or group {', '.join(unknown)}. It has {', '.join(dag.task_dict)}."
        )
    run = _Run(dag, outcomes or {}, dict(conf or {}), variables or {}, logical_date or datetime.now(UTC))
    environment = {f"AIRFLOW_VAR_{name.upper()}": value for name, value in (variables or {}).items()}
    with (
        tempfile.TemporaryDirectory() as store,
        patch.dict(os.environ, environment | {"AIRFLOW__TAO__STORE": store, "AIRFLOW__TAO__NOTIFY": ""}),
        patch.object(JobSpecOperator, "_find_runtime", staticmethod(without_cluster)),
        task_execution.resolving_xcoms(run.resolve),
    ):
        return run.run()


class _Instance:
    def __init__(self, run: "_Run", task: Any, map_index: int) -> None:
        self.dag_id, self.run_id, self.task_id, self.map_index = run.dag.dag_id, "test", task.task_id, map_index
        self.task, self.id, self.try_number, self.max_tries = task, uuid.uuid4(), 1, task.retries or 0
        self.bundle_instance, self._result = None, run.result

    def xcom_push(self, key: str, value: Any) -> None:
        self._result._xcoms.setdefault(self.task_id, {}).setdefault(self.map_index, {})[key] = value

    def xcom_pull(
        self, task_ids: str | Iterable[str] | None = None, key: str = _RETURN_VALUE, default: Any = None, **where: Any
    ) -> Any:
        if not isinstance(task_ids, str | None):
            return [self.xcom_pull(task_id, key, default, **where) for task_id in task_ids]
        task_id, index = task_ids or self.task_id, where.get("map_indexes")
        own = self._result._xcoms.get(task_id, {}).get(index, {}).get(key) if isinstance(index, int) else None
        value = own if isinstance(index, int) else self._result.xcom(task_id, key)
        return default if value is None else value


class _Run:
    def __init__(
        self,
        dag: DAG,
        outcomes: Mapping[str, ChosenEnding],
        conf: dict[str, Any],
        variables: Mapping[str, str],
        date: datetime,
    ) -> None:
        self.dag, self.result = dag, DagRunResult()
        self._outcomes, self._conf, self._variables, self._date = outcomes, conf, variables, date
        self._states: dict[str, dict[int, str]] = {}
        self._skipped: set[tuple[str, int]] = set()

    def run(self) -> DagRunResult:
        tasks: Mapping[str, Any] = self.dag.task_dict
        for task_id in TopologicalSorter({name: task.upstream_task_ids for name, task in tasks.items()}).static_order():
            self._states[task_id] = states = self._run_task(tasks[task_id])
            self.result.states[task_id] = min(states.values(), key=_WORST_FIRST.index)
        work = {name: task for name, task in tasks.items() if not task.is_teardown or task.on_failure_fail_dagrun}
        leaves = [name for name, task in work.items() if not work.keys() & task.downstream_task_ids]
        if any("failed" in self.result.states[name] for name in leaves):
            self.result.state = "failed"
        return self.result

    def resolve(self, pusher: Any, key: str, instance: _Instance) -> Any:
        if _in_same_mapped_group(pusher, self.dag.task_dict[instance.task_id]):
            return instance.xcom_pull(pusher.task_id, key, map_indexes=instance.map_index)
        value = self.result.xcom(pusher.task_id, key)
        if pusher.is_mapped or pusher.get_closest_mapped_task_group():
            return value or []
        if value is None and key != _RETURN_VALUE and not pusher.multiple_outputs:
            raise LookupError(f'The XCom "{key}" of task {pusher.task_id} is not found.')
        return value

    def _run_task(self, task: Any) -> dict[int, str]:
        try:
            length = task_execution.map_length(task, self._context(task, -1))
        except Exception as error:  # What it is mapped over is missing, as after a failure.
            if state := self._state_without_running(task, -1):
                return {-1: state}
            self.result.errors[task.task_id] = error
            return {-1: "failed"}
        indexes = [-1] if length is None else range(length)
        states = {at: self._state_without_running(task, at) or self._run_instance(task, at) for at in indexes}
        return states or {-1: self._state_without_running(task, -1) or "skipped"}

    def _state_without_running(self, task: Any, index: int) -> str | None:
        def states_of(tasks: Iterable[Any]) -> list[str]:
            return [
                state
                for other in tasks
                for at, state in self._states[other.task_id].items()
                if at in (index, -1) or not _in_same_mapped_group(task, other)
            ]

        if {(task.task_id, index), (task.task_id, -1)} & self._skipped:
            return "skipped"
        setups = states_of(each for each in task.upstream_list if each.is_setup)
        return state_without_running(
            getattr(task.trigger_rule, "value", task.trigger_rule), states_of(task.upstream_list), setups
        )

    def _run_instance(self, task: Any, index: int) -> str:
        try:
            context = self._context(task, index)
            with patch.object(steps, "Steps", partial(StepsWithoutCluster, ending_of=partial(self._ending_of, task))):
                running, value = task_execution.execute(task, context, instead=self._stand_in(task))
            outputs = {_RETURN_VALUE: value} | (dict(value) if running.multiple_outputs and value is not None else {})
            for key, each in outputs.items() if running.do_xcom_push and value is not None else ():
                context["ti"].xcom_push(key, each)
        except DownstreamTasksSkipped as branch:
            self._skipped |= {(each, -1) if isinstance(each, str) else (each[0], each[1]) for each in branch.tasks}
        except AirflowSkipException:
            return "skipped"
        except TaskDeferred:
            raise InvalidInput(
                f"Task {task.task_id} defers, and a test has no triggerer. Name it in `outcomes`."
            ) from None
        except Exception as error:
            self.result.errors[task.task_id] = error
            return "failed"
        return "success"

    def _ending_of(self, task: Any, job: TaoJob) -> Ending:
        self.result.jobs.setdefault(task.task_id, []).append(job)
        names, group = [task.task_id], task.task_group
        while group:
            names, group = [*names, group.group_id], group.parent_group
        chosen = next((self._outcomes[name] for name in names if name in self._outcomes), Completes())
        return chosen(job) if callable(chosen) else chosen

    def _stand_in(self, task: Any) -> Callable[[], Any] | None:
        chosen = self._outcomes.get(task.task_id)
        if (
            issubclass(task.operator_class if task.is_mapped else type(task), TaoTask)
            or chosen is None
            or callable(chosen)
        ):
            return None

        def end() -> Any:
            if isinstance(chosen, Fails):
                raise RuntimeError(chosen.message)
            return chosen.returns

        return end

    def _context(self, task: Any, index: int) -> Any:
        instance, date = _Instance(self, task, index), self._date
        dates = dict.fromkeys(("logical_date", "data_interval_start", "data_interval_end"), date)
        dag_run = SimpleNamespace(dag_id=self.dag.dag_id, run_id="test", conf=self._conf, start_date=date, **dates)
        dag_run.triggering_user_name = None
        times = {"ds": f"{date:%Y-%m-%d}", "ds_nodash": f"{date:%Y%m%d}", "ts": date.isoformat()}
        variables = SimpleNamespace(value=dict(self._variables), json=_parsed(self._variables))
        own = {"ti": instance, "task_instance": instance, "dag_run": dag_run, "run_id": "test", "var": variables}
        own |= {"ts_nodash": f"{date:%Y%m%dT%H%M%S}", "triggering_asset_events": {}}
        return task_execution.standard_context(self.dag, task, self._conf) | dates | times | own


def _parsed(variables: Mapping[str, str]) -> dict[str, Any]:
    parsed = {}
    for name, text in variables.items():
        with suppress(ValueError):
            parsed[name] = json.loads(text)
    return parsed


def _in_same_mapped_group(one: Any, other: Any) -> bool:
    return (group := mapped_group_id(one)) is not None and group == mapped_group_id(other)
