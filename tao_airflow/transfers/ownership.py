"""Whether a job's results are its alone. Where two places may be the same, they count as the same."""

import posixpath
import re

from tao_airflow.job.clouds import in_bucket, is_whole_bucket
from tao_airflow.job.documents.nested import walk
from tao_airflow.job.model import TaoJob
from tao_airflow.job.parts import Volume
from tao_airflow.job.values import is_within, normal_path, overlap
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.record import TERMINAL, Record
from tao_airflow.state.retry import needs_no_more_care
from tao_airflow.state.stored_job import job_of


def is_root(attempt: Attempt) -> bool:
    if in_bucket(attempt.results_dir):
        return is_whole_bucket(attempt.results_dir)
    return any(is_within(mount.path, attempt.results_dir) for mount in job_of(attempt).mounts)


def deletion_conflict(attempt: Attempt, record: Record, other: Attempt | None) -> str:
    """Why the job of `record` stands against deleting the results of `attempt`, if it does. Another tool's has none."""
    if other and other.results_deleted:
        return ""
    ours, theirs = attempt.results_dir, record.results_dir.rstrip("/")
    if other:
        ours, theirs = _place(attempt, ours), _place(other, theirs)
        if ours.startswith("/") != theirs.startswith("/"):  # One is on an overlay's volume, which may be any.
            ours, theirs = attempt.results_dir, other.results_dir
    if is_within(theirs, ours):
        return f"it holds the results of job {record.id}"
    if any(is_within(ours, f"{theirs}/{folder}") for folder in ("tao-logs", record.action or "tao-logs")):
        return f"it lies among the results of job {record.id}"
    finished = needs_no_more_care(other) if other else record.state in TERMINAL
    if not finished and (is_within(ours, theirs) or (other and _reads(other, attempt))):
        return f"job {record.id} uses it and has not finished"
    return ""


def _place(attempt: Attempt, path: str) -> str:
    """A name for a pod path that is the same however the volume is mounted."""
    volume = job_of(attempt).volume_of(path)
    return _top(attempt, volume) + path.removeprefix(volume.mount_path) if volume else path


def _top(attempt: Attempt, volume: Volume) -> str:
    source = f"nfs:{volume.nfs.server}{volume.nfs.path}" if volume.nfs else f"claim:{attempt.namespace}/{volume.claim}"
    return posixpath.join(source, volume.sub_path or "").rstrip("/")


def _reads(other: Attempt, attempt: Attempt) -> bool:
    job, ours = job_of(other), _place(attempt, attempt.results_dir)
    if any(overlap(address.rstrip("/"), ours) for address in job.inputs.values()):
        return True
    return any(_mentions(job, path) for path in _spellings(other, job, ours)) or any(
        is_within(_top(other, volume), ours) for volume in job.volumes
    )


def _spellings(other: Attempt, job: TaoJob, place: str) -> list[str]:
    """The paths by which a job's pods would know a place."""
    tops = [(volume.mount_path, _top(other, volume)) for volume in job.volumes]
    return [place, *(normal_path(path + place.removeprefix(top)) for path, top in tops if is_within(place, top))]


def _mentions(job: TaoJob, path: str) -> bool:
    whole_name = re.compile(re.escape(path) + r"(?![-\w.])")
    texts = [job.command, job.pre_commands, job.post_commands, job.env_vars, job.spec]
    return any(isinstance(text, str) and whole_name.search(text) for _, text in walk(texts))
