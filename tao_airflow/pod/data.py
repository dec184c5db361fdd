"""Lets a job's pods see, of each input on a volume, the state that the job holds. See templates/pod/copies.sh."""

import posixpath
from collections.abc import Iterator
from typing import NamedTuple

from tao_airflow.job.documents.nested import Json
from tao_airflow.job.model import TaoJob
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.data import InputState

_ROOT = ".tao-root"


class _Held(NamedTuple):
    path: str
    state: InputState
    mount_path: str  # Of its volume.
    prefix: str  # What the names of staging's own files begin with, within that mount.
    readers: str  # The folder of the holds, in the pod.


def _held(job: TaoJob, attempt: Attempt) -> Iterator[_Held]:
    for number, (path, state) in enumerate(attempt.preparation.input_states.items()):
        if state.reader and (volume := job.volume_of(path)):
            folder, name = posixpath.split(posixpath.relpath(path, volume.mount_path))
            prefix = _ROOT if name == "." else posixpath.join(folder, f".tao-{name}")
            is_hidden = state.copy and name == "."  # The copy takes the place of the whole mount.
            readers = f"/tao/readers/{number}" if is_hidden else f"{posixpath.join(volume.mount_path, prefix)}.readers"
            yield _Held(path, state, volume.mount_path, prefix, readers)


def holds(job: TaoJob, attempt: Attempt) -> list[str]:
    return [f"{each.readers}/{each.state.reader}" for each in _held(job, attempt)]


def with_copies(mounts: list[Json], job: TaoJob, attempt: Attempt) -> list[Json]:
    """The mounts, with a newer copy over each input whose path still holds an older state for other jobs."""
    for each in _held(job, attempt):
        if each.state.copy:
            whole = next(mount for mount in mounts if mount["mountPath"] == each.mount_path)
            prefix = posixpath.join(whole.get("subPath", ""), each.prefix)
            if each.path == each.mount_path:
                mounts = [mount for mount in mounts if mount is not whole]
                mounts.append(whole | {"mountPath": each.readers, "subPath": f"{prefix}.readers"})
            mounts = [*mounts, whole | {"mountPath": each.path, "subPath": f"{prefix}.copies/{each.state.copy}/data"}]
    return mounts
