"""All that the store has of jobs and sweeps, read once."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from tao_airflow.concurrency import for_each
from tao_airflow.context import Context
from tao_airflow.errors import InvalidInput, TaoError
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.record import Record
from tao_airflow.state.sweep import Sweep
from tao_airflow.store.store import Store, is_outage
from tao_airflow.transfers.ownership import Footprint

T = TypeVar("T")


@dataclass
class Family:
    """What is deleted as one: a job's attempts with the jobs that resumed it, or a sweep with its trials."""

    sweep: Sweep | None = None
    attempts: list[Attempt] = field(default_factory=list)

    @property
    def members(self) -> list[Attempt | Sweep]:
        return [*filter(None, [self.sweep]), *self.attempts]

    @property
    def id(self) -> str:
        return self.members[0].id

    @property
    def ended_at(self) -> float | None:
        """The last end among them. Members that have yet to end are left out."""
        return max((each.ended_at for each in self.members if each.ended_at), default=None)


@dataclass
class Inventory:
    records: dict[str, Record] = field(default_factory=dict)
    footprints: dict[str, Footprint] = field(default_factory=dict)  # Of the attempts. Another tool's job has none.
    sweeps: dict[str, Sweep] = field(default_factory=dict)
    unreadable: dict[str, TaoError] = field(default_factory=dict)

    @property
    def attempts(self) -> list[Attempt]:
        """Oldest first."""
        return sorted((each.attempt for each in self.footprints.values()), key=lambda it: (it.requested_at, it.number))

    def families(self) -> list[Family]:
        found = defaultdict(Family, {sweep.id: Family(sweep) for sweep in self.sweeps.values()})
        for attempt in self.attempts:
            parent = attempt.job.get("parent_job")
            is_trial = parent in self.sweeps or (parent in self.unreadable and "sweep" in attempt.job.get("tags", ()))
            found[str(parent) if is_trial else attempt.training_id].attempts.append(attempt)
        return list(found.values())

    def damage_in(self, family: Family) -> TaoError | None:
        ids = [
            name
            for each in family.attempts
            for name in (each.id, each.retry_of, each.retried_by, each.resumes, each.job.get("tags", {}).get("sweep"))
        ]
        ids += [trial.job_id for trial in family.sweep.trials] if family.sweep else []
        return next((self.unreadable[name] for name in ids if name in self.unreadable), None)


async def take_inventory(ctx: Context) -> Inventory:
    found, store = Inventory(), ctx.store

    async def read(method: Callable[[Store, str], T], either_id: str) -> T | None:
        try:
            return await store.query(method, either_id)
        except InvalidInput:  # It has been deleted meanwhile.
            return None
        except TaoError as error:
            if is_outage(error):
                raise
            found.unreadable[either_id] = error
            return None

    async def read_job(job_id: str) -> None:
        if attempt := await read(Store.find_attempt, job_id):
            found.footprints[job_id] = Footprint(attempt)
        if record := await read(Store.record, job_id):
            found.records[job_id] = record

    async def read_sweep(sweep_id: str) -> None:
        if sweep := await read(Store.sweep, sweep_id):
            found.sweeps[sweep_id] = sweep

    job_ids = await store.ids()  # First, so that each trial's sweep is found.
    await for_each(await store.query(Store.sweep_ids), read_sweep)
    await for_each(job_ids, read_job)
    return found
