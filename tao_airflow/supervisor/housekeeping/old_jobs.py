"""Deletes the jobs and sweeps that ended long ago, each as a whole, and says why it keeps others."""

from collections.abc import Awaitable, Callable
from functools import partial

from tao_airflow.concurrency import for_each
from tao_airflow.context import Context
from tao_airflow.engine.ending.usage import record_usage
from tao_airflow.engine.helper_jobs import results
from tao_airflow.errors import TaoError
from tao_airflow.job.ages import parse_age
from tao_airflow.reporting.mlflow.promoted import ask_registries
from tao_airflow.state.attempt import Attempt, Phase
from tao_airflow.state.record import timestamp
from tao_airflow.state.task_ref import TaskRef
from tao_airflow.store.removals import Removal
from tao_airflow.store.store import Store
from tao_airflow.supervisor.gc_actions import GcAction, GcOptions, guarded
from tao_airflow.supervisor.housekeeping.inventory import Family, Inventory, take_inventory
from tao_airflow.supervisor.housekeeping.needs import Needs
from tao_airflow.supervisor.housekeeping.results import Eraser, Folder

# Whether a task's DAG run is queued or running. None for another Airflow's.
RunIsLive = Callable[[TaskRef], Awaitable[bool | None]]
_DAYS_FOR_UNKNOWN_RUNS = 7
_ABANDONED_SECONDS = 300.0  # Until then, whoever wrote the note may be about to act on it.


