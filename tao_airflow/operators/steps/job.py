"""A job's steps, from its record to its clean-up."""

from functools import partial
from typing import Any

from tao_airflow.engine import launching
from tao_airflow.engine.helper_jobs.log_recovery import fill_gaps_again
from tao_airflow.engine.opening import open_attempt
from tao_airflow.engine.planning import Plan
from tao_airflow.engine.queueing import admitting, queue_entries
from tao_airflow.engine.queueing.admitting import Passage
from tao_airflow.engine.watching import refresh_job, stop_job, watch_attempt
from tao_airflow.operators.steps.checks import CheckSteps
from tao_airflow.operators.steps.execution import Execution
from tao_airflow.operators.steps.handing_on import callbacks_of, hand_on, tell_lost_attempts
from tao_airflow.operators.steps.own_job import find_own, open_own
from tao_airflow.reporting.mlflow.runs import track_briefly
from tao_airflow.scheduling.capacity.feed import capacity_feed
from tao_airflow.state.attempt import Attempt, Phase
from tao_airflow.state.ids import check_id
from tao_airflow.state.outcome import canceled
from tao_airflow.state.reasons import Reason
from tao_airflow.state.retry import needs_no_more_care
from tao_airflow.supervisor.supervising import through_outages
from tao_airflow.triggers.task_state import task_ref
from tao_airflow.triggers.wait_for import WaitFor

_CLEAR_THE_RECORD = (
    "\nThe job had ended before this task was cleared. To train again, also clear the task that opened its record, "
    "{opener}with its downstream tasks. A clear of only failed tasks leaves that one out."
)


