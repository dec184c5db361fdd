"""Which waiting jobs start now. A job goes ahead of the first in line only where it cannot delay it.

A pool is a node, a ResourceQuota or a team's `max_gpus`: all hand out amounts of resources, so one rule serves them.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tao_airflow.scheduling.capacity.resources import Amounts, add


class Holder(NamedTuple):
    """A pod, or a reservation for one. Without `ends_at`, one of ours may end at any moment."""

    name: str
    takes: Amounts
    is_ours: bool
    ends_at: float | None = None
    priority: float = math.inf  # It can be evicted for a pod of higher priority.


class Kept(NamedTuple):
    """What stays free for the first in line. It cannot start before `until`."""

    amount: int
    until: float


@dataclass
class Pool:
    name: str
    free: Amounts  # Below zero while evicted pods are leaving.
    holders: list[Holder] = field(default_factory=list)
    kept: dict[str, Kept] = field(default_factory=dict)

    def give(self, holder: Holder) -> None:
        self.holders.append(holder)
        for name, amount in holder.takes.items():
            self.free[name] = self.free.get(name, 0) - amount

    def free_without(self, holders: Iterable[Holder]) -> Amounts:
        free = dict(self.free)
        for holder in holders:
            add(free, holder.takes)
        return free


@dataclass(frozen=True, eq=False)
class Need:
    """`count` times `takes`, from any of `pools`."""

    pools: Sequence[str]
    takes: Amounts
    count: int = 1
    one_per_pool: bool = False
    evicts_below: float = -math.inf

    def times_in(self, free: Amounts) -> int:
        times = min(free.get(name, 0) // amount for name, amount in self.takes.items())
        return max(0, min(times, 1 if self.one_per_pool else self.count))


@dataclass(frozen=True, eq=False)
class Shape:
    """All that a job needs. `nodes` is None where their room is not ours to judge."""

    nodes: Need | None
    quotas: Sequence[Need] = ()
    gpu_resource: str = ""
    spare_pods: int = 0  # How many more it takes if there is room.
    quotas_per_pod: Sequence[Need] = ()


class Waiter(NamedTuple):
    id: str
    shape: Shape
    max_seconds: float = math.inf
    drains: float = math.inf  # While it is first in line, nodes for so many times its pods are kept for it.


class Admitted(NamedTuple):
    nodes: list[str]  # One for each pod.
    evicts: list[str]


class Blocked(NamedTuple):
    by_quota: bool
    is_behind: bool  # A job ahead of it waits for the same.
    by_others: bool  # It would not fit even if all our jobs ended, so nothing is kept for it.
    idles_gpus: bool = False  # Free GPUs are kept for it, and for none ahead of it.


def schedule(waiters: Iterable[Waiter], pools: Mapping[str, Pool], now: float) -> dict[str, Admitted | Blocked]:
    """`waiters` are in their order. The pools are changed by what is admitted."""
    decisions: dict[str, Admitted | Blocked] = {}
    # Room only shrinks in one pass, so a job of the same shape that runs no shorter is blocked too.
    blocked: dict[Shape, tuple[float, Blocked]] = {}
    for waiter in waiters:
        shortest, behind = blocked.get(waiter.shape, (0.0, None))
        if behind and waiter.max_seconds >= shortest:
            decisions[waiter.id] = behind
            continue
        ends_at = now + waiter.max_seconds
        by_quota = any(_place(need, pools, ends_at) is None for need in waiter.shape.quotas)
        if not by_quota and (admitted := _admit(waiter, pools, ends_at)):
            decisions[waiter.id] = admitted
            continue
        decisions[waiter.id] = decision = behind or _keep_room(waiter, pools, now, by_quota)
        shortest = waiter.max_seconds if _fits_but_for_others(waiter.shape, pools) else 0.0
        blocked[waiter.shape] = (
            shortest,
            Blocked(decision.by_quota, decision.is_behind or not decision.by_others, decision.by_others),
        )
    return decisions


def _admit(waiter: Waiter, pools: Mapping[str, Pool], ends_at: float) -> Admitted | None:
    shape, admitted = waiter.shape, Admitted([], [])
    until = None if math.isinf(ends_at) else ends_at
    if need := shape.nodes:
        placed = _place(need, pools, ends_at, shape.gpu_resource) or _place_by_eviction(need, pools, ends_at)
        if placed is None:
            return None
        for pool, pods in placed:
            admitted.evicts.extend(victim.name for victim in _victims(need, pool, pods))
            for _ in range(pods):
                admitted.nodes.append(pool.name)
                pool.give(Holder(f"job {waiter.id}", need.takes, True, until))
    for quota in shape.quotas:
        pools[quota.pools[0]].give(Holder(f"job {waiter.id}", quota.takes, True, until))
    if shape.nodes:
        _admit_spare_pods(waiter, shape.nodes, admitted.nodes, pools, ends_at)
    return admitted


def _admit_spare_pods(waiter: Waiter, need: Need, nodes: list[str], pools: Mapping[str, Pool], ends_at: float) -> None:
    """Adds to `nodes`. No pod is evicted for these."""
    shape = waiter.shape
    for _ in range(shape.spare_pods):
        taken = set(nodes) if need.one_per_pool else set()
        one = Shape(Need([name for name in need.pools if name not in taken], need.takes), shape.quotas_per_pod)
        fits_quotas = all(_place(quota, pools, ends_at) for quota in one.quotas)
        spare = waiter._replace(shape=replace(one, gpu_resource=shape.gpu_resource))
        if not fits_quotas or not (more := _admit(spare, pools, ends_at)):
            return
        nodes += more.nodes


def _place(need: Need, pools: Mapping[str, Pool], ends_at: float, packs_by: str = "") -> list[tuple[Pool, int]] | None:
    """The fullest nodes first, so that whole ones stay free."""
    rooms = [(pool, room) for pool in _pools_of(need, pools) if (room := _room(need, pool, pool.free, ends_at))]
    return _first_of(need, sorted(rooms, key=lambda pair: (pair[0].free.get(packs_by, 0), pair[0].name)))


def _place_by_eviction(need: Need, pools: Mapping[str, Pool], ends_at: float) -> list[tuple[Pool, int]] | None:
    """As the scheduler chooses: the victims of lowest priority, and then the fewest."""

    def harm(pool: Pool) -> tuple[float, int, str]:
        victims = _victims(need, pool, 1)
        return max((victim.priority for victim in victims), default=-math.inf), len(victims), pool.name

    rooms = [
        (pool, room)
        for pool in _pools_of(need, pools)
        if (room := _room(need, pool, pool.free_without(_evictable(need, pool)), ends_at))
    ]
    return _first_of(need, sorted(rooms, key=lambda pair: harm(pair[0])))


def _first_of(need: Need, rooms: list[tuple[Pool, int]]) -> list[tuple[Pool, int]] | None:
    placed, left = [], need.count
    for pool, room in rooms:
        placed.append((pool, min(room, left)))
        if (left := left - room) <= 0:
            return placed
    return None


def _room(need: Need, pool: Pool, free: Amounts, ends_at: float) -> int:
    if not (times := need.times_in(free)) or not pool.kept:
        return times
    kept = {name: each.amount for name, each in pool.kept.items() if ends_at > each.until}
    return need.times_in({name: amount - kept.get(name, 0) for name, amount in free.items()})


def _evictable(need: Need, pool: Pool) -> list[Holder]:
    return [holder for holder in pool.holders if holder.priority < need.evicts_below]


def _victims(need: Need, pool: Pool, pods: int) -> list[Holder]:
    """Of those that could go, each is spared if the pods still fit, the highest priority first."""
    victims = sorted(_evictable(need, pool), key=lambda holder: -holder.priority)
    for holder in list(victims):
        others = [other for other in victims if other is not holder]
        if need.times_in(pool.free_without(others)) >= pods:
            victims = others
    return victims


def _fits_but_for_others(shape: Shape, pools: Mapping[str, Pool]) -> bool:
    """Whether only what is kept for jobs ahead is in its way, which a shorter job may use."""
    return all(
        sum(need.times_in(pool.free_without(_evictable(need, pool))) for pool in _pools_of(need, pools)) >= need.count
        for need in _needs(shape)
    )


def _keep_room(waiter: Waiter, pools: Mapping[str, Pool], now: float, by_quota: bool) -> Blocked:
    """Keeps for the job all that it could use, and that is not kept for one ahead of it.

    Any node may be the first to come free, so all count, unless `drains` limits them. While a job waits for its quota
    it keeps no node, or one namespace's backlog would idle the nodes of all.
    """
    shape = waiter.shape
    awaited = shape.quotas if by_quota else _needs(shape)
    is_behind = any(need.takes.keys() & pool.kept.keys() for need in awaited for pool in _pools_of(need, pools))
    times = {
        need: {pool.name: _times_free(need, pool, now) for pool in _pools_of(need, pools)} for need in _needs(shape)
    }
    starts = [sorted(at for each in times[need].values() for at in each)[need.count - 1 :][:1] for need in times]
    if not all(starts):
        return Blocked(by_quota, is_behind, by_others=True)
    earliest = max(at for [at] in starts)
    if shape.nodes and waiter.drains < math.inf:
        pods_kept = 0 if is_behind else waiter.drains * shape.nodes.count
        times[shape.nodes] = _soonest_free(times[shape.nodes], pools, shape.gpu_resource, pods_kept)
    for need in awaited:
        for name, pods in times[need].items():
            for resource, amount in need.takes.items() if pods else ():
                pools[name].kept.setdefault(resource, Kept(amount * len(pods), earliest))
    usable = times[shape.nodes].items() if shape.nodes and not (by_quota or is_behind) else ()
    idles_gpus = any(pods and pools[name].free.get(shape.gpu_resource, 0) > 0 for name, pods in usable)
    return Blocked(by_quota, is_behind, by_others=False, idles_gpus=idles_gpus)


def _soonest_free(
    times: dict[str, list[float]], pools: Mapping[str, Pool], gpu: str, pods: float
) -> dict[str, list[float]]:
    """A node that is kept only gets emptier, so it is chosen again in the next round."""
    chosen = {}
    for name in sorted(
        filter(times.get, times), key=lambda name: (times[name][0], -pools[name].free.get(gpu, 0), name)
    ):
        if pods > 0:
            chosen[name], pods = times[name], pods - len(times[name])
    return chosen


def _times_free(need: Need, pool: Pool, now: float) -> list[float]:
    """For each pod that the pool could take once our jobs have ended, the earliest time at which it could."""
    ends = [
        (now if holder.priority < need.evicts_below else max(holder.ends_at or now, now), holder.takes)
        for holder in pool.holders
        if holder.is_ours or holder.priority < need.evicts_below
    ]
    free = dict(pool.free)
    times = [now] * need.times_in(free)
    for at, takes in sorted(ends, key=lambda end: end[0]):
        add(free, takes)
        times += [at] * (need.times_in(free) - len(times))
    return times


def _needs(shape: Shape) -> list[Need]:
    return [*shape.quotas, *([shape.nodes] if shape.nodes else [])]


def _pools_of(need: Need, pools: Mapping[str, Pool]) -> Iterator[Pool]:
    return (pools[name] for name in need.pools if name in pools)
