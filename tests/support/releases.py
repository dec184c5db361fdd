"""The released code, from git's history."""

import io
import subprocess
import tarfile
from pathlib import Path

import pytest

FIRST_RELEASE, LAST_RELEASE = "2330ee5", "fe85f44"


def unpack_release(commit, folder):
    """Returns the folder, for the front of Python's path."""
    command = ["git", "archive", commit, "tao_airflow", "templates"]
    if (archive := subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)).returncode:
        pytest.xfail(f"This checkout lacks the commit {commit}. Run `git fetch --unshallow`.")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder
