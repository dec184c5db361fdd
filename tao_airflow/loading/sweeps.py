"""From a sweep's file or keys to its job and its search, checked before any trial runs."""

import json
import math
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from tao_airflow.errors import InvalidInput
from tao_airflow.job import values as field_types
from tao_airflow.job.documents.formats import parse_literal
from tao_airflow.job.documents.nested import Location, is_unresolved, pointer_of, to_plain, walk
from tao_airflow.job.documents.pointers import get_at, steps
from tao_airflow.job.documents.validation import StrictModel, nearest_key, raise_if_errors, validated
from tao_airflow.job.kubeflow import FindRuntime, is_manifest, without_cluster
from tao_airflow.job.model import TaoJob
from tao_airflow.loading.jobs import Files, is_kept_as_typed, is_kept_in_manifest, load_job, typed_like
from tao_airflow.state.sweep import Dimension, Direction, Search
from tao_airflow.training.metric_names import direction_of, metric_matches
from tao_airflow.training.tao.invocation import invocation_of

MAX_TRIALS, _MAX_DIMENSIONS, _MAX_CHOICES = 5000, 64, 256


def _read_bound(value: Any) -> int | float:
    number = field_types.read_number(value)
    return int(number) if isinstance(value, int) or str(value).strip().lstrip("+-").isdecimal() else number


def _read_hours(value: Any) -> float:
    if (hours := field_types.read_number(value, "a number above 0")) <= 0:
        raise ValueError("must be a number above 0.")
    return hours


def _read_distribution(value: Any) -> Any:
    if not isinstance(value, dict):
        raise ValueError("must be a range such as {low: 0.1, high: 0.5}, or a list such as {choices: [4, 8]}.")
    return value


_Bound = Annotated[int | float, BeforeValidator(_read_bound)]


class _Distribution(StrictModel):
    choices: list[Any] | None = None
    low: _Bound | None = None
    high: _Bound | None = None
    log: field_types.Flag = False
    step: _Bound | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.choices is not None:
            if self.given().keys() != {"choices"}:
                raise ValueError("has both choices and a range. Keep one.")
            if not 0 < len(self.choices) <= _MAX_CHOICES:
                raise ValueError(f"must have from 1 to {_MAX_CHOICES} choices.")
        elif self.low is None or self.high is None:
            raise ValueError("needs low and high, or choices.")
        elif self.low > self.high:
            raise ValueError("has a low above its high. Swap them.")
        elif self.log and (self.low <= 0 or self.step is not None):
            raise ValueError("has log: true, which needs a low above 0 and no step.")
        elif self.step is not None and self.step <= 0:
            raise ValueError("needs a step above 0.")
        return self


_Varied = Annotated[_Distribution, BeforeValidator(_read_distribution)]


class _Space(StrictModel):
    spec: dict[field_types.Pointer, _Varied] = Field(default_factory=dict)
    env_vars: dict[field_types.VariableName, _Varied] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if not 0 < len(self.spec) + len(self.env_vars) <= _MAX_DIMENSIONS:
            raise ValueError(f"must have from 1 to {_MAX_DIMENSIONS} keys under spec and env_vars.")
        if both := sorted(self.spec.keys() & self.env_vars.keys()):
            raise ValueError(f"has {both[0]} under both spec and env_vars. Rename the variable.")
        return self


class SweepFields(StrictModel):
    job: Any
    space: _Space
    metric: field_types.ShortLine | None = None
    direction: Annotated[Direction, field_types.Choice] | None = None
    trials: Annotated[int, field_types.whole(1, MAX_TRIALS)]
    parallel: Annotated[int, field_types.whole(1, 1000)] = 1
    max_gpu_hours: Annotated[float, BeforeValidator(_read_hours)] | None = None
    early_stop: field_types.Flag = True
    seed: Annotated[int, field_types.whole(0)] | None = None


class LoadedSweep(NamedTuple):
    job: TaoJob  # With values from the space, so that it can run.
    search: Search


def _is_kept_as_typed(at: Location) -> bool:
    return is_kept_as_typed(at[1:]) if at[:1] == ("job",) else at[:2] != ("space", "spec")


def check_fields(given: Mapping[str, Any], *, draft: bool = False) -> SweepFields:
    """A draft may hold what Airflow has yet to resolve, and is then good for nothing more."""
    plain = to_plain({key: value for key, value in given.items() if key != "job"})
    plain = {key: value for key, value in plain.items() if value not in (None, "", "None")}
    if isinstance(space := plain.get("space"), str) and space.lstrip().startswith("{") and not is_unresolved(space):
        plain["space"] = parse_literal(space, "space")
    if isinstance(space := plain.get("space"), dict):
        plain["space"] = {part: keys for part, keys in space.items() if keys not in (None, "")}
    job = {"job": given["job"]} if given.get("job") is not None else {}
    return validated(SweepFields, plain | job, "The sweep", draft=draft)


def load_sweep_from(
    source: Mapping[str, Any] | Path, defaults: Mapping[str, Any], find_runtime: FindRuntime = without_cluster
) -> LoadedSweep:
    """Outside a DAG. The job's path starts at the sweep file's folder."""
    given = Files(Path.cwd(), None).document(str(source), _is_kept_as_typed) if isinstance(source, Path) else source
    if isinstance(source, Path) and is_manifest(given.get("job")):
        again = Files(Path.cwd(), None).document(str(source), lambda at: is_kept_in_manifest(at[1:]))
        given = {**given, "job": again["job"]}
    fields = check_fields(given)
    folder = source.parent if isinstance(source, Path) else Path.cwd()
    job = load_job(
        fields.job, base=folder, defaults=defaults, environ=os.environ, runs=False, find_runtime=find_runtime
    )
    return load_sweep(fields, job)