class OldJobs:
    def __init__(self, ctx: Context, options: GcOptions, run_is_live: RunIsLive | None) -> None:
        self._ctx, self._options, self._run_is_live = ctx, options, run_is_live
        self._removals, self._dry_run = ctx.store.blocking.removals, options.dry_run
        self._runs: dict[tuple[str, str, str], bool | None] = {}
        self._untracked: set[str] = set()
        self._leaving: set[str] = set()
        self.deleted_ids: set[str] = set()  # In a dry run, those that would be.

    async def collect(self) -> list[GcAction]:
        actions = []
        for name in await self._ctx.store.call(self._removals.names):
            actions += await guarded(name, partial(self._resume, name))
        actions += await guarded("old jobs", self._delete_old)
        if self.deleted_ids and not self._dry_run:
            await self._ctx.store.query(lambda store: self._removals.prune_indexes(set(store.ids())))
        return actions

    async def _resume(self, name: str) -> list[GcAction]:
        """What a dead process began. One that has deleted nothing yet is decided anew."""
        store = self._ctx.store
        if not (removal := await store.call(self._removals.find, name)):
            return []
        if await store.call(self._removals.is_untouched, name):
            if not self._dry_run and self._ctx.now() > removal.began_at + _ABANDONED_SECONDS:
                await store.call(self._removals.withdraw, name)
            return []
        if not self._dry_run:
            await store.call(self._removals.finish, removal)
        self.deleted_ids |= set(removal.ids)
        return [GcAction(name, "delete", "Its deletion had begun.")]

    async def _delete_old(self) -> list[GcAction]:
        ctx, age = self._ctx, self._options.older_than
        if age is None and ctx.settings.keep_for:
            age = parse_age(ctx.settings.keep_for, "The setting [tao] keep_for")
        if age is None:
            if self._run_is_live and not self._dry_run:  # For the command line, which may lack the Connection.
                await ask_registries(ctx, save=True)
            return []
        inventory, before = await take_inventory(ctx), ctx.now() - age
        old = [
            family
            for family in inventory.families()
            if family.ended_at and family.ended_at <= before and family.id not in self.deleted_ids
        ]
        if not old:
            return []
        needs = await Needs.of(ctx, inventory, dry_run=self._dry_run)
        self._untracked = set(await ctx.store.query(Store.untracked_ids))
        actions, free = [], []
        self._leaving = set(self.deleted_ids)
        # Cached jobs first, since one that stays keeps the job whose results it hands on.
        for family in sorted(old, key=lambda each: not any(attempt.cached_from for attempt in each.attempts)):
            kept = await guarded(family.id, partial(self._keep_if_needed, inventory, needs, family))
            actions += kept
            free += [] if kept else [family]
            self._leaving |= set() if kept else {each.id for each in family.attempts}
        if self._options.results:
            erased, free = await self._erase_results(inventory, needs, free)
            actions += erased
        deleted = await for_each(free, lambda each: guarded(each.id, partial(self._delete, inventory, needs, each)))
        return [*actions, *(action for group in deleted for action in group)]

    async def _keep_if_needed(self, inventory: Inventory, needs: Needs, family: Family) -> list[GcAction]:
        if damage := inventory.damage_in(family):
            return [GcAction(family.id, "keep", str(damage))]
        why = _why_needed(inventory, needs, family) or self._why_unsettled(family) or await self._why_in_airflow(family)
        why = why or await self._why_cached(needs, family)
        return [_kept(family, why)] if why else []

    async def _why_cached(self, needs: Needs, family: Family) -> str:
        leaving = self._leaving | {each.id for each in family.attempts}
        return next(filter(None, [await needs.of_cached(each, leaving) for each in family.attempts]), "")

    def _why_unsettled(self, family: Family) -> str:
        if family.sweep and (not family.sweep.outcome or family.sweep.secret.name):
            return "the sweep has not finished"
        if left := [each.id for each in family.attempts if each.phase < Phase.CLEANED_UP]:
            return f"job {left[0]} has yet to be cleaned up in its cluster"
        if untracked := [each.id for each in family.members if each.id in self._untracked]:
            marker = f"{self._ctx.store.blocking.location}/untracked/{untracked[0]}"
            return f"MLflow has yet to learn of its end. If that MLflow is retired, delete {marker}"
        return ""

    async def _why_in_airflow(self, family: Family) -> str:
        """Any task of the DAG run may have the id from XCom, or be retried with it."""
        tasks = [*(each.origin for each in family.members), *(each.owner for each in family.attempts)]
        for task in filter(None, tasks):
            if (run := (task.airflow, task.dag_id, task.run_id)) not in self._runs:
                self._runs[run] = await self._run_is_live(task) if self._run_is_live else None
            if self._runs[run]:
                return f"its DAG run {task.run_id} of {task.dag_id} has not ended"
            is_recent = self._ctx.now() < (family.ended_at or 0) + _DAYS_FOR_UNKNOWN_RUNS * 86400
            if self._runs[run] is None and is_recent:
                return (
                    f"a task of {task.dag_id} may still need it. Only that Airflow's janitor DAG can tell, "
                    f"so it stays here for {_DAYS_FOR_UNKNOWN_RUNS} days after its end"
                )
        return ""

    async def _erase_results(
        self, inventory: Inventory, needs: Needs, families: list[Family]
    ) -> tuple[list[GcAction], list[Family]]:
        """Also gives the families that have no results left. The others stay, since only they tell where those are."""
        attempts = [each for family in families for each in family.attempts if not each.results_deleted]
        # A job that never had a pod has written nothing, so what is in its folder is someone else's.
        writers = {each.first_id for each in attempts if each.job_uid or each.preparation.code_in_results}
        folders = await Eraser(self._ctx, inventory, needs, dry_run=self._dry_run).erase(
            [each for each in attempts if each.first_id in writers],
            without_results=[each.id for each in attempts if each.first_id not in writers],
        )
        errors = {attempt.id: each for each in folders if each.error for attempt in each.attempts}
        actions, free = await for_each([each for each in folders if not each.error], self._erased), []
        for family in families:
            if left := next((errors[each.id] for each in family.attempts if each.id in errors), None):
                actions.append(
                    GcAction(family.id, "keep" if left.refusal else "skip", str(left.error), not left.refusal)
                )
            else:
                free.append(family)
        return actions, free

    async def _erased(self, folder: Folder) -> GcAction:
        size, why = None, f"They are the results of job {folder.last.id}."
        try:
            size = await results.measure(self._ctx, folder.last) if self._dry_run else None
        except TaoError as error:
            why += f" {error}"
        return GcAction(folder.last.results_dir, "delete", why, bytes=size)

    async def _delete(self, inventory: Inventory, needs: Needs, family: Family) -> list[GcAction]:
        ctx, removal = self._ctx, _removal_of(family, self._ctx.now())
        size = await ctx.store.call(self._removals.size, removal)
        if not self._dry_run:
            for attempt in family.attempts:  # The ledger lacks those that an older release ended.
                await record_usage(ctx, attempt)
            # A promotion leaves its mark and then looks for this note, so one of the two sees the other.
            await ctx.store.call(self._removals.begin, removal)
            await needs.refresh()
            if why := _why_needed(inventory, needs, family) or await self._why_cached(needs, family):
                await ctx.store.call(self._removals.withdraw, family.id)
                return [_kept(family, why)]
            await ctx.store.call(self._removals.finish, removal)
        self.deleted_ids |= set(removal.ids)
        others = [each.id for each in family.members[1:]]
        along = f" With it go {', '.join(others[:3])}{f' and {len(others) - 3} more' * (len(others) > 3)}."
        why = f"It ended on {timestamp(family.ended_at or 0)[:10]}.{along * bool(others)}"
        return [GcAction(family.id, "delete", why, bytes=size)]


def _why_needed(inventory: Inventory, needs: Needs, family: Family) -> str:
    if family.sweep and (why := needs.of_children(family.sweep.id)):
        return why
    footprints = (inventory.footprints[each.id] for each in family.attempts)
    reasons = (
        needs.of_live_work(each) or needs.of_helpers(each.attempt) or needs.of_models(each) for each in footprints
    )
    return next(filter(None, reasons), "")


def _kept(family: Family, why: str) -> GcAction:
    return GcAction(family.id, "keep", f"{why[0].upper()}{why[1:]}.")


def _removal_of(family: Family, now: float) -> Removal:
    members = family.members
    helpers = [name for each in family.attempts for name in (*each.helpers, *each.log_readers)]
    openers = [each for each in members if not (isinstance(each, Attempt) and each.retry_of)]
    return Removal(
        ids=[*(each.id for each in members), *helpers],
        began_at=now,
        code=sorted({each.code.sha256 for each in members if each.code}),
        task_files={each.id: each.origin.digest for each in openers if each.origin},
    )
