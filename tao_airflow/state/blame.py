"""The nodes that failed jobs have blamed, and which of them all jobs avoid."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from msgspec import Struct

from tao_airflow.state.attempt import FORMAT_VERSION, Attempt
from tao_airflow.state.fingerprints import is_same_cluster
from tao_airflow.state.reasons import Reason

_NODES_FOR_EACH_AVOIDED = 5
_MAX_BLAMES = 500
# A job that has trained for this long on other nodes does not bring the same fault with it.
_SOUND_AFTER_SECONDS = 3600.0


class Blame(Struct, frozen=True, kw_only=True):
    cluster: list[str]  # Its fingerprint.
    node: str
    job_id: str
    reason: str
    message: str
    at: float
    until: float
    cluster_size: int | None = None  # How many nodes had the job's kind of GPU, if they could be listed.

    def is_on(self, fingerprint: Iterable[str]) -> bool:
        return is_same_cluster(self.cluster, list(fingerprint))


class Blames(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    blames: list[Blame] = []

    def add(self, blame: Blame, existing: Collection[str] | None) -> None:
        """A node that is gone would only take the place of one that is not."""
        kept = [
            each
            for each in self.blames
            if each.job_id != blame.job_id
            and not (each.is_on(blame.cluster) and existing and each.node not in existing)
        ]
        self.blames = [*kept, blame][-_MAX_BLAMES:]

    def withdraw(self, job_id: str) -> None:
        self.blames = [each for each in self.blames if each.job_id != job_id]

    def forgive(self, node: str) -> None:
        self.blames = [each for each in self.blames if each.node != node]

    def drop_expired(self, now: float) -> None:
        self.blames = [each for each in self.blames if each.until > now]

    def avoided(self, fingerprint: list[str]) -> list[str]:
        """At most a fifth of the nodes, or one of a few: those that the most jobs have blamed, and then the latest."""
        here = [each for each in self.blames if each.is_on(fingerprint)]
        times = defaultdict(list)
        for blame in here:
            times[blame.node].append(blame.at)
        size = max((each.cluster_size or _NODES_FOR_EACH_AVOIDED for each in here), default=0)
        most = max(size // _NODES_FOR_EACH_AVOIDED, int(size > 1))
        return sorted(sorted(times, key=lambda node: (-len(times[node]), -max(times[node])))[:most])


def blamed_node(attempt: Attempt) -> str | None:
    """A kubelet that evicts has most often run short of what the job itself took, which is no reason for others."""
    outcome = attempt.outcome
    return outcome.node if outcome and outcome.blames_node and outcome.reason != Reason.EVICTED else None


def follows_job(earlier: Attempt, attempt: Attempt) -> bool:
    """Whether the fault of one attempt came again in a later one, on another node."""
    before, now = earlier.outcome, attempt.outcome
    if not before or not now or before.reason != now.reason or None in (before.node, now.node):
        return False
    return before.node != now.node


def has_trained(attempt: Attempt) -> bool:
    return attempt.progressed and (attempt.ended_at or 0) - (attempt.submitted_at or 0) > _SOUND_AFTER_SECONDS
