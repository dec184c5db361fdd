"""One stage of a pipeline: a TaoJobOperator whose job derives from the training job."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk import Asset, Context
from airflow.sdk.exceptions import AirflowSkipException

from tao_airflow.compat.operators import bundle_path
from tao_airflow.errors import Refused
from tao_airflow.job.documents.nested import holds_unresolved, is_unresolved
from tao_airflow.job.model import TaoJob
from tao_airflow.loading.pipelines import Pipeline
from tao_airflow.operators.job import TaoJobOperator
from tao_airflow.training.tao.pipeline.order import ENGINE_STAGE, TRAINING_STAGES
from tao_airflow.training.tao.pipeline.stages import product
from tao_airflow.training.tao.pipeline.wiring import read_wiring
from tao_airflow.training.threshold import read_threshold

if TYPE_CHECKING:
    from tao_airflow.operators.steps.steps import Steps


class StageOperator(TaoJobOperator):
    """Made by TaoPipelineTaskGroup only. `earlier` maps the stages before this one to their task ids."""

    template_fields = (*TaoJobOperator.template_fields, "stage_overrides", "threshold", "from_checkpoint")  # type: ignore[assignment]
    custom_operator_name = "TaoPipelineStage"

    def __init__(
        self,
        *,
        stages: tuple[str, ...],
        earlier: dict[str, str],
        stage_overrides: Any,
        threshold: Any,
        network: Any,
        from_checkpoint: Any = None,
        **kwargs: Any,
    ) -> None:
        self._job_runs = "train" in stages
        super().__init__(**kwargs)
        self.stages, self.earlier, self.network = stages, earlier, network
        self.stage_overrides, self.threshold = stage_overrides, threshold
        self.from_checkpoint = from_checkpoint
        self._starts_from_checkpoint = from_checkpoint is not None  # An XCom can turn out to be None.
        self._stage = stages[len(earlier)]
        self._finished: dict[str, Any] = {}

    def check_draft(self) -> None:
        overrides = self.overrides
        spec_may_change = is_unresolved(overrides) or (
            isinstance(overrides, dict) and holds_unresolved([overrides.get("spec"), overrides.get("spec_values")])
        )
        self._pipeline(self._folders()).check_draft(None if spec_may_change else self._draft)

    async def _run(self, steps: "Steps") -> str:
        for stage, task_id in self.earlier.items():
            self._finished[stage] = await steps.pull(task_id, "status")
        job_id = await super()._run(steps)
        self._require_earlier_jobs()
        self._finished[self._stage] = await steps.pull(self.task_id, "status")
        model: dict[str, Any] = {"metrics": self._metrics(), **self._files()}
        if self._loads_quantized(steps.context):
            # Training's metrics are those of the model before it was quantized.
            model |= {
                "checkpoint": model["quantized"],
                "metrics": self._finished.get("evaluate", {}).get("metrics", {}),
            }
        await steps.push(**model)
        for outlet in self.outlets:
            if isinstance(outlet, Asset):
                event = steps.context["outlet_events"][outlet]
                trained = [status["id"] for stage, status in self._finished.items() if stage in TRAINING_STAGES]
                event.extra = {**event.extra, **model, "train_job_id": trained[-1] if trained else None}
        return job_id

    def _load(self, context: Context) -> TaoJob:
        training, pipeline = super()._load(context), self._pipeline_in(context)
        if not self.earlier:
            for warning in pipeline.check(training):
                self.log.warning("%s", warning)
        if self._stage == "train":
            return training
        self._require_earlier_jobs()
        if self._stage == "export" and self.threshold is not None:
            self._pass_threshold()
        stages, files = pipeline.stages_for(training), self._files()
        for target, other in stages.data_moved().items() if self._stage == "evaluate" else ():
            self.log.info("For evaluate, %s gets the value of %s.", target, other)
        if "quantized" in files and self._stage != ENGINE_STAGE and not stages.takes_quantized(self._stage, files):
            self.log.warning("This network's %s cannot load a quantized model, and gets the original.", self._stage)
        first: dict[str, Any] = next(iter(self._finished.values()), {})
        return pipeline.job_of(self._stage, training, files, parent=first.get("id"))

    def _loads_quantized(self, context: Context) -> bool:
        if "quantize" not in self._finished:
            return False
        stages = self._pipeline_in(context).stages_for(super()._load(context))
        return stages.takes_quantized("export", self._files())

    def _require_earlier_jobs(self) -> None:
        for stage, status in self._finished.items():
            if not status or status["state"] != "COMPLETE":
                raise Refused(
                    f"Task {self.earlier[stage]} has no complete job to go on from: it was marked successful by hand, "
                    "or cleared alone. Clear it with its downstream tasks."
                )

    def _pass_threshold(self) -> None:
        threshold, metrics = read_threshold(self.threshold), self._metrics()
        if not threshold.is_met(metrics):
            # A model that is not good enough is a result and no fault: nobody is paged, and no Asset event is sent.
            raise AirflowSkipException(
                f"The model is not exported: its {threshold.metric} is {metrics[threshold.metric]}, and the threshold "
                f"is {threshold}. To export it all the same, change the threshold and clear this task with its "
                "downstream tasks; training is kept."
            )
        self.log.info("The threshold %s is met: %s is %s.", threshold, threshold.metric, metrics[threshold.metric])

    def _pipeline_in(self, context: Context) -> Pipeline:
        return self._pipeline(self._folders(bundle_path(context) or self._folder))

    def _pipeline(self, folders: Sequence[Path] | None = None) -> Pipeline:
        overrides = self._unredacted.get("stage_overrides", self.stage_overrides)
        checkpoint = (self.from_checkpoint or "") if self._starts_from_checkpoint else None
        return Pipeline(self.stages, overrides, self.threshold, self.network, self._folder, folders, checkpoint)

    def _metrics(self) -> dict[str, float]:
        """Of the newest model. Classification reports under one name in training and evaluation; the later counts."""
        metrics: dict[str, float] = {}
        for stage, status in self._finished.items():
            is_new_model = stage in (*TRAINING_STAGES, "prune")
            metrics = ({} if is_new_model else metrics) | status["metrics"]
        return metrics

    def _files(self) -> dict[str, str | None]:
        files, named = self._pipeline().first_files(), read_wiring(self.network or {}).checkpoint
        for stage, status in self._finished.items():
            if stage in TRAINING_STAGES:
                files["checkpoint"] = (
                    f"{status['results_dir']}/{named}" if named and stage == "train" else status["checkpoint"]
                )
            elif stage in ("prune", "quantize"):
                files[f"{stage}d"] = status["checkpoint"]
            files |= product(stage, status["id"], status["results_dir"])
        return files
