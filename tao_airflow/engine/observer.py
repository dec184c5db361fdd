"""Reads snapshots of an attempt's Job, and saves what has changed."""

import copy
import dataclasses
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from tao_airflow.compat import metrics
from tao_airflow.context import Context
from tao_airflow.engine.contact import require_same_cluster
from tao_airflow.engine.deadline import STORE_PATIENCE_SECONDS, stop_in_cluster
from tao_airflow.engine.diagnosis.assessment import decide, failure_of
from tao_airflow.engine.diagnosis.elastic import with_departures
from tao_airflow.engine.diagnosis.suspension import has_run_unseen, unseen_seconds
from tao_airflow.engine.logs.collector import streams_in
from tao_airflow.engine.pricing import find_rates
from tao_airflow.engine.records import record_transition
from tao_airflow.engine.submission import find_lost_job
from tao_airflow.errors import PermanentError, StoreUnavailable, TaoError
from tao_airflow.job.model import TaoJob
from tao_airflow.job.parts import Queue
from tao_airflow.pod.facts import current_ranks, kueue_queue_of, merge_pod_facts, update_pod_facts
from tao_airflow.state.attempt import Attempt, Phase, Role
from tao_airflow.state.gpus import GpuUse
from tao_airflow.state.outcome import Outcome, Wait
from tao_airflow.state.pod_facts import ended_ranks
from tao_airflow.state.reasons import Reason
from tao_airflow.state.snapshot import JobSnapshot
from tao_airflow.state.stored_job import job_of
from tao_airflow.state.updates import LogFn, StatusUpdate, no_log
from tao_airflow.store.store import is_outage
from tao_airflow.training.usage import is_priced, nodes_of


def queue_kind(job: TaoJob) -> str | None:
    return ("Workload" if job.queue.kueue else "PodGroup") if job.queue else None


class Observer:
    """`attempt` is what was last saved, together with what the snapshots since then have shown."""

    def __init__(self, ctx: Context, attempt: Attempt, log: LogFn) -> None:
        self.attempt, self.job = copy.copy(attempt), job_of(attempt)
        self._ctx, self._log = ctx, log
        self._has_news = self._has_reported = False
        self._reported: Wait | None = None
        self._last_update: StatusUpdate | None = None
        self._priced: object = None

    def apply(self, snapshot: JobSnapshot) -> None:
        attempt, streams = self.attempt, streams_in(snapshot)
        counts = snapshot.job["status"] if snapshot.job else {}
        ended = ended_ranks(current_ranks(attempt.pods))
        if (queue := kueue_queue_of(snapshot.job)) and queue != self.job.kueue_queue:
            self.job = self.job.model_copy(update={"queue": Queue.model_construct(kueue=queue)})
        self._note_unseen_runs(snapshot)
        attempt.mark_pods_seen(self._ctx.now())
        attempt.pods = update_pod_facts(attempt.pods, snapshot, self._ctx.now())
        if not attempt.outcome and (marked := with_departures(self.job, attempt.pods, snapshot)) != attempt.pods:
            attempt.pods, self._has_news = marked, True
        has_new_stream = bool(streams.keys() - attempt.archive.streams.keys())
        self._has_news |= has_new_stream or ended != ended_ranks(current_ranks(attempt.pods))
        attempt.archive = replace(attempt.archive, streams=attempt.archive.streams | streams)
        made = max(attempt.seen.pods_made, counts.get("succeeded", 0) + counts.get("failed", 0))
        attempt.seen = replace(attempt.seen, condition=failure_of(snapshot) or attempt.seen.condition, pods_made=made)

    def _note_unseen_runs(self, snapshot: JobSnapshot) -> None:
        attempt, manifest, before = self.attempt, snapshot.job, self.attempt.seen
        if manifest and (generation := manifest["metadata"].get("generation", 0)) > before.generation:
            if has_run_unseen(attempt, manifest):
                attempt.archive = replace(attempt.archive, unseen_pods=True)
            attempt.seen = replace(before, generation=generation, suspended=bool(manifest["spec"].get("suspend")))
        if attempt.archive.unseen_pods:
            seconds = max(unseen_seconds(attempt, snapshot, self._ctx.now()), before.unseen_seconds)
            attempt.seen = replace(attempt.seen, unseen_seconds=seconds)
        self._has_news |= attempt.seen != before

    async def assess(self, snapshot: JobSnapshot) -> Outcome | Wait | None:
        """It writes nothing."""
        finding = decide(self.attempt, self.job, snapshot, self._ctx.now(), autoscaled=self._ctx.settings.autoscaled)
        if snapshot.job is None:
            await require_same_cluster(self._ctx, self.attempt)
        return finding

    async def report(self, finding: Outcome | Wait | None) -> None:
        if isinstance(finding, Outcome):
            await self.save(lambda attempt: attempt.end(finding))
        # Another observer may have saved an older wait, whose timeout must not end a job that has moved on.
        elif not self._has_reported or finding != self._reported or finding != self.attempt.wait:
            await self.save(lambda attempt: attempt.set_wait(finding, self._ctx.now()))
            if not self.attempt.outcome:
                await (self._report_wait(finding) if finding else self._report_running())
            self._has_reported, self._reported = True, finding
        elif self._has_news:
            await self.save()
        if not finding and not self.attempt.outcome and (ended := ended_ranks(current_ranks(self.attempt.pods))):
            self._log_once(StatusUpdate("running", f"RUNNING: {ended}"))
        if not finding:
            await self.note_rates(self.attempt.gpus)

    async def note_rates(self, gpus: GpuUse | None) -> None:
        """While the nodes are there to be asked, and so that a running job has a cost."""
        attempt = replace(self.attempt, gpus=gpus)
        if (known := (nodes_of(attempt), gpus and gpus.product)) != self._priced and not is_priced(attempt):
            if (rates := await find_rates(self._ctx, attempt)) != attempt.rates:
                await self._ctx.store.update_attempt(attempt.id, Attempt.set_rates, rates)
            self._priced = known

    async def save(self, change: Callable[[Attempt], object] | None = None) -> Attempt:
        own, queue = self.attempt, self.job.kueue_queue

        def merge(saved: Attempt) -> None:
            if saved.phase >= Phase.FINALIZED:
                return
            saved.pods |= {name: merge_pod_facts(saved.pods.get(name), facts) for name, facts in own.pods.items()}
            saved.preparation = saved.preparation.with_digests_of(saved.pods.values())
            saved.merge_seen(own.seen, own.archive)
            saved.mark_pods_seen(own.pods_seen_at)
            if queue and not saved.job.get("queue"):
                saved.set_kueue_queue(queue)
            if change:
                change(saved)

        self.attempt, self._has_news = await self._ctx.store.update_attempt(own.id, merge), False
        if self.attempt.job == own.job:
            self.attempt.job = own.job  # One copy in memory, where a triggerer watches thousands.
        return self.attempt

    async def _report_wait(self, wait: Wait) -> None:
        fix = f" Fix: {wait.suggestion}" if wait.needs_help else ""
        self._log_once(StatusUpdate("waiting", f"PENDING {wait.reason}: {wait.message}{fix}", wait.reason))
        # The record tells each new cause, not each step of an ordinary start.
        was_running = self._has_reported and self._reported is None
        is_new_cause = wait.reason != Reason.STARTING and wait.reason != (self._reported and self._reported.reason)
        if is_new_cause and self.attempt.role == Role.JOB:
            metrics.count("attempts.waiting", reason=str(wait.reason))
        if was_running or is_new_cause or await self._had_lost_contact():
            await record_transition(self._ctx, self.attempt, "PENDING", f"{wait.reason}: {wait.message}")

    async def _had_lost_contact(self) -> bool:
        if self._has_reported or self.attempt.role != Role.JOB:
            return False
        with suppress(PermanentError):
            return (await self._ctx.store.record(self.attempt.id)).state == "UNKNOWN"
        return True

    async def _report_running(self) -> None:
        nodes = sorted({str(pod.node) for pod in current_ranks(self.attempt.pods) if pod.node})
        message = f"Running on {', '.join(nodes[:8])}."
        self._log_once(StatusUpdate("running", f"RUNNING: {message}"))
        await record_transition(self._ctx, self.attempt, "RUNNING", message)

    def _log_once(self, update: StatusUpdate) -> None:
        """A wait can change in ways that its line does not show."""
        if update != self._last_update:
            self._last_update = update
            self._log(update)


