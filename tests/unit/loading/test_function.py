"""The shipped source runs in a fresh interpreter, which has nothing of this file."""

import base64
import json
import math as maths
import os.path
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest

from tao_airflow.errors import InvalidInput
from tao_airflow.loading.shipping.function import job_fields
from tao_airflow.pod.templates import script

SIZES = (2, 3)
LOCK = threading.Lock()


@dataclass
class Box:
    side: int


def area(box):
    return box.side**2


def call(tmp_path, function, *args, **kwargs):
    runner = script("function.py").replace("/tao/work", str(tmp_path))
    for name, content in job_fields(function, {"args": args, "kwargs": kwargs}, runner, "python", ())[
        "supporting_files"
    ].items():
        (tmp_path / Path(name).name).write_bytes(base64.b64decode(content))
    done = subprocess.run([sys.executable, "-I", tmp_path / "run.py"], capture_output=True, text=True)
    return done.stderr if done.returncode else json.loads((tmp_path / "returned").read_text())


def test_a_function_takes_along_the_imports_constants_and_definitions_that_it_uses(tmp_path):
    offset = 0.5

    @pytest.mark.skip
    async def total(scale: "Unknown", name=os.path.basename("/a/é")) -> threading.Lock:  # noqa: B008, F821, PTH119
        text = """two
lines"""
        return {
            name: [maths.ceil(scale * area(Box(side)) + offset) for side in SIZES],
            "text": text,
            "path": Path("/a"),
        }

    assert call(tmp_path, total, 2) == {"é": [9, 19], "text": "two\nlines", "path": "/a"}
    assert "def call(" not in (tmp_path / "call.json").read_text()


def test_a_traceback_points_at_the_users_file_and_line(tmp_path):
    def broken():
        return area(None)

    error, line = call(tmp_path, broken), area.__code__.co_firstlineno + 1
    assert f'File "{__file__}", line {line}, in area\n    return box.side**2\n' in error
    assert "run.py" not in error


def test_what_is_not_json_is_named(tmp_path):
    def uses_lock():
        return LOCK

    def returns_set(value=None):
        return {value}

    with pytest.raises(InvalidInput, match="uses_lock uses LOCK, a lock"):
        call(tmp_path, uses_lock)
    with pytest.raises(InvalidInput, match="must be JSON: one holds a set"):
        call(tmp_path, returns_set, {1})
    with pytest.raises(InvalidInput, match="over 512 KiB"):
        call(tmp_path, returns_set, "a b" * 200_000)
    with pytest.raises(InvalidInput, match=r"literal credential is in kwargs\.password"):
        call(tmp_path, returns_set, password="hunter2")
    with pytest.raises(InvalidInput, match="Define it with `def`"):
        call(tmp_path, lambda: 1)
    assert "return value holds a set" in call(tmp_path, returns_set)
