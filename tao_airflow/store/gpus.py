"""The history of an attempt's GPUs. It is not worth a stuck job, so a damaged one reads as empty."""

from collections.abc import Iterable

from tao_airflow.store.store import Store
from tao_airflow.training.gpus.history import GpuHistory
from tao_airflow.training.gpus.samples import Sample


def _file(job_id: str) -> str:
    return f"runs/{job_id}/gpus"


def gpu_history(store: Store, job_id: str) -> GpuHistory:
    return store.read_expendable(_file(job_id), GpuHistory)


def add_samples(store: Store, job_id: str, samples: Iterable[Sample]) -> GpuHistory:
    in_order = sorted(samples, key=lambda each: each.at)

    def add(history: GpuHistory) -> GpuHistory:
        for sample in in_order:
            history.add(sample)
        return history

    return store.update_expendable(_file(job_id), GpuHistory, add)
