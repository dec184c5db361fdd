"""One round of the gate: from the queue and a view of the cluster to admissions, and to reasons in words."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache

from tao_airflow.scheduling.admission.pools import JudgedDemand, pools_of
from tao_airflow.scheduling.admission.schedule import Admitted, Blocked, Pool, Waiter, schedule
from tao_airflow.scheduling.capacity.fit import CapacityVerdict, quota_wait
from tao_airflow.scheduling.capacity.report import describe_job, some_of
from tao_airflow.scheduling.capacity.view import ClusterView
from tao_airflow.state.queue import GateQueue, QueueEntry

# Holders change all the time. Further back in line they are not what a job waits for, and not worth a line in its log.
_PLACES_TOLD_OF_HOLDERS, _MAX_NAMED_HOLDERS = 100, 5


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
    queue.drop_damaged(cluster.fingerprint)
    entries = queue.on_cluster(cluster.fingerprint)
    if not {entry.demand for entry in entries.values()} <= cluster.demands.keys():
        return False
    for entry in entries.values():
        entry.class_priority = cluster.demands[entry.demand].pod.class_priority
        entry.limit_expiry(now)
    waiters = [
        Waiter(key, cluster.demands[entry.demand].shape, entry.max_seconds or math.inf)
        for key, entry in sorted(entries.items(), key=lambda item: item[1].order)
        if not entry.admitted_at and cluster.demands[entry.demand].verdict.verdict != "never"
    ]
    pools = pools_of(cluster.view, cluster.demands, entries, cluster.store, now)
    places, own = Counter[str](), set(own)

    @cache
    def reason(demand: str, blocked: Blocked, is_near_front: bool) -> str:
        judged = cluster.demands[demand]
        return _why_blocked(judged, blocked) + (_who_holds(judged, blocked, pools) if is_near_front else "")

    for key, decision in schedule(waiters, pools, now).items():
        entry = entries[key]
        judged = cluster.demands[entry.demand]
        places[entry.demand] += 1
        if key not in own:
            continue
        if isinstance(decision, Admitted):
            entry.admit(
                decision.nodes, _why_admitted(judged, decision), now, is_guess=judged.verdict.verdict == "unknown"
            )
        else:
            entry.reason = reason(entry.demand, decision, places[entry.demand] <= _PLACES_TOLD_OF_HOLDERS)
    return True


def _why_admitted(judged: JudgedDemand, admitted: Admitted) -> str:
    job = describe_job(judged.demand, judged.pod.takes)
    if admitted.evicts:
        return f"There is room for {job} by preemption: it would evict {some_of(set(admitted.evicts))}."
    if judged.shape.nodes or judged.verdict.verdict == "later":
        return f"There is room for {job}."
    return judged.verdict.reason


def _who_holds(judged: JudgedDemand, blocked: Blocked, pools: Mapping[str, Pool]) -> str:
    """Of the GPUs on the nodes, or in the quotas, that the job could use. The largest holders first."""
    shape, gpu, held = judged.shape, judged.demand.gpu_resource, Counter[str]()
    needs = shape.quotas if blocked.by_quota else [shape.nodes] if shape.nodes else []
    for need in needs:
        in_need = Counter[str]()
        for resource in need.takes.keys() & {gpu, f"requests.{gpu}"}:
            for holder in (holder for name in need.pools if name in pools for holder in pools[name].holders):
                in_need[holder.name] += holder.takes.get(resource, 0) if holder.name else 0
        held |= in_need  # Several quotas count the same pods.
    largest = sorted(held.items(), key=lambda item: (-item[1], item[0]))
    named = ", ".join(f"{name} ({amount})" for name, amount in largest[:_MAX_NAMED_HOLDERS])
    more = len(largest) - _MAX_NAMED_HOLDERS
    return f" The GPUs are held by {named}{f' and {more} more' * (more > 0)}." if named else ""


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
