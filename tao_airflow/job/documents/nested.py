"""Nested data as users give it: mappings, lists and scalars, some of which Airflow has yet to resolve."""

import enum
import math
import numbers
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tao_airflow.errors import InvalidInput

MAX_DEPTH = 50
MAX_VALUES = 100_000

Json = dict[str, Any]
Location = tuple[Any, ...]

_JINJA = re.compile(r"\{[{%]")
_UNSENDABLE = re.compile("[\0\ud800-\udfff]")


def is_unresolved(value: Any) -> bool:
    """Whether Airflow will replace the value before the task runs: a Jinja string, an XComArg or a DagParam."""
    if isinstance(value, str):
        return _JINJA.search(value) is not None
    return not isinstance(value, os.PathLike) and callable(getattr(value, "resolve", None))


def holds_unresolved(value: Any) -> bool:
    return any(is_unresolved(item) for _, item in walk(value))


def walk(value: Any, at: Location = ()) -> Iterator[tuple[Location, Any]]:
    """Every value with its location, containers before what they hold."""
    yield at, value
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from walk(item, (*at, key))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from walk(item, (*at, index))


def map_texts(value: Any, change: Callable[[str, Location], str], at: Location = ()) -> Any:
    """A copy in which each text is what `change` makes of it and its location. Keys stay as they are."""
    if isinstance(value, dict):
        return {key: map_texts(item, change, (*at, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(item, change, (*at, index)) for index, item in enumerate(value)]
    return change(value, at) if isinstance(value, str) else value


def pointer_of(at: Sequence[Any]) -> str:
    """A location as people write it: `volumes[0].claim`."""
    text = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in at).removeprefix(".")
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:300])


def to_plain(value: Any) -> Any:
    """A copy made of dicts, lists and built-in scalars. Other objects are left for validation to judge."""
    count = 0

    def convert(item: Any, at: Location) -> Any:
        nonlocal count
        count += 1
        if len(at) > MAX_DEPTH:
            raise InvalidInput(f"{pointer_of(at[:3])} is nested more than {MAX_DEPTH} levels deep. Flatten it.")
        if count > MAX_VALUES:
            raise InvalidInput(
                f"{pointer_of(at[:1])} holds more than {MAX_VALUES:,} values. Put bulk data on a volume."
            )
        if callable(getattr(type(item), "given", None)):
            item = item.given()
        if isinstance(item, Mapping):
            return {_scalar(key, at): convert(inner, (*at, key)) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [convert(inner, (*at, index)) for index, inner in enumerate(item)]
        return _scalar(item, at)

    return convert(value, ())


def _scalar(value: Any, at: Location) -> Any:
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, str | os.PathLike):
        text = str(value)
        if _UNSENDABLE.search(text):
            raise InvalidInput(
                f"{pointer_of(at) or 'A key'} holds a NUL byte or half a surrogate pair, which no process can be "
                "given. Remove it."
            )
        return text
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value


def finite_or_text(value: Any) -> Any:
    """JSON has no infinity."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def deep_merge(below: Any, above: Any, replace: Callable[[Any, Any], Any] = lambda below, above: above) -> Any:
    """Mappings merge key by key at every depth; anything else replaces what is below."""
    if not (isinstance(below, Mapping) and isinstance(above, Mapping)):
        return replace(below, above)
    return {**below, **{key: deep_merge(below.get(key), value, replace) for key, value in above.items()}}
