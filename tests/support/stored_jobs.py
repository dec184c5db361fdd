"""Fills a store with jobs that never ran, through the store's own calls."""

import math
import time

from msgspec.structs import replace

from tao_airflow.engine.planning import Plan
from tao_airflow.engine.records import new_record
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.attempt_parts import ArchiveState, Cleanup, LogStream
from tao_airflow.state.log_cursor import Cursor
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.state.record import TERMINAL, Record, Transition, timestamp
from tao_airflow.state.sites import ClusterRef
from tao_airflow.state.task_ref import TaskRef
from tao_airflow.store.progress import update_progress
from tests.support.snapshots import tao_job

IMAGE = "nvcr.io/nvidia/tao/tao-toolkit:7.1.0-pyt"


def record_of(job_id, state="COMPLETE", *, began=1.7e9, ended=1.7e9, platform="kubernetes", message="Done."):
    steps = [(began, "PENDING", "The record is open."), (began + 40, "RUNNING", "Running."), (ended, state, message)]
    return Record(
        schema_version=1,
        id=job_id,
        platform=platform,
        backend_ref=f"tao/{job_id}",
        image=IMAGE,
        network_arch="dino",
        action="train",
        results_dir=f"/data/results/{job_id}",
        storage_tier="A",
        submitted_at=timestamp(began),
        transitions=[
            Transition(timestamp(at), *rest, "agent") for at, *rest in steps[: {"PENDING": 1, "RUNNING": 2}.get(state)]
        ],
        terminal_state=state if state in TERMINAL else None,
        redacted=True,
    )


def add_job(store, job_id, state="COMPLETE", *, dag_id="nightly", ago=0, hours=1, gpus=2, nodes=1, **extras):
    """`logs` has a list of segments for each rank, `epochs` gives it curves, and the rest are fields of its run."""
    logs, epochs = extras.pop("logs", ()), extras.pop("epochs", 0)
    end = time.time() - ago * 3600
    start, over = end - hours * 3600, state in TERMINAL
    pods = [
        PodFacts(f"{job_id}-{rank}-abcde", rank, f"gpu-{rank + 1}", start, start, start, end if over else None)
        for rank in range(0 if state == "PENDING" else nodes)
    ]
    streams = [LogStream(pod.name, "tao", pod.rank, whole=True) for pod in pods[: len(logs)]]
    job = {
        "image": IMAGE,
        "command": "train",
        "results_root": "s3://bucket/runs",
        "gpu_count": gpus,
        "num_nodes": nodes,
    }
    fields = {
        "cluster": ClusterRef(),
        "origin": TaskRef("", dag_id, "scheduled__1", "train.status") if dag_id else None,
        "outcome": Outcome(state, state.title(), "It ended.") if over else None,
        "pods": {pod.name: pod for pod in pods},
        "archive": ArchiveState({stream.name: stream for stream in streams}),
        "ended_at": end if over else None,
        "finalized": over,
        "cleanup": Cleanup(is_done=over),
    } | extras
    place = {"results_dir": f"s3://bucket/runs/{job_id}", "namespace": "tao"}
    run = Attempt(id=job_id, key=job_id, job=job, requested_at=start - 40, **place, **fields)
    record = record_of(job_id, state, began=run.requested_at, ended=end, message=run.outcome.headline if over else "")
    record.retry_of, record.err_class = run.retry_of, run.outcome and run.outcome.err_class
    store.open(run, record)
    for stream, segments in zip(streams, logs, strict=True):
        offset = 0
        for number, text in enumerate(segments, 1):
            offset += len(text)
            store.archive(job_id, stream).append(number, Cursor(offset=offset), text)
    if epochs:
        points = [
            {"line": at + 1, "epoch": at, "max_epoch": 11, "kpi": {"train_loss": math.exp(-at / 4), "val_mAP": at / 20}}
            | {"at": start + (at + 1) / epochs * (end - start)}
            for at in range(epochs)
        ]
        update_progress(store, job_id, lambda _: points)
    return run


def opened(store, key="key", **changes):
    run = replace(Plan(tao_job(), ClusterRef(), "tao").first_attempt(key), **changes)
    return store.open(run, new_record(run, 0))


def mark(store, job_id, state, message=""):
    change = Transition("2026-01-01T00:00:00+00:00", state, message, "poller")
    return store.update_record(job_id, lambda record: record.add_transition(change))
