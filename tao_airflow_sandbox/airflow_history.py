"""Keeps the demo's DAG runs from one start to the next, so that the jobs in its store keep their tasks."""

import contextlib
import dataclasses
import json
import shutil
import sqlite3
from pathlib import Path

from tao_airflow_sandbox.airflow_local import Identity

_FILE = "identity.json"
# What was unfinished would wait for jobs on a cluster that is gone.
_END_UNFINISHED = """
    update task_instance set state = 'failed', trigger_id = null
        where state not in ('success', 'failed', 'skipped', 'upstream_failed', 'removed');
    update dag_run set state = 'failed' where state in ('queued', 'running');
    delete from "trigger";
"""


def keep(home: Path, identity: Identity) -> None:
    (home / _FILE).write_text(json.dumps(dataclasses.asdict(identity)))


def take_up(home: Path) -> Identity:
    """For a stopped Airflow. A home that is damaged, or is of another version, is deleted."""
    with contextlib.suppress(OSError, ValueError, TypeError, sqlite3.Error):
        identity = Identity(**json.loads((home / _FILE).read_text()))
        if identity.version == Identity.version:
            with contextlib.closing(sqlite3.connect(home / "airflow.db")) as database:
                database.executescript(_END_UNFINISHED)
            return identity
    shutil.rmtree(home, ignore_errors=True)
    return Identity()
