"""One round of the gate: from the queue and a view of the cluster to admissions, and to reasons in words."""

from collections import Counter
from collections.abc import Collection, Mapping
from functools import cache

from tao_airflow.scheduling.admission.pools import JudgedDemand
from tao_airflow.scheduling.admission.rounds import TEAM_GPUS, ClusterState, round_of, team_pool
from tao_airflow.scheduling.admission.schedule import Admitted, Blocked, Pool, schedule
from tao_airflow.scheduling.capacity.fit import doubt_of, quota_wait
from tao_airflow.scheduling.capacity.report import describe_job, some_of
from tao_airflow.state.line import Claim
from tao_airflow.state.queue import GateQueue
from tao_airflow.state.shares import Account

# Holders change all the time. Further back in line they are not what a job waits for, and not worth a line in its log.
_PLACES_TOLD_OF_HOLDERS, _MAX_NAMED_HOLDERS = 100, 5


def decide(queue: GateQueue, own: Collection[str], cluster: ClusterState, now: float) -> bool:
    """Admits those of `own` whose turn it is. False if the queue holds a demand that `cluster` has not judged.

    Other processes' jobs are given their room too, but take it themselves: so nothing is reserved for a dead one.
    """
    queue.drop_damaged(cluster.fingerprint)
    if not (this := round_of(queue, cluster, now)):
        return False
    entries, pools, places, own = this.entries, this.pools, Counter[str](), set(own)
    for entry in entries.values():
        entry.limit_expiry(now)

    @cache
    def reason(demand: str, team: str, blocked: Blocked, is_near_front: bool) -> str:
        judged = cluster.demands[demand]
        if blocked.by_quota and (cap := pools.get(team_pool(team))) and (why := _why_capped(judged, team, cap)):
            return why
        return _why_blocked(judged, blocked) + (_who_holds(judged, blocked, pools) if is_near_front else "")

    for key, decision in schedule(this.waiters, pools, now).items():
        entry = entries[key]
        judged = cluster.demands[entry.demand]
        places[entry.demand] += 1
        if key not in own:
            continue
        if isinstance(decision, Admitted):
            is_guess = judged.verdict.verdict == "unknown" or bool(judged.shape.nodes and judged.pod.devices.doubts)
            entry.admit(decision.nodes, _why_admitted(judged, decision), now, is_guess=is_guess)
            entry.gpus = judged.demand.gpus_per_pod * (len(decision.nodes) or judged.demand.pods)
        else:
            entry.reason = reason(entry.demand, entry.team, decision, places[entry.demand] <= _PLACES_TOLD_OF_HOLDERS)
            if decision.idles_gpus and queue.accounts:
                entry.leads_since = entry.leads_since or now
    for key in own & this.claims.keys():
        if this.claims[key] == Claim.OVER_BUDGET:
            entries[key].reason = _why_over_budget(entries[key].team, queue.accounts[entries[key].team])
    return True


def _why_over_budget(team: str, account: Account) -> str:
    return (
        f"Team {team} has spent its gpu_hours_per_month of {account.gpu_hours_per_month:,.10g}. "
        "The job waits until the 1st of next month (UTC), or until that limit is raised in [tao] teams."
    )


def _why_capped(judged: JudgedDemand, team: str, cap: Pool) -> str:
    held = sum(holder.takes[TEAM_GPUS] for holder in cap.holders)
    most, needed = cap.free[TEAM_GPUS] + held, judged.demand.gpus_per_pod * judged.demand.pods
    if held + needed > most:
        return f"Team {team} holds {held} GPUs, its max_gpus is {most}, and the job needs {needed}."
    return f"Team {team} has max_gpus {most}, and what is left of it is kept for a job ahead." if cap.kept else ""


def _why_admitted(judged: JudgedDemand, admitted: Admitted) -> str:
    job = describe_job(judged.demand, judged.pod.takes)
    if admitted.evicts:
        return f"There is room for {job} by preemption: it would evict {some_of(set(admitted.evicts))}."
    if judged.shape.nodes and judged.pod.devices.doubts:
        return doubt_of(judged.pod)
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
