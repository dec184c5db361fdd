"""A pipeline's jobs, each loaded and checked like any other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tao_airflow.errors import InvalidInput, about
from tao_airflow.job.bundle import is_bundle
from tao_airflow.job.clouds import in_bucket
from tao_airflow.job.command import TaoCall, find_tao_call
from tao_airflow.job.documents.nested import holds_unresolved, is_unresolved, walk
from tao_airflow.job.model import TaoJob, parse_draft, parse_job
from tao_airflow.job.values import read_pod_path, read_uri
from tao_airflow.loading.jobs import load_draft, load_job
from tao_airflow.training.pipeline.order import ENGINE_STAGE, USUAL_STAGES, check_stage_overrides, stages_of
from tao_airflow.training.pipeline.references import References, with_stage
from tao_airflow.training.pipeline.stage_jobs import inherited, reads_spec, with_outputs, with_own_folder, without_spec
from tao_airflow.training.pipeline.stages import STAGE_KEYS, Stage, judged_in
from tao_airflow.training.pipeline.tao_jobs import (
    StageFiles,
    TaoJobs,
    check_deploy_image,
    check_single_file,
    without_unread_inputs,
)
from tao_airflow.training.pipeline.threshold import Threshold, read_threshold
from tao_airflow.training.pipeline.wiring import read_wiring
from tao_airflow.training.tao.invocation import invocation_of

# What a stage's spec does not depend on may be unresolved, and is left out while a DAG is parsed.
_DECISIVE = ("image", "command", "spec", "spec_file", "tao_version")
_UNKNOWN_JOB = {"spec": "{{ unknown }}"}


@dataclass(frozen=True)
class Pipeline:
    """Where the DAG gives its stages as a dict, `written` has them, and `stage_overrides` their keys."""

    stages: tuple[str, ...]
    stage_overrides: Any
    threshold: Any
    row: Any
    base: Path
    folders: Sequence[Path] | None
    from_checkpoint: Any = None
    written: tuple[Stage, ...] = ()

    @property
    def by_name(self) -> dict[str, Stage]:
        return {stage.name: stage for stage in self.written or map(Stage.named, self.stages)}

    def tao_jobs(self, training: TaoJob) -> TaoJobs:
        return TaoJobs.of(training, self.row, trains=any(stage.runs_the_job for stage in self.by_name.values()))

    def job_of(self, stage: str, training: TaoJob, files: StageFiles, parent: str | None = None) -> TaoJob:
        lineage = {"parent_job": parent} if parent else {}
        if not self.by_name[stage].is_derived:
            with about(f"Stage {stage}"):
                return self._load(stage, self._kept_of(_fields_of(training), stage) | lineage, files)
        jobs, student = self.tao_jobs(training), None
        if any(each.name == "distill" and each.is_derived for each in self._before(stage)):
            student = (self.job_of("distill", training, self.sample_files("distill")).spec or {}).get("model")
        with about(f"Stage {stage}"):
            job = self._load(stage, jobs.fields(stage, files, student) | lineage, files)
            jobs.check_wiring(job, stage, files)
            check_single_file(job.spec, stage)
            return parse_job(without_unread_inputs(job))

    def _kept_of(self, job: Mapping[str, Any], name: str) -> dict[str, Any]:
        stage, keys = self.by_name[name], self._overrides_of(name)
        if stage.runs_the_job:
            return dict(job)
        fields = inherited(job, trains=stage.trains, is_main=name == "train")
        fields |= {"action": call.action if (call := _call_in(keys["command"])) else name}
        has_spec = reads_spec(fields | keys) or holds_unresolved(keys["command"]) or "spec_values" in keys
        return fields if has_spec and "spec_file" not in keys else without_spec(fields)

    def _load(self, stage: str, fields: dict[str, Any], files: StageFiles) -> TaoJob:
        load = partial(load_job, base=self.base, folders=self.folders)
        job = load(fields, overrides=self._overrides_of(stage), runs=not self.written)
        return load(self._completed(stage, _fields_of(job), fields, files)) if self.written else job

    def _load_draft(self, stage: str, fields: dict[str, Any], *, runs: bool = True) -> dict[str, Any]:
        load, overrides = partial(load_draft, base=self.base, folders=self.folders), self._overrides_of(stage)
        job = load(fields, overrides=overrides, runs=not self.written) or {}
        if self.written:
            runs = runs and not holds_unresolved([overrides.get("spec"), overrides.get("spec_values")])
            load(self._completed(stage, job, fields, self.sample_files(stage, job)), runs=runs)
        return job

    def _completed(self, name: str, job: dict[str, Any], kept: dict[str, Any], files: StageFiles) -> dict[str, Any]:
        """With the paths of earlier stages' files, and the checks of its own."""
        stage = self.by_name[name]
        shared = {text for _, text in walk(kept) if isinstance(text, str)} if stage.is_own else set()
        references = References(stage, self.written, files, shared)
        return with_outputs(references.filled(with_own_folder(job)), stage.outputs)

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
        self._check_checkpoint_is_used(training.to_dict())
        for stage in self.stages if self.written else self._derived():
            self.job_of(stage, training, self.sample_files(stage, _fields_of(training)))
        return warnings

    def check_draft(self, draft: Mapping[str, Any] | None) -> None:
        """The same, as far as can be known while a DAG is parsed. `draft` is None where the job is unknown."""
        if self.row is not None:
            read_wiring(self.row)
        self._thresholds(draft=True)
        if not is_unresolved(self.from_checkpoint):
            self.first_files()
        draft = None if draft is None or is_bundle(draft) else draft
        training = _decisive_part(draft) if draft else None
        if training and self._is_of_tao():
            self.tao_jobs(training)
        if is_unresolved(self.stage_overrides):
            return
        if self.written:
            self._check_written(draft)
        else:
            check_stage_overrides(self.stage_overrides)
        if not draft or not training or "spec_file" in draft or not isinstance(draft.get("spec"), dict):
            return
        if any(map(is_unresolved, draft["spec"].values())):
            return
        self._check_settings(training, draft=True)
        for name in self._derived():
            with about(f"Stage {name}"):
                job = self._load_draft(name, self.tao_jobs(training).fields(name, self.sample_files(name)))
                if not holds_unresolved(self._overrides_of(name)):
                    check_single_file(job.get("spec"), name)

    def _check_written(self, draft: Mapping[str, Any] | None) -> None:
        if draft is not None and "command" not in draft and (needing := self._without_command()):
            raise InvalidInput(f"Stage {needing[0]} has no command, and the job has none. Give one of them a command.")
        for stage in self.written:
            with about(f"Stage {stage.name}"):
                if draft is None or stage.is_derived:
                    self._load_draft(stage.name, _UNKNOWN_JOB, runs=False)
                else:
                    self._load_draft(stage.name, self._kept_of(draft, stage.name))
        if draft is not None and not holds_unresolved([draft, self.stage_overrides]):
            self._check_checkpoint_is_used(draft)

    def _check_checkpoint_is_used(self, job: Mapping[str, Any]) -> None:
        if not self.written or self.from_checkpoint is None or "{checkpoint}" in repr([job, self.stage_overrides]):
            return
        if not next((stage.is_derived for stage in self.written if stage.is_derived or stage.trains), False):
            raise InvalidInput("No stage takes from_checkpoint. Put {checkpoint} where the command or spec needs it.")

    def _derived(self) -> list[str]:
        return [name for name, stage in self.by_name.items() if stage.is_derived]

    def _without_command(self) -> list[str]:
        return [name for name, stage in self.by_name.items() if not stage.is_own]

    def _is_of_tao(self) -> bool:
        return not self.written or bool(self._derived())

    def _before(self, stage: str) -> list[Stage]:
        return list(self.by_name.values())[: self.stages.index(stage)]

    def sample_files(self, stage: str, job: Mapping[str, Any] | None = None) -> dict[str, str | None]:
        """Stand for the files of stages that have yet to run. With a job, they lie where its results do."""
        root = job and self.written and (job.get("results_root") or job.get("results_dir"))
        folder = f"{root if root and not is_unresolved(root) else ''}/sample"
        files: dict[str, str | None] = {} if self.from_checkpoint is None else {"checkpoint": f"{folder}/checkpoint"}
        if self.written and not is_unresolved(self.from_checkpoint):
            files |= self.first_files()
        for earlier in self._before(stage):
            files = with_stage(files | {name: f"{folder}/{name}" for name in earlier.files}, earlier, folder)
        return files

    def _overrides_of(self, stage: str) -> Any:
        if self.written:
            return {key: value for key, value in self.stage_overrides[stage].items() if key not in STAGE_KEYS}
        return check_stage_overrides(self.stage_overrides).get(stage) or {}

    def _thresholds(self, *, draft: bool) -> list[tuple[Threshold, list[Stage]]]:
        """Each with the stages whose metrics it judges."""
        given = [(self.stage_overrides[stage.name].get("threshold"), [stage]) for stage in self.written]
        if self.threshold is not None:
            stages = list(self.by_name.values())
            given.append((self.threshold, self._before("export") if "export" in self.stages else [judged_in(stages)]))
        found = []
        for text, judged in given:
            if text is None:
                continue
            if not any(stage.is_own or stage.trains or stage.name == "evaluate" for stage in judged):
                raise InvalidInput("The threshold needs metrics, and no stage that it judges has any. Add evaluate.")
            if not (draft and is_unresolved(text)):
                found.append((read_threshold(text), judged))
        return found

    def _may_name_image(self, stage: str) -> bool:
        overrides = self._overrides_of(stage)
        return not isinstance(overrides, dict) or bool(overrides.get("image"))

    def _check_settings(self, training: TaoJob, *, draft: bool) -> list[str]:
        thresholds = self._thresholds(draft=draft)
        if not self._is_of_tao():
            return []
        jobs = self.tao_jobs(training)
        warnings = self._check_network_has_stages(jobs)
        for threshold, judged in thresholds:
            if not any(stage.is_own for stage in judged):
                measuring = ["train" if stage.trains else stage.name for stage in judged]
                reported = [name for stage in measuring for name in jobs.wiring.metrics.get(stage, ())]
                threshold.check_known(list(dict.fromkeys(reported)))
        if ENGINE_STAGE in self._derived() and training.image and not self._may_name_image(ENGINE_STAGE):
            check_deploy_image(training.image)
        return warnings

    def _check_network_has_stages(self, jobs: TaoJobs) -> list[str]:
        if not jobs.network or not (has := stages_of(jobs.network, jobs.release)):
            return []
        lacking = [stage for stage in self._without_command() if stage not in has]
        if not lacking:
            return []
        message = (
            f"{jobs.network.name} has no {' and no '.join(lacking)} in TAO {jobs.release.version}. "
            f"Choose stages among {', '.join(has)}."
        )
        if jobs.release.certain and not all(map(self._may_name_image, lacking)):
            raise InvalidInput(message)
        return [message]


def usual_stages(draft: Mapping[str, Any] | None, row: Any, *, has_checkpoint: bool) -> list[str]:
    """Those of the usual four that the job's network has, as far as a DAG file tells."""
    job = _decisive_part(draft) if draft and row is None else None
    invocation = invocation_of(job) if job else None
    has = stages_of(invocation.network, invocation.release) if invocation else None
    return [stage for stage in USUAL_STAGES[has_checkpoint:] if stage in (has or USUAL_STAGES)]


def _fields_of(job: TaoJob) -> dict[str, Any]:
    """`to_dict` makes text of some specs."""
    return job.to_dict() | ({} if job.spec is None else {"spec": job.spec})


def _call_in(command: Any) -> TaoCall | None:
    words = command if isinstance(command, list) else [command]
    return find_tao_call(command) if all(isinstance(word, str) for word in words) else None


def _decisive_part(draft: Mapping[str, Any]) -> TaoJob | None:
    known = {
        key: draft[key] for key in _DECISIVE if key in draft and (key == "spec" or not holds_unresolved(draft[key]))
    }
    if "tao_version" in draft and "tao_version" not in known:
        known["tao_version"] = "custom"
    return parse_draft(known) if "command" in known and not is_bundle(draft) else None
