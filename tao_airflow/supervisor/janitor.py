"""Takes over what a dead process left. It touches only what this store owns, and results only when asked."""

import asyncio
import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial

from msgspec.structs import replace

from tao_airflow.compat import metrics
from tao_airflow.context import Context
from tao_airflow.engine.contact import Contact, force_hint, is_silence
from tao_airflow.engine.helper_jobs.runner import remove_helper
from tao_airflow.engine.observer import Observer, fetch_snapshot
from tao_airflow.engine.preflight.store import JANITOR_FILE
from tao_airflow.engine.pricing import current_prices
from tao_airflow.engine.records import record_lost_contact
from tao_airflow.engine.watching import CANCELED_BETWEEN_ATTEMPTS, refresh_job, stop_job, watch_attempt
from tao_airflow.errors import MissingConnection, StoreUnavailable, Unavailable, WrongCluster
from tao_airflow.state.attempt import Attempt, Phase, Role
from tao_airflow.state.outcome import Outcome, canceled
from tao_airflow.state.queue import GateQueue
from tao_airflow.state.reasons import Reason
from tao_airflow.state.retry import plan_retry
from tao_airflow.state.sites import ClusterRef
from tao_airflow.state.sweep import Sweep
from tao_airflow.state.task_ref import TaskRef
from tao_airflow.state.updates import LogFn, no_log
from tao_airflow.store.progress import read_progress
from tao_airflow.store.store import Store
from tao_airflow.store.usage import catch_up
from tao_airflow.supervisor import handover
from tao_airflow.supervisor.gc_actions import GcAction, GcOptions, guarded
from tao_airflow.supervisor.housekeeping.old_jobs import OldJobs, RunIsLive
from tao_airflow.supervisor.leftovers import Leftovers
from tao_airflow.supervisor.supervising import supervise_unattended
from tao_airflow.supervisor.sweeps import stop_sweep

# The state of a task that has ended, else None. Only a process inside Airflow can tell.
TaskEnd = Callable[[TaskRef], Awaitable[str | None]]
_MAX_CONCURRENT_JOBS = 16
# Whoever starts one of these also removes it, and by this age is gone.
_TEMPORARY_HELPER_SECONDS = {Role.PATH_PROBE: 3600, Role.LOG_READER: 3600, Role.CODE_WRITER: 3600} | dict.fromkeys(
    (Role.RESULTS_REMOVER, Role.RESULTS_READER, Role.SHELL), 86400
)


