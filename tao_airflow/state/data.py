"""What a job's data was when the job began."""

from msgspec import Struct


class DataSet(Struct, frozen=True):
    """An input, or a path under `data`."""

    source: str  # Its address, or its path in the pod.
    fingerprint: str | None = None  # Of its listing. None where that does not tell one state from another.
    files: int | None = None
    size: int | None = None  # In bytes.

    @property
    def is_path(self) -> bool:
        return self.source.startswith("/")

    def __str__(self) -> str:
        files = "" if self.files is None else f", {self.files:,} file{'s' * (self.files != 1)}"
        size = "" if self.size is None else f", {self.size:,} bytes"
        return f"{self.fingerprint or 'no fingerprint'}{files}{size}"


class InputState(Struct, frozen=True, omit_defaults=True):
    """How each pod of a job finds an input as staging saw it."""

    fingerprint: str = ""
    newest: str = ""  # The time of its newest object, by which later ones are left out.
    reader: str = ""  # The name of the hold that keeps it on its volume.
    copy: str = ""  # The copy there that has this state, unless the input's own path does.


class Listing(Struct, frozen=True):
    """What a helper has found."""

    data: list[DataSet] = []
    warnings: list[str] = []
    input_states: dict[str, InputState] = {}  # By the input's path.
