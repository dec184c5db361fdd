"""The history of an attempt's GPUs. It is not worth a stuck job, so a damaged one reads as empty."""

from collections.abc import Iterable
from typing import Any

import msgspec

from tao_airflow.errors import DamagedFile
from tao_airflow.store.store import Store
from tao_airflow.training.gpus.history import GpuHistory
from tao_airflow.training.gpus.samples import Sample


def _file(job_id: str) -> str:
    return f"runs/{job_id}/gpus"


def _decoded(stored: Any) -> GpuHistory:
    try:
        return msgspec.convert(stored or {}, GpuHistory, str_keys=True)
    except msgspec.ValidationError:
        return GpuHistory()


def gpu_history(store: Store, job_id: str) -> GpuHistory:
    try:
        return _decoded(store.read_json(_file(job_id)))
    except DamagedFile:
        return GpuHistory()


def add_samples(store: Store, job_id: str, samples: Iterable[Sample]) -> GpuHistory:
    history, in_order = GpuHistory(), sorted(samples, key=lambda each: each.at)

    def add(stored: Any) -> GpuHistory:
        nonlocal history
        history = _decoded(stored)
        for sample in in_order:
            history.add(sample)
        return history

    try:
        store.update_json(_file(job_id), add)
    except DamagedFile:
        store.replace_json(_file(job_id), add(None))
    return history
