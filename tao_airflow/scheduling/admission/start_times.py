"""When the jobs at the front of the line are likely to start."""

from collections.abc import Mapping

from tao_airflow.scheduling.admission.rounds import Round
from tao_airflow.scheduling.admission.schedule import Admitted, Pool, schedule

_MAX_WAITERS, _MAX_ENDS = 20, 40


def likely_starts(this: Round, likely_ends: Mapping[str, float], now: float) -> dict[str, float]:
    """By the entries' keys. A job ends when `likely_ends` or its run_timeout says so, and else never.

    `likely_ends` is by the holders' names. The round's pools are used up.
    """
    pools, waiters, starts = this.pools, this.waiters[:_MAX_WAITERS], dict[str, float]()
    for pool in pools.values():
        pool.holders = [
            each._replace(ends_at=min(filter(None, (each.ends_at, likely_ends.get(each.name))), default=None))
            for each in pool.holders
        ]
    for _ in range(_MAX_ENDS):
        starts |= {
            key: now for key, decision in schedule(waiters, pools, now).items() if isinstance(decision, Admitted)
        }
        waiters = [waiter for waiter in waiters if waiter.id not in starts]
        ends = [holder.ends_at for pool in pools.values() for holder in pool.holders if holder.ends_at]
        if not waiters or not ends:
            break
        now = max(now, min(ends))
        pools = {name: _after(pool, now) for name, pool in pools.items()}
    return starts


def _after(pool: Pool, now: float) -> Pool:
    ended = [holder for holder in pool.holders if holder.ends_at and holder.ends_at <= now]
    staying = [holder for holder in pool.holders if not holder.ends_at or holder.ends_at > now]
    return Pool(pool.name, pool.free_without(ended), staying)
