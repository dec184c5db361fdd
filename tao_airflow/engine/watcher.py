"""Follows one attempt's Job until it has an outcome and its pods have ended.

It starts from what the store says, so any process can take over at any point, and several can work at once.
"""

import asyncio
import dataclasses
from contextlib import closing, suppress

from tao_airflow.context import Context
from tao_airflow.engine import queue_entries
from tao_airflow.engine.deadline import STORE_PATIENCE_SECONDS
from tao_airflow.engine.diagnosis.assessment import expiry, failure_of
from tao_airflow.engine.diverging import diverged
from tao_airflow.engine.finalize import output_of_ranks
from tao_airflow.engine.gang import GangPlacement
from tao_airflow.engine.gpus import GpuMonitor
from tao_airflow.engine.hangs import HangDetector
from tao_airflow.engine.job_secret import detach_secret
from tao_airflow.engine.logs.collector import LogCollector
from tao_airflow.engine.observer import SteadyObserver, queue_kind
from tao_airflow.engine.opening import require_same_cluster
from tao_airflow.engine.records import record_lost_contact
from tao_airflow.engine.resizing import Resizer
from tao_airflow.engine.submission import find_lost_job
from tao_airflow.errors import Refused, TaoError, Unavailable
from tao_airflow.job.model import TaoJob
from tao_airflow.kube.client import ApiError
from tao_airflow.kube.job_feed import Subscription
from tao_airflow.pod.facts import condition, current_ranks, is_finished, is_on_lost_node, is_working, parse_time
from tao_airflow.pod.launchers import has_mpi_peers
from tao_airflow.retrying import monotonic
from tao_airflow.state.attempt import Attempt, Phase, Role
from tao_airflow.state.outcome import Outcome, Wait
from tao_airflow.state.reasons import Reason
from tao_airflow.state.snapshot import JobSnapshot
from tao_airflow.state.updates import LogFn, no_log
from tao_airflow.training.metrics.divergence import divergence_in

_LOG_CONNECT_SECONDS, _LAST_LINES_SECONDS, _SECOND_LOOK_SECONDS = 10.0, 1.0, 5.0
# A kubelet that is merely slow gets this long beyond the grace period before its pod is deleted by force.
_LOST_NODE_MARGIN_SECONDS = 15.0
_DISRUPTIONS = (Reason.EVICTED, Reason.PREEMPTED, Reason.POD_DELETED)


async def watch_to_end(ctx: Context, attempt: Attempt, log: LogFn, output: LogFn | None) -> tuple[Attempt, set[str]]:
    """Returns once it has an outcome and no pod runs, with the streams read to their end."""
    if not attempt.is_given_up:
        attempt = await _wait_for_submit(ctx, attempt, log)
    if not attempt.job_uid or attempt.is_given_up or attempt.phase >= Phase.FINALIZED:
        return attempt, set()
    try:
        if attempt.outcome:  # Its Job would be absent from any other cluster.
            await require_same_cluster(ctx, attempt)
        return await _Watcher(ctx, attempt, log, output).watch()
    except (Unavailable, ApiError) as error:  # Whatever the cluster denies us, the job itself is unharmed.
        await record_lost_contact(ctx, attempt, error)
        kind = type(error) if isinstance(error, Unavailable) else Unavailable
        raise kind(f"Lost contact with job {attempt.id}, which was left running. {error}") from error.__cause__


async def _wait_for_submit(ctx: Context, attempt: Attempt, log: LogFn) -> Attempt:
    """Someone else may be about to submit it."""
    began = monotonic()
    patient_until = began + attempt.job_field("start_timeout")
    while attempt.phase < Phase.FINALIZED:
        attempt = await find_lost_job(ctx, attempt)
        if attempt.job_uid or attempt.outcome:
            break
        waited = monotonic() - began
        if waited < 1:
            log(f"Job {attempt.id} has not been submitted yet.")
        if attempt.wait:
            patient_until = monotonic() + attempt.job_field("start_timeout")
        if monotonic() > patient_until and not attempt.helpers:
            fix = (
                "Its task is to do that." if attempt.is_due_for_submit else "Put TaoSubmitJobOperator before this step."
            )
            raise Refused(f"Job {attempt.id} was never submitted. {fix}")
        await asyncio.sleep(min(1 + waited / 10, 15))
        attempt = await ctx.store.attempt(attempt.id)
    return attempt


