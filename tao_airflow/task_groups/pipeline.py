"""A TAO network's actions from training to its engine, a task each."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from airflow.sdk import TaskGroup, XComArg, chain

from tao_airflow.errors import InvalidInput, about
from tao_airflow.loading.jobs import load_draft
from tao_airflow.loading.pipelines import usual_stages
from tao_airflow.operators.pipeline import StageOperator
from tao_airflow.training.tao.pipeline.order import ENGINE_STAGE, TRAINING_STAGES, check_stages


class TaoPipelineTaskGroup(TaskGroup):
    """Takes one TAO training job through the tasks train, evaluate, export and gen_trt_engine.

    `job_id`, `checkpoint`, `metrics`, `onnx_file` and `engine` are its XComs; the last two are None without their
    stage. Other arguments of the tasks, such as `deferrable` or `pool`, go in `default_args`.

    :param job: The training job: a TaoJob, a dict, a job file's path or an XCom. Templated.
    :param overrides: Job fields laid over `job`, for every stage. Templated.
    :param stages: The stages to run, also among distill, prune, retrain, quantize and inference. By default, those of
        the four that the network has.
    :param from_checkpoint: An existing model to start from instead of training. Templated.
    :param stage_overrides: Job fields for single stages after training, by stage. Templated.
    :param threshold: Such as `test_mAP >= 0.4`. Export is skipped for a model that misses it. Templated.
    :param network: The row that describes a network that is not one of TAO's.
    :param outlets: Assets that get an event when the last stage is complete.
    """

    def __init__(
        self,
        group_id: str,
        *,
        job: Any,
        overrides: Any = None,
        stages: Sequence[str] | None = None,
        from_checkpoint: Any = None,
        stage_overrides: Any = None,
        threshold: Any = None,
        network: Mapping[str, Any] | None = None,
        kubernetes_conn_id: Any = None,
        outlets: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(group_id=group_id, **kwargs)
        shared: dict[str, Any] = {"job": job, "overrides": overrides, "stage_overrides": stage_overrides}
        shared |= {"threshold": threshold, "network": network, "dag": self.dag, "task_group": self}
        shared |= {"kubernetes_conn_id": kubernetes_conn_id} if kubernetes_conn_id else {}
        shared["from_checkpoint"] = (
            os.fspath(from_checkpoint) if isinstance(from_checkpoint, PurePath) else from_checkpoint
        )
        tasks: dict[str, StageOperator] = {}
        with about(f"Pipeline {self.group_id}"):
            has_checkpoint = from_checkpoint is not None
            if stages is None:
                stages = usual_stages(self._draft(job, overrides), network, has_checkpoint=has_checkpoint)
            chosen = check_stages(stages, has_checkpoint=has_checkpoint)
            for stage in chosen:
                tasks[stage] = StageOperator(
                    task_id=stage,
                    stages=chosen,
                    earlier={name: task.task_id for name, task in tasks.items()},
                    outlets=outlets if stage == chosen[-1] else None,
                    do_xcom_push=True,
                    **shared,
                )
            tasks[chosen[0]].check_draft()
        chain(*tasks.values())

        first = tasks[chosen[0]]
        model = next((tasks[stage] for stage in reversed(chosen) if stage in (*TRAINING_STAGES, "quantize")), first)
        self.job_id: XComArg = first.output
        self.checkpoint = XComArg(model, "checkpoint")
        self.metrics = XComArg(tasks.get("evaluate", model), "metrics")
        self.evaluation: XComArg = tasks.get("evaluate", model).output
        self.job_ids: dict[str, XComArg] = {stage: task.output for stage, task in tasks.items()}
        self.onnx_file = XComArg(tasks["export"], "onnx_file") if "export" in tasks else None
        self.engine = XComArg(tasks[ENGINE_STAGE], "engine") if ENGINE_STAGE in tasks else None

    def _draft(self, job: Any, overrides: Any) -> dict[str, Any] | None:
        with suppress(InvalidInput):  # The first task says what is wrong.
            folder = Path(self.dag.fileloc).parent if self.dag else Path.cwd()
            return load_draft(job, base=folder, overrides=overrides or {}, runs=False)
        return None
