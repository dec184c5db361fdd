"""The order in which the jobs that wait on one cluster get their turn."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import IntEnum

from tao_airflow.state.queue import GateQueue, QueueEntry
from tao_airflow.state.shares import Account, Budget, month_start, weight_at_age

# A job is charged for so long when it is admitted, or a burst would get in before any of it had counted.
_ADVANCE_HOURS = 2
# A job for which GPUs have been kept idle for so long stays in front, or shifting use could starve it.
_LEADING_SECONDS = 600

Waiting = dict[str, tuple[int, QueueEntry]]


class Claim(IntEnum):
    """Why a job stands where it does. A lower one goes first."""

    GUARANTEE = 0
    LEAD = 1
    SHARE = 2
    OVER_BUDGET = 3


@dataclass
class TeamUse:
    """With the jobs that run or are admitted."""

    account: Account = field(default_factory=Account)
    gpus: int = 0
    recent_hours: float = 0.0
    month_hours: float = 0.0

    def budget(self, team: str, now: float) -> Budget | None:
        limit, month = self.account.gpu_hours_per_month, f"{datetime.fromtimestamp(now, UTC):%Y-%m}"
        return None if limit is None else Budget(team, month, self.month_hours, limit)


def use_by_team(queue: GateQueue, now: float) -> defaultdict[str, TeamUse]:
    use = defaultdict[str, TeamUse](TeamUse)
    for team, account in queue.accounts.items():
        month_hours = account.month_hours * (account.day >= month_start(now))
        use[team] = TeamUse(account, 0, account.recent_hours * weight_at_age(now - account.day), month_hours)
    for holding in queue.holdings.values():
        use[holding.team].recent_hours += holding.recent_hours(now)
        use[holding.team].month_hours += holding.month_hours(now)
    for holder in queue.gpu_holders().values():
        use[holder.team].gpus += holder.gpus
    return use


def line_of(queue: GateQueue, entries: dict[str, QueueEntry], now: float) -> dict[str, Claim]:
    """The keys of those that wait, in their order. `entries` are those of one cluster, as `on_cluster` gives them."""
    waiting = {key: entry for key, entry in entries.items() if not entry.admitted_at}
    in_order = sorted(waiting, key=lambda key: waiting[key].order)
    if not queue.accounts:
        return dict.fromkeys(in_order, Claim.SHARE)
    by_team, use = defaultdict[str, list[str]](list), use_by_team(queue, now)
    for key in in_order:
        by_team[waiting[key].team].append(key)
    places = []
    for team, keys in by_team.items():
        account, budget, top = use[team].account, use[team].budget(team, now), waiting[keys[0]].priority
        gpus = use[team].gpus  # As if each job ahead of it in its team had been admitted.
        for key in keys:
            entry, turn = waiting[key], (use[team].recent_hours + gpus * _ADVANCE_HOURS) / account.share
            if budget and budget.is_spent and entry.gpus and not entry.has_run:
                claim = Claim.OVER_BUDGET
            elif (gpus := gpus + entry.gpus) <= account.guaranteed_gpus and entry.gpus and not entry.grows:
                claim = Claim.GUARANTEE
            elif entry.leads_since and now >= entry.leads_since + _LEADING_SECONDS and entry.priority >= top:
                claim, turn = Claim.LEAD, entry.leads_since
            else:
                claim = Claim.SHARE
            places.append(
                (entry.grows, claim == Claim.OVER_BUDGET, -entry.class_priority, claim, turn, entry.since, key)
            )
    return {key: claim for *_, claim, _, _, key in sorted(places)}


def drains(leads_since: float | None, now: float) -> int:
    """For how many times its pods nodes are emptied. To empty them all for each large job idles a tenth of the GPUs.

    It grows without bound, since one long job can block a node for days.
    """
    return 1 + int(math.log2(1 + max(now - (leads_since or now), 0) / _LEADING_SECONDS))


def waiting_jobs(queue: GateQueue, now: float) -> Waiting:
    """By job id: the position among those that wait on the same cluster, counted from 1, and the entry.

    Of a job that waits on several clusters, where it is nearest to the front.
    """
    found: Waiting = {}
    for cluster in sorted({tuple(entry.cluster) for entry in queue.entries.values()}):
        line = (queue.entries[key] for key in line_of(queue, queue.on_cluster(cluster), now))
        for place, entry in enumerate((each for each in line if not each.grows), 1):
            if place <= found.get(entry.job_id, (place,))[0]:
                found[entry.job_id] = place, entry
    return found
