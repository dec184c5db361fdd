"""The tasks of a pipeline: a stage, whose job derives from the pipeline's, and the judge of a threshold."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowSkipException

from tao_airflow.compat.operators import bundle_path
from tao_airflow.errors import Refused
from tao_airflow.job.documents.nested import holds_unresolved, is_unresolved
from tao_airflow.job.model import TaoJob
from tao_airflow.loading.pipelines import Pipeline
from tao_airflow.operators.base import TaoTask
from tao_airflow.operators.job import TaoJobOperator
from tao_airflow.training.pipeline.order import ENGINE_STAGE
from tao_airflow.training.pipeline.references import for_xcom, with_stage
from tao_airflow.training.pipeline.stages import Stage
from tao_airflow.training.pipeline.tao_jobs import StageFiles, TaoJobs, product
from tao_airflow.training.pipeline.threshold import read_threshold
from tao_airflow.training.pipeline.wiring import read_wiring

if TYPE_CHECKING:
    from tao_airflow.operators.steps.steps import Steps

XComs = dict[str, tuple[str, str]]


class StageOperator(TaoJobOperator):
    """Made by TaoPipelineTaskGroup only. `earlier` maps the stages before this one to their task ids.

    `is_written` says that the DAG gave the stages as a dict, which is then `stage_overrides`.
    """

    template_fields = (*TaoJobOperator.template_fields, "stage_overrides", "threshold", "from_checkpoint")  # type: ignore[assignment]
    custom_operator_name = "TaoPipelineStage"

    def __init__(
        self,
        *,
        stages: tuple[Stage, ...],
        is_written: bool,
        earlier: dict[str, str],
        stage_overrides: Any,
        threshold: Any,
        network: Any,
        from_checkpoint: Any = None,
        **kwargs: Any,
    ) -> None:
        self._job_runs = not is_written and any(stage.runs_the_job for stage in stages)
        super().__init__(**kwargs)
        self.stages, self.earlier, self.network = tuple(stage.name for stage in stages), earlier, network
        self._stages, self._is_written = {stage.name: stage for stage in stages}, is_written
        self.stage_overrides, self.threshold = stage_overrides, threshold
        self.from_checkpoint = from_checkpoint
        self._starts_from_checkpoint = from_checkpoint is not None  # An XCom can turn out to be None.
        self._stage = self.stages[len(earlier)]
        self._finished: dict[str, Any] = {}

    def check_draft(self) -> None:
        overrides = self.overrides
        spec_may_change = is_unresolved(overrides) or (
            isinstance(overrides, dict) and holds_unresolved([overrides.get("spec"), overrides.get("spec_values")])
        )
        self._pipeline(self._folders()).check_draft(None if spec_may_change else self._draft)

    async def _run(self, steps: "Steps") -> str:
        self._finished = {stage: await steps.pull(task_id, "status") for stage, task_id in self.earlier.items()}
        job_id = await super()._run(steps)
        self._require_earlier_jobs()
        self._finished[self._stage] = await steps.pull(self.task_id, "status")
        model: dict[str, Any] = {"metrics": self._metrics(), **for_xcom(self._files())}
        if self._loads_quantized(steps.context):
            # Training's metrics are those of the model before it was quantized.
            model |= {"checkpoint": model["quantized"], "metrics": self._metrics(after="quantize")}
        trained = [_maker(status) for stage, status in self._finished.items() if self._stages[stage].trains]
        model["train_job_id"] = trained[-1] if trained else None
        await steps.push(**model)
        steps.describe_asset_events(model)
        return job_id

    def _changes(self) -> dict[str, Any]:
        """The pipeline's job need not have what every stage has of its own."""
        stages = list(self.stage_overrides.values()) if self._is_written else [{}]
        return {key: "none" for key in ("command", "image") if all(stage.get(key) for stage in stages)}

    def _load(self, context: Context) -> TaoJob:
        training, pipeline = super()._load(context), self._pipeline_in(context)
        if not self.earlier:
            for warning in pipeline.check(training):
                self.log.warning("%s", warning)
        self._require_earlier_jobs()
        if self._stage == "export" and self.threshold is not None:
            _judge(self, self.threshold, self._metrics(), "The model is not exported")
        self._refuse_unnamed_models()
        files = self._files()
        if self._stages[self._stage].is_derived:
            self._explain(pipeline.tao_jobs(training), files)
        elif self._loads_quantized(context):
            files["checkpoint"] = files["quantized"]
        first: dict[str, Any] = next(iter(self._finished.values()), {})
        return pipeline.job_of(self._stage, training, files, parent=first.get("id"))

    def _explain(self, jobs: TaoJobs, files: StageFiles) -> None:
        for target, other in jobs.data_moved().items() if self._stage == "evaluate" else ():
            self.log.info("For evaluate, %s gets the value of %s.", target, other)
        if "quantized" in files and self._stage != ENGINE_STAGE and not jobs.takes_quantized(self._stage, files):
            self.log.warning("This network's %s cannot load a quantized model, and gets the original.", self._stage)

    def _loads_quantized(self, context: Context) -> bool:
        if "quantized" not in self._files():
            return False
        jobs = self._pipeline_in(context).tao_jobs(super()._load(context))
        return jobs.takes_quantized("export", self._files())

    def _require_earlier_jobs(self) -> None:
        for stage, status in self._finished.items():
            _require_complete(self.earlier[stage], status)

    def _refuse_unnamed_models(self) -> None:
        """A hook finds a trainer's checkpoints unasked. Going on with an older model would then be quietly wrong."""
        for name, status in self._finished.items():
            if self._stages[name].is_own and not self._stages[name].trains and status["checkpoint"]:
                raise Refused(
                    f"Stage {name} has saved the checkpoint {status['checkpoint']}, but is not known to train. Give it "
                    "'checkpoint': 'latest', and clear this task; its results are kept. If that is no model for later "
                    "stages, give it 'framework_hooks': False, and clear that stage."
                )

    def _pipeline_in(self, context: Context) -> Pipeline:
        return self._pipeline(self._folders(bundle_path(context) or self._folder))

    def _pipeline(self, folders: Sequence[Path] | None = None) -> Pipeline:
        overrides = self._unredacted.get("stage_overrides", self.stage_overrides)
        checkpoint = (self.from_checkpoint or "") if self._starts_from_checkpoint else None
        written = tuple(self._stages.values()) if self._is_written else ()
        return Pipeline(
            self.stages, overrides, self.threshold, self.network, self._folder, folders, checkpoint, written
        )

    def _metrics(self, after: str | None = None) -> dict[str, float]:
        """Of the newest model. Classification reports under one name in training and evaluation; the later counts."""
        metrics: dict[str, float] = {}
        for stage, status in self._finished.items():
            is_new_model = self._stages[stage].changes_model and "quantized" not in self._stages[stage].files
            metrics = {} if stage == after else ({} if is_new_model else metrics) | status["metrics"]
        return metrics

    def _files(self) -> dict[str, str | None]:
        files, named = self._pipeline().first_files(), read_wiring(self.network or {}).checkpoint
        for name, status in self._finished.items():
            stage, folder = self._stages[name], status["results_dir"]
            if stage.trains:
                files["checkpoint"] = f"{folder}/{named}" if named and stage.runs_the_job else status["checkpoint"]
                files.pop("quantized", None)
            elif stage.changes_model:
                files[f"{name}d"] = status["checkpoint"]
            elif stage.is_derived:
                files |= product(name, _maker(status), folder)
            files = with_stage(files, stage, folder)
        return files


