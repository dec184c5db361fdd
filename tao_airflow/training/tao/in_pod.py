"""What the pod's wrapper is told about a TAO command, and how a later attempt is made to resume."""

import glob
import posixpath
import re
from collections.abc import Mapping

from tao_airflow.job.checkpoint_patterns import at_each_depth, is_pattern
from tao_airflow.job.command import find_tao_call
from tao_airflow.job.documents.pointers import MISSING, get_at, steps, with_value
from tao_airflow.job.model import TaoJob
from tao_airflow.job.values import is_within
from tao_airflow.training.tao.checkpoints import listed_names
from tao_airflow.training.tao.invocation import invocation_of
from tao_airflow.training.tao.networks.catalog import LATEST, RESUME_KEY
from tao_airflow.training.tao.spec.prepare import call_with_spec, likely_action_folder

_ANY_START, _TRAINING_START = '"status": "STARTED"', '"message": "Starting Training Loop'
_RESUME_ARGUMENT = re.compile(
    rf"""(["']?)\+{{0,2}}{re.escape(RESUME_KEY)}=(["']?)([-\w/.@%+:{{}}]*)\2\1(?![^\s;&|)])"""
)


def action_variables(job: TaoJob, values: Mapping[str, str], first_attempt: str) -> dict[str, str]:
    """For `part-action.sh`; empty unless the job is a TAO command that reports to TAO's own status file."""
    call, invocation = find_tao_call(job.command), invocation_of(job)
    if not call:
        return {}
    reports_end = invocation and invocation.action and invocation.action.reports_end and not job.status_file
    variables = {
        "TAO_RUN_LAUNCHER": f"{posixpath.basename(call.program)} {call.action}",
        "TAO_RUN_ACTION_FOLDER": likely_action_folder(job, call, values),
        "TAO_RUN_STARTED": _ANY_START if reports_end else _TRAINING_START,
    }
    if invocation and invocation.trains and (resumes_from := invocation.network.resumes_from):
        variables |= {"TAO_RUN_RESUMES_FROM": resumes_from, "TAO_RUN_FIRST_ATTEMPT": first_attempt}
    return variables


def training_folder(job: TaoJob, results_dir: str) -> str:
    """Where a TAO training saves its checkpoints. Empty for any other job."""
    invocation, values = invocation_of(job), {"results_dir": results_dir, "job_id": "{job_id}", "config_path": ""}
    return likely_action_folder(job, invocation.call, values) if invocation and invocation.trains else ""


def _resume_arguments(command: str | list[str]) -> list[str]:
    words = [command] if isinstance(command, str) else command
    return [found[3] for word in words for found in _RESUME_ARGUMENT.finditer(word)]


def names_resume_checkpoint(job: TaoJob) -> bool:
    """Whether a TAO job asks, in TAO's own way, to go on from a checkpoint."""
    named = [get_at(job.spec, steps(RESUME_KEY)), *_resume_arguments(job.command)]
    return bool(find_tao_call(job.command)) and named[-1] not in (None, MISSING, "", "null")


def listed_patterns(job: TaoJob, values: Mapping[str, str]) -> list[str]:
    """For `part-files.sh`: the files among which the checkpoint is chosen, from the results folder."""
    patterns = at_each_depth(str(job.checkpoint)) if is_pattern(job.checkpoint) else []
    if invocation := invocation_of(job):
        folder, results = likely_action_folder(job, invocation.call, values), values["results_dir"]
        names = listed_names(invocation.network, invocation.call.action) if is_within(folder, results) else []
        patterns += [posixpath.join(glob.escape(folder.removeprefix(results).lstrip("/")), name) for name in names]
    return patterns


def superseded_pattern(job: TaoJob, values: Mapping[str, str]) -> str:
    """The checkpoints of which a retry needs only the furthest. It needs all if it is to choose among them."""
    invocation = invocation_of(job)
    if not invocation or invocation.network.resumes_from != LATEST or job.checkpoint not in (None, "latest"):
        return ""
    return next((each for each in listed_patterns(job, values) if each.endswith("model_epoch_*")), "")


def resuming(job: TaoJob) -> TaoJob:
    """The job for an attempt after the first. Its spec prefers the checkpoint that the wrapper finds to its own."""
    invocation = invocation_of(job)
    if not (invocation and invocation.trains and call_with_spec(job) and invocation.takes(RESUME_KEY)):
        return job
    at, command = steps(RESUME_KEY), job.command
    named = get_at(job.spec, at)
    # An argument would win over the spec, so its value moves there.
    if found := _resume_arguments(command):
        named = None if found[-1] == "null" else found[-1]
        if isinstance(command, str):
            command = _RESUME_ARGUMENT.sub("", command)
        else:
            command = [word for word in command if not _RESUME_ARGUMENT.fullmatch(word)]
    named = "" if named in (None, MISSING) else str(named)
    resumes_by_itself = invocation.network.resumes_from == LATEST and get_at(job.spec, ("train", "auto_resume")) is None
    if not named and not found and resumes_by_itself:
        return job
    otherwise = "'{}'".format(named.replace("'", "\\'")) if named else "null"
    spec = with_value(job.spec or {}, at, f"${{oc.env:TAO_RUN_RESUME_FROM,{otherwise}}}")
    return job.model_copy(update={"spec": spec, "command": command})