class _Watcher:
    def __init__(self, ctx: Context, attempt: Attempt, log: LogFn, output: LogFn | None) -> None:
        store = ctx.store.telling(lambda error: log(f"Warning: nothing of the job is saved for now. {error}"))
        ctx = dataclasses.replace(ctx, store=store)
        self._ctx, self._log, self._api = ctx, log, ctx.clusters[attempt.cluster]
        self._observer = SteadyObserver(ctx, attempt, log)
        self._has_kept_place = False
        self._diverged_at: float | None = None
        hang_timeout = min(self._job.hang_timeouts.values(), default=None)
        self._logs = LogCollector(ctx, log, output, hang_timeout)
        self._hangs = HangDetector(ctx, self._observer, self._logs, log)
        self._gpus = GpuMonitor(ctx, self._observer, self._logs, log)
        self._logs.on_sample = self._gpus.take

    @property
    def _attempt(self) -> Attempt:
        return self._observer.attempt

    @property
    def _job(self) -> TaoJob:
        return self._observer.job

    async def watch(self) -> tuple[Attempt, set[str]]:
        with closing(self._logs), closing(self._gpus):
            async with self._ctx.job_feed(self._attempt) as feed:
                with feed.subscribe(
                    self._attempt.id, str(self._attempt.job_uid), queue_kind(self._job)
                ) as subscription:
                    self._logs.on_alarm = self._gpus.wake = subscription.wake
                    gang = GangPlacement(self._ctx, self._log, subscription.wake)
                    with closing(gang), closing(Resizer(self._ctx, self._log, subscription.wake)) as resizer:
                        while not (outcome := self._attempt.outcome):
                            await self._observe(subscription, gang, resizer)
                    if self._job.is_elastic:
                        await queue_entries.end_growth(self._ctx, self._attempt)
                    await self._terminate(subscription, outcome)
            drained = await self._logs.drain(self._attempt.pods)
            await self._gpus.finish()
        return await self._observer.save(), drained

    async def _snapshot(self, subscription: Subscription, *, confirm: bool = False) -> JobSnapshot:
        snapshot = await subscription.snapshot(confirm=confirm)
        self._observer.apply(snapshot)
        subscription.include(queue_kind(self._job))
        self._logs.follow(self._attempt, snapshot)
        return snapshot

    async def _observe(self, subscription: Subscription, gang: GangPlacement, resizer: Resizer) -> None:
        snapshot = await self._snapshot(subscription)
        finding = await self._observer.assess(snapshot)
        # A failure seen through lagging watches may lack its cause, or be a suspension.
        if snapshot.job and isinstance(finding, Outcome) and finding.state != "COMPLETE":
            snapshot = await self._snapshot(subscription, confirm=True)
            finding = await self._observer.assess(snapshot)
        await self._keep_place(snapshot, finding)
        await self._observer.report(finding)
        await self._gpus.check()
        delays = [await self._check_divergence(), await self._hangs.check()]
        delays.append(STORE_PATIENCE_SECONDS if self._observer.is_behind else None)
        delays += [await each.check(self._attempt, self._job, snapshot) for each in (gang, resizer)]
        if due := expiry(self._job, self._attempt, self._ctx.now()):
            delays.append(due[0] - self._ctx.now())
        if not self._attempt.outcome:
            await subscription.changed(min((delay for delay in delays if delay is not None), default=None))

    async def _check_divergence(self) -> float | None:
        """A reader that catches up may be amid a stretch that has passed, so it takes a second look."""
        if self._attempt.outcome or self._job.on_divergence == "ignore":
            return None
        if self._diverged_at is not None and (left := self._diverged_at + _SECOND_LOOK_SECONDS - monotonic()) > 0:
            return left
        if not self._logs.has_nan and self._diverged_at is None:
            return None
        is_second_look, self._diverged_at, self._logs.has_nan = self._diverged_at is not None, None, False
        found = None
        with suppress(TaoError, TimeoutError):  # The store's trouble must not hold up the other checks.
            async with asyncio.timeout(_SECOND_LOOK_SECONDS):
                found = await asyncio.to_thread(divergence_in, await self._ctx.store.progress(self._attempt.id))
        if not found or not found.has_lasted:
            return None
        if is_second_look:
            await self._observer.report(diverged(found))
        self._diverged_at = monotonic()
        return _SECOND_LOOK_SECONDS

    async def _keep_place(self, snapshot: JobSnapshot, finding: Outcome | Wait | None) -> None:
        """Also for a job that is never retried: the next in line must not get its node before that can be blamed."""
        if self._has_kept_place or not queue_entries.uses_gate(self._attempt):
            return
        is_disrupted = not self._job.is_elastic and any(condition(pod, "DisruptionTarget") for pod in snapshot.pods)
        if (is_disrupted and not self._attempt.runs_once) or (
            isinstance(finding, Outcome) and finding.state == "ERROR"
        ):
            self._has_kept_place = True
            await queue_entries.keep_place_for_retry(self._ctx, self._attempt)

    async def _terminate(self, subscription: Subscription, outcome: Outcome) -> None:
        """Ends when none of the job's work runs and no pod holds a GPU."""
        may_be_retried = outcome.state == "ERROR" and not self._attempt.runs_once
        # A pod counts for the scheduler until a second after its container's end. That matters if another follows.
        nothing_follows = outcome.state == "COMPLETE" and self._attempt.role != Role.NCCL_PROBE
        ends_by_itself, deleted = await self._ends_by_itself(outcome), False
        while True:
            snapshot = await self._snapshot(subscription)
            holding = [pod for pod in snapshot.pods if not is_finished(pod)]
            if snapshot.job and not deleted and (not ends_by_itself or self._is_held_up(snapshot)):
                await self._logs.wait_until_connected(_LOG_CONNECT_SECONDS)
                if may_be_retried:
                    await detach_secret(self._ctx, self._attempt)
                if not await self._delete_job(snapshot):
                    return
                deleted = True
            # Its retry need not wait until the cluster has noticed. The gate holds that back for as long as it must.
            if may_be_retried and snapshot.job and self._have_all_told_their_end():
                return
            if deleted or not snapshot.job or "deletionTimestamp" in snapshot.job["metadata"]:
                if not snapshot.job and not await self._delete_orphans(snapshot):
                    return
            elif not holding or (nothing_follows and not any(map(is_working, holding))):
                return
            await subscription.changed(await self._force_delete_lost_pods(snapshot))

    async def _ends_by_itself(self, outcome: Outcome) -> bool:
        """Otherwise the Job has to be deleted."""
        job, has_peers = self._job, self._job.num_nodes > 1
        if outcome.state == "COMPLETE":
            return True
        if not outcome.provisional or job.is_elastic or (has_peers and outcome.reason in _DISRUPTIONS):
            return False
        may_stop_peers_early = has_peers and not self._attempt.runs_once and not job.queue and not has_mpi_peers(job)
        return not (may_stop_peers_early and await self._has_failed_by_itself())

    async def _has_failed_by_itself(self) -> bool:
        """Whether a rank has, of a fault that may pass. Stopping its peers early then hides no cause."""
        attempt, ranks = self._attempt, current_ranks(self._attempt.pods)
        ended = [pod for pod in ranks if pod.exit_code and not pod.deleted_at]
        if not 0 < len(ended) < len(ranks):
            return False
        await self._logs.wait_until_read({pod.name for pod in ended}, _LAST_LINES_SECONDS)
        output = await output_of_ranks(self._ctx, attempt, ended, attempt.archive.streams, no_log)
        return await asyncio.to_thread(any, map(output.shows_passing_fault, ended))

    def _have_all_told_their_end(self) -> bool:
        """Why the kubelet itself has stopped a pod shows only later, with its phase."""
        ranks = current_ranks(self._attempt.pods)
        told = [pod for pod in ranks if pod.lines is not None and (pod.deleted_at or not pod.stopped)]
        return len(told) == len(ranks) >= self._job.least_nodes and not (self._job.queue or self._job.is_elastic)

    async def _delete_job(self, snapshot: JobSnapshot) -> bool:
        """Whether it was deleted. Once the work has ended, a refusal is only the clean-up's concern."""
        try:
            await self._api.delete("Job", self._attempt.namespace, self._attempt.id, uid=self._attempt.job_uid)
        except ApiError:
            if any(map(is_working, snapshot.pods)) or not snapshot.pods:
                raise
            await self._observer.save(Attempt.leave_job)
            return False
        return True

    async def _delete_orphans(self, snapshot: JobSnapshot) -> bool:
        """Deleting a Job through the API leaves its pods by default. Returns whether any are left to wait for."""
        orphans = [pod["metadata"] for pod in snapshot.pods if "deletionTimestamp" not in pod["metadata"]]
        if orphans:
            await self._logs.wait_until_connected(_LOG_CONNECT_SECONDS)
        try:
            for orphan in orphans:
                await self._api.delete("Pod", self._attempt.namespace, orphan["name"], uid=orphan["uid"])
        except ApiError as error:
            self._log(f"The job's pods outlived their Job, and could not be deleted. {error}")
            return False
        return bool(snapshot.pods)

    def _is_held_up(self, snapshot: JobSnapshot) -> bool:
        """A sidecar that never ends keeps the pod, its GPUs and the other ranks alive."""
        unfinished = [pod for pod in snapshot.pods if not is_finished(pod)]
        held = any(pod["spec"]["others"] and not is_working(pod) for pod in unfinished)
        return held or (not failure_of(snapshot) and any(map(is_on_lost_node, unfinished)))

    async def _force_delete_lost_pods(self, snapshot: JobSnapshot) -> float | None:
        """Removes pods that their kubelet never will. Returns the time until the next is due."""
        waits = []
        for pod in snapshot.pods:
            deadline = parse_time(pod["metadata"].get("deletionTimestamp"))
            if not deadline or is_finished(pod) or condition(pod, "Ready"):
                continue
            if (wait := deadline + _LOST_NODE_MARGIN_SECONDS - self._ctx.now()) > 0:
                waits.append(wait)
                continue
            name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
            self._log(f"Pod {name} outlived its grace period on {pod['spec'].get('nodeName')}; removing it by force.")
            with suppress(ApiError):
                await self._api.delete("Pod", self._attempt.namespace, name, uid=uid, now=True)
        return min(waits, default=None)
