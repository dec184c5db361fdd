"""Reads the store's versioned files, and writes them back with what a newer release or another tool has added."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import msgspec

from tao_airflow.errors import DamagedFile, NewerFormat
from tao_airflow.state.attempt import FORMAT_VERSION, Attempt

T = TypeVar("T")
# These are replaced as a whole, so the rest of the old value would not be true of the new one.
_REPLACED = ("wait", "obstacle", "outcome")


class Versioned(msgspec.Struct):
    format_version: int = FORMAT_VERSION


class JsonFile(Versioned):
    value: Any = None


def decode(path: str, data: bytes, kind: type[T]) -> T:
    """`path` names the file in an error."""
    try:
        require_readable(path, msgspec.json.decode(data, type=Versioned).format_version, FORMAT_VERSION)
        if kind is Attempt:
            return cast(T, Attempt.from_stored(msgspec.json.decode(data, type=dict[str, Any])))
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedFile(f"{path} is damaged: {error}. It was left as it is; repair it or restore a backup.") from None


def require_readable(path: str, version: int, newest: int) -> None:
    if version > newest:
        raise NewerFormat(
            f"{path} has format {version}, and this release reads up to {newest}. Upgrade tao-airflow here."
        )


def decode_or_empty(path: str, data: bytes | None, kind: type[T]) -> T:
    """A file that is missing or damaged reads as `kind()`."""
    with suppress(DamagedFile):
        if data is not None:
            return decode(path, data, kind)
    return kind()


def indented(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n"


def compact_encoder(data: bytes | None, value: object) -> Callable[[], bytes]:
    """For a large `value`, read from `data` and about to change. Merging is slow, and only for unknown fields."""
    if data is None or msgspec.json.encode(value) == data:
        return lambda: msgspec.json.encode(value)
    stored, before = msgspec.json.decode(data), msgspec.to_builtins(value)
    return lambda: msgspec.json.encode(with_unknown_fields(stored, before, msgspec.to_builtins(value)))


def indented_encoder(data: bytes | None, value: object) -> Callable[[], bytes]:
    """For a record or an attempt, read from `data` and about to change."""
    stored, before = msgspec.json.decode(data or b""), _as_stored(value)
    return lambda: indented(with_unknown_fields(stored, before, _as_stored(value)))


def _as_stored(value: object) -> Any:
    return value.to_stored() if isinstance(value, Attempt) else msgspec.to_builtins(value)


def with_unknown_fields(stored: Any, before: Any, after: Any) -> Any:
    """`before` is what this release could read of `stored`, and `after` is that with its change."""
    if before == after:
        return stored
    if all(isinstance(value, list) for value in (stored, before, after)) and after[: len(before)] == before:
        return [*stored, *after[len(before) :]]
    if not all(isinstance(value, dict) for value in (stored, before, after)):
        return after
    merged = {key: value for key, value in stored.items() if key in after or key not in before}
    for key, value in after.items():
        is_kept = key in stored and key in before and (key not in _REPLACED or before[key] == value)
        merged[key] = with_unknown_fields(stored[key], before[key], value) if is_kept else value
    return merged
