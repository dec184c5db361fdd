"""One stage of a pipeline: a TaoJobOperator whose job derives from the training job."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk import Asset, Context
from airflow.sdk.exceptions import AirflowSkipException

from tao_airflow.lifecycle.pipeline import Pipeline
from tao_airflow.model.errors import Refused
from tao_airflow.model.job import TaoJob
from tao_airflow.model.plain import holds_unresolved, is_unresolved
from tao_airflow.operators.job import TaoJobOperator
from tao_airflow.rules.networks import read_network
from tao_airflow.rules.stages import fallbacks_taken, product
from tao_airflow.rules.threshold import read_threshold

if TYPE_CHECKING:
    from tao_airflow.operators.execution import Execution


class StageOperator(TaoJobOperator):
    """Made by TaoPipelineTaskGroup only. `earlier` maps the stages before this one to their task ids."""

    template_fields = (*TaoJobOperator.template_fields, "stage_overrides", "threshold")  # type: ignore[assignment]
    custom_operator_name = "TaoPipelineStage"

    def __init__(
        self,
        *,
        stages: tuple[str, ...],
        earlier: dict[str, str],
        stage_overrides: Any,
        threshold: Any,
        network: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.stages, self.earlier, self.network = stages, earlier, network
        self.stage_overrides, self.threshold = stage_overrides, threshold
        self._stage = stages[len(earlier)]
        self._finished: dict[str, Any] = {}

    def check_draft(self) -> None:
        overrides = self.overrides
        spec_may_change = is_unresolved(overrides) or (
            isinstance(overrides, dict) and holds_unresolved([overrides.get("spec"), overrides.get("spec_values")])
        )
        self._pipeline(self._folders()).check_draft(None if spec_may_change else self._draft)

    async def _run(self, execution: "Execution") -> str:
        for stage, task_id in self.earlier.items():
            self._finished[stage] = await execution.pull(task_id, "status")
        job_id = await super()._run(execution)
        self._require_earlier_jobs()
        self._finished[self._stage] = await execution.pull(self.task_id, "status")
        model: dict[str, Any] = {"metrics": self._metrics(), **self._files()}
        await execution.push(**model)
        for outlet in self.outlets:
            if isinstance(outlet, Asset):
                event = execution.context["outlet_events"][outlet]
                event.extra = {**event.extra, **model, "train_job_id": self._finished["train"]["id"]}
        return job_id

    def _load(self, context: Context) -> TaoJob:
        training = super()._load(context)
        bundle = getattr(context["ti"], "bundle_instance", None)
        pipeline = self._pipeline(self._folders(Path(bundle.path) if bundle else self._folder))
        if self._stage == "train":
            pipeline.check(training)
            return training
        self._require_earlier_jobs()
        if self._stage == "export" and self.threshold is not None:
            self._pass_threshold()
        if self._stage == "evaluate":
            for target, other in fallbacks_taken(training.spec or {}, pipeline.network(training)).items():
                self.log.info("The spec has no %s, so %s takes its place.", target, other)
        return pipeline.job_of(self._stage, training, self._files(), parent=self._finished["train"]["id"])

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

    def _pipeline(self, folders: Sequence[Path] | None) -> Pipeline:
        stage_overrides = self._unshown.get("stage_overrides", self.stage_overrides)
        return Pipeline(self.stages, stage_overrides, self.threshold, self.network, self._folder, folders)

    def _metrics(self) -> dict[str, float]:
        """Classification reports under one name in training and in evaluation, and then the later one counts."""
        return {name: value for status in self._finished.values() for name, value in status["metrics"].items()}

    def _files(self) -> dict[str, str]:
        training, named = self._finished["train"], read_network(self.network or {}).checkpoint
        files = {"checkpoint": f"{training['results_dir']}/{named}" if named else training["checkpoint"]}
        for stage, status in self._finished.items():
            files |= product(stage, status["id"], status["results_dir"])
        return files