class JobSteps:
    def __init__(self, run: Execution, checks: CheckSteps) -> None:
        self._run, self._checks = run, checks
        self._had_ended = False  # Before the task that was given its id began.

    async def find_own(self) -> str | None:
        if job_id := await find_own(self._run):
            await self._set_job_id(job_id)
        return job_id

    async def open_record(self, plan: Plan, owner: str | None, *, after_preflight: bool) -> str:
        """`owner` is the id of the task whose end is to end the job."""
        run = self._run
        tasks: dict[str, Any] = {"origin": run.ref, "owner": task_ref(run.context["ti"], owner) if owner else None}
        opening = partial(open_attempt, run.ctx, plan, **tasks, requested_at=run.began, after_preflight=after_preflight)
        async with self._checks.recording_refusal(plan, Reason.NOT_SUBMITTED):
            attempt = await open_own(run, opening)
        await self._set_job_id(attempt.id)
        run.log(f"Opened the record of job {attempt.id}.")
        return attempt.id

    async def open_checked(self, plan: Plan) -> str:
        """For a task that also watches the job."""
        owner = self._run.task.task_id if self._run.policy.cancel_on_kill else None
        return await self.open_record(await self._checks.preflight(plan), owner, after_preflight=True)

    async def attach(self, job_id: object) -> Attempt:
        """For a task that is given an id: the job's last attempt."""
        async with self._run.finding_job:
            attempt = await self._run.ctx.store.latest_attempt(check_id(job_id))
            await self._set_job_id(attempt.id)
        self._had_ended = attempt.is_over and not self._run.resumed
        return attempt

    async def own(self, attempt: Attempt) -> None:
        """Tells the janitor that the job is to end with this task."""
        if (owner := self._run.ref) != attempt.owner and attempt.phase < Phase.CLEANED_UP:
            await self._run.ctx.store.update_attempt(attempt.id, Attempt.set_owner, owner)

    async def pass_gate(self, attempt: Attempt) -> str:
        """Returns the verdict. A job that stages data or has a queue waits in a later step."""
        if not attempt.outcome and (launching.is_unstaged(attempt) or not queue_entries.uses_gate(attempt)):
            return "unknown"
        while not (passage := await self._try_gate(await self._run.ctx.store.latest_attempt(attempt.id))):
            await self._run.wait(WaitFor("gate", attempt.id))
        await self.raise_if_ended_early(passage.attempt)
        return passage.verdict.verdict if passage.verdict else "now"

    async def _try_gate(self, attempt: Attempt) -> Passage | None:
        """None if the job has to wait."""
        run = self._run
        # Only a mapped task defers without asking: a busy scheduler can take a very short deferral for a lost task.
        if run.policy.deferrable and run.ref.map_index >= 0 and await admitting.queue_behind_others(run.ctx, attempt):
            return None
        passage = await launching.ask_gate(run.ctx, attempt, run.log)
        return None if passage.must_wait else passage

    async def create_secret(self, job_id: str) -> Attempt:
        attempt = await launching.ensure_secret(self._run.ctx, job_id)
        await queue_entries.renew_reservation(self._run.ctx, attempt)
        secret = next((site.secret for site in attempt.sites if site.secret.name), attempt.secret)
        name, masked = secret.name, ", ".join(secret.masked)
        self._run.log(f"Secret {name} holds {masked}." if name else "The job needs no Secret.")
        return attempt

    async def run_prerequisites(self, job_id: str) -> Attempt:
        run = self._run
        while True:
            attempt = await launching.current_attempt(run.ctx, job_id)
            with capacity_feed(run.ctx, attempt.cluster):
                if not launching.needs_helpers(attempt) and (passage := await self._try_gate(attempt)):
                    return passage.attempt
                await run.wait(WaitFor("preparation", attempt.id))

    async def submit(self, attempt: Attempt) -> Attempt:
        """After its prerequisites."""
        if not attempt.submitted_at:
            await self._run.stop_if_task_stopped()
        return await launching.submit(self._run.ctx, attempt.id, self._run.log)

    async def start(self, job_id: str) -> None:
        """For a task that goes on to `watch`. It submits a job that can start now, and leaves any other to that."""
        ctx = self._run.ctx
        attempt = await ctx.store.latest_attempt(job_id)
        if attempt.phase > Phase.OPEN or attempt.is_due_for_submit:
            return
        attempt = await launching.current_attempt(ctx, job_id)
        if not launching.needs_helpers(attempt) and (passage := await self._try_gate(attempt)):
            await self.submit(passage.attempt)
        else:
            await launching.ensure_secret(ctx, attempt.id)
            await ctx.store.update_attempt(attempt.id, Attempt.request_submit)

    async def raise_if_ended_early(self, attempt: Attempt) -> str:
        """For the steps before the watch: the id, unless the job ended before it was submitted."""
        if attempt.outcome and not attempt.submitted_at:
            await self._hand_on(await watch_attempt(self._run.ctx, attempt, self._run.log))
        return attempt.id

    async def watch(self, job_id: str) -> str:
        """Returns the id of its last attempt, if that is complete."""
        run = self._run
        last = await through_outages(run.ctx, partial(self._wait_for_end, job_id), run.log, run.deadline)
        await track_briefly(run.ctx, job_id, run.log)
        return await self._hand_on(last)

    async def _wait_for_end(self, job_id: str) -> Attempt:
        run = self._run
        while True:
            if (attempt := await run.ctx.store.latest_attempt(job_id)).id != run.job_id:
                await self._set_job_id(attempt.id)
            await tell_lost_attempts(run, attempt)
            if needs_no_more_care(attempt):
                return attempt
            if attempt.is_due_for_submit:  # The triggerer may lack the credentials.
                await launching.ensure_secret(run.ctx, attempt.id)
            each_attempt = bool(callbacks_of(run.task)) or not run.policy.deferrable
            await run.wait(WaitFor("end", attempt.id, each_attempt=each_attempt))

    async def archive(self, attempt: Attempt) -> str:
        attempt = await refresh_job(self._run.ctx, attempt, self._run.log)
        if attempt.outcome:
            attempt = await watch_attempt(self._run.ctx, attempt, self._run.log)
        attempt = await fill_gaps_again(self._run.ctx, attempt, self._run.log)
        gaps = [name for name, stream in attempt.archive.streams.items() if stream.whole is False]
        if attempt.phase < Phase.FINALIZED:
            self._run.log(f"Job {attempt.id} has not ended. Its archive is finished when it does.")
        elif gaps or attempt.archive.unseen_pods:
            self._run.task.log.warning("The log archive of %s has marked gaps: %s", attempt.id, ", ".join(gaps))
        else:
            self._run.log(f"The log archive of {attempt.id} is whole. Read it with `tao-airflow logs {attempt.id}`.")
        return attempt.id

    async def cancel(self, attempt: Attempt, reason: Reason) -> str:
        attempt = await stop_job(
            self._run.ctx, attempt.id, canceled(reason, f"Task {self._run.task.task_id} stopped it."), self._run.log
        )
        held = "" if attempt.cleanup.error else ", and holds nothing in the cluster"
        self._run.log(f"Job {attempt.id} is {attempt.outcome and attempt.outcome.state}{held}.")
        return attempt.id

    async def _hand_on(self, attempt: Attempt) -> str:
        run, opener = self._run, f"{attempt.origin.task_id}, " if attempt.origin else ""
        was_cleared = run.context["ti"].max_tries > (run.task.retries or 0)
        return await hand_on(run, attempt, _CLEAR_THE_RECORD.format(opener=opener) * (was_cleared and self._had_ended))

    async def _set_job_id(self, job_id: str) -> None:
        self._run.job_id = job_id
        await self._run.push(job_id=job_id)
