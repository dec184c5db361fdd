"""Which running jobs give way to one that is within its team's guarantee."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from tao_airflow.scheduling.admission.rounds import Round
from tao_airflow.scheduling.admission.schedule import Admitted, Need, schedule
from tao_airflow.scheduling.capacity.resources import Amounts, add
from tao_airflow.state.line import Claim, use_by_team
from tao_airflow.state.queue import GateQueue


def borrowers_of(queue: GateQueue, this: Round, now: float) -> list[str]:
    """The jobs on this cluster whose teams hold more than their guarantee, the youngest first."""
    use, placed = use_by_team(queue, now), {holder.name for pool in this.pools.values() for holder in pool.holders}
    borrowing = [
        job_id
        for job_id, held in queue.gpu_holders().items()
        if held.gpus and f"job {job_id}" in placed and use[held.team].gpus > use[held.team].account.guaranteed_gpus
    ]
    return sorted(filter(queue.holdings.__contains__, borrowing), key=lambda job_id: -queue.holdings[job_id].since)


def choose_victims(queue: GateQueue, this: Round, key: str, losses: Mapping[str, float], now: float) -> list[str]:
    """Of those in `losses`, and none unless they are enough. The jobs ahead of it are served first, in thought."""
    ahead = this.waiters[: next((at + 1 for at, waiter in enumerate(this.waiters) if waiter.id == key), 0)]
    room, in_vain = _Room(queue, this, now), set[str]()
    candidates = sorted(losses.keys() & borrowers_of(queue, this, now), key=lambda job_id: (losses[job_id], job_id))
    decisions = schedule(ahead, this.pools, now)
    for waiter in ahead:
        if isinstance(decision := decisions[waiter.id], Admitted) and waiter.shape.nodes:
            room.occupy(decision.nodes, waiter.shape.nodes.takes)
    for waiter in ahead:
        decision, need = decisions[waiter.id], waiter.shape.nodes
        if isinstance(decision, Admitted) or decision.by_quota or decision.by_others or not need:
            continue
        may_stop = this.claims[waiter.id] == Claim.GUARANTEE and in_vain.isdisjoint(need.pools)
        victims = room.take(need, candidates if may_stop else [])
        if waiter.id == key:
            return victims or []
        if victims is None:  # What came free there would be kept for this one.
            in_vain.update(need.pools)
    return []


class _Room:
    """What is free once the jobs that are being stopped have gone."""

    def __init__(self, queue: GateQueue, this: Round, now: float) -> None:
        self._holdings = queue.holdings
        self._borrowed = {team: use.gpus - use.account.guaranteed_gpus for team, use in use_by_team(queue, now).items()}
        self._free = {name: dict(pool.free) for name, pool in this.pools.items()}
        self._takes = defaultdict[str, list[tuple[str, Amounts]]](list)
        for pool in this.pools.values():
            for holder in (holder for holder in pool.holders if holder.is_ours):
                self._takes[holder.name.removeprefix("job ")].append((pool.name, holder.takes))
        # Pods outlast their holding by a moment, in which no further job must be stopped for their room.
        reserved = {entry.job_id for entry in this.entries.values() if entry.admitted_at and not entry.submitted}
        self._gone = self._takes.keys() - reserved - queue.gpu_holders().keys()
        for job_id in self._gone:
            self._move(job_id, 1)

    def take(self, need: Need, candidates: list[str]) -> list[str] | None:
        """The first of the candidates that make room, without those that turn out not to be needed."""
        pods = Counter({name: need.times_in(self._free[name]) for name in need.pools if name in self._free})

        def stop(job_id: str, sign: int) -> None:
            self._borrowed[self._holdings[job_id].team] -= sign * self._holdings[job_id].gpus
            for name in self._move(job_id, sign) & pods.keys():
                pods[name] = need.times_in(self._free[name])

        useful = [
            each for each in candidates if each not in self._gone and any(at in pods for at, _ in self._takes[each])
        ]
        victims: list[str] = []
        # First only those whose teams keep all of their own guarantee.
        for is_strict, job_id in ((is_strict, job_id) for is_strict in (True, False) for job_id in useful):
            held = self._holdings[job_id]
            if pods.total() >= need.count:
                break
            if job_id not in victims and self._borrowed[held.team] >= (held.gpus if is_strict else 1):
                victims.append(job_id)
                stop(job_id, 1)
        is_enough = pods.total() >= need.count
        for job_id in victims[::-1]:
            stop(job_id, -1)
            if is_enough and pods.total() < need.count:
                stop(job_id, 1)
            else:
                victims.remove(job_id)
        if not is_enough:
            return None
        self._gone.update(victims)
        self.occupy(sorted(pods.elements(), key=pods.__getitem__)[: need.count], need.takes)
        return victims

    def occupy(self, nodes: list[str], takes: Amounts) -> None:
        for name in nodes:
            add(self._free[name], {resource: -amount for resource, amount in takes.items()})

    def _move(self, job_id: str, sign: int) -> set[str]:
        for name, takes in self._takes[job_id]:
            add(self._free[name], {resource: sign * amount for resource, amount in takes.items()})
        return {name for name, _ in self._takes[job_id]}
