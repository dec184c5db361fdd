"""A pipeline's jobs, each loaded and checked like any other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tao_airflow.errors import InvalidInput, about
from tao_airflow.job.bundle import is_bundle
from tao_airflow.job.clouds import in_bucket
from tao_airflow.job.documents.nested import holds_unresolved, is_unresolved
from tao_airflow.job.model import TaoJob, parse_draft, parse_job
from tao_airflow.job.values import read_pod_path, read_uri
from tao_airflow.loading.jobs import load_draft, load_job
from tao_airflow.training.tao.invocation import invocation_of
from tao_airflow.training.tao.pipeline.order import (
    ENGINE_STAGE,
    TRAINING_STAGES,
    USUAL_STAGES,
    check_stage_overrides,
    stages_of,
)
from tao_airflow.training.tao.pipeline.stages import (
    Files,
    Stages,
    check_deploy_image,
    check_single_file,
    without_unread_inputs,
)
from tao_airflow.training.tao.pipeline.wiring import read_wiring
from tao_airflow.training.threshold import read_threshold

# What a stage's spec does not depend on may be unresolved, and is left out while a DAG is parsed.
_DECISIVE = ("image", "command", "spec", "spec_file", "tao_version")
_FILE_OF = {"prune": "pruned", "quantize": "quantized", "export": "onnx_file"}


@dataclass(frozen=True)
class Pipeline:
    stages: tuple[str, ...]
    stage_overrides: Any
    threshold: Any
    row: Any
    base: Path
    folders: Sequence[Path] | None
    from_checkpoint: Any = None

    def stages_for(self, training: TaoJob) -> Stages:
        return Stages.of(training, self.row, trains="train" in self.stages)

    def job_of(self, stage: str, training: TaoJob, files: Files, parent: str | None = None) -> TaoJob:
        stages, student = self.stages_for(training), None
        if "distill" in self._before(stage):
            student = (self.job_of("distill", training, self.sample_files("distill")).spec or {}).get("model")
        with about(f"Stage {stage}"):
            fields = stages.fields(stage, files, student) | ({"parent_job": parent} if parent else {})
            job = load_job(fields, base=self.base, folders=self.folders, overrides=self._overrides_of(stage))
            stages.check_wiring(job, stage, files)
            check_single_file(job.spec, stage)
            return parse_job(without_unread_inputs(job))

    def first_files(self) -> dict[str, str | None]:
        """What the first stage has to go on from."""
        if self.from_checkpoint is None:
            return {}
        try:
            remote = in_bucket(str(self.from_checkpoint).strip())
            return {"checkpoint": (read_uri if remote else read_pod_path)(self.from_checkpoint)}
        except ValueError:
            raise InvalidInput(
                "from_checkpoint must be a file on one of the job's volumes, such as /data/models/model.pth, or at an "
                "s3://, gs:// or az:// address."
            ) from None

    def check(self, training: TaoJob) -> list[str]:
        """Refuses now what would fail a later stage, after days of training. Returns what only may."""
        warnings = self._check_settings(training, draft=False)
        self.first_files()
        for stage in self._derived():
            self.job_of(stage, training, self.sample_files(stage))
        return warnings

    def check_draft(self, draft: Mapping[str, Any] | None) -> None:
        """The same, as far as can be known while a DAG is parsed. `draft` is None where the job is unknown."""
        if self.row is not None:
            read_wiring(self.row)
        if self.threshold is not None and "export" not in self.stages:
            raise InvalidInput("The threshold decides whether export runs. Add export to stages, or remove it.")
        if self.threshold is not None and not is_unresolved(self.threshold):
            read_threshold(self.threshold)
        if not is_unresolved(self.from_checkpoint):
            self.first_files()
        if is_unresolved(self.stage_overrides):
            return
        check_stage_overrides(self.stage_overrides)
        if not draft or "spec_file" in draft or not isinstance(draft.get("spec"), dict):
            return
        if not (training := _decisive_part(draft)) or any(map(is_unresolved, draft["spec"].values())):
            return
        self._check_settings(training, draft=True)
        for stage in self._derived():
            with about(f"Stage {stage}"):
                fields = self.stages_for(training).fields(stage, self.sample_files(stage))
                job = load_draft(fields, base=self.base, folders=self.folders, overrides=self._overrides_of(stage))
                if not holds_unresolved(self._overrides_of(stage)):
                    check_single_file((job or {}).get("spec"), stage)

    def _derived(self) -> list[str]:
        return [stage for stage in self.stages if stage != "train"]

    def _before(self, stage: str) -> tuple[str, ...]:
        return self.stages[: self.stages.index(stage)]

    def sample_files(self, stage: str) -> dict[str, str]:
        """Stand for the files of stages that have yet to run."""
        names = [_FILE_OF.get(earlier, "checkpoint") for earlier in self._before(stage)]
        return {name: f"/sample/{name}" for name in names + ["checkpoint"] * (self.from_checkpoint is not None)}

    def _overrides_of(self, stage: str) -> Any:
        return check_stage_overrides(self.stage_overrides).get(stage) or {}

    def _may_name_image(self, stage: str) -> bool:
        overrides = self._overrides_of(stage)
        return not isinstance(overrides, dict) or bool(overrides.get("image"))

    def _check_settings(self, training: TaoJob, *, draft: bool) -> list[str]:
        stages = self.stages_for(training)
        warnings = self._check_network_has_stages(stages)
        if self.threshold is not None and not (draft and is_unresolved(self.threshold)):
            self._check_threshold(stages.wiring.metrics)
        if ENGINE_STAGE in self.stages and training.image and not self._may_name_image(ENGINE_STAGE):
            check_deploy_image(training.image)
        return warnings

    def _check_threshold(self, metrics: Mapping[str, list[str]]) -> None:
        measuring = ["train" if stage in TRAINING_STAGES else stage for stage in self.stages]
        if not {"train", "evaluate"} & {*measuring}:
            raise InvalidInput("The threshold needs metrics, and no stage before export has any. Add evaluate.")
        reported = [name for stage in measuring for name in metrics.get(stage, ())]
        read_threshold(self.threshold).check_known(list(dict.fromkeys(reported)))

    def _check_network_has_stages(self, stages: Stages) -> list[str]:
        if not stages.network or not (has := stages_of(stages.network, stages.release)):
            return []
        lacking = [stage for stage in self.stages if stage not in has]
        if not lacking:
            return []
        message = (
            f"{stages.network.name} has no {' and no '.join(lacking)} in TAO {stages.release.version}. "
            f"Choose stages among {', '.join(has)}."
        )
        if stages.release.certain and not all(map(self._may_name_image, lacking)):
            raise InvalidInput(message)
        return [message]


def usual_stages(draft: Mapping[str, Any] | None, row: Any, *, has_checkpoint: bool) -> list[str]:
    """Those of the usual four that the job's network has, as far as a DAG file tells."""
    job = _decisive_part(draft) if draft and row is None else None
    invocation = invocation_of(job) if job else None
    has = stages_of(invocation.network, invocation.release) if invocation else None
    return [stage for stage in USUAL_STAGES[has_checkpoint:] if stage in (has or USUAL_STAGES)]


def _decisive_part(draft: Mapping[str, Any]) -> TaoJob | None:
    known = {
        key: draft[key] for key in _DECISIVE if key in draft and (key == "spec" or not holds_unresolved(draft[key]))
    }
    if "tao_version" in draft and "tao_version" not in known:
        known["tao_version"] = "custom"
    return parse_draft(known) if "command" in known and not is_bundle(draft) else None
