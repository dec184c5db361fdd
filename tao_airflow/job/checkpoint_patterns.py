"""`checkpoint` as a pattern: as in a shell, and `**` stands for any number of folders."""

import re

_TOKEN = re.compile(r"(?:^|(?<=/))\*\*(?:/|$)|\[[!^]?\]?[^\]/]*\]|\\.|.", re.S)
_VISIBLE = "[^/.][^/]*"
_MAX_DEPTH = 8


def is_pattern(choice: int | str | None) -> bool:
    return isinstance(choice, str) and choice not in ("latest", "best")


def as_regex(pattern: str) -> str:
    """One that Python and every awk read alike."""
    return f"^{''.join(map(_translated, _TOKEN.findall(pattern)))}$"


def _translated(token: str) -> str:
    wildcards = {"**/": f"({_VISIBLE}/)*", "**": _VISIBLE, "*": "[^/]*", "?": "[^/]"}
    if token.startswith("[") and len(token) > 2:
        return re.sub(r"^\[!", "[^", token)
    return wildcards.get(token) or re.sub(r"[][\\^$.|?*+(){}]", r"\\\g<0>", token[-1])


def fixed_start(pattern: str) -> str:
    """The shell pattern at or below whose matches all checkpoints lie."""
    return re.split(r"(?:^|/)\*\*/", pattern)[0]


def at_each_depth(pattern: str) -> list[str]:
    """For a shell, which has no `**`."""
    return list(dict.fromkeys(re.sub(r"(?<![^/])\*\*/", "*/" * depth, pattern) for depth in range(_MAX_DEPTH)))
