"""Kubernetes' `$(NAME)` in a container's command and variables. It halves `$$`, and keeps a name that is not set."""

import re
import shlex
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

_SYNTAX = re.compile(r"\$(?:\$|\(([^)]*)\))")
_SHELL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# A job fills these in, and Kubernetes does not: they may be part of an inline script.
_PLACEHOLDER = re.compile(r"(?<=\{)(?=(?:config_path|job_id|results_dir)\})")


class _Reference(NamedTuple):
    name: str


def _pieces(text: str, is_set: Callable[[str], bool]) -> Iterator[str | _Reference]:
    literal, position = "", 0
    for found in _SYNTAX.finditer(text):
        literal, position = literal + text[position : found.start()], found.end()
        if found[1] and _SHELL_NAME.fullmatch(found[1]) and is_set(found[1]):
            yield from filter(None, (literal, _Reference(found[1])))
            literal = ""
        else:
            literal += "$" if found[1] is None else found[0]
    yield from filter(None, [literal + text[position:]])


def _is_plain(pieces: list[str | _Reference]) -> bool:
    return all(isinstance(piece, str) and not _PLACEHOLDER.search(piece) for piece in pieces)


def as_command(words: list[str], names: Collection[str], *, more_names: bool) -> str | list[str]:
    """A list, or a shell command if it refers to variables, which a sweep or an override may yet change.

    With `more_names`, as from `envFrom`, only the pod knows whether a name outside `names` is set.
    """

    def quoted(piece: str | _Reference) -> str:
        if isinstance(piece, str):
            first, *rest = _PLACEHOLDER.split(piece)
            return "''".join(map(shlex.quote, [first, *rest]))
        return f'"${piece.name}"' if piece.name in names else f'"${{{piece.name}-\\$({piece.name})}}"'

    split = [list(_pieces(word, lambda name: more_names or name in names)) for word in words]
    if all(map(_is_plain, split)):
        return ["".join(map(str, pieces)) for pieces in split]
    return " ".join("".join(map(quoted, pieces)) or "''" for pieces in split)


def as_value(text: str, is_set: Callable[[str], bool]) -> tuple[str, bool]:
    """A variable's value, and whether it is for the kubelet to expand rather than for `env_vars`."""
    pieces = list(_pieces(text, is_set))
    if _is_plain(pieces):
        return "".join(map(str, pieces)), False
    return "".join(each.replace("$", "$$") if isinstance(each, str) else f"$({each.name})" for each in pieces), True
