"""A form's fields against the jobs that it offers: the values that these have, and the types that TAO takes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tao_airflow.job.documents.nested import holds_unresolved, is_unresolved
from tao_airflow.job.documents.pointers import MISSING, get_at, steps, with_value
from tao_airflow.job.model import TaoJob
from tao_airflow.loading.form import FormFields
from tao_airflow.training.tao.invocation import invocation_of
from tao_airflow.training.tao.networks.schema import Field, Type
from tao_airflow.training.tao.spec.check import check_spec
from tao_airflow.training.tao.spec.merging import Merge, converted
from tao_airflow.training.tao.spec.prepare import UNBOUND, with_overrides

_TYPED_LATER = "{{ typed }}"
# NVIDIA's forms also ask for at least 1 where 0 works, as for workers. These are the keys for which it does not.
_NEVER_ZERO = ("num_epochs", "batch_size", "checkpoint_interval", "validation_interval")
_MAX_CHARS_SHOWN = 80


@dataclass(frozen=True)
class _SpecField:
    pointer: str
    schema: Type | None
    field: Field | None  # None where TAO's facts do not have the key.
    value: Any  # The job's own.
    kind: str | None  # Of that value, or else of those that the form's other jobs agree on.

    @classmethod
    def of(cls, job: TaoJob, pointer: str, offered: Sequence[TaoJob]) -> "_SpecField":
        invocation = None if holds_unresolved(job.command) else invocation_of(job)
        schema = invocation.schema if invocation else None
        spec = with_overrides(job, job.spec, UNBOUND) if invocation and isinstance(job.spec, dict) else job.spec
        at = steps(pointer)
        value = get_at(spec, at)
        values = [get_at(other.spec, at) for other in offered] if value in (None, MISSING) else [value]
        kinds = {_kind_of(each) for each in values if each not in (None, MISSING)}
        return cls(
            pointer, schema, schema.field_at(at) if schema else None, value, kinds.pop() if len(kinds) == 1 else None
        )

    def type_in_words(self) -> str | None:
        return self.field.type.in_words() if self.field and self.field.type.name != "any" else self.kind

    def value_in_words(self) -> str:
        if self.value is None and self.field and self.field.default not in (None, "", MISSING):
            return f"{_shown(self.field.default)} (TAO's default)"
        return "none" if self.value in (None, MISSING) else _shown(self.value)

    def errors(self, typed: Any) -> list[str]:
        at = steps(self.pointer)
        if not self.schema or not self.field or self.field.type.name == "any":
            is_other = self.kind and typed is not None and _kind_of(typed) != self.kind
            return [f"{self.pointer} must be {self.kind}, but is {_kind_of(typed) or 'text'}."] if is_other else []
        # Entries of lists need their list, which the check of the whole spec has.
        if any(isinstance(step, int) for step in at):
            return []
        if mistakes := Merge(self.schema, with_value({}, at, typed)).mistakes:
            return [mistake.removeprefix("spec.") for mistake in mistakes]
        if not isinstance(typed, int | float | str) or self.field.type.name not in ("int", "float"):
            return []
        if self.field.minimum is None or self.field.minimum < 0:
            return []
        least = self.field.minimum if at[-1] in _NEVER_ZERO else 0
        return [f"{self.pointer} must be {least:g} or more."] * (converted(self.field.type, typed) < least)


def _kind_of(value: Any) -> str | None:
    """None for text, which may stand for anything. A whole number does not rule out a fraction."""
    kinds = ((bool, "true or false"), (int | float, "a number"), (list, "a list"))
    return next((words for kind, words in kinds if isinstance(value, kind)), None)


def _shown(value: Any) -> str:
    text = "set when the DAG runs" if is_unresolved(value) else value
    text = text if isinstance(text, str) else json.dumps(text, default=lambda _: "…")
    return text if len(text) <= _MAX_CHARS_SHOWN else f"{text[:_MAX_CHARS_SHOWN]}…"


def describe_fields(jobs: Mapping[str, TaoJob | None], form: FormFields) -> dict[str, str]:
    """For each field, what to type and what an empty one keeps. A job is None where it comes from an XCom."""
    known = {name: job for name, job in jobs.items() if job}
    if len(known) < len(jobs):
        return {}
    texts = {
        key: _keeps({name: _shown(getattr(job, key)) for name, job in known.items()})
        for key in ("gpu_count", "num_nodes")
    }
    for key in (*form.spec_keys, *form.data_paths):
        if key.startswith("/"):
            texts[key] = _keeps({name: _shown(get_at(job.inputs, (key,)) or "none") for name, job in known.items()})
            continue
        fields = {name: _SpecField.of(job, key, [*known.values()]) for name, job in known.items()}
        kind, *others = {field.type_in_words() for field in fields.values()}
        typed = f"{kind.capitalize()}. " if kind and not others and key in form.spec_keys else ""
        texts[key] = typed + _keeps({name: field.value_in_words() for name, field in fields.items()})
    return texts


def _keeps(values: Mapping[str, str]) -> str:
    distinct = {*values.values()}
    told = distinct.pop() if len(distinct) == 1 else "; ".join(f"{value} for {name}" for name, value in values.items())
    return f"Leave it empty to keep the job's own value: {told}."


def check_unchanged(job: TaoJob, form: FormFields) -> None:
    """Refuses the mistakes in a job that nothing typed into the form can mend."""
    if form.images or not isinstance(job.spec, dict):
        return
    spec = job.spec
    for key in (*form.spec_keys, *form.data_paths):
        if not key.startswith("/") and get_at(spec, steps(key)) is not None:
            spec = with_value(spec, steps(key), _TYPED_LATER)
    check_spec(job.model_copy(update={"spec": spec} | ({"num_nodes": 1} if form.max_nodes else {})), draft=True)


def type_errors(job: TaoJob, overrides: Mapping[str, Any], offered: Sequence[TaoJob]) -> list[str]:
    """Whatever the image's version is: a key's type does not change, and whoever typed it is there to correct it."""
    job = job.model_copy(update={"image": overrides.get("image", job.image)})
    typed = overrides.get("spec_values", {})
    return [error for key, value in typed.items() for error in _SpecField.of(job, key, offered).errors(value)]