class Janitor:
    def __init__(
        self,
        ctx: Context,
        options: GcOptions,
        log: LogFn = no_log,
        task_end: TaskEnd | None = None,
        run_is_live: RunIsLive | None = None,
    ) -> None:
        self._old_jobs = OldJobs(ctx, options, run_is_live)
        self._ctx, self._options, self._log, self._task_end = ctx, options, log, task_end
        self._dry_run, self._unsubmitted_after = options.dry_run, options.unsubmitted_after
        self._contact = Contact(ctx, math.inf)
        self._states: Counter[str] = Counter()
        self._queue: asyncio.Future[GateQueue] | None = None
        # For each cluster, so that one which dies meanwhile holds up no other.
        self._slots: dict[ClusterRef, asyncio.Semaphore] = defaultdict(partial(asyncio.Semaphore, _MAX_CONCURRENT_JOBS))

    async def collect(self) -> list[GcAction]:
        with closing(self._contact):
            store = self._ctx.store
            actions = [
                await guarded(sweep_id, partial(self._end_abandoned, sweep_id))
                for sweep_id in await store.call(store.blocking.active_sweep_ids)
            ]
            active = await store.active_ids()
            actions += await asyncio.gather(*(guarded(job_id, partial(self._visit, job_id)) for job_id in active))
            for state in ("PENDING", "RUNNING"):
                metrics.gauge("jobs", self._states[state], state=state)
            reported = {each.subject for group in actions for each in group if self._dry_run or each.failed}
            actions.append(await guarded("leases", partial(self._take_over_unwatched, reported)))
            if not self._dry_run:
                actions.append(await guarded("usage", self._record_usage))
            actions.append(await Leftovers(self._ctx, self._contact, self._old_jobs, dry_run=self._dry_run).collect())
            if not self._dry_run:
                note_run = partial(store.replace_json, JANITOR_FILE, {"ran_at": self._ctx.now()})
                actions.append(await guarded(f"{JANITOR_FILE}.json", note_run))
        return [action for group in actions for action in group]

    async def _record_usage(self) -> None:
        await catch_up(self._ctx.store, await current_prices(self._ctx, self._log), self._ctx.now(), self._log)

    async def _take_over_unwatched(self, reported: set[str]) -> list[GcAction]:
        """Outside Airflow it has no DAG's settings, and leaves their jobs alone."""
        ctx = dataclasses.replace(self._ctx, shared_watches=True)
        work = [
            guarded(name, partial(self._take_over, ctx, name, subject))
            for name, subject in (await ctx.store.query(handover.find_unwatched, ctx.now())).items()
            if (self._task_end or not subject.origin)
            and subject.id not in reported
            and (subject.is_unplaced or subject.may_move or not await self._contact.error(subject.cluster))
        ]
        return [action for group in await asyncio.gather(*work) for action in group]

    async def _take_over(self, ctx: Context, name: str, subject: Attempt | Sweep) -> list[GcAction]:
        if self._dry_run:
            return [GcAction(name, "watch", "Nobody is watching it.")]
        try:
            async with asyncio.timeout(self._options.watch_for):
                error = await supervise_unattended(ctx, name, lambda line: self._log(f"{name}: {line}"))
        except TimeoutError:
            await ctx.store.query(handover.hand_over, subject)
            return [GcAction(name, "watch", "Nobody was watching it. A process in the background goes on.")]
        if error:
            return [GcAction(name, "skip", f"Nobody is watching it. {error}", failed=True)]
        return [GcAction(name, "watch", "Nobody was watching it. It has ended now.")]

    async def _end_abandoned(self, sweep_id: str) -> list[GcAction]:
        sweep = await self._ctx.store.sweep(sweep_id)
        stop = sweep.stop or sweep.outcome
        if not stop and sweep.origin and self._task_end and (state := await self._task_end(sweep.origin)):
            stop = canceled(Reason.ABANDONED, _has_ended(sweep.origin, state))
        if stop and not self._dry_run:
            if sweep.running and not sweep.sites and (error := await self._contact.error(sweep.cluster)):
                raise error
            await stop_sweep(self._ctx, sweep_id, stop)
        return [GcAction(sweep_id, "stop", stop.message)] if stop and not sweep.outcome else []

    async def _visit(self, job_id: str) -> list[GcAction]:
        ctx = self._ctx
        attempt = await ctx.store.find_attempt(job_id)
        if attempt is None:  # A helper that was removed just now.
            return []
        if attempt.phase == Phase.CLEANED_UP:  # Its last writer died before it had deleted the marker.
            if not self._dry_run:
                await ctx.store.update_attempt(job_id, Attempt.mark_cleaned_up)
            return []
        if attempt.role == Role.JOB and not attempt.outcome:
            self._states["RUNNING" if attempt.pods and not attempt.wait else "PENDING"] += 1
        try:
            if not attempt.is_unplaced and (error := await self._contact.error(attempt.cluster)):
                raise error
            async with self._slots[attempt.cluster]:
                return await self._care_for(attempt)
        except (Unavailable, MissingConnection, WrongCluster) as error:
            if isinstance(error, StoreUnavailable):
                raise
            # Outside Airflow, wrong or missing credentials are only the caller's.
            if not self._dry_run and (is_silence(error) or self._task_end):
                await record_lost_contact(ctx, attempt, error)
            hint = "" if isinstance(error, WrongCluster) else f" {force_hint(attempt)}"
            return [GcAction(job_id, "skip", f"{error}{hint}", failed=True)]

    async def _care_for(self, attempt: Attempt) -> list[GcAction]:
        ctx = self._ctx
        if why := await self._why_stop(attempt):
            if not self._dry_run and attempt.role in _TEMPORARY_HELPER_SECONDS:
                await remove_helper(ctx, attempt.id)
            elif not self._dry_run:
                attempt = await stop_job(ctx, attempt.id, canceled(Reason.ABANDONED, why))
            action = GcAction(attempt.id, "stop", why)
        elif outcome := await self._outcome_of(attempt):
            # Not a stop, which would also rule out the retry that a live task is about to start.
            if not self._dry_run and (attempt := await refresh_job(ctx, attempt)).outcome and not attempt.is_over:
                attempt = await watch_attempt(ctx, attempt)
            damage = await ctx.store.query(_damage_of, attempt)
            retry = _retry_forecast(replace(attempt, outcome=attempt.outcome or outcome))
            said = filter(None, (f"It has ended as {outcome.state}.", retry, *damage))
            action = GcAction(attempt.id, "settle", " ".join(said))
        else:
            if not self._dry_run:
                await refresh_job(ctx, attempt)  # Starts the clock on a job that is stuck.
            return []
        is_refused = attempt.cleanup.error and not self._dry_run
        return [GcAction(attempt.id, "skip", attempt.cleanup.error, failed=True) if is_refused else action]

    async def _is_in_queue(self, attempt: Attempt) -> bool:
        self._queue = self._queue or asyncio.ensure_future(self._ctx.store.queue(self._ctx.now()))
        return bool((await self._queue).entries.keys() & attempt.queue_keys)

    async def _why_stop(self, attempt: Attempt) -> str:
        age = self._ctx.now() - (attempt.opened_at or attempt.requested_at)
        if max_age := _TEMPORARY_HELPER_SECONDS.get(attempt.role):
            return "Whoever started this helper is gone." if age > max_age else ""
        if attempt.outcome:
            return ""
        earlier = await self._ctx.store.find_attempt(attempt.retry_of) if attempt.retry_of else None
        if earlier and earlier.retries_blocked and not earlier.retried_by:
            return CANCELED_BETWEEN_ATTEMPTS.message
        if attempt.owner and self._task_end and (state := await self._task_end(attempt.owner)):
            return _has_ended(attempt.owner, state)
        if not attempt.job_uid and age > self._unsubmitted_after and not await self._is_preparing(attempt):
            api = self._ctx.clusters[attempt.cluster]
            found = not attempt.is_unplaced and await api.get("Job", attempt.namespace, attempt.id)
            return "" if found else f"It was opened {age / 3600:.1f} hours ago and never submitted."
        return ""

    async def _is_preparing(self, attempt: Attempt) -> bool:
        is_just_admitted = attempt.admission.at and self._ctx.now() - attempt.admission.at < self._unsubmitted_after
        if attempt.is_due_for_submit or is_just_admitted or await self._is_in_queue(attempt):
            return True
        # Its task joins the queue again when a triggerer is back.
        if attempt.is_at_gate and (task := attempt.owner or attempt.origin):
            return not (self._task_end and await self._task_end(task))
        helpers = [await self._ctx.store.attempt(helper) for helper in attempt.helpers]
        now = self._ctx.now()
        return any(not helper.ended_at or now - helper.ended_at < self._unsubmitted_after for helper in helpers)

    async def _outcome_of(self, attempt: Attempt) -> Outcome | None:
        """Decided without a write, so that a dry run changes nothing."""
        if attempt.outcome or not attempt.job_uid:
            return attempt.outcome
        finding = await Observer(self._ctx, attempt, no_log).assess(await fetch_snapshot(self._ctx, attempt))
        return finding if isinstance(finding, Outcome) else None


def _has_ended(task: TaskRef, state: str) -> str:
    return f"Its task {task.dag_id}.{task.task_id} has ended as {state}."


def _retry_forecast(attempt: Attempt) -> str:
    """A dry run reads no log, which may yet show a fault that passes."""
    if plan_retry(attempt):
        return "Another attempt follows."
    is_open = attempt.outcome and attempt.outcome.provisional and not (attempt.runs_once or attempt.retries_blocked)
    return "Its log decides whether another attempt follows." if is_open else ""


def _damage_of(store: Store, attempt: Attempt) -> list[str]:
    """What was found damaged beside an attempt that is otherwise whole."""
    ends = [
        (name, store.archive(attempt.id, replace(each, from_copy=False)).end()[1])
        for name, each in attempt.archive.streams.items()
    ]
    logs = [f"A segment of its log {name} was damaged." for name, cursor in ends if cursor.gap.startswith("damaged")]
    return [*logs, *(point["damage"] for point in read_progress(store, attempt.id) if "damage" in point)]
