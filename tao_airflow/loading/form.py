"""What whoever triggers a DAG may change in a job. They are not trusted; the DAG's author is."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tao_airflow.errors import InvalidInput
from tao_airflow.job.credential_lint import find_credentials
from tao_airflow.job.documents.formats import parse_value
from tao_airflow.job.documents.nested import pointer_of, to_plain, walk
from tao_airflow.job.documents.pointers import MISSING, steps
from tao_airflow.job.documents.validation import raise_if_errors, unknown_key
from tao_airflow.job.values import is_within, read_pod_path, read_uri, read_whole, read_word

_OWN_KEYS = ("job", "image", "gpu_count", "num_nodes")
DRY_RUN = "dry_run"
_MAX_VALUE_CHARS = 4096
# Octal and base 60 to YAML, and a thousand or a fraction depending on the country.
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?(?:0[0-9]+|[0-9.]+(?:[:,\s][0-9.]+)+)")
_PATH_LIKE = re.compile(r"^[/~]|://|(?:^|/)\.\.(?:/|$)")


@dataclass(frozen=True)
class FormFields:
    """The fields that the author offers.

    A data path is either a path into the spec, or the pod path of one of the job's `inputs`.
    """

    jobs: Sequence[str]
    images: Sequence[str] = ()
    spec_keys: Sequence[str] = ()
    data_paths: Sequence[str] = ()
    data_roots: Sequence[str] = ()
    max_gpus: int | None = None
    max_nodes: int | None = None

    def __post_init__(self) -> None:
        keys = [*_OWN_KEYS, DRY_RUN, *self.spec_keys, *self.data_paths]
        errors = [f"{pointer_of([key])} is offered twice. Keep one." for key in keys if keys.count(key) > 1]
        if not self.jobs:
            errors.append("jobs is empty. Give at least one, as in {'DINO': 'jobs/dino.yaml'}.")
        if self.data_paths and not self.data_roots:
            errors.append("data_paths needs data_roots, the folders or bucket prefixes from which users may choose.")
        for root in self.data_roots:
            try:
                _read_place(root)
            except ValueError as error:
                errors.append(f"an entry of data_roots {error}")
        for name, limit in (("max_gpus", self.max_gpus), ("max_nodes", self.max_nodes)):
            if limit is not None and (not isinstance(limit, int) or limit < 1):
                errors.append(f"{name} must be a whole number above 0, or None to leave the field out.")
        raise_if_errors("The form", errors)
        for pointer in (*self.spec_keys, *(path for path in self.data_paths if not path.startswith("/"))):
            steps(pointer)


def read_form(
    typed: Mapping[str, Any],
    form: FormFields,
    *,
    other_keys: Collection[str] = (),
    check: Callable[[str, dict[str, Any]], list[str]] = lambda name, overrides: [],
) -> tuple[str, dict[str, Any]]:
    """The chosen job's name and the `overrides` for it. `other_keys` are the DAG's own params, which are let be.

    `check` finds further faults in what could be read, so that all are told at once.
    """
    readers = _readers(form)
    errors, values = [], {}
    for key, value in to_plain(typed).items():
        if key not in readers:
            errors += [] if key in other_keys else [f"{pointer_of([key])} {unknown_key(key, [*readers, *other_keys])}"]
        elif value is not None and str(value).strip():
            try:
                values[key] = readers[key](_harmless(key, value))
            except ValueError as error:
                errors.append(str(error) if isinstance(error, InvalidInput) else f"{key} {error}")

    job = values.pop("job", form.jobs[0])
    overrides = {key: values.pop(key) for key in _OWN_KEYS if key in values}
    inputs = {key: values.pop(key) for key in list(values) if key.startswith("/")}
    overrides |= {key: value for key, value in (("inputs", inputs), ("spec_values", values)) if value}
    raise_if_errors("The form", [*errors, *check(job, overrides)])
    return job, overrides


def _readers(form: FormFields) -> dict[str, Callable[[Any], Any]]:
    readers: dict[str, Callable[[Any], Any]] = {"job": lambda value: _one_of(value, form.jobs)}
    if form.images:
        readers["image"] = lambda value: _one_of(value, form.images)
    if gpus := form.max_gpus:
        readers["gpu_count"] = lambda value: read_whole(value, 1, gpus)
    if nodes := form.max_nodes:
        readers["num_nodes"] = lambda value: read_whole(value, 1, nodes)
    for key in form.spec_keys:
        readers[key] = partial(_read_spec_value, key, form.data_roots)
    for key in form.data_paths:
        readers[key] = partial(_read_data_path, read_uri if key.startswith("/") else read_pod_path, form.data_roots)
    return readers


def _harmless(key: str, value: Any) -> Any:
    if len(str(value)) > _MAX_VALUE_CHARS:
        raise ValueError(f"is longer than {_MAX_VALUE_CHARS} characters. Shorten it.")
    if find_credentials({key: value}):
        raise ValueError("looks like a credential, which a form would show to others. Ask the DAG's author for it.")
    for _, item in walk(value):
        if isinstance(item, dict) or (isinstance(item, str) and "{" in item):
            raise ValueError("holds braces. A form takes plain values and lists, and no ${...} or templates.")
    return value


def _one_of(value: Any, choices: Sequence[str]) -> str:
    if (choice := read_word(value)) not in choices:
        raise ValueError(f"must be one of: {', '.join(choices)}.")
    return choice


def _read_spec_value(key: str, roots: Sequence[str], value: Any) -> Any:
    if isinstance(value, str):
        if _AMBIGUOUS_NUMBER.fullmatch(value.strip()):
            raise ValueError('is ambiguous. Write a number as 1000 or 0.5, a list as [1, 2], and text in "quotes".')
        # Checked again, because escapes within quotes can spell anything.
        value = _harmless(key, to_plain({key: parse_value(value.strip(), key)})[key])
    for _, item in walk(value):
        if item == MISSING or (isinstance(item, float) and not math.isfinite(item)):
            raise ValueError(f"is {item}. Give a value, or leave the field empty.")
        if isinstance(item, str) and _PATH_LIKE.search(item.strip()):
            _read_data_path(_read_place, roots, item)
    return value


def _read_data_path(read_place: Callable[[Any], str], roots: Sequence[str], value: Any) -> str:
    # After a link, `..` leads elsewhere than it seems to.
    if ".." in read_word(value).split("/"):
        raise ValueError("holds `..`. Write the path in full.")
    place = read_place(value)
    if not any(is_within(place, _read_place(root)) for root in roots):
        allowed = f"Choose one under {' or '.join(roots)}." if roots else "This form allows none."
        raise ValueError(f"is a path outside the allowed folders. {allowed}")
    return place


def _read_place(value: Any) -> str:
    text = read_word(value)
    return read_uri(text) if "://" in text else read_pod_path(text)
