"""What a hook tells whoever watches the job. The wrapper relays the lines of one file."""

import contextlib
import json
import os
import sys
from pathlib import Path

WORK = Path("/tao/work")
_told = set()


def _append(line):
    with contextlib.suppress(OSError), (WORK / "reports").open("a", encoding="utf-8", errors="replace") as file:
        file.write(line + "\n")


def report(values):
    _append(json.dumps(values))


def say(text):
    with contextlib.suppress(OSError, ValueError):
        print(f"tao: {text}", file=sys.stderr, flush=True)


def warn(text):
    """Once for each pod. The job's status has it too."""
    text = " ".join(text.split())[:500]
    if text not in _told and os.environ.get("LOCAL_RANK", "0") == "0":
        _told.add(text)
        say(f"warning: {text}")
        _append(f"!{text}")


def step_aside(framework, why):
    why = why if isinstance(why, str) else f"{type(why).__name__}: {why}"
    warn(f"The hook for {framework} steps aside, and does not save this training: {why}")


def release_of(package):
    return tuple(int(part) for part in sys.modules[package].__version__.split(".")[:2])
