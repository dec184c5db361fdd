"""A job: what to run, on what, and where its results go."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_origin

from tao_airflow.errors import InvalidInput
from tao_airflow.job.checks import errors_between_fields
from tao_airflow.job.command import infer_names
from tao_airflow.job.documents.formats import parse_literal
from tao_airflow.job.documents.nested import holds_unresolved, is_unresolved, pointer_of, to_plain, walk
from tao_airflow.job.documents.validation import meant_key, raise_if_errors, validate_into
from tao_airflow.job.fields import JobFields
from tao_airflow.job.overlay import overlay_errors
from tao_airflow.job.parts import Queue, Tracking


class TaoJob(JobFields):
    """One run of a container on GPU nodes. `docs/jobs.md` describes every field.

    `TaoJob(...)` checks what can be known when a DAG is parsed, and keeps Jinja strings and XComArgs as they are.
    """

    def __init__(self, /, **fields: Any) -> None:
        _validate(self, fields, draft=True)

    def to_dict(self) -> dict[str, Any]:
        """The fields that were given, as data that survives JSON unless it holds unresolved values."""
        return fit_for_json(to_plain(self.given()))


def parse_job(fields: Mapping[str, Any]) -> TaoJob:
    """The final, complete job. All text is literal."""
    job = TaoJob.__new__(TaoJob)
    _validate(job, fields, draft=False)
    return job


def parse_draft(fields: Mapping[str, Any]) -> TaoJob:
    """`TaoJob(**fields)`, for keys that may not be text."""
    job = TaoJob.__new__(TaoJob)
    _validate(job, fields, draft=True)
    return job


def tidy_fields(fields: Any, *, draft: bool = False) -> dict[str, Any]:
    """A plain copy of the fields that have a value, with what Jinja turned into text turned back."""
    if not isinstance(fields, Mapping | TaoJob):
        raise InvalidInput(f"A job is a mapping of keys such as image and command, not a {type(fields).__name__}.")
    tidy = {}
    for key, value in to_plain(fields).items():
        field = TaoJob.model_fields.get(key)
        if field and isinstance(value, str) and not (draft and is_unresolved(value)):
            if value.strip() in ("", "None") and (field.default is None or field.default_factory):
                continue
            if _is_collection(field.annotation) and value.lstrip().startswith(("{", "[")):
                value = _read_collection(key, value)
        if value is not None or not field:
            tidy[key] = value
    return tidy


def _read_collection(key: str, text: str) -> Any:
    # A shell command or a path may start with a bracket too, but not with a quote right after it.
    if key in ("command", "code") and not re.match(r"""\s*\[["']""", text):
        return text
    return to_plain({key: parse_literal(text, key)})[key]


def _is_collection(annotation: Any) -> bool:
    return any(
        get_origin(one) in (dict, list) or one in (Queue, Tracking) for one in (annotation, *get_args(annotation))
    )


def _validate(job: TaoJob, given: Mapping[str, Any], *, draft: bool) -> None:
    fields = tidy_fields(given, draft=draft)
    unresolved = {key: value for key, value in fields.items() if draft and holds_unresolved(value)}
    errors = validate_into(job, fields, draft=draft)
    unknown = {at[0] for at in errors} | unresolved.keys()
    if unknown:
        validate_into(job, {key: value for key, value in fields.items() if key in TaoJob.model_fields.keys() - unknown})
    # A misspelt key explains by itself why the field that it meant is absent.
    misspelt = {meant_key(key, TaoJob.model_fields) for key in fields.keys() - TaoJob.model_fields.keys()}
    overlay = fields.get("pod_overlay")
    raise_if_errors(
        "The job",
        [
            *errors.values(),
            *_foreign_values(fields, draft=draft),
            *(overlay_errors(overlay) if isinstance(overlay, dict) else ()),
            *errors_between_fields(job, unknown | misspelt, draft=draft),
        ],
    )
    if job.command:
        network, action = infer_names(job.command)
        job.__dict__.update(network_arch=job.network_arch or network, action=job.action or action)
    job.__dict__.update(unresolved)
    job.model_fields_set.update(unresolved)


def _foreign_values(fields: dict[str, Any], *, draft: bool) -> Iterator[str]:
    """The two free-form fields hold only what a file can."""
    for name in ("spec", "pod_overlay"):
        for at, value in walk(fields.get(name), (name,)) if isinstance(fields.get(name), dict) else ():
            if not isinstance(at[-1], str | int | float):
                yield f"{pointer_of(at)} has a key that is neither text nor a number. Put it in quotes."
            if not isinstance(value, str | int | float | dict | list | None) and not (draft and is_unresolved(value)):
                yield f"{pointer_of(at)} is a {type(value).__name__}. Use only text, numbers, lists and mappings."


def fit_for_json(fields: dict[str, Any]) -> dict[str, Any]:
    """JSON has neither number keys nor infinity. A spec with these becomes a Python literal, which is read back."""
    spec = fields.get("spec")
    changes = any(
        (isinstance(value, dict) and not all(isinstance(key, str) for key in value))
        or (isinstance(value, float) and not math.isfinite(value))
        for _, value in walk(spec)
    )
    return {**fields, "spec": repr(spec)} if changes and not holds_unresolved(spec) else fields
