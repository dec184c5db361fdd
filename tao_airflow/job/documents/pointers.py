"""Paths into a spec, such as `dataset.train_data_sources[0].image_dir`."""

import re
from typing import Any

from tao_airflow.errors import InvalidInput
from tao_airflow.job.documents.nested import Location, is_unresolved, pointer_of

POINTER = r"[^.\[\]\s]+(?:\[[0-9]{1,4}\])*(?:\.[^.\[\]\s]+(?:\[[0-9]{1,4}\])*)*"
MISSING = "???"


def steps(pointer: str) -> Location:
    if not isinstance(pointer, str) or not re.fullmatch(POINTER, pointer):
        raise InvalidInput(
            f"{pointer_of([pointer])} is no path into a spec. Write one like dataset.sources[0].image_dir."
        )
    return tuple(int(index) if index else key for index, key in re.findall(r"\[([0-9]+)\]|([^.\[\]]+)", pointer))


def get_at(spec: Any, at: Location) -> Any:
    """The value at a location, or None."""
    for step in at:
        if isinstance(spec, list) and str(step).isdecimal() and int(step) < len(spec):
            spec = spec[int(step)]
        elif isinstance(spec, dict):
            spec = spec.get(step)
        else:
            return None
    return spec


def with_value(spec: Any, at: Location, value: Any, done: Location = ()) -> Any:
    """A copy with the value set. Missing mappings are made, and a list may grow by one entry."""
    if not at:
        return value
    if is_unresolved(spec) and not isinstance(spec, str):
        return spec
    step, rest = at[0], at[1:]
    if spec in (None, "", MISSING):
        spec = [] if isinstance(step, int) else {}
    if isinstance(spec, dict) and (isinstance(step, str) or step in spec):
        return {**spec, step: with_value(spec.get(step), rest, value, (*done, step))}
    if isinstance(spec, list) and isinstance(step, int) and step <= len(spec):
        return [*spec[:step], with_value(get_at(spec, (step,)), rest, value, (*done, step)), *spec[step + 1 :]]
    found = f"a list of {len(spec)}" if isinstance(spec, list) else "a mapping" if isinstance(spec, dict) else "a value"
    raise InvalidInput(
        f"{pointer_of((*done, *at))} cannot be set, because {pointer_of(('spec', *done))} is {found}. "
        "Correct the path or the spec."
    )
