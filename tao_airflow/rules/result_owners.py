"""Whether a job's results are its alone. Where two places may be the same, they count as the same."""

import posixpath
import re

from tao_airflow.model.job import TaoJob, parse_job
from tao_airflow.model.job_parts import Volume
from tao_airflow.model.job_values import is_within, normal_path, overlap
from tao_airflow.model.plain import walk
from tao_airflow.model.record import TERMINAL, Record
from tao_airflow.model.run import Run
from tao_airflow.rules.retry import plan_retry


def is_finished(run: Run) -> bool:
    """This attempt is over, and none that does not exist yet will follow it."""
    return run.settled and (bool(run.retried_by) or plan_retry(parse_job(run.job), run) is None)


def is_root(run: Run) -> bool:
    if run.results_dir.startswith("s3://"):
        return run.results_dir.count("/") < 3
    return any(is_within(mount.path, run.results_dir) for mount in parse_job(run.job).mounts)


def objection(run: Run, record: Record, other: Run | None) -> str:
    """Why the job of `record` stands against deleting the results of `run`, if it does. Another tool's has no run."""
    if other and other.results_deleted:
        return ""
    ours, theirs = run.results_dir, record.results_dir.rstrip("/")
    if other:
        ours, theirs = _place(run, ours), _place(other, theirs)
        if ours.startswith("/") != theirs.startswith("/"):  # One is on an overlay's volume, which may be any.
            ours, theirs = run.results_dir, other.results_dir
    if is_within(theirs, ours):
        return f"it holds the results of job {record.id}"
    finished = is_finished(other) if other else record.state in TERMINAL
    if not finished and (is_within(ours, theirs) or (other and _reads(other, run))):
        return f"job {record.id} uses it and has not finished"
    return ""


def _place(run: Run, path: str) -> str:
    """A name for a pod path that is the same however the volume is mounted."""
    volume = parse_job(run.job).volume_of(path)
    return _top(run, volume) + path.removeprefix(volume.mount_path) if volume else path


def _top(run: Run, volume: Volume) -> str:
    source = f"nfs:{volume.nfs.server}{volume.nfs.path}" if volume.nfs else f"claim:{run.namespace}/{volume.claim}"
    return posixpath.join(source, volume.sub_path or "").rstrip("/")


def _reads(other: Run, run: Run) -> bool:
    job, ours = parse_job(other.job), _place(run, run.results_dir)
    if any(overlap(address.rstrip("/"), ours) for address in job.inputs.values()):
        return True
    return any(_mentions(job, path) for path in _spellings(other, job, ours)) or any(
        is_within(_top(other, volume), ours) for volume in job.volumes
    )


def _spellings(other: Run, job: TaoJob, place: str) -> list[str]:
    """The paths by which a job's pods would know a place."""
    tops = [(volume.mount_path, _top(other, volume)) for volume in job.volumes]
    return [place, *(normal_path(path + place.removeprefix(top)) for path, top in tops if is_within(place, top))]


def _mentions(job: TaoJob, path: str) -> bool:
    whole_name = re.compile(re.escape(path) + r"(?![-\w.])")
    texts = [job.command, job.pre_commands, job.post_commands, job.env_vars, job.spec]
    return any(isinstance(text, str) and whole_name.search(text) for _, text in walk(texts))
