"""Finds the last jobs that had something in common, such as a folder, without reading every record."""

import hashlib
from contextlib import suppress
from typing import Any

import msgspec

from tao_airflow.errors import DamagedFile, InvalidInput
from tao_airflow.state.attempt import Attempt
from tao_airflow.store.store import Store

_MAX_JOBS = 20  # Of one subject.
_Rows = list[tuple[str, str]]  # A job's id and a subject's digest, the oldest first. `gc` prunes rows by that id.


def remember(store: Store, subject: Any, job_id: str) -> None:
    """`subject` is JSON, of which only a digest is stored."""
    digest = _digest(subject)

    def add(stored: _Rows) -> _Rows:
        rows = list(dict.fromkeys([*stored, (job_id, digest)]))
        outdated = [row for row in rows if row[1] == digest][:-_MAX_JOBS]
        return [row for row in rows if row not in outdated]

    store.update_expendable(_file(digest), _Rows, add)


def recall(store: Store, *subjects: Any) -> list[Attempt]:
    """The last attempt of each job, subject by subject and the newest first. What cannot be read is left out."""
    digests, found = list(map(_digest, subjects)), []
    files = {name: store.read_expendable(name, _Rows) for name in set(map(_file, digests))}
    for digest in digests:
        for job_id in [job_id for job_id, its in reversed(files[_file(digest)]) if its == digest]:
            with suppress(DamagedFile, InvalidInput):
                found.append(store.latest_attempt(job_id))
    return found


def _digest(subject: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(subject, order="sorted")).hexdigest()[:32]


def _file(digest: str) -> str:
    return f"recent/{digest[0]}"
