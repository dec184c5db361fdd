"""The clusters on which a job may run."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from tao_airflow.state.attempt_parts import SecretFacts


class ClusterRef(Struct, frozen=True, omit_defaults=True):
    """How to reach a cluster. Names only: the credentials stay in the Connection or the kubeconfig."""

    conn_id: str = "kubernetes_default"
    context: str = ""


class Site(Struct, frozen=True, omit_defaults=True):
    """One of the clusters of a job that has several, with what differs there."""

    cluster: ClusterRef
    namespace: str
    job: dict[str, Any] = {}  # The fields that differ between the job's clusters. None stands for one that is not set.
    fingerprint: list[str] = []
    secret: SecretFacts = SecretFacts()
    has_unsure_secret: bool = False  # The request that was to make it got no answer.
    is_checked: bool = False  # Preflight has passed there.
    is_refused: bool = False  # The job is never to run there.
    note: str = ""  # Why it was last passed over.

    @property
    def name(self) -> str:
        return self.cluster.conn_id

    def fields_of(self, job: Mapping[str, Any]) -> dict[str, Any]:
        """A stored job as it is there."""
        return {name: value for name, value in {**job, **self.job}.items() if value is not None}

    def with_job(self, job: Mapping[str, Any]) -> "Site":
        return replace(self, job={name: job.get(name) for name in self.job})


def describe_sites(sites: Iterable[Site]) -> str:
    notes = [f"{site.name}: {site.note}" for site in sites]
    return ("\n" if any("\n" in note for note in notes) else " ").join(notes)
