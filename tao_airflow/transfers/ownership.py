"""Whether a job's results are its alone. Where two places may be the same, they count as the same."""

import posixpath
import re
from functools import cached_property

from tao_airflow.job.clouds import in_bucket, is_whole_bucket
from tao_airflow.job.documents.nested import walk
from tao_airflow.job.model import TaoJob
from tao_airflow.job.parts import Volume
from tao_airflow.job.values import is_within, normal_path, overlap
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.record import TERMINAL, Record
from tao_airflow.state.stored_job import job_of


def is_root(attempt: Attempt) -> bool:
    if in_bucket(attempt.results_dir):
        return is_whole_bucket(attempt.results_dir)
    return any(is_within(mount.path, attempt.results_dir) for mount in job_of(attempt).mounts)


class Footprint:
    """Where an attempt writes and reads. Each is compared with many others, so it is worked out once."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt

    @cached_property
    def job(self) -> TaoJob:
        return job_of(self.attempt)

    @cached_property
    def place(self) -> str:
        """A name for its results that is the same however the volume is mounted."""
        volume = self.job.volume_of(path := self.attempt.results_dir)
        return self._top(volume) + path.removeprefix(volume.mount_path) if volume else path

    @cached_property
    def location(self) -> str:
        """Its results as MLflow's registry names them."""
        return self.job.location_of(self.attempt.results_dir)

    def places_beside(self, other: "Footprint") -> tuple[str, str]:
        # One is on an overlay's volume, which may be any.
        if self.place.startswith("/") != other.place.startswith("/"):
            return self.attempt.results_dir, other.attempt.results_dir
        return self.place, other.place

    def uses(self, other: "Footprint") -> bool:
        """Whether it writes in or around the other's results, or reads them."""
        place = other.place
        if overlap(*self.places_beside(other)) or any(is_within(top, place) for _, top in self._tops):
            return True
        if any(overlap(address.rstrip("/"), place) for address in self.job.inputs.values()):
            return True
        in_pod = [normal_path(path + place.removeprefix(top)) for path, top in self._tops if is_within(place, top)]
        if self._has_other_mounts:
            in_pod.append(other.attempt.results_dir)
        return any(
            path in self._text and re.search(re.escape(path) + r"(?![-\w.])", self._text) for path in (place, *in_pod)
        )

    @cached_property
    def _has_other_mounts(self) -> bool:
        return len(self.job.mounts) > len(self.job.volumes)

    @cached_property
    def _tops(self) -> list[tuple[str, str]]:
        return [(volume.mount_path, self._top(volume)) for volume in self.job.volumes]

    @cached_property
    def _text(self) -> str:
        job = self.job
        texts = [job.command, job.pre_commands, job.post_commands, job.env_vars, job.spec]
        return "\n".join(text for _, text in walk(texts) if isinstance(text, str))

    def _top(self, volume: Volume) -> str:
        nfs = volume.nfs
        source = f"nfs:{nfs.server}{nfs.path}" if nfs else f"claim:{self.attempt.namespace}/{volume.claim}"
        return posixpath.join(source, volume.sub_path or "").rstrip("/")


def deletion_conflict(own: Footprint, other: Footprint | Record) -> str:
    """Why the other job's results stand against deleting ours, if they do. Another tool's job has only a record."""
    if isinstance(other, Record):
        job_id, action, ours, theirs = other.id, other.action, own.attempt.results_dir, other.results_dir.rstrip("/")
        if other.state not in TERMINAL and ours != theirs and is_within(ours, theirs):
            return f"job {job_id} uses it and has not finished"
    elif other.attempt.results_deleted:
        return ""
    else:
        job_id, action, (ours, theirs) = other.attempt.id, other.job.action, own.places_beside(other)
    if is_within(theirs, ours):
        return f"it holds the results of job {job_id}"
    if any(is_within(ours, f"{theirs}/{folder}") for folder in ("tao-logs", action or "tao-logs")):
        return f"it lies among the results of job {job_id}"
    return ""
