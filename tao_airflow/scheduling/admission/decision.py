"""One round of the gate: from the queue and a view of the cluster to admissions, and to reasons in words."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from tao_airflow.scheduling.admission.pools import JudgedDemand, pools_of
from tao_airflow.scheduling.admission.schedule import Admitted, Blocked, Waiter, schedule
from tao_airflow.scheduling.capacity.fit import CapacityVerdict, quota_wait
from tao_airflow.scheduling.capacity.report import describe_job, some_of
from tao_airflow.scheduling.capacity.view import ClusterView
from tao_airflow.state.queue import GateQueue, QueueEntry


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


def decide(queue: GateQueue, own: Collection[str], cluster: ClusterState, now: float) -> bool:
    """Admits those of `own` whose turn it is. False if the queue holds a demand that `cluster` has not judged.

    Other processes' jobs are given their room too, but take it themselves: so nothing is reserved for a dead one.
    """
    entries = queue.on_cluster(cluster.fingerprint)
    if not {entry.demand for entry in entries.values()} <= cluster.demands.keys():
        return False
    for entry in entries.values():
        entry.class_priority = cluster.demands[entry.demand].pod.class_priority
    waiters = [
        Waiter(key, cluster.demands[entry.demand].shape, entry.max_seconds or math.inf)
        for key, entry in sorted(entries.items(), key=lambda item: item[1].order)
        if not entry.admitted_at and cluster.demands[entry.demand].verdict.verdict != "never"
    ]
    decisions = schedule(waiters, pools_of(cluster.view, cluster.demands, entries, cluster.store, now), now)
    for key in decisions.keys() & own:
        entry, decision = entries[key], decisions[key]
        judged = cluster.demands[entry.demand]
        if isinstance(decision, Admitted):
            entry.admit(
                decision.nodes, _why_admitted(judged, decision), now, is_guess=judged.verdict.verdict == "unknown"
            )
        else:
            entry.reason = _why_blocked(judged, decision)
    return True


def _why_admitted(judged: JudgedDemand, admitted: Admitted) -> str:
    job = describe_job(judged.demand, judged.pod.takes)
    if admitted.evicts:
        return f"There is room for {job} by preemption: it would evict {some_of(set(admitted.evicts))}."
    if judged.shape.nodes or judged.verdict.verdict == "later":
        return f"There is room for {job}."
    return judged.verdict.reason


def _why_blocked(judged: JudgedDemand, blocked: Blocked) -> str:
    demand, takes = judged.demand, judged.pod.takes
    if blocked.by_quota:
        reason = quota_wait(demand, [line for lines in judged.allowances.values() for line in lines])
    elif judged.verdict.verdict == "later" and blocked.by_others:
        reason = judged.verdict.reason  # It names a node that is down.
    else:
        scarce = f"free {demand.gpu_resource}" if demand.gpu_resource in takes else "room"
        reason = f"Waiting for {scarce} to place {describe_job(demand, takes)}."
    if blocked.by_others:
        return f"{reason} The end of our own jobs would not be enough, so later jobs may go first."
    return reason + f" Jobs ahead of it need the same {'quota' if blocked.by_quota else 'nodes'}." * blocked.is_behind