class SteadyObserver(Observer):
    """For a watcher, whose timeouts must run on while the store is full or down."""

    def __init__(self, ctx: Context, attempt: Attempt, log: LogFn) -> None:
        super().__init__(ctx, attempt, log)
        self.is_behind = False  # The store lacks something, so `report` is due again soon.
        self._patient = ctx

    async def report(self, finding: Outcome | Wait | None) -> None:
        try:
            await self._report_within(0 if self.is_behind else STORE_PATIENCE_SECONDS, finding)
            self.is_behind = False
        except StoreUnavailable as error:
            if not is_outage(error):
                raise
            if isinstance(finding, Outcome):
                await self._free_gpus(finding, error)
                await super().report(finding)
            else:
                self.attempt.set_wait(finding, self._ctx.now())
                self.is_behind, self._has_reported = True, False

    async def _report_within(self, seconds: float, finding: Outcome | Wait | None) -> None:
        self._ctx = dataclasses.replace(self._patient, store=self._patient.store.within(seconds))
        try:
            await super().report(finding)
        finally:
            self._ctx = self._patient

    async def _free_gpus(self, outcome: Outcome, fault: StoreUnavailable) -> None:
        """A provisional outcome is that of pods which end by themselves, and whose cause a deadline would hide."""
        attempt = self.attempt
        if outcome.state != "COMPLETE" and not outcome.provisional:
            api = self._ctx.clusters[attempt.cluster]
            with suppress(TaoError):
                if await stop_in_cluster(api, attempt.namespace, attempt.id, outcome, exact=True):
                    self._log(f"Warning: the job is stopped as {outcome.reason}, to be recorded later. {fault}")


async def fetch_snapshot(ctx: Context, attempt: Attempt) -> JobSnapshot:
    """From the API server itself, with no watch."""
    async with ctx.job_feed(attempt) as feed:
        queue = queue_kind(job_of(attempt))
        return await feed.fetch_snapshot(
            attempt.id, str(attempt.job_uid), explain=not attempt.outcome, queue_kind=queue
        )


async def observe_once(ctx: Context, attempt: Attempt) -> tuple[Attempt, JobSnapshot]:
    attempt = await find_lost_job(ctx, attempt)
    if not attempt.job_uid or attempt.phase >= Phase.FINALIZED:
        return attempt, JobSnapshot()
    observer, snapshot = Observer(ctx, attempt, no_log), await fetch_snapshot(ctx, attempt)
    observer.apply(snapshot)
    await observer.report(await observer.assess(snapshot))
    return observer.attempt, snapshot
