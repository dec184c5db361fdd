"""Train, evaluate, export and gen_trt_engine, a task each."""

from collections.abc import Mapping, Sequence
from typing import Any

from airflow.sdk import TaskGroup, XComArg, chain

from tao_airflow.model.errors import InvalidInput
from tao_airflow.operators.pipeline import StageOperator
from tao_airflow.rules.stages import ENGINE_STAGE, STAGES, check_stages


class TaoPipelineTaskGroup(TaskGroup):
    """Takes one TAO training job through the tasks train, evaluate, export and gen_trt_engine.

    `job_id`, `checkpoint`, `metrics`, `onnx_file` and `engine` are its XComs; the last two are None without their
    stage. Other arguments of the tasks, such as `deferrable` or `pool`, go in `default_args`.

    :param job: The training job: a TaoJob, a dict, a job file's path or an XCom. Templated.
    :param overrides: Job fields laid over `job`, for every stage. Templated.
    :param stages: The stages to run.
    :param stage_overrides: Job fields for single stages after training, by stage. Templated.
    :param threshold: Such as `test_mAP >= 0.4`. Export is skipped for a model that misses it. Templated.
    :param network: The row that describes a network other than dino and classification_pyt.
    :param outlets: Assets that get an event when the last stage is complete.
    """

    def __init__(
        self,
        group_id: str,
        *,
        job: Any,
        overrides: Any = None,
        stages: Sequence[str] = STAGES,
        stage_overrides: Any = None,
        threshold: Any = None,
        network: Mapping[str, Any] | None = None,
        kubernetes_conn_id: str | None = None,
        outlets: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(group_id=group_id, **kwargs)
        shared: dict[str, Any] = {"job": job, "overrides": overrides, "stage_overrides": stage_overrides}
        shared |= {"threshold": threshold, "network": network, "dag": self.dag, "task_group": self}
        shared |= {"kubernetes_conn_id": kubernetes_conn_id} if kubernetes_conn_id else {}
        tasks: dict[str, StageOperator] = {}
        try:
            chosen = check_stages(stages)
            for stage in chosen:
                tasks[stage] = StageOperator(
                    task_id=stage,
                    stages=chosen,
                    earlier={name: task.task_id for name, task in tasks.items()},
                    outlets=outlets if stage == chosen[-1] else None,
                    do_xcom_push=True,
                    **shared,
                )
            tasks["train"].check_draft()
        except InvalidInput as error:
            raise InvalidInput(f"Pipeline {self.group_id}: {error}") from None
        chain(*tasks.values())

        self.job_id: XComArg = tasks["train"].output
        self.checkpoint = XComArg(tasks["train"], "checkpoint")
        self.metrics = XComArg(tasks.get("evaluate", tasks["train"]), "metrics")
        self.onnx_file = XComArg(tasks["export"], "onnx_file") if "export" in tasks else None
        self.engine = XComArg(tasks[ENGINE_STAGE], "engine") if ENGINE_STAGE in tasks else None
