"""The queue and a view of the cluster, in the terms of `schedule`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

from tao_airflow.scheduling.admission.pools import JudgedDemand, pools_of
from tao_airflow.scheduling.admission.schedule import Holder, Need, Pool, Shape, Waiter
from tao_airflow.scheduling.capacity.fit import CapacityVerdict
from tao_airflow.scheduling.capacity.view import ClusterView
from tao_airflow.state.line import Claim, drains, line_of
from tao_airflow.state.queue import GateQueue, QueueEntry

TEAM_GPUS = "GPUs of the team"


@dataclass(frozen=True)
class ClusterState:
    fingerprint: list[str]
    view: ClusterView
    demands: Mapping[str, JudgedDemand]
    store: str

    def verdict_on(self, entry: QueueEntry) -> CapacityVerdict:
        judged = self.demands[entry.demand].verdict
        if judged.verdict == "never":
            return judged
        if entry.admitted_at:
            return CapacityVerdict("unknown" if entry.is_guess else "now", entry.reason, (), judged.warnings)
        details = judged.details if judged.verdict == "later" else ()
        return replace(judged, verdict="later", reason=entry.reason, details=details)


@dataclass(frozen=True)
class Round:
    """All by the keys of the entries."""

    entries: dict[str, QueueEntry]
    claims: dict[str, Claim]
    waiters: list[Waiter]  # In their order, without those that may not start whatever room there is.
    pools: dict[str, Pool]


def team_pool(team: str) -> str:
    return f"team {team}"


def round_of(queue: GateQueue, cluster: ClusterState, now: float) -> Round | None:
    """None if the queue holds a demand that `cluster` has not judged."""
    entries = queue.on_cluster(cluster.fingerprint)
    if not {entry.demand for entry in entries.values()} <= cluster.demands.keys():
        return None
    for entry in entries.values():
        entry.class_priority = cluster.demands[entry.demand].pod.class_priority
    pools = pools_of(cluster.view, cluster.demands, entries, cluster.store, now)
    caps = {
        team: Pool(team_pool(team), {TEAM_GPUS: account.max_gpus})
        for team, account in queue.accounts.items()
        if account.max_gpus is not None
    }
    ends = {holder.name: holder.ends_at for pool in pools.values() for holder in pool.holders} if caps else {}
    for key, held in queue.gpu_holders().items() if caps else ():
        if held.team in caps:
            caps[held.team].give(Holder(f"job {key}", {TEAM_GPUS: held.gpus}, True, ends.get(f"job {key}")))

    @cache
    def shape_of(demand: str, capped_team: str | None) -> Shape:
        judged = cluster.demands[demand]
        if capped_team is None or not (gpus := judged.demand.gpus_per_pod):
            return judged.shape
        whole, one = (Need([team_pool(capped_team)], {TEAM_GPUS: gpus * pods}) for pods in (judged.demand.pods, 1))
        shape = judged.shape
        return replace(shape, quotas=[*shape.quotas, whole], quotas_per_pod=[*shape.quotas_per_pod, one])

    claims, waiters = line_of(queue, entries, now), []
    for key, claim in claims.items():
        entry = entries[key]
        if claim != Claim.OVER_BUDGET and cluster.demands[entry.demand].verdict.verdict != "never":
            shape = shape_of(entry.demand, entry.team if entry.team in caps else None)
            # What borrowers give back must stay free, wherever it is.
            nodes = drains(entry.leads_since, now) if queue.accounts and claim != Claim.GUARANTEE else math.inf
            waiters.append(Waiter(key, shape, entry.max_seconds or math.inf, nodes))
    return Round(entries, claims, waiters, pools | {pool.name: pool for pool in caps.values()})
