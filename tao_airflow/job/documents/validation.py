"""Validation that ends in one message. It names fields and never repeats a refused value, which may be a credential."""

import difflib
from collections.abc import Iterable
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from tao_airflow.errors import InvalidInput
from tao_airflow.job.documents.nested import Location, holds_unresolved, pointer_of

_MAX_ERRORS_SHOWN = 20
_WORDING = {
    "missing": "is missing. Add it.",
    "dict_type": "must be a mapping of keys to values.",
    "model_type": "must be a mapping of keys to values.",
    "list_type": "must be a list.",
    "string_type": "must be text. Put it in quotes.",
    "bool_type": "must be true or false.",
    "bool_parsing": "must be true or false.",
    "too_short": "is empty. Give at least one entry.",
    "invalid_key": "is not a known key. Remove it.",
    "literal_error": "must be {expected}.",
    "value_error": "{error}",
}
# What people call a key in Kubernetes, Docker or NVIDIA's recipe.
_SYNONYMS = {
    "gpus": "gpu_count",
    "gpu": "gpu_count",
    "num_gpus": "gpu_count",
    "nodes": "num_nodes",
    "env": "env_vars",
    "environment": "env_vars",
    "cmd": "command",
    "cmds": "command",
    "args": "command",
    "timeout": "run_timeout",
    "workdir": "code",
    **dict.fromkeys(("pip", "packages", "packages_to_install", "dependencies"), "requirements"),
    "labels": "tags",
    "retries": "infra_retries",
    "pvc": "claim",
    "claimName": "claim",
    "name": "claim",
}


class StrictModel(BaseModel):
    """A mapping with fixed keys. Its validator is built on first use, which keeps imports cheap."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, hide_input_in_errors=True)

    def given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in type(self).model_fields if name in self.model_fields_set}


Model = TypeVar("Model", bound=StrictModel)


def raise_if_errors(subject: str, errors: Iterable[str]) -> None:
    """Raise InvalidInput if there are any faults."""
    found = list(dict.fromkeys(errors))
    if len(found) == 1:
        raise InvalidInput(f"{subject} is not valid: {found[0]}")
    if found:
        lines = found[:_MAX_ERRORS_SHOWN] + [f"and {len(found) - _MAX_ERRORS_SHOWN} more."] * (
            len(found) > _MAX_ERRORS_SHOWN
        )
        raise InvalidInput(f"{subject} has {len(found)} faults:" + "".join(f"\n  - {line}" for line in lines))


def nearest_key(key: Any, known: list[str], cutoff: float = 0.6) -> str | None:
    by_lower_case = {name.lower(): name for name in reversed(known)}
    close = difflib.get_close_matches(str(key).lower()[:100], by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[close[0]] if close else None


def meant_key(key: Any, known: Iterable[str]) -> str:
    """The known key that was probably meant, or an empty string."""
    names, synonym = list(known), _SYNONYMS.get(key, "")
    return synonym if synonym in names else nearest_key(key, names) or ""


def unknown_key(key: Any, known: Iterable[str]) -> str:
    """What to say after the location of a key that is not among `known`."""
    names = list(dict.fromkeys(known))
    if nearest := meant_key(key, names):
        return f"is not a known key. Did you mean {nearest}?"
    return f"is not a known key. Use one of: {', '.join(names)}." if names else "is not a known key. Remove it."


def validated(model: type[Model], fields: dict[Any, Any], subject: str, *, draft: bool = False) -> Model:
    part = model.__new__(model)
    raise_if_errors(subject, validate_into(part, fields, draft=draft).values())
    return part


def validate_into(part: StrictModel, fields: dict[Any, Any], *, draft: bool = False) -> dict[Location, str]:
    """Validate `fields` into the blank `part`, and return the faults. In a draft, unresolved values have none."""
    try:
        part.__pydantic_validator__.validate_python(fields, self_instance=part)
    except ValidationError as error:
        details = error.errors(include_url=False)
    else:
        return {}
    errors, listed = {}, set()
    for detail in details:
        at = tuple(step for step in detail["loc"] if step != "[key]")
        about_key = at != detail["loc"] or detail["type"] in ("extra_forbidden", "invalid_key", "missing")
        if draft and not about_key and holds_unresolved(detail["input"]):
            continue
        if detail["type"] == "extra_forbidden":
            what = unknown_key(at[-1], _keys_at(type(part), at[:-1]))
            if what in listed and "Use one of" in what:
                what = "is not a known key either."
            listed.add(what)
        elif detail["type"] in _WORDING:
            what = _WORDING[detail["type"]].format(**detail.get("ctx", {}))
        else:
            what = detail["msg"].removeprefix("Input ") + "."
        errors[detail["loc"]] = f"{pointer_of(at)} {what}".lstrip()
    return errors


def _keys_at(model: type[StrictModel], at: Location) -> list[str]:
    for step in at:
        if step in model.model_fields:
            model = _part_in(model.model_fields[step].annotation) or model
    return list(model.model_fields)


def _part_in(annotation: Any) -> type[StrictModel] | None:
    if not get_args(annotation):
        return annotation if isinstance(annotation, type) and issubclass(annotation, StrictModel) else None
    return next(filter(None, map(_part_in, get_args(annotation))), None)
