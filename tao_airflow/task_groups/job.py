"""All steps, a task each."""

from datetime import timedelta
from typing import Any

from airflow.sdk import TaskGroup, XComArg, chain

from tao_airflow.job.documents.nested import holds_unresolved
from tao_airflow.operators.base import Callbacks, TaoTask
from tao_airflow.operators.setup import (
    TaoCreateSecretOperator,
    TaoNcclProbeOperator,
    TaoOpenRecordOperator,
    TaoPreflightOperator,
    TaoSubmitJobOperator,
)
from tao_airflow.operators.teardown import TaoArchiveLogsOperator, TaoCleanupOperator
from tao_airflow.sensors.capacity import TaoCapacitySensor
from tao_airflow.sensors.job import TaoJobSensor


class TaoJobTaskGroup(TaskGroup):
    """Runs a job as the tasks preflight, record, capacity, secret, nccl_probe, submit, status, archive and cleanup.

    Clearing `status` trains again. `job_id`, `results_dir`, `metrics` and `checkpoint` are its XComs.

    :param job: A TaoJob, a dict, a job file's path or an XCom. Templated.
    :param overrides: Job fields laid over `job`. Templated.
    :param execution_timeout: Of `status`. The job is stopped when it expires.
    :param outlets: Assets that get an event when the job is complete.
    :param on_attempt_lost_callback: Called with the context and its `attempt` when one fails and another follows.
    """

    def __init__(
        self,
        group_id: str,
        *,
        job: Any,
        overrides: Any = None,
        kubernetes_conn_id: Any = None,
        deferrable: bool | None = None,
        execution_timeout: timedelta | None = None,
        outlets: Any = None,
        on_attempt_lost_callback: Callbacks = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(group_id=group_id, **kwargs)
        # What is not given here is left to default_args.
        placed: dict[str, Any] = {"dag": self.dag, "task_group": self}
        of_job = placed | {"job": job} | _given(overrides=overrides, kubernetes_conn_id=kubernetes_conn_id)
        waiting = _given(deferrable=deferrable)

        preflight = TaoPreflightOperator(task_id="preflight", **of_job)
        record = TaoOpenRecordOperator(task_id="record", **of_job)
        of_id: dict[str, Any] = placed | {"job_id": record.output}
        capacity = TaoCapacitySensor(task_id="capacity", **of_id, **waiting)
        setups: list[TaoTask] = [record, capacity, TaoCreateSecretOperator(task_id="secret", **of_id)]
        if _may_need_probe(record._draft, overrides):
            setups.append(TaoNcclProbeOperator(task_id="nccl_probe", **of_id, **waiting))
        setups.append(TaoSubmitJobOperator(task_id="submit", **of_id, **waiting))
        watching = waiting | _given(execution_timeout=execution_timeout, outlets=outlets)
        watching |= _given(on_attempt_lost_callback=on_attempt_lost_callback)
        status = TaoJobSensor(task_id="status", cancel_on_kill=True, **of_id, **watching)
        archive = TaoArchiveLogsOperator(task_id="archive", **of_id)
        cleanup = TaoCleanupOperator(task_id="cleanup", **of_id)

        chain(preflight, *setups, status, archive, cleanup)
        archive.as_teardown(setups=record)
        cleanup.as_teardown(setups=setups)
        record._owner_task_id = status.task_id

        self.job_id: XComArg = status.output
        self.results_dir = XComArg(status, "results_dir")
        self.metrics = XComArg(status, "metrics")
        self.checkpoint = XComArg(status, "checkpoint")


def _given(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def _may_need_probe(draft: dict[str, Any] | None, overrides: Any) -> bool:
    """Where site defaults make it needed after all, the submit runs the probe itself."""
    if isinstance(overrides, dict) and overrides.get("nccl_probe") is False:
        return False
    if draft is None or (holds_unresolved(overrides) and not isinstance(overrides, dict)):
        return True
    return bool(draft.get("nccl_probe", draft.get("num_nodes", 1) != 1 and draft.get("gpu_count") != 0))
