"""A model's way from its data to its export, a task for each stage."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from airflow.sdk import BaseOperator, TaskGroup, XComArg, chain

from tao_airflow.errors import InvalidInput, about
from tao_airflow.job.documents.nested import to_plain
from tao_airflow.loading.jobs import load_draft
from tao_airflow.loading.pipelines import usual_stages
from tao_airflow.operators.pipeline import StageOperator, ThresholdOperator, XComs
from tao_airflow.training.pipeline.stages import Stage, evaluating, gate_of, judged_in, read_stages

_OF_THE_GROUP = ("job_id", "metrics", "evaluation")
_IN_EVENTS = ("job_id", "results_dir", "gpu_hours", "metrics", "train_job_id")


class TaoPipelineTaskGroup(TaskGroup):
    """Runs stages in turn, a job each: commands of your own, and TAO's actions.

    Its XComs are `job_id`, `metrics`, `evaluation`, the dicts `job_ids` and `files`, and `checkpoint`, `onnx_file` and
    `engine`, which are None where no stage hands them on.
    Other arguments of the tasks, such as `deferrable` or `pool`, go in `default_args`.

    :param job: What all stages are made from: a TaoJob, a dict, a job file's path or an XCom. Templated.
    :param overrides: Job fields laid over `job`, for every stage. Templated.
    :param stages: A dict from each stage's name to its job keys, `outputs` and `threshold`; or a list of TAO's stages.
        By default, those of train, evaluate, export and gen_trt_engine that the network has.
    :param from_checkpoint: An existing model to start from instead of training. Templated.
    :param stage_overrides: With a list of stages, job fields for single ones after training. Templated.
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
        stages: Sequence[str] | Mapping[str, Any] | None = None,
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
        with about(f"Pipeline {self.group_id}"):
            has_checkpoint = from_checkpoint is not None
            if stages is None:
                stages = usual_stages(self._draft(job, overrides), network, has_checkpoint=has_checkpoint)
            chosen = read_stages(stages, has_checkpoint=has_checkpoint)
            if is_written := isinstance(stages, Mapping):
                if stage_overrides is not None:
                    raise InvalidInput(
                        "stages is a dict, so stage_overrides is not needed. Move its keys to the stages."
                    )
                shared["stage_overrides"] = {name: to_plain(keys or {}) for name, keys in dict(stages).items()}
            if threshold is not None and all(stage.name != "export" for stage in chosen):
                chosen = _with_threshold(chosen, threshold)
            tasks: dict[str, StageOperator] = {}
            for stage in chosen:
                tasks[stage.name] = StageOperator(
                    task_id=stage.name,
                    stages=chosen,
                    is_written=is_written,
                    earlier={name: task.task_id for name, task in tasks.items()},
                    outlets=outlets if stage is chosen[-1] and stage.threshold is None else None,
                    do_xcom_push=True,
                    **shared,
                )
            tasks[chosen[0].name].check_draft()

        sources = _sources(chosen, has_checkpoint=has_checkpoint, is_written=is_written)
        xcoms: dict[str, XComArg] = {}
        known: XComs = {}
        in_order: list[BaseOperator] = []
        for stage in chosen:
            in_order.append(task := tasks[stage.name])
            own = {name: key for name, (source, key) in sources.items() if source == stage.name}
            known |= {name: (task.task_id, key) for name, key in own.items()}
            xcoms |= {name: XComArg(task, key) for name, key in own.items()}
            if stage.threshold is not None:
                told = [*_IN_EVENTS, *(name for name in sources if name not in _OF_THE_GROUP)]
                gate = ThresholdOperator(
                    task_id=gate_of(stage.name),
                    threshold=stage.threshold,
                    stage=task.task_id,
                    handed_on=dict(known),
                    announced={name: (task.task_id, name) for name in told},
                    outlets=outlets if stage is chosen[-1] else None,
                    do_xcom_push=True,
                    dag=self.dag,
                    task_group=self,
                )
                in_order.append(gate)
                # Whatever takes one of these from the group is skipped with the threshold.
                xcoms |= {name: XComArg(gate, name) for name in known}
        chain(*in_order)

        self.job_id, self.metrics, self.evaluation = (xcoms[name] for name in _OF_THE_GROUP)
        self.job_ids: dict[str, XComArg] = {stage: task.output for stage, task in tasks.items()}
        self.files = {name: xcom for name, xcom in xcoms.items() if name not in _OF_THE_GROUP}
        self.checkpoint, self.onnx_file, self.engine = map(self.files.get, ("checkpoint", "onnx_file", "engine"))

    def _draft(self, job: Any, overrides: Any) -> dict[str, Any] | None:
        with suppress(InvalidInput):  # The first task says what is wrong.
            folder = Path(self.dag.fileloc).parent if self.dag else Path.cwd()
            return load_draft(job, base=folder, overrides=overrides or {}, runs=False)
        return None


def _with_threshold(stages: tuple[Stage, ...], threshold: Any) -> tuple[Stage, ...]:
    judged = judged_in(stages)
    if judged.threshold is not None:
        raise InvalidInput(f"The pipeline and its stage {judged.name} both have a threshold. Keep one.")
    return tuple(replace(stage, threshold=threshold) if stage is judged else stage for stage in stages)


def _sources(stages: Sequence[Stage], *, has_checkpoint: bool, is_written: bool) -> dict[str, tuple[str, str]]:
    """The stage and the key of each of the group's XComs."""
    first, scoring = stages[0].name, evaluating(stages).name
    trainings = [stage.name for stage in stages if stage.trains and is_written]
    sources = {"checkpoint": (first, "checkpoint")} if has_checkpoint else {}
    for stage in stages:
        is_quantized = "quantized" in stage.files
        sources |= {name: (stage.name, name) for name in stage.files + ["checkpoint"] * is_quantized}
    return sources | {
        "job_id": (trainings[-1] if trainings else first, "return_value"),
        "metrics": (scoring, "metrics"),
        "evaluation": (scoring, "return_value"),
    }
