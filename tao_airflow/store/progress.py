"""An attempt's history of steps and metrics."""

from collections.abc import Callable

import msgspec

from tao_airflow.errors import DamagedFile
from tao_airflow.store.decoding import JsonFile, Versioned, decode
from tao_airflow.store.store import Store
from tao_airflow.training.metrics.points import Point


class _Point(msgspec.Struct):
    line: int
    kpi: dict[str, float] = {}


class _ProgressFile(Versioned):
    value: list[_Point] | None = None


def read_progress(store: Store, job_id: str) -> list[Point]:
    """The status lines that the job has reported, those of earlier attempts first."""
    key = f"runs/{job_id}/progress.json"
    return _points(store, key, store.backend.read(key))


def update_progress(store: Store, job_id: str, change: Callable[[list[Point]], list[Point]]) -> None:
    key = f"runs/{job_id}/progress.json"

    def rewrite(data: bytes | None) -> bytes:
        return msgspec.json.encode(JsonFile(value=change(_points(store, key, data, set_aside=True))))

    store.backend.update(key, rewrite)


def _points(store: Store, key: str, data: bytes | None, *, set_aside: bool = False) -> list[Point]:
    """Curves are not worth a stuck job, so a damaged file reads as one point that says so."""
    if data is None:
        return []
    try:
        decode(path := store.path_of(key), data, _ProgressFile)
    except DamagedFile:
        if set_aside:
            store.backend.create(f"{key}.damaged", data)
        return [{"line": -(2**40), "damage": f"{path} was damaged, so metrics may be missing."}]
    return decode(path, data, JsonFile).value or []
