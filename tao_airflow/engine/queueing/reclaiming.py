"""Stops the jobs that have borrowed a team's GPUs, when a job of that team needs them."""

import asyncio
from collections import defaultdict
from contextlib import suppress

from tao_airflow.context import Context
from tao_airflow.engine.deadline import stop_in_cluster
from tao_airflow.errors import PermanentError
from tao_airflow.kube.client import ApiError
from tao_airflow.retrying import monotonic
from tao_airflow.scheduling.admission.borrowers import borrowers_of, choose_victims
from tao_airflow.scheduling.admission.rounds import ClusterState, round_of
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.fingerprints import is_same_cluster
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.queue import GateQueue
from tao_airflow.state.reasons import Reason
from tao_airflow.state.updates import LogFn
from tao_airflow.training.outlook import seconds_lost_by_stop

_PEACE_SECONDS = 2 * 3600  # For which a job that has given way once then runs undisturbed.
_MAX_BORROWERS, _LOOK_SECONDS, _SECONDS_PER_BORROWER = 200, 2.5, 0.25


class Reclaimer:
    """For one waiting job. The choice is made in the queue, so that two jobs never stop more than they need."""

    def __init__(self, ctx: Context, log: LogFn) -> None:
        self._ctx, self._log = ctx, log
        self._next_look = defaultdict[str, float](float)
        self._key: str | None = None
        self._stopped: set[str] = set()
        self._out_of_reach: set[str] = set()

    async def reclaim(self, attempt: Attempt, cluster: ClusterState, key: str) -> None:
        """A job that waits on several clusters stops others on only one of them."""
        ctx = self._ctx
        if monotonic() < self._next_look[key] or self._key not in (None, key):
            return
        queue = await ctx.store.queue(ctx.now())
        if not (this := await asyncio.to_thread(round_of, queue, cluster, ctx.now())):
            return
        borrowers = [each for each in borrowers_of(queue, this, ctx.now()) if each not in self._out_of_reach]
        self._next_look[key] = monotonic() + max(_LOOK_SECONDS, _SECONDS_PER_BORROWER * len(borrowers[:_MAX_BORROWERS]))
        losses = {
            job_id: seconds * queue.holdings[job_id].gpus
            for job_id in borrowers[:_MAX_BORROWERS]
            if (seconds := await self._seconds_lost(job_id)) is not None
        }

        def choose(queue: GateQueue, now: float) -> None:
            this = round_of(queue, cluster, now)
            for victim in choose_victims(queue, this, key, losses, now) if this and self._key in (None, key) else ():
                self._key = key
                queue.holdings[victim].yields_to = f"job {attempt.id} of team {attempt.team}"

        if losses:
            queue = await ctx.store.update_queue(choose, ctx.now)
        # Also those that another has chosen, who may have died since.
        for job_id, holding in queue.holdings.items():
            if holding.yields_to and job_id not in self._stopped:
                await self._stop(job_id, holding.yields_to, attempt)

    async def _seconds_lost(self, job_id: str) -> float | None:
        ctx = self._ctx
        with suppress(PermanentError):
            borrower = await ctx.store.attempt(job_id)
            is_spared = borrower.earlier.preemptions and ctx.now() < (borrower.submitted_at or 0) + _PEACE_SECONDS
            if not (borrower.outcome or borrower.job.get("queue") or is_spared):
                return seconds_lost_by_stop(borrower, await ctx.store.progress(job_id), ctx.now())
        return None

    async def _stop(self, job_id: str, for_whom: str, claimant: Attempt) -> None:
        ctx, victim = self._ctx, await self._ctx.store.attempt(job_id)
        message = f"It had borrowed its GPUs, and gave them back for the guarantee of {for_whom}."
        fix = "Nothing: it resumes when GPUs are free, and has spent no retry."
        outcome = Outcome("ERROR", Reason.PREEMPTED, message, fix, "ERR_INFRA", retriable=True)
        is_here = is_same_cluster(claimant.cluster_fingerprint, victim.cluster_fingerprint)
        for cluster in dict.fromkeys((claimant.cluster if is_here else victim.cluster, victim.cluster)):
            try:
                if await stop_in_cluster(ctx.clusters[cluster], victim.namespace, job_id, outcome, exact=True):
                    self._log(f"Stopping job {job_id} of team {victim.team}, which has borrowed GPUs, for {for_whom}.")
            except (ApiError, PermanentError) as error:
                refusal = error
            else:
                self._stopped.add(job_id)
                return
        self._log(f"Warning: job {job_id} has borrowed GPUs, but cannot be stopped from here. {refusal}")
        self._out_of_reach.add(job_id)
        await ctx.store.update_queue(lambda queue, _: queue.spare(job_id), ctx.now)
