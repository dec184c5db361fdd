"""A form's fields against the jobs that it offers: the values that these have, and the types that TAO takes."""

from collections.abc import Mapping
from typing import Any

from tao_airflow.job.documents.pointers import get_at, steps, with_value
from tao_airflow.job.documents.validation import raise_if_errors
from tao_airflow.job.model import TaoJob
from tao_airflow.loading.form import FormFields
from tao_airflow.training.tao.spec.check import check_spec
from tao_airflow.training.tao.spec.fields import SpecField, shown

_TYPED_LATER = "{{ typed }}"


def describe_fields(jobs: Mapping[str, TaoJob | None], form: FormFields) -> dict[str, str]:
    """For each field, what to type and what an empty one keeps. A job is None where it comes from an XCom."""
    known = {name: job for name, job in jobs.items() if job}
    if len(known) < len(jobs):
        return {}
    texts = {
        key: _keeps({name: shown(getattr(job, key)) for name, job in known.items()})
        for key in ("gpu_count", "num_nodes")
    }
    for key in (*form.spec_keys, *form.data_paths):
        if key.startswith("/"):
            texts[key] = _keeps({name: shown(get_at(job.inputs, (key,)) or "none") for name, job in known.items()})
            continue
        fields = {name: SpecField.of(job, key) for name, job in known.items()}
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


def check_types(job: TaoJob, overrides: Mapping[str, Any]) -> None:
    """Whatever the image's version is: a key's type does not change, and whoever typed it is there to correct it."""
    job = job.model_copy(update={"image": overrides.get("image", job.image)})
    typed = overrides.get("spec_values", {})
    raise_if_errors(
        "The form", [error for key, value in typed.items() for error in SpecField.of(job, key).errors(value)]
    )
