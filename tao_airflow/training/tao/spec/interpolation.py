"""OmegaConf's `${...}` in a spec's values, as far as it can be followed outside the pod."""

import re
from collections.abc import Iterator
from typing import Any

from tao_airflow.job.documents.nested import Location
from tao_airflow.job.documents.pointers import MISSING, get_at

_INTERPOLATION = re.compile(r"(?<!\\)\$\{\s*(\.*)([\w.\[\]-]+)\s*\}")


def references(text: str, at: Location) -> Iterator[Location]:
    """The locations that the OmegaConf interpolations in a value point at."""
    return (_target(found, at) for found in _INTERPOLATION.finditer(text))


def _target(found: re.Match[str], at: Location) -> Location:
    start = at[: -len(found[1])] if found[1] else ()
    return (*start, *(int(step) if step.isdecimal() else step for step in re.findall(r"[\w-]+", found[2])))


def resolved_text(spec: dict[Any, Any], at: Location, variables: dict[str, str]) -> str | None:
    """The text at a location with its interpolations filled in, or None where only the pod can tell."""
    budget = 100

    def resolve(place: Location) -> str:
        nonlocal budget
        budget -= 1
        value = get_at(spec, place)
        if budget < 0 or not isinstance(value, str | int) or value == MISSING:
            return "${}"
        text = re.sub(r"\$\{oc\.env:(\w+)\}", lambda found: variables.get(found[1], "${}"), str(value))
        return _INTERPOLATION.sub(lambda found: resolve(_target(found, place)), text)

    text = resolve(at)
    return None if "${" in text else text
