"""Reads snapshots of an attempt's Job, and saves what has changed."""

import copy
from collections.abc import Callable
from contextlib import suppress

from tao_airflow.compat import metrics
from tao_airflow.context import Context
from tao_airflow.engine.diagnosis.assessment import decide, failure_of
from tao_airflow.engine.diagnosis.elastic import with_departures
from tao_airflow.engine.diagnosis.suspension import has_run_unseen, unseen_seconds
from tao_airflow.engine.logs.collector import streams_in
from tao_airflow.engine.opening import require_same_cluster
from tao_airflow.engine.records import record_transition
from tao_airflow.engine.submission import find_lost_job
from tao_airflow.errors import PermanentError
from tao_airflow.job.model import TaoJob
from tao_airflow.job.parts import Queue
from tao_airflow.pod.facts import current_ranks, kueue_queue_of, merge_pod_facts, update_pod_facts
from tao_airflow.state.attempt import Attempt, Phase, Role, ended_ranks
from tao_airflow.state.outcome import Outcome, Wait
from tao_airflow.state.reasons import Reason
from tao_airflow.state.snapshot import JobSnapshot
from tao_airflow.state.stored_job import job_of
from tao_airflow.state.updates import LogFn, StatusUpdate, no_log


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

    def apply(self, snapshot: JobSnapshot) -> None:
        seen, streams = self.attempt, streams_in(snapshot)
        counts = snapshot.job["status"] if snapshot.job else {}
        ended = ended_ranks(current_ranks(seen.pods))
        if (queue := kueue_queue_of(snapshot.job)) and queue != self.job.kueue_queue:
            self.job = self.job.model_copy(update={"queue": Queue.model_construct(kueue=queue)})
        self._note_unseen_runs(snapshot)
        seen.pods = update_pod_facts(seen.pods, snapshot, self._ctx.now())
        if not seen.outcome and (marked := with_departures(self.job, seen.pods, snapshot)) != seen.pods:
            seen.pods, self._has_news = marked, True
        self._has_news |= bool(streams.keys() - seen.streams.keys()) or ended != ended_ranks(current_ranks(seen.pods))
        seen.streams = seen.streams | streams
        seen.job_condition = failure_of(snapshot) or seen.job_condition
        seen.pods_made = max(seen.pods_made, counts.get("succeeded", 0) + counts.get("failed", 0))

    def _note_unseen_runs(self, snapshot: JobSnapshot) -> None:
        seen, manifest = self.attempt, snapshot.job
        if manifest and (generation := manifest["metadata"].get("generation", 0)) > seen.job_generation:
            seen.unseen_pods |= has_run_unseen(seen, manifest)
            seen.job_generation, seen.job_suspended = generation, bool(manifest["spec"].get("suspend"))
            self._has_news = True
        if seen.unseen_pods and (seconds := unseen_seconds(seen, snapshot, self._ctx.now())) > seen.unseen_seconds:
            seen.unseen_seconds, self._has_news = seconds, True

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

    async def save(self, change: Callable[[Attempt], object] | None = None) -> Attempt:
        seen, queue = self.attempt, self.job.kueue_queue

        def merge(saved: Attempt) -> None:
            if saved.phase >= Phase.FINALIZED:
                return
            saved.pods |= {name: merge_pod_facts(saved.pods.get(name), facts) for name, facts in seen.pods.items()}
            saved.streams = seen.streams | saved.streams
            saved.job_condition = seen.job_condition or saved.job_condition
            saved.pods_made = max(seen.pods_made, saved.pods_made)
            if seen.job_generation > saved.job_generation:
                saved.job_generation, saved.job_suspended = seen.job_generation, seen.job_suspended
                saved.unseen_pods |= seen.unseen_pods
            saved.unseen_seconds = max(seen.unseen_seconds, saved.unseen_seconds) if saved.unseen_pods else 0.0
            if queue and not saved.job.get("queue"):
                saved.set_kueue_queue(queue)
            if change:
                change(saved)

        self.attempt, self._has_news = await self._ctx.store.update_attempt(seen.id, merge), False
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
