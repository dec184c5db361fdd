"""Fills in `{checkpoint}`, `{prepare.results_dir}` and the like, by which a stage names earlier stages' files."""

import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tao_airflow.errors import InvalidInput, Refused
from tao_airflow.job.clouds import in_bucket
from tao_airflow.job.command import SCRIPT_KEYS
from tao_airflow.job.documents.nested import Location, is_unresolved, map_texts, pointer_of
from tao_airflow.job.documents.validation import nearest_key
from tao_airflow.job.values import EARLIER_FILES, NOT_PLAIN_IN_SHELL, is_within
from tao_airflow.training.pipeline.stages import Stage, how_to_hand_on

_REFERENCE = re.compile(r"(?<![${])\{([A-Za-z]\w{0,39}(?:\.\w{1,40})?)\}", re.ASCII)
_PLACES = (*SCRIPT_KEYS, "env_vars", "spec")
_USUAL = ("checkpoint", "onnx_file")
_OF_EVERY_JOB = ("config_path", "job_id", "results_dir")


def with_stage(files: Mapping[str, str | None], stage: Stage, results_dir: str) -> dict[str, str | None]:
    """Adds a finished stage's outputs, and then all its files under the names that only it can give."""
    files = {**files, **{name: f"{results_dir}/{path}" for name, path in stage.outputs.items()}}
    own = {f"{stage.name}.{name}": files[name] for name in stage.files}
    return files | own | {f"{stage.name}.results_dir": f"{results_dir}/"}


def for_xcom(files: Mapping[str, str | None]) -> dict[str, str | None]:
    return {name: path and path.rstrip("/") for name, path in files.items() if "." not in name}


@dataclass
class References:
    """Of one stage. In `files`, a folder ends in a slash, and what an earlier stage failed to leave is None."""

    stage: Stage
    stages: Sequence[Stage]
    files: Mapping[str, str | None]
    shared: Collection[str] = ()  # Texts of the pipeline's job, which may be meant for later stages.
    _inputs: dict[str, str] = field(default_factory=dict)
    _data: list[str] = field(default_factory=list)

    def filled(self, job: dict[str, Any]) -> dict[str, Any]:
        """The job with the paths that its pods see. What lies in a bucket becomes one of its inputs."""
        job = job | {key: map_texts(job[key], self._filled_text, (key,)) for key in _PLACES if key in job}
        inputs, data, root = job.get("inputs", {}), job.get("data"), job.get("results_root")
        # Only a list that the user began is added to, since it is taken to name all that the job reads.
        if data and isinstance(data, list) and isinstance(root, str):
            job["data"] = [*data, *(path for path in dict.fromkeys(self._data) if is_within(path, root))]
        return job | {"inputs": inputs | self._inputs} if self._inputs and not is_unresolved(inputs) else job

    def _filled_text(self, text: str, at: Location) -> str:
        is_shared = at[0] != "command" and text in self.shared
        return _REFERENCE.sub(lambda found: self._text_for(found[1], at, is_shared=is_shared) or found[0], text)

    def _text_for(self, name: str, at: Location, *, is_shared: bool) -> str | None:
        own = {"results_dir": "{results_dir}"}
        own |= {output: f"{{results_dir}}/{path.rstrip('/')}" for output, path in self.stage.outputs.items()}
        if not (path := own.get(name.removeprefix(f"{self.stage.name}."))):
            if name not in self.files:
                self._refuse_unknown(name, pointer_of(at), is_shared=is_shared)
                return None
            path = self._in_pod(name)
        is_script = at[0] in SCRIPT_KEYS and (at[0] != "command" or len(at) == 1)
        # Whether the placeholder stands inside quotes cannot be known, so no quoting of the path would be right.
        if is_script and NOT_PLAIN_IN_SHELL.search(path.removeprefix("{results_dir}")):
            raise InvalidInput(
                f"{pointer_of(at)} uses {{{name}}}, but the shell would read part of {path!r} as syntax. "
                "Give the command as a list, or pass the path in env_vars."
            )
        return path

    def _in_pod(self, name: str) -> str:
        if not (path := self.files[name]):
            raise Refused(
                f"Stage {self.stage.name} uses {{{name}}}, but the stage that trains left no checkpoint. Its key "
                "`checkpoint` must match what it saves in its results, as in checkpoints/*.pt. Its results are kept."
            )
        if not in_bucket(path):
            self._data += [path.rstrip("/")] * (name.rpartition(".")[2] != "checkpoint")
            return path.rstrip("/")
        place = f"{EARLIER_FILES}/{name}"
        if not name.endswith(".results_dir"):
            place += f"/{posixpath.basename(path.rstrip('/'))}"  # Programs tell a format by the suffix.
        self._inputs[place] = path
        return place

    def _refuse_unknown(self, name: str, place: str, *, is_shared: bool) -> None:
        """Other text in braces is left alone, as in an awk program or a format string."""
        givers = {
            each: stage.name
            for stage in reversed(self.stages)
            for file in (*stage.files, "results_dir")
            for each in (file, f"{stage.name}.{file}")
        }
        lead, (head, _, tail) = f"{place} uses {{{name}}}, which", name.partition(".")
        if name in _OF_EVERY_JOB or (name in givers and is_shared):
            return
        if name in givers:
            raise InvalidInput(f"{lead} is known only after stage {givers[name]}. Use it in a later stage.")
        if name in _USUAL:
            raise InvalidInput(f"{lead} no stage hands on. {how_to_hand_on(name)}")
        is_meant = any(head == stage.name for stage in self.stages) or (tail and tail in givers)
        if is_meant or nearest_key(name, [*givers, *_USUAL], cutoff=0.88):
            known = ", ".join(f"{{{each}}}" for each in self.files) or "nothing"
            raise InvalidInput(f"{lead} no stage hands on. This stage can use {known} from earlier ones.")
