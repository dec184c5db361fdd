"""Deletes finished jobs' results, and nothing that is another job's or is still needed."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from tao_airflow.concurrency import for_each
from tao_airflow.context import Context
from tao_airflow.engine.helper_jobs import results
from tao_airflow.errors import Refused, TaoError
from tao_airflow.job.values import overlap
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.ids import is_sweep_id
from tao_airflow.state.retry import needs_no_more_care
from tao_airflow.state.updates import LogFn, no_log
from tao_airflow.supervisor.housekeeping.inventory import Inventory, take_inventory
from tao_airflow.supervisor.housekeeping.needs import Needs
from tao_airflow.transfers.ownership import deletion_conflict, is_root


@dataclass
class Folder:
    """A results folder, and what has become of it."""

    attempts: list[Attempt]  # Oldest first.
    refusal: TaoError | None = None
    failure: TaoError | None = None

    @property
    def last(self) -> Attempt:
        return self.attempts[-1]

    @property
    def error(self) -> TaoError | None:
        return self.refusal or self.failure

    def summary(self, *, dry_run: bool) -> dict[str, Any]:
        said = {"id": self.last.id, "results_dir": self.last.results_dir, "dry_run": dry_run}
        return said | ({"error": str(self.error)} if self.error else {})


async def delete_results(
    ctx: Context, ids: Sequence[str], log: LogFn, *, dry_run: bool = False, force: bool = False
) -> list[Folder]:
    """Of jobs, and of sweeps' trials. An id that is unknown is refused before anything is deleted."""
    job_ids: list[str] = []
    for each in ids:
        trials = (await ctx.store.sweep(each)).trials if is_sweep_id(each) else None
        job_ids += [each] if trials is None else [trial.job_id for trial in trials if trial.job_id]
    latest = await for_each(job_ids, ctx.store.latest_attempt)
    inventory, chosen = await take_inventory(ctx), {each.first_id for each in latest}
    if missing := [each.id for each in latest if each.id not in inventory.footprints]:
        raise Refused(f"Job {missing[0]} has no record, and may be half deleted. Run `tao-airflow gc`.")
    eraser = Eraser(ctx, inventory, await Needs.of(ctx, inventory, dry_run=dry_run), log, dry_run=dry_run, force=force)
    return await eraser.erase(each for each in inventory.attempts if each.first_id in chosen)


class Eraser:
    def __init__(
        self,
        ctx: Context,
        inventory: Inventory,
        needs: Needs,
        log: LogFn = no_log,
        *,
        dry_run: bool,
        force: bool = False,
    ) -> None:
        self._ctx, self._inventory, self._needs, self._log = ctx, inventory, needs, log
        self._dry_run, self._force = dry_run, force
        self._gone: set[str] = set()

    async def erase(self, attempts: Iterable[Attempt], *, without_results: Iterable[str] = ()) -> list[Folder]:
        """Jobs that share a folder lose it together. Inner folders go first, which frees those around them."""
        self._gone |= set(without_results)
        sharing = defaultdict(list)
        for each in attempts:
            footprint = self._inventory.footprints[each.id]
            sharing[footprint.place, each.cluster, each.namespace].append(each)
        folders = {key: Folder(group) for key, group in sharing.items()}
        inner_first = sorted(folders, key=lambda key: -key[0].count("/"))
        for _, keys in groupby(inner_first, lambda key: key[0].count("/")):
            await for_each([folders[key] for key in keys], self._erase)
        return list(folders.values())

    async def _erase(self, folder: Folder) -> None:
        if not self._dry_run:
            await self._needs.refresh()
        try:
            await self._check_cached(folder)
            self._check(folder)
        except TaoError as error:
            folder.refusal = error
            return
        try:
            if not self._dry_run:
                await results.delete(self._ctx, folder.attempts, self._log)
            self._gone |= {each.id for each in folder.attempts}
        except TaoError as error:
            folder.failure = error

    async def _check_cached(self, folder: Folder) -> None:
        leaving = self._gone | {each.id for each in folder.attempts}
        for attempt in folder.attempts:
            if why := await self._needs.of_cached(attempt, leaving):
                raise Refused(
                    f"{attempt.results_dir} was left alone, since {why}. Name that job too once it has ended."
                )

    def _check(self, folder: Folder) -> None:
        if live := [each.id for each in folder.attempts if not needs_no_more_care(each)]:
            raise Refused(
                f"Job {live[-1]} has not finished, or is due for another attempt, so its results were left alone. "
                f"Wait for it with `tao-airflow status {live[-1]} --wait`, "
                f"or stop it with `tao-airflow cancel {live[-1]}`."
            )
        footprints = [self._inventory.footprints[each.id] for each in folder.attempts]
        left_alone = f"{folder.last.results_dir} was left alone, since"
        if reasons := list(filter(None, [*self._conflicts(folder), *map(self._needs.of_live_work, footprints)])):
            raise Refused(
                f"{left_alone} {'; '.join(list(dict.fromkeys(reasons))[:5])}. Wait for the jobs that use it to end, "
                "and name all the jobs whose results it holds."
            )
        if not self._force and (why := next(filter(None, map(self._needs.of_models, footprints)), "")):
            raise Refused(
                f"{left_alone} {why}. That may be the model's only copy. Delete the version in MLflow first, "
                f"or give up the model with `tao-airflow delete-results {folder.last.id} --force`."
            )

    def _conflicts(self, folder: Folder) -> Iterable[str]:
        inventory, own = self._inventory, {each.id for each in folder.attempts}
        if is_root(folder.last):
            yield "it is the root of a bucket or volume, or holds a mount"
        if overlap(folder.last.results_dir, self._ctx.store.blocking.location):
            yield "it overlaps the store"
        for other_id in sorted({*inventory.records, *inventory.footprints, *inventory.unreadable} - own - self._gone):
            # Either file tells where its results are.
            if other := inventory.footprints.get(other_id) or inventory.records.get(other_id):
                yield deletion_conflict(inventory.footprints[folder.last.id], other)
            elif not is_sweep_id(other_id):
                raise inventory.unreadable[other_id]
