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


def seen_again(before: list[DataSet], now: Listing, attempt: int) -> Listing:
    """A path that the attempts did not all see alike has no one fingerprint."""
    latest, data, warnings = {each.source: each for each in now.data}, [], list(now.warnings)
    for old in before:
        new = latest.get(old.source, DataSet(old.source))
        data.append(old if old.fingerprint == new.fingerprint else DataSet(old.source))
        if old.fingerprint and old.fingerprint != new.fingerprint and (new.fingerprint or old.source not in latest):
            warnings.append(
                f"{old.source} changed before attempt {attempt}, from {old} to {new}. The job has read both states."
            )
    return Listing(data, warnings)


def seen_at_end(before: list[DataSet], now: list[DataSet]) -> Listing:
    """A path that is gone, or could not be listed, tells nothing of what the job has read."""
    latest = {each.source: each for each in now if each.fingerprint}
    changed = [old for old in before if latest.get(old.source, old).fingerprint != old.fingerprint]
    warnings = [
        f"{old.source} changed while the job waited or ran, from {old} to {latest[old.source]}. It is not known which "
        "state the job has read. Data that changes belongs in `inputs`."
        for old in changed
    ]
    return Listing([DataSet(old.source) if old in changed else old for old in before], warnings)