class ThresholdOperator(TaoTask):
    """Made by TaoPipelineTaskGroup only. It is a task of its own, so that judging anew runs no job again.

    `stage` is the id of the task whose metrics it judges. `handed_on` and `announced` name other tasks' XComs, each by
    task id and key, that become its own XComs and its Asset events' `extra`.
    """

    template_fields = ("threshold",)
    custom_operator_name = "TaoPipelineThreshold"

    def __init__(self, *, threshold: Any, stage: str, handed_on: XComs, announced: XComs, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.threshold, self.stage, self.handed_on, self.announced = threshold, stage, handed_on, announced
        self._resolve_absent_results_to_none()

    async def _run(self, steps: "Steps") -> None:
        status = await steps.pull(self.stage, "status")
        _require_complete(self.stage, status)
        _judge(self, self.threshold, status["metrics"], f"The pipeline stops after {self.stage}")
        await steps.push(**{name: await steps.pull(*source) for name, source in self.handed_on.items()})
        if self.outlets:
            steps.describe_asset_events({name: await steps.pull(*source) for name, source in self.announced.items()})


def _maker(status: Mapping[str, Any]) -> str:
    """The job that wrote the results, after which files may be named."""
    return str(status.get("cached_from") or status["id"])


def _require_complete(task_id: str, status: dict[str, Any] | None) -> None:
    if not status or status["state"] != "COMPLETE":
        raise Refused(
            f"Task {task_id} has no complete job to go on from: it was marked successful by hand, or cleared alone. "
            "Clear it with its downstream tasks."
        )


def _judge(task: TaoTask, text: Any, metrics: Mapping[str, float], otherwise: str) -> None:
    threshold = read_threshold(text)
    if not threshold.is_met(metrics):
        # A model that is not good enough is a result and no fault: nobody is paged, and no Asset event is sent.
        raise AirflowSkipException(
            f"{otherwise}: its {threshold.metric} is {metrics[threshold.metric]}, and the threshold is {threshold}. "
            "To go on all the same, change the threshold and clear this task with its downstream tasks; the earlier "
            "stages are kept."
        )
    task.log.info("The threshold %s is met: %s is %s.", threshold, threshold.metric, metrics[threshold.metric])
