"""One key of a job's spec, for a form that offers it: its type, and the value that it has."""

import json
from dataclasses import dataclass
from typing import Any

from tao_airflow.job.documents.nested import holds_unresolved, is_unresolved
from tao_airflow.job.documents.pointers import MISSING, get_at, steps, with_value
from tao_airflow.job.model import TaoJob
from tao_airflow.training.tao.invocation import invocation_of
from tao_airflow.training.tao.networks.schema import Field, Type
from tao_airflow.training.tao.spec.merging import Merge, converted
from tao_airflow.training.tao.spec.prepare import UNBOUND, with_overrides

# NVIDIA's forms also ask for at least 1 where 0 works, as for workers. These are the keys for which it does not.
_NEVER_ZERO = ("num_epochs", "batch_size", "checkpoint_interval", "validation_interval")
_MAX_CHARS_SHOWN = 80


@dataclass(frozen=True)
class SpecField:
    pointer: str
    schema: Type | None
    field: Field | None  # None where TAO's facts do not have the key.
    value: Any  # The job's own.

    @classmethod
    def of(cls, job: TaoJob, pointer: str) -> "SpecField":
        invocation = None if holds_unresolved(job.command) else invocation_of(job)
        schema = invocation.schema if invocation else None
        spec = with_overrides(job, job.spec, UNBOUND) if invocation and isinstance(job.spec, dict) else job.spec
        return cls(pointer, schema, schema.field_at(steps(pointer)) if schema else None, get_at(spec, steps(pointer)))

    def type_in_words(self) -> str | None:
        return self.field.type.in_words() if self.field and self.field.type.name != "any" else None

    def value_in_words(self) -> str:
        if self.value is None and self.field and self.field.default not in (None, "", MISSING):
            return f"{shown(self.field.default)} (TAO's default)"
        return "none" if self.value in (None, MISSING) else shown(self.value)

    def errors(self, typed: Any) -> list[str]:
        if not self.schema or not self.field:
            return []
        # Entries of lists need their list, which the check of the whole spec has.
        at = steps(self.pointer)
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


def shown(value: Any) -> str:
    text = "set when the DAG runs" if is_unresolved(value) else value
    text = text if isinstance(text, str) else json.dumps(text, default=lambda _: "…")
    return text if len(text) <= _MAX_CHARS_SHOWN else f"{text[:_MAX_CHARS_SHOWN]}…"