def load_sweep(fields: SweepFields, base: TaoJob) -> LoadedSweep:
    """`base` is the sweep's job, with its spec unchecked. Each bound and choice is tried in it."""
    raise_if_errors("The sweep", _unknown_spec_keys(base, fields.space))
    space = [_dimension(base, "spec", key, each) for key, each in fields.space.spec.items()]
    space += [_dimension(base, "env_vars", key, each) for key, each in fields.space.env_vars.items()]
    samples = {each.key: each.choices or [each.low, each.high] for each in space}
    jobs = []
    for index in range(max(map(len, samples.values()))):
        params = {key: values[min(index, len(values) - 1)] for key, values in samples.items()}
        try:
            jobs.append(load_job(base, base=Path(), overrides=overrides_of(space, params)))
        except InvalidInput as error:
            raise InvalidInput(f"The sweep's space allows a trial that cannot run. {error}") from None
    metric, direction = _goal(base, fields)
    seed = secrets.randbelow(2**31) if fields.seed is None else fields.seed
    search = Search(
        space, metric, direction, fields.trials, fields.parallel, fields.max_gpu_hours, fields.early_stop, seed
    )
    # Each trial needs a results folder of its own.
    own_folders = {"results_dir": None, "results_root": jobs[0].results_dir or jobs[0].results_root}
    return LoadedSweep(jobs[0].model_copy(update=own_folders), search)


def overrides_of(space: list[Dimension], params: Mapping[str, Any]) -> dict[str, Any]:
    """What makes the sweep's job a trial's."""
    variables = {each.key: params[each.key] for each in space if each.part == "env_vars"}
    return {
        "spec_values": {each.key: params[each.key] for each in space if each.part == "spec"},
        "env_vars": {name: value if isinstance(value, str) else json.dumps(value) for name, value in variables.items()},
    }


def _unknown_spec_keys(job: TaoJob, space: _Space) -> Iterator[str]:
    """A key that nothing reads would make every trial the same."""
    invocation = invocation_of(job)
    schema, known = invocation and invocation.schema, [pointer_of(at) for at, _ in walk(job.spec or {})]
    for key in space.spec:
        if job.spec is None:
            yield f"space.spec has {key}, but the job has no spec. Give it one, or vary env_vars."
        elif key not in known and not (schema and schema.has(key)):
            hint = f"Did you mean {meant}?" if (meant := nearest_key(key, known)) else "Correct it, or add it there."
            yield f"space.spec has {key}, which is no key of the job's spec. {hint}"


def _dimension(job: TaoJob, part: Literal["spec", "env_vars"], key: str, given: _Distribution) -> Dimension:
    if given.choices is not None:
        choices = [
            typed_like(get_at(job.spec, steps(key)), each) if part == "spec" else _as_number_if_same(each)
            for each in given.choices
        ]
        if any(isinstance(each, float) and not math.isfinite(each) for _, each in walk(choices)):
            raise InvalidInput(f"The sweep is not valid: space.{part}.{key} has NaN or infinity. Give finite numbers.")
        return Dimension(part, key, list({repr(each): each for each in choices}.values()))
    assert given.low is not None
    assert given.high is not None
    is_whole = all(isinstance(each, int | None) for each in (given.low, given.high, given.step))
    number = int if is_whole and not (part == "spec" and _takes_fractions(job, key)) else float
    return Dimension(part, key, [], number(given.low), number(given.high), given.log, given.step and number(given.step))


def _as_number_if_same(value: Any) -> Any:
    """A variable gets the text that was typed, so `1.10` and `007` stay text."""
    if isinstance(value, str) and re.fullmatch(r"-?[0-9.]{1,20}", value):
        with suppress(ValueError):
            return number if json.dumps(number := json.loads(value)) == value else value
    return value


def _takes_fractions(job: TaoJob, key: str) -> bool:
    invocation = invocation_of(job)
    field = invocation.schema.field_at(steps(key)) if invocation and invocation.schema else None
    return field.type.name == "float" if field else isinstance(get_at(job.spec, steps(key)), float)


def _goal(job: TaoJob, fields: SweepFields) -> tuple[str, Direction]:
    invocation = invocation_of(job)
    ranked_by = invocation.network.ranked_by if invocation else ()
    reported = invocation.network.metrics.get(invocation.call.action, []) if invocation else []
    metric = fields.metric or next((name for name in ranked_by if "*" not in name), None)
    if not metric:
        raise InvalidInput("The sweep is not valid: metric is missing. Name one that the job reports, as in val_loss.")
    is_listed = any(metric_matches(metric, pattern) for pattern in (*reported, *ranked_by, *job.log_metrics))
    if reported and not is_listed:
        raise InvalidInput(f"The sweep is not valid: metric is {metric}, but the job reports {', '.join(reported)}.")
    if not (direction := fields.direction or direction_of(metric)):
        raise InvalidInput(
            f"The sweep is not valid: direction is missing. Say whether to maximize or minimize {metric}."
        )
    return metric, direction
