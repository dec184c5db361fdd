"""Finds literal credentials in jobs, manifests and messages. It reports where they are, never what they are."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from tao_airflow.errors import InvalidInput
from tao_airflow.job.credential_patterns import (
    credential_spans,
    first_token_shape,
    has_token_shape,
    is_literal,
    is_sensitive_name,
    line_of,
)
from tao_airflow.job.documents.nested import MAX_DEPTH, Location, is_unresolved, pointer_of
from tao_airflow.job.documents.validation import StrictModel
from tao_airflow.job.parts import find_secret_ref

REDACTED = "<redacted>"


def find_credentials(value: Any) -> list[str]:
    """The paths of the fields that hold a credential."""
    return list(_findings(value))


def _findings(value: Any) -> dict[str, int | None]:
    """With the first line that has one, in a text of several."""
    scrubber = _Scrubber()
    scrubber.clean(value, ())
    return {pointer_of(at) or "the text": line for at, line in scrubber.found.items()}


def lint(value: Any, allowed: Any = ()) -> None:
    """`allowed` is the job's `allow_literals`, which need not have been validated yet."""
    names = allowed if isinstance(allowed, list | tuple) else ()
    _refuse({path: line for path, line in _findings(value).items() if not _is_allowed(path, names)})


def lint_source(path: str, text: str, allowed: Collection[str]) -> None:
    """Code names passwords in too many ways to judge, so only what has the shape of a known token counts."""
    if (start := first_token_shape(text)) is not None and not _is_allowed(path, allowed):
        _refuse({path: text.count("\n", 0, start) + 1})


def _is_allowed(path: str, allowed: Collection[object]) -> bool:
    return any(
        path == name or path.startswith((f"{name}.", f"{name}[", f"{str(name).rstrip('/')}/")) for name in allowed
    )


def _refuse(found: dict[str, int | None]) -> None:
    if found:
        places = [f"{path} (line {line})" if line else path for path, line in found.items()]
        raise InvalidInput(
            f"A literal credential is in {', '.join(places[:20])}, where Airflow and Kubernetes would show it. "
            'Keep it in a Variable or Connection and list it in the job\'s secrets, as in {NAME: "variable:key"}. '
            "Then use $NAME in the command, or ${oc.env:NAME} in the spec. "
            f"If it is none, add allow_literals: {json.dumps(list(found)[:20], ensure_ascii=False)} to the job."
        )


def scrub(value: Any) -> Any:
    """A copy in which each credential reads `<redacted>`. The text around one stays."""
    return _Scrubber().clean(value, ())


class _Scrubber:
    def __init__(self) -> None:
        self.found: dict[Location, int | None] = {}

    def clean(self, value: Any, at: Location, name: str = "") -> Any:
        """`name` is what the value is stored under: its key, its variable's name or the flag before it."""
        if len(at) > 2 * MAX_DEPTH:
            return self._redact(at[:3])
        if isinstance(value, StrictModel):
            value = value.given()
        if isinstance(value, Mapping):
            return self._mapping(value, at)
        if isinstance(value, list | tuple):
            items = self._items(value, at, name)
            return tuple(items) if isinstance(value, tuple) else items
        if isinstance(value, str | int) and is_sensitive_name(name) and is_literal(name, str(value)):
            return self._redact(at)
        return self._text(value, at) if isinstance(value, str) else value

    def _redact(self, at: Location, line: int | None = None) -> str:
        self.found.setdefault(at, line)
        return REDACTED

    def _text(self, text: str, at: Location) -> str:
        pieces, position = [], 0
        for start, end in credential_spans(text):
            pieces += [text[position:start], self._redact(at, line_of(text, start, end))]
            position = end
        return "".join(pieces) + text[position:]

    def _mapping(self, mapping: Mapping[Any, Any], at: Location) -> dict[Any, Any]:
        clean: dict[Any, Any] = {}
        for key, value in mapping.items():
            shown = self._text(key, (*at, REDACTED)) if isinstance(key, str) else key
            here = (*at, shown)
            if at[-1:] == ("secrets",) and "spec" not in at and isinstance(value, str | int):
                refers = find_secret_ref(value) or is_unresolved(value) or value == REDACTED
                clean[shown] = value if refers and not has_token_shape(str(value)) else self._redact(here)
            elif mapping.get("kind") == "Secret" and key in ("data", "stringData") and isinstance(value, Mapping):
                clean[shown] = {one: self._redact((*here, one)) if item else item for one, item in value.items()}
            else:
                clean[shown] = self.clean(value, here, _name_of(key, mapping, at))
        return clean

    def _items(self, items: list[Any] | tuple[Any, ...], at: Location, name: str) -> list[Any]:
        clean, flag, logs_in = [], "", False
        for index, item in enumerate(items):
            is_flag = isinstance(item, str) and item.startswith("-")
            clean.append(self.clean(item, (*at, index), name if is_flag else flag or name))
            logs_in = logs_in or (isinstance(item, str) and item == "login")
            flag = item if is_flag and item.startswith("--") and "=" not in item else ""
            if logs_in and is_flag and item == "-p":
                flag = "--password"
        return clean


def _name_of(key: Any, mapping: Mapping[Any, Any], at: Location) -> str:
    if key == "value":
        return str(mapping.get("name", ""))
    holds_files = at[-1:] in (("supporting_files",), ("binaryData",), ("log_metrics",)) or (
        at[-1:] == ("data",) and "." in str(key) and "spec" not in at
    )
    return "" if holds_files else str(key)
