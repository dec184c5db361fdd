"""When two models' scores can be compared, and how one model's evaluation becomes another's.

A score's *basis* is a hash of all that it depends on but the model. Scores are compared only on the same basis.
"""

import hashlib
import posixpath
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tao_airflow.errors import Refused
from tao_airflow.job.clouds import in_bucket
from tao_airflow.job.command import SCRIPT_KEYS, TRAINING_STAGES, find_tao_call
from tao_airflow.job.documents.nested import Location, to_plain, walk
from tao_airflow.job.documents.pointers import get_at, steps, with_value
from tao_airflow.job.model import TaoJob
from tao_airflow.job.values import NOT_PLAIN_IN_SHELL, is_within
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.data import DataSet
from tao_airflow.state.stored_job import job_of
from tao_airflow.transfers.reads import unlisted_reads

_MAY_NAME_MODEL = (*SCRIPT_KEYS, "spec", "env_vars", "inputs", "data")
_METHOD = (*_MAY_NAME_MODEL, "image", "requirements", "log_metrics")


@dataclass(frozen=True)
class Model:
    """What an evaluation takes from a training."""

    paths: Mapping[str, str]  # Its `checkpoint`, `source` and `results`, as pods name them. Any may be missing.
    overrides: Mapping[str, Any]  # What a sweep varied.
    job: TaoJob | None = None  # Whose settings it loads with, if that is still known.

    def includes(self, data: str) -> bool:
        """A path under `data` within its results, such as a test split, is no part of it."""
        path = data.rstrip("/")
        return any(
            path == own if role == "results" and not in_bucket(own) else is_within(path, own)
            for role, own in self.paths.items()
        )

    @property
    def varied(self) -> dict[Location, Any]:
        spec, variables = (self.overrides.get(key) or {} for key in ("spec_values", "env_vars"))
        values: dict[Location, Any] = {("spec", *steps(key)): value for key, value in spec.items()}
        return values | {("env_vars", name): value for name, value in variables.items()}


def digest_of(*values: Any) -> str:
    leaves = sorted(repr(each) for each in walk(list(values)) if not isinstance(each[1], dict | list))
    return hashlib.sha256("\n".join(leaves).encode()).hexdigest()[:32]


def trains(job: TaoJob) -> bool:
    return bool((call := find_tao_call(job.command)) and call.action in TRAINING_STAGES)


def data_of(attempt: Attempt, model: Model) -> list[DataSet]:
    """Without the model, which may be one of its inputs."""
    own = [each for each in attempt.preparation.data if not model.includes(each.source)]
    return sorted(own, key=lambda each: each.source)


def doubt_about_data(attempt: Attempt, model: Model) -> str:
    """A sentence, unless all that the job reads beside the model has a fingerprint."""
    data = data_of(attempt, model)
    doubts = [f"{each.source} has no fingerprint." for each in data if not each.fingerprint]
    doubts += unlisted_reads(job_of(attempt), [*(each.source for each in data), *model.paths.values()])
    return next(iter(doubts), "" if data else "It has neither `inputs` nor `data`.")


def basis_of(attempt: Attempt, model: Model, metric: str, *, is_training: bool) -> str:
    """Where the data has no fingerprint, no other job's score has the same."""
    job, data = job_of(attempt), data_of(attempt, model)
    if doubt_about_data(attempt, model):
        return digest_of(metric, attempt.id)
    fingerprints = [[each.source, each.fingerprint] for each in data]
    if is_training:  # How it validates cannot be told from how it trains, but for TAO's choice of the data.
        dataset = get_at(job.spec, ("dataset",))
        splits = dataset.items() if isinstance(dataset, dict) else ()
        return digest_of(metric, fingerprints, {key: each for key, each in splits if str(key).startswith("val")})
    fields, names = _fields(job, _METHOD), {path: f"<{role}>" for role, path in model.paths.items()}
    names |= {at: names[address] for at, address in job.inputs.items() if address in names}
    for at in _settings_of(job, model):
        fields = with_value(fields, at, None)
    method = _replaced(fields, names, names.__getitem__, keys_too=True)
    return digest_of(
        metric, fingerprints, method, attempt.preparation.image_digest, attempt.code and attempt.code.sha256
    )


def changes_for(job: TaoJob, own: Model, other: Model) -> dict[str, Any]:
    """The fields with which a job that evaluates `own` evaluates `other`. Raises Refused with a clause."""
    roles = {path: role for role, path in reversed(list(own.paths.items()))}

    kept = [path for path in job.data if is_within(path, own.paths["results"]) and not own.includes(path)]
    roles |= dict.fromkeys(kept, "data")

    def others(path: str) -> str:
        if path in kept:
            return path
        if not (theirs := other.paths.get(role := roles[path])):
            raise Refused(f"the evaluation reads {path}, and the holder's {role} is not known")
        if theirs == path or is_within(theirs, own.paths["results"]):
            raise Refused(f"both models were written to {posixpath.dirname(theirs)}. Train with results_root")
        place = job.location_of(theirs)
        if in_bucket(theirs) != in_bucket(path) or (other.job and other.job.location_of(theirs) != place):
            raise Refused(f"the evaluation does not reach {other.job.location_of(theirs) if other.job else theirs}")
        return theirs

    def in_script(path: str) -> str:
        if NOT_PLAIN_IN_SHELL.search(theirs := others(path)):
            raise Refused(f"{theirs!r} cannot be put in a command. Give the evaluation its model in env_vars")
        return theirs

    before = _fields(job, _MAY_NAME_MODEL)
    fields = {
        key: _replaced(value, roles, in_script if key in SCRIPT_KEYS else others) for key, value in before.items()
    }
    if fields == before:
        raise Refused(
            f"the evaluation does not name {next(iter(own.paths.values()))} in its command, spec, env_vars or inputs"
        )
    known = _fields(other.job, ("spec", "env_vars")) if other.job else {}
    for at in [*_settings_of(job, own), *other.varied]:
        value = other.varied.get(at, get_at(known, at))
        if value is not None and get_at(fields, at[:-1]) is not None:
            fields = with_value(fields, at, value)
    return {key: value for key, value in fields.items() if value != before[key]}


def _settings_of(job: TaoJob, model: Model) -> list[Location]:
    """The values that belong to the model, and without which its checkpoint may not load."""
    return [*([("spec", "model")] if find_tao_call(job.command) else []), *model.varied]


def _fields(job: TaoJob, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: to_plain(value) for name in names if (value := getattr(job, name))}


def _replaced(value: Any, paths: Mapping[str, str], new: Callable[[str], str], *, keys_too: bool = False) -> Any:
    """Whole paths and folders only, the longest first."""
    choices = "|".join(map(re.escape, sorted(paths, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![\w./])(?:{choices})(?![-\w.])")

    def within(each: Any) -> Any:
        if isinstance(each, dict):
            return {within(key) if keys_too else key: within(item) for key, item in each.items()}
        if isinstance(each, list):
            return list(map(within, each))
        return pattern.sub(lambda found: new(found[0]), each) if isinstance(each, str) else each

    return within(value)
