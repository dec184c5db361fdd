"""The job as an attempt stores it. It was checked when it was submitted, and is never checked as input again.

So a later release can tighten a check or change a default, and an older one can meet a new key, while the job runs.
"""

from collections.abc import Mapping
from typing import Any

from tao_airflow.job.command import infer_names
from tao_airflow.job.documents.formats import parse_literal
from tao_airflow.job.documents.nested import to_plain
from tao_airflow.job.model import TaoJob, fit_for_json
from tao_airflow.job.parts import Nfs, Queue, Tracking, Volume
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.migrations import FORMAT_1_DEFAULTS


def resolved_fields(job: TaoJob) -> dict[str, Any]:
    """Every field that has a value, with the defaults of the day."""
    fields = {name: getattr(job, name) for name in TaoJob.model_fields} | {"nccl_probe": job.needs_nccl_probe}
    return fit_for_json({name: to_plain(value) for name, value in fields.items() if value is not None})


def job_of(attempt: Attempt) -> TaoJob:
    return read_stored_job(attempt.job)


def read_stored_job(stored: Mapping[str, Any]) -> TaoJob:
    """Keys that this release does not know are ignored."""
    fields = FORMAT_1_DEFAULTS | {name: value for name, value in stored.items() if value is not None}
    if "action" not in fields or "network_arch" not in fields:
        fields = dict(zip(("network_arch", "action"), infer_names(fields["command"]), strict=True)) | fields
    if isinstance(fields.get("spec"), str):
        fields["spec"] = parse_literal(fields["spec"], "spec")
    if "queue" in fields:
        fields["queue"] = Queue.model_construct(**fields["queue"])
    if "tracking" in fields:
        fields["tracking"] = Tracking.model_construct(**fields["tracking"])
    fields["volumes"] = [
        Volume.model_construct(
            **volume | {"nfs": Nfs.model_construct(**volume["nfs"])} if volume.get("nfs") else volume
        )
        for volume in fields.get("volumes", ())
    ]
    return TaoJob.model_construct(**fields)
