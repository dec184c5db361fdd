"""Builds what the cluster would show of a Job, stating only what differs."""

from tao_airflow.engine.diagnosis.assessment import assess
from tao_airflow.job.model import parse_job
from tao_airflow.pod.facts import update_pod_facts
from tao_airflow.state import labels
from tao_airflow.state.record import timestamp
from tao_airflow.state.snapshot import JobSnapshot

NOW = 1_800_000_000


def tao_job(**fields):
    place = {"volumes": [{"claim": "data", "mount_path": "/data"}], "results_root": "/data/results"}
    return parse_job({"image": "example.org/trainer:1", "command": "train", **place, **fields})


def job(*conditions, suspend=False, backoff_limit=0, **status):
    held = [{"type": each, "status": "True"} if isinstance(each, str) else each for each in conditions]
    spec = {"suspend": suspend, "backoffLimit": backoff_limit}
    return {"metadata": {"name": "job", "uid": "job"}, "spec": spec, "status": {"conditions": held, **status}}


def ended(code, at=0, *, reason="Error", stopped=False, note=""):
    report = f"lines=0\nstopped={'1' * stopped}\nnote={note}\n"
    times = {"startedAt": timestamp(NOW - 60), "finishedAt": timestamp(NOW + at)}
    return {"terminated": {"exitCode": code, "reason": reason, "message": report, **times}}


def running():
    return {"running": {"startedAt": timestamp(NOW - 60)}}


def pod(state=None, *, rank=0, name=None, node="", created=0, deleted=None, conditions=(), **status):
    name = name or f"job-abc123-{rank}-aaaaa"
    metadata = {"name": name, "uid": name, "annotations": {labels.RANK: str(rank)}}
    metadata["creationTimestamp"] = timestamp(NOW - 100 + created)
    if deleted is not None:
        metadata |= {"deletionTimestamp": timestamp(NOW + deleted + 120), "deletionGracePeriodSeconds": 120}
    end = (state or {}).get("terminated")
    phase = (
        ("Failed" if end["exitCode"] else "Succeeded")
        if end
        else "Running"
        if "running" in (state or {})
        else "Pending"
    )
    containers = [{"name": "tao", "state": state}] if state else []
    spec = {} if node is None else {"nodeName": node or f"gpu-{rank}"}
    held = [{"status": "True", **each} for each in conditions]
    return {
        "metadata": metadata,
        "spec": spec,
        "status": {"phase": phase, "containerStatuses": containers, "conditions": held, **status},
    }


def event(about, reason, message):
    return {"about": about["metadata"]["uid"], "reason": reason, "message": message}


def judged(manifest, *pods, events=(), autoscaled=False, **fields):
    snapshot = JobSnapshot(manifest, list(pods), events=list(events))
    return assess(tao_job(**fields), snapshot, update_pod_facts({}, snapshot, NOW), autoscaled=autoscaled)
