"""A pipeline's jobs, each loaded and checked like any other."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tao_airflow.lifecycle.loading import load_draft, load_job
from tao_airflow.model.bundle import is_bundle
from tao_airflow.model.errors import InvalidInput
from tao_airflow.model.job import TaoJob, parse_draft, parse_job
from tao_airflow.model.plain import holds_unresolved, is_unresolved
from tao_airflow.rules import stages as rules
from tao_airflow.rules.networks import Network, network_for, read_network
from tao_airflow.rules.threshold import read_threshold

# Stand for the files of stages that have yet to run.
_SAMPLE_FILES = {"checkpoint": "/sample/model.pth", "onnx_file": "/sample/model.onnx"}
# What a stage's spec does not depend on may be unresolved, and is left out while a DAG is parsed.
_DECISIVE = ("image", "command", "spec", "spec_file")


@dataclass(frozen=True)
class Pipeline:
    stages: tuple[str, ...]
    stage_overrides: Any
    threshold: Any
    row: Any
    base: Path
    folders: Sequence[Path] | None

    def network(self, training: TaoJob) -> Network:
        return network_for(rules.training_call(training).network, self.row)

    def job_of(self, stage: str, training: TaoJob, files: Mapping[str, str], parent: str | None = None) -> TaoJob:
        network = self.network(training)
        with _in_stage(stage):
            fields = rules.stage_fields(training, stage, network, files) | {"parent_job": parent}
            job = load_job(fields, base=self.base, folders=self.folders, overrides=self._overrides_of(stage))
            rules.check_wiring(job, stage, network, files)
            return parse_job(rules.without_unread_inputs(job))

    def check(self, training: TaoJob) -> None:
        """Refuses now what would fail a later stage, after days of training."""
        self._check_settings(training, draft=False)
        for stage in self.stages[1:]:
            self.job_of(stage, training, _SAMPLE_FILES)

    def check_draft(self, draft: Mapping[str, Any] | None) -> None:
        """The same, as far as can be known while a DAG is parsed. `draft` is None where the job is unknown."""
        if self.row is not None:
            read_network(self.row)
        if self.threshold is not None and "export" not in self.stages:
            raise InvalidInput("The threshold decides whether export runs. Add export to stages, or remove it.")
        if self.threshold is not None and not is_unresolved(self.threshold):
            read_threshold(self.threshold)
        if is_unresolved(self.stage_overrides):
            return
        rules.check_stage_overrides(self.stage_overrides)
        if not draft or is_bundle(draft) or "spec_file" in draft or not isinstance(draft.get("spec"), dict):
            return
        known = {key: value for key, value in draft.items() if key == "spec" or not holds_unresolved(value)}
        if "command" not in known or any(map(is_unresolved, draft["spec"].values())):
            return
        training = parse_draft({key: value for key, value in known.items() if key in _DECISIVE})
        self._check_settings(training, draft=True)
        for stage in self.stages[1:]:
            with _in_stage(stage):
                fields = rules.stage_fields(training, stage, self.network(training), _SAMPLE_FILES)
                load_draft(fields, base=self.base, folders=self.folders, overrides=self._overrides_of(stage))

    def _overrides_of(self, stage: str) -> Any:
        return rules.check_stage_overrides(self.stage_overrides).get(stage) or {}

    def _check_settings(self, training: TaoJob, *, draft: bool) -> None:
        network = self.network(training)
        if self.threshold is not None and not (draft and is_unresolved(self.threshold)):
            reported = [name for stage in self.stages for name in network.metrics.get(stage, ())]
            read_threshold(self.threshold).check_known(list(dict.fromkeys(reported)))
        engine = self._overrides_of(rules.ENGINE_STAGE)
        if (
            rules.ENGINE_STAGE in self.stages
            and training.image
            and isinstance(engine, dict)
            and not engine.get("image")
        ):
            rules.check_deploy_image(training.image)


@contextmanager
def _in_stage(stage: str) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"Stage {stage}: {error}") from None
