"""Turns a line of raw output into the lines that a person is meant to read.

A carriage return usually starts a progress bar again. But TAO's launcher takes every line with `[...]` for a bar, and
prints it after a carriage return and without its newline. So only what looks like a bar may be dropped.
"""

import re
from itertools import pairwise

MAX_LINE_CHARS = 2000
_MAX_PARTS = 2000
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f]")
_CURSOR_UP = "\x1b[A"
_TQDM_END = r"(?:it/s|s/it|B/s)[^][]{0,400}\]"
_BAR = re.compile(rf"\d%(?:\||\s*$)|{_TQDM_END}|\[[=#>.\- ]{{8,}}\]|[█━]{{2}}|^\W{{0,2}}\s*$")
_DIGITS = re.compile(r"[\d.]+|\s+")
_BAR_AND_MORE = re.compile(rf"(.*\d:\d\d[^][]{{0,40}}{_TQDM_END})\s*(\S.*)")
# Where the line that followed was joined to one that had lost its newline.
_JOINED = re.compile(
    r"(?<=[\])'\"])(?=Traceback \(most|(?:[a-z_]+\.)*[A-Z]\w*(?:Error|Exception): )"
    r'|(?<=[^\s:])(?=  File "|\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d+ (?:- )?\[TAO|Execution status: )'
)


def without_escapes(text: str) -> str:
    text = _ESCAPES.sub("", text[: 4 * MAX_LINE_CHARS])
    return text if len(text) <= MAX_LINE_CHARS else f"{text[:MAX_LINE_CHARS]}…"


def visible_lines(line: str) -> list[str]:
    """Without colours, and with only the last state of a progress bar."""
    line = line.rstrip("\r\n")
    if "\r" not in line and not line.endswith(_CURSOR_UP):
        return [without_escapes(line)]
    parts = [without_escapes(part) for part in line.rsplit("\r", _MAX_PARTS)[-_MAX_PARTS:]]
    parts = [piece for part in parts for piece in _unjoined(part)]
    kept = [part for part, following in pairwise(parts) if not is_redrawn(part, following)]
    # A nested bar ends each of its states with a newline, and moves the cursor back up.
    return kept if line.endswith(_CURSOR_UP) and _BAR.search(parts[-1]) else [*kept, parts[-1]]


def _unjoined(part: str) -> list[str]:
    if "]" not in part:
        return [part]
    after_bar = _BAR_AND_MORE.fullmatch(part) if "/s" in part or "s/it" in part else None
    return [after_bar[1], *_JOINED.split(after_bar[2])] if after_bar else _JOINED.split(part)


def is_redrawn(part: str, following: str) -> bool:
    """A bar, or a counter: a line without brackets that comes again with other numbers."""
    return bool(_BAR.search(part)) or ("[" not in part and _DIGITS.sub("", part) == _DIGITS.sub("", following))
