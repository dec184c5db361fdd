"""The `key=value` arguments of a TAO command, read as Hydra reads them."""

import re
from typing import Any, NamedTuple

from tao_airflow.job.documents.nested import MAX_DEPTH

# Stands for a value that only the pod can tell.
UNKNOWN: Any = object()

_OVERRIDE = re.compile(r"(~|\+{0,2})([A-Za-z_$][\w$-]*(?:\.[\w$-]+)*)(?:=(.*))?", re.ASCII | re.DOTALL)
_DIGITS = r"[0-9](?:_?[0-9])*"
_INTEGER = r"(?:0|[1-9](?:_?[0-9])*)"
_FLOAT = rf"(?:{_INTEGER}\.(?:{_DIGITS})?|\.{_DIGITS}|{_INTEGER})(?:e[-+]?{_DIGITS})?|inf|nan"
_TOKEN = re.compile(r"""\s*(?:([][{}:,])|"([^"]*)"|'([^']*)'|([-\w/+.$%*@?| \t]+))\s*""", re.ASCII)
_PLAIN = re.compile(r"[-\w/+.$%*@?|: \t]*", re.ASCII)
_CONSTANTS = {"true": True, "false": False, "null": None}


class Override(NamedTuple):
    prefix: str  # None, or + to add a key, ++ to add or set one, ~ to delete one.
    path: tuple[str, ...]
    value: Any


def read_override(argument: str) -> Override:
    """Raises ValueError, with the rest of a sentence, for an argument that Hydra cannot read."""
    found = _OVERRIDE.fullmatch(argument)
    if not found or (found[3] is None and found[1] != "~"):
        if re.match(r"[^=]*\[\d+\][^=]*=", argument):
            raise ValueError("has an index in brackets. On the command line, write it like sources.0.image_dir.")
        raise ValueError("is not of the form key=value. Join the two with =, and leave out blanks.")
    return Override(found[1], tuple(found[2].split(".")), _value(found[3] or ""))


def _value(text: str) -> Any:
    # Interpolations, escapes and functions are left to Hydra.
    if re.search(r"\$\{|\\|\w\(.*\)", text):
        return UNKNOWN
    if _PLAIN.fullmatch(text):
        return _scalar(text.strip())
    tokens = list(_TOKEN.finditer(text))
    try:
        if sum(len(token[0]) for token in tokens) != len(text):
            raise ValueError
        tokens.reverse()
        value = _element(tokens, 0)
        if tokens:
            raise ValueError
    except (ValueError, IndexError):
        raise ValueError(
            "has a value that Hydra cannot read. Write a list as [1,2] without blanks, and put other values with "
            "commas, = or brackets into the spec."
        ) from None
    return value


def _element(tokens: list[re.Match[str]], depth: int) -> Any:
    """Takes one value off the end of `tokens`."""
    token = tokens.pop()
    if token[1] in ("[", "{") and depth < MAX_DEPTH:
        return _container(tokens, "]" if token[1] == "[" else "}", depth + 1)
    if token[2] is not None or token[3] is not None:
        return token[2] or token[3] or ""
    if token[1] not in (None, ":"):
        raise ValueError
    text = token[0]
    while tokens and (tokens[-1][1] == ":" or tokens[-1][4]):
        text += tokens.pop()[0]
    return _scalar(text.strip())


def _container(tokens: list[re.Match[str]], end: str, depth: int) -> Any:
    items: list[Any] = []
    while tokens[-1][1] != end:
        if items and tokens.pop()[1] != ",":
            raise ValueError
        if end == "]":
            items.append(_element(tokens, depth))
        elif (key := tokens.pop()[4]) and tokens.pop()[1] == ":":
            items.append((_scalar(key.strip()), _element(tokens, depth)))
        else:
            raise ValueError
    tokens.pop()
    return items if end == "]" else dict(items)


def _scalar(text: str) -> Any:
    if len(text) < 400 and re.fullmatch(rf"[-+]?{_INTEGER}", text):
        return int(text)
    if len(text) < 400 and re.fullmatch(rf"[-+]?(?:{_FLOAT})", text, re.IGNORECASE):
        return float(text)
    return _CONSTANTS.get(text.lower(), text)
