"""Reads the store's JSON files, each with its format version, and writes them back."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import msgspec

from tao_airflow.errors import DamagedFile, NewerFormat
from tao_airflow.state.attempt import FORMAT_VERSION, Attempt
from tao_airflow.store.unknown_fields import with_unknown_fields

T = TypeVar("T")


class Versioned(msgspec.Struct):
    format_version: int = FORMAT_VERSION


class JsonFile(Versioned):
    value: Any = None


def decode(path: str, data: bytes, kind: type[T]) -> T:
    """`path` names the file in an error."""
    try:
        version = msgspec.json.decode(data, type=Versioned).format_version
        if version > FORMAT_VERSION:
            raise NewerFormat(
                f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade tao-airflow here."
            )
        if kind is Attempt:
            return cast(T, Attempt.from_stored(msgspec.json.decode(data, type=dict[str, Any])))
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedFile(f"{path} is damaged: {error}. It was left as it is; repair it or restore a backup.") from None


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
