"""Who still needs an ended job: live jobs, live sweeps and promoted models."""

import asyncio
import posixpath
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import Self

from tao_airflow.context import Context
from tao_airflow.errors import DamagedFile, InvalidInput
from tao_airflow.job.values import overlap
from tao_airflow.reporting.mlflow.promoted import Registries, ask_registries
from tao_airflow.state.attempt import Attempt, Role
from tao_airflow.state.ids import is_sweep_id
from tao_airflow.state.retry import needs_no_more_care
from tao_airflow.state.sweep import Sweep
from tao_airflow.store.promoted import PromotedModel, read_promoted
from tao_airflow.store.store import Store
from tao_airflow.supervisor.housekeeping.inventory import Inventory
from tao_airflow.transfers.ownership import Footprint


class Needs:
    def __init__(self, ctx: Context, inventory: Inventory, registries: Registries) -> None:
        self._ctx, self._registries = ctx, registries
        self._live = {key: each for key, each in inventory.footprints.items() if not needs_no_more_care(each.attempt)}
        self._helpers: dict[str, Attempt] = {}
        self._seen, self._refreshing = set(inventory.footprints), asyncio.Lock()
        self._cached = defaultdict[str, list[str]](list)
        for each in reversed(inventory.attempts):
            self._cached[each.cached_from].append(each.id)
        self._models: list[PromotedModel] = []

    @classmethod
    async def of(cls, ctx: Context, inventory: Inventory, *, dry_run: bool) -> Self:
        jobs = [each.job for each in inventory.footprints.values() if "tracking" in each.attempt.job]
        conn_ids = {job.tracking.mlflow for job in jobs if job.tracking}
        await (needs := cls(ctx, inventory, await ask_registries(ctx, conn_ids, save=not dry_run))).refresh()
        return needs

    async def refresh(self) -> None:
        """Adds what has been submitted or promoted meanwhile. It comes right before each deletion."""
        async with self._refreshing:
            await self._ctx.store.query(self._read_news)

    def _read_news(self, store: Store) -> None:
        active, sweeps = store.active_ids(), store.active_sweep_ids()
        live, helpers = dict(self._live), {key: self._helpers[key] for key in active if key in self._helpers}
        for either_id in {*active, *sweeps} - self._seen - live.keys() - helpers.keys():
            with suppress(DamagedFile, InvalidInput):  # It cannot run, or has been removed.
                attempt = _as_job(store.sweep(either_id)) if either_id in sweeps else store.find_attempt(either_id)
                if attempt and attempt.role == Role.JOB:
                    live[either_id] = Footprint(attempt)
                elif attempt:
                    helpers[either_id] = attempt
        models = [*read_promoted(store).models, *self._registries.unmarked]
        self._live, self._helpers = live, helpers
        self._models = [each for each in models if each not in self._registries.deleted]

    def of_live_work(self, ended: Footprint) -> str:
        """A clause, if a job or a sweep that has not finished needs this attempt or its results."""
        attempt = ended.attempt
        for other in self._live.values():
            user = other.attempt
            if user.first_id == attempt.first_id:
                return f"job {user.id} has not finished, or is due for another attempt"
            if user.id == attempt.job.get("parent_job") and is_sweep_id(user.id):
                return f"its sweep {user.id} has not finished"
            if user.job.get("parent_job") == attempt.id or user.resumes == attempt.id or other.uses(ended):
                return _in_use_by(user)
        return ""

    async def of_cached(self, ended: Attempt, leaving: Collection[str]) -> str:
        """A clause, if a job that is not `leaving` hands on this attempt's results, or is about to.

        That job leaves its mark and then looks for a deletion, so one of the two sees the other.
        """
        store = self._ctx.store
        fresh = await store.find_attempt(ended.id) if ended.job.get("cache") else None
        for job_id in dict.fromkeys((*self._cached[ended.id], *(fresh.wanted_by if fresh else ()))):
            if job_id not in leaving and (user := await store.find_attempt(job_id)):
                if user.cached_from == ended.id and not user.results_deleted:
                    return f"job {user.id} hands on the results of job {ended.id}"
                if user.preparation.cache_note is None and not user.outcome:
                    return _in_use_by(user)
        return ""

    def of_children(self, sweep_id: str) -> str:
        users = (each.attempt for each in self._live.values() if each.attempt.job.get("parent_job") == sweep_id)
        return next(map(_in_use_by, users), "")

    def of_helpers(self, attempt: Attempt) -> str:
        """Such as an open shell, which has the job's code."""
        users = (each for each in self._helpers.values() if each.first_id == attempt.first_id)
        return next((f"the helper {each.id} uses it" for each in users), "")

    def of_models(self, ended: Footprint) -> str:
        """A clause, if a promoted model is this attempt's or lies in its results, or may."""
        attempt = ended.attempt
        if attempt.results_deleted:
            return ""
        for model in self._models:
            if model.job_id == attempt.id or overlap(model.source.rstrip("/"), ended.location):
                return f"{model} was promoted from it, and is still in MLflow at {model.registry}"
        is_complete = attempt.outcome and attempt.outcome.state == "COMPLETE"
        tracking = ended.job.tracking
        if is_complete and (error := self._registries.doubt_about(tracking.mlflow if tracking else None)):
            return f"MLflow cannot be asked whether a promoted model needs it ({str(error).rstrip('.')})"
        return ""


def _in_use_by(user: Attempt) -> str:
    return f"{'sweep' if is_sweep_id(user.id) else 'job'} {user.id} uses it and has not finished"


def _as_job(sweep: Sweep) -> Attempt:
    """What its trials to come may read and write."""
    choices = [each.choices for each in sweep.search.space]
    return Attempt(
        id=sweep.id,
        key=sweep.key,
        job=sweep.job | {"env_vars": {"own": sweep.job.get("env_vars"), "choices": choices}},
        results_dir=posixpath.join(sweep.job.get("results_root") or "/", sweep.id),
        namespace=sweep.namespace,
        cluster=sweep.cluster,
        requested_at=sweep.opened_at,
    )
