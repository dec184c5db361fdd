"""What the helpers have done for a job, and what they and its pods have found of its data and its image."""

from collections.abc import Collection, Mapping
from typing import Any, Self

from msgspec import Struct, field
from msgspec.structs import replace

from tao_airflow.state.data import DataSet, InputState, Listing
from tao_airflow.state.pod_facts import PodFacts


class Preparation(Struct, frozen=True):
    inputs_ready: bool = False
    data: list[DataSet] = field(default_factory=list, name="data_sets")
    input_states: dict[str, InputState] = {}  # By the input's path.
    paths_listed: bool = False  # For this attempt.
    paths_listed_at_end: bool = False
    data_warnings: list[str] = []
    image_digest: str | None = None
    has_mixed_images: bool = False
    pins_digest: str | None = None  # Of the versions that pip chose.
    makers: dict[str, str] = {}  # For `cache`: the last job in each shared folder that it names.
    cache_note: str | None = None  # Why it runs in spite of `cache`. None until that is decided.
    code_in_results: bool = False  # Code too large for ConfigMaps has been put there.
    nccl_env: dict[str, str] | None = None  # None until the probe has passed.
    probed_at: float | None = None

    @property
    def inputs(self) -> list[DataSet]:
        return [each for each in self.data if not each.is_path]

    @property
    def paths(self) -> list[DataSet]:
        return [each for each in self.data if each.is_path]

    def with_inputs(self, found: Listing) -> Self:
        """The first fingerprints stand, since staging on another cluster only looks for the same states."""
        data = [*(self.inputs or found.data), *self.paths]
        return replace(self._with_data(data, found.warnings), input_states=found.input_states)

    def with_paths(self, found: Listing, attempt: int) -> Self:
        found = _seen_again(self.paths, found, attempt) if self.paths else found
        return replace(self._with_data([*self.inputs, *found.data], found.warnings), paths_listed=True)

    def with_paths_at_end(self, now: list[DataSet]) -> Self:
        """A path that is gone, or could not be listed, tells nothing of what the job has read."""
        latest = {each.source: each for each in now if each.fingerprint}
        changed = [old for old in self.data if latest.get(old.source, old).fingerprint != old.fingerprint]
        warnings = [
            f"{old.source} changed while the job waited or ran, from {old} to {latest[old.source]}. It is not known "
            "which state the job has read. Data that changes belongs in `inputs`."
            for old in changed
        ]
        data = [DataSet(old.source) if old in changed else old for old in self.data]
        return replace(self._with_data(data, warnings), paths_listed_at_end=True)

    def _with_data(self, data: list[DataSet], warnings: list[str]) -> Self:
        return replace(self, data=data, data_warnings=list(dict.fromkeys((*self.data_warnings, *warnings))))

    def with_digests_of(self, pods: Collection[PodFacts]) -> Self:
        """A tag can move between two of them, and the job then has no one image."""
        images = set(filter(None, (self.image_digest, *(pod.image_digest for pod in pods))))
        is_mixed = self.has_mixed_images or len(images) > 1
        pins = next((pod.pins_digest for pod in pods if pod.pins_digest), self.pins_digest)
        image = None if is_mixed else next(iter(images), None)
        return replace(self, image_digest=image, has_mixed_images=is_mixed, pins_digest=pins)

    def on_another_cluster(self, job: Mapping[str, Any]) -> Self:
        may_fetch_to_volume = job.get("inputs") and (job.get("volumes") or job.get("pod_overlay"))
        return replace(self, inputs_ready=self.inputs_ready and not may_fetch_to_volume, nccl_env=None, probed_at=None)


def _seen_again(before: list[DataSet], now: Listing, attempt: int) -> Listing:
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
