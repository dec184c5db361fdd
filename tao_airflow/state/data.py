"""What a job's data was when the job began."""

from msgspec import Struct


class DataSet(Struct, frozen=True):
    """An input, or a path under `data`."""

    source: str  # Its address, or its path in the pod.
    fingerprint: str | None = None  # Of its listing. None where that does not tell one state from another.
    files: int | None = None
    size: int | None = None  # In bytes.
