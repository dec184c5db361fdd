"""The steps as tasks take them. The single operators each run one, and TaoJobOperator runs them all."""

import asyncio
import json
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from airflow.sdk import Asset
from msgspec.structs import replace

from tao_airflow.engine import admitting, launching
from tao_airflow.engine.admitting import Passage
from tao_airflow.engine.diagnosis.assessment import queue_timeout
from tao_airflow.engine.helper_jobs.log_recovery import fill_gaps_again
from tao_airflow.engine.helper_jobs.path_probe import ProbeKeys
from tao_airflow.engine.inspection.copying import fetch_results
from tao_airflow.engine.logs.follower import returned_file
from tao_airflow.engine.opening import left_to_queue, open_attempt, record_refusal, refuse_never
from tao_airflow.engine.planning import Plan, plan_job
from tao_airflow.engine.preflight.checks import preflight, refuse_failures
from tao_airflow.engine.watching import refresh_job, stop_job, watch_attempt
from tao_airflow.errors import DamagedFile, Refused, TaoError, Unavailable
from tao_airflow.job.model import TaoJob
from tao_airflow.loading.shipping import function
from tao_airflow.operators.steps.callbacks import callbacks_of, tell_lost_attempts
from tao_airflow.operators.steps.execution import Execution
from tao_airflow.operators.steps.saved_state import load_state, save_state
from tao_airflow.pod.manifests import lint_manifest
from tao_airflow.pod.templates import as_yaml
from tao_airflow.reporting.mlflow import registry
from tao_airflow.reporting.mlflow.runs import track_briefly
from tao_airflow.reporting.status import checkpoint_of, summarise
from tao_airflow.scheduling.capacity import verdicts
from tao_airflow.scheduling.capacity.feed import capacity_feed
from tao_airflow.scheduling.capacity.fit import CapacityVerdict
from tao_airflow.state.attempt import Attempt, Phase, TaskRef
from tao_airflow.state.ids import check_id, is_id, is_sweep_id
from tao_airflow.state.outcome import Outcome, canceled
from tao_airflow.state.reasons import Reason
from tao_airflow.state.sweep import Sweep
from tao_airflow.supervisor.janitor import GcAction, Janitor
from tao_airflow.supervisor.outages import through_outages
from tao_airflow.supervisor.sweeping import start_what_fits, stop_job_or_sweep
from tao_airflow.training.goodput import describe_goodput
from tao_airflow.triggers.task_state import ENDED, state_of, task_ref
from tao_airflow.triggers.wait_for import WaitFor

_CLEAR_THE_RECORD = (
    "\nThe job had ended before this task was cleared. To train again, also clear the task that opened its record, "
    "{opener}with its downstream tasks. A clear of only failed tasks leaves that one out."
)


class Steps(Execution):
    _job_already_ended = False  # The job that the task was given had ended before the task began.

    async def plan(self, job: TaoJob, conn_id: str) -> Plan:
        return await plan_job(self.ctx, job, conn_id)

    def sharing_view(self, plan: Plan) -> AbstractContextManager[object]:
        """The steps within it list the cluster's nodes and pods once."""
        return capacity_feed(self.ctx, plan.cluster)

    async def run_all(self, make_plan: Callable[[], Awaitable[Plan]]) -> str:
        job_id = await self.find_previous_job()
        if job_id is None:
            plan = await make_plan()
            with self.sharing_view(plan):
                if not self.resumed:
                    await self.preflight(plan)
                owner = self.task.task_id if self.policy.cancel_on_kill else None
                job_id = await self.open_record(plan, owner, self.began, after_preflight=True)
                await self.submit(job_id)
        else:
            await self.submit(job_id)
        return await self.run_with_retries(job_id)

    async def dry_run(self, plan: Plan) -> None:
        """What a submit would do, with no record opened. Only preflight's probe runs in the cluster."""
        manifests = await asyncio.to_thread(plan.preview, self.ctx.settings)
        lint_manifest(manifests.job, plan.job)
        for line in ("::group::The manifests, under a sample id", as_yaml(manifests.all), "::endgroup::"):
            self.log(line)
        await self._check(plan)
        capacity = await admitting.capacity_of(self.ctx, plan)
        await self.push(verdict=capacity.verdict, reason=capacity.reason, manifests=manifests.all)
        self.log(f"Dry run: nothing was submitted. Capacity: {verdicts.refuse_never(capacity)}")

    async def preflight(self, plan: Plan) -> None:
        async with self._recording_refusal(plan, Reason.PREFLIGHT_FAILED):
            await self._check(plan)

    async def _check(self, plan: Plan) -> None:
        instance, siblings = self.context["ti"], ""
        if (task := task_ref(instance)).map_index >= 0:
            siblings = repr((replace(task, map_index=-1), instance.try_number, self.context["dag_run"].start_date))
        check = partial(preflight, self.ctx, plan.cluster, plan.namespace, plan, ProbeKeys(repr(task), siblings))
        try:
            checks = await check()
        except Unavailable as error:
            self.task.log.warning("%s Waiting for up to %g s.", error, self.ctx.outage_timeout)
            await self.ctx.clusters[plan.cluster].version()
            checks = await check()
        for each in checks:
            (self.task.log.warning if each.status == "warning" else self.task.log.info)("Preflight %s", each)
        refuse_failures(checks)

    @asynccontextmanager
    async def _recording_refusal(self, plan: Plan, reason: Reason) -> AsyncIterator[None]:
        try:
            yield
        except Refused as error:
            instance, outcome = self.context["ti"], Outcome("ERROR", reason, str(error), err_class="ERR_PROGRAM")
            with suppress(TaoError):
                refused = await record_refusal(self.ctx, plan, f"refused/{instance.id}", task_ref(instance), outcome)
                await self.push(job_id=refused.id)
            raise

    async def wait_for_room(self, plan: Plan) -> str:
        """For a gate that opens no record, and so has no place in the queue. The submit passes the gate in order."""
        demand, limit = plan.demand(self.ctx.settings), plan.job.queue_timeout
        cluster = [plan.cluster.conn_id, plan.cluster.context]
        with self.sharing_view(plan):
            async with self._recording_refusal(plan, Reason.NOT_SUBMITTED):
                capacity = await refuse_never(self.ctx, plan)
            if plan.job.queue:
                capacity = left_to_queue(plan.job, capacity)
            elif plan.job.needs_staging:
                capacity = CapacityVerdict("unknown", "The job stages its data first, and then waits at the gate.")
            else:
                while (capacity := await verdicts.current_verdict(self.ctx, plan.cluster, demand)).verdict == "later":
                    if limit and self.ctx.now() >= self.began + limit:
                        raise Refused(str(queue_timeout(limit, capacity.reason)))
                    await self.wait(WaitFor("capacity", "", cluster, asdict(demand), limit and self.began + limit))
        self.log(f"Capacity: {verdicts.refuse_never(capacity)}")
        return capacity.verdict

    async def pass_gate(self, job_id: str) -> str:
        while (passage := await self._ask_gate(await self.ctx.store.latest_attempt(job_id))).must_wait:
            await self.wait(WaitFor("gate", passage.attempt.id))
        await self.raise_if_ended_early(passage.attempt)
        return passage.verdict.verdict if passage.verdict else "now"

    async def _ask_gate(self, attempt: Attempt) -> Passage:
        # Only a mapped task defers without asking: a busy scheduler can take a very short deferral for a lost task.
        shares_view = self.policy.deferrable and task_ref(self.context["ti"]).map_index >= 0
        return await launching.pass_gate(self.ctx, attempt, self.log, wait=False, look=not shares_view)

    async def will_run(self, task_id: str) -> bool:
        """Of a task downstream, which a clear may have left out."""
        return not self._was_cleared or await state_of(task_ref(self.context["ti"], task_id)) not in ENDED

    async def has_own_job(self) -> bool:
        """For a gate that was cleared: whether its job runs on. A job whose own task was cleared too is stopped."""
        this, following = task_ref(self.context["ti"]), self.task.get_flat_relative_ids(upstream=False)
        own = {task_ref(self.context["ti"], task_id) for task_id in following}
        has_own = False
        for job_id in await self.ctx.store.active_ids() if self._was_cleared else ():
            attempt = None
            with suppress(DamagedFile):
                attempt = await self.ctx.store.find_attempt(job_id)
            if not attempt or not attempt.origin or attempt.origin not in own:
                continue
            if await state_of(attempt.origin) in (None, "restarting"):
                self.log(f"The task was cleared. Making sure that its earlier job {attempt.id} has ended.")
                await stop_job(self.ctx, attempt.id, canceled(Reason.TASK_CLEARED, f"Task {this.task_id} was cleared."))
            elif not attempt.outcome:
                has_own |= attempt.origin.task_id in self.task.downstream_task_ids
        return has_own

    async def find_previous_job(self) -> str | None:
        """The job that an earlier try of this task opened. After a clear there is none, and the old one is stopped."""
        async with self.finding_job:
            state = await load_state(self.ctx.store, self.context)
            first = await self.ctx.store.find_attempt(state["id"]) if state.get("id") else None
            if first is None:
                return None
            self.job_id = first.id
        outcome = (await self.ctx.store.latest_attempt(first.id)).outcome if first.retried_by else first.outcome
        if await self.stop_if_cleared(state, outcome):
            return None
        await self._set_job_id(first.id)
        return first.id

    async def stop_if_cleared(self, state: dict[str, Any], outcome: Outcome | None) -> bool:
        """Whether the job or sweep that it has found, which may have that outcome, is from before a clear."""
        if self._is_of_this_try(state) and not (outcome and outcome.reason == Reason.TASK_CLEARED):
            return False
        kind = "sweep" if is_sweep_id(self.job_id) else "job"
        self.log(f"The task was cleared. Making sure that its earlier {kind} {self.job_id} has ended.")
        cleared = canceled(Reason.TASK_CLEARED, f"Task {self.task.task_id} was cleared.")
        await stop_job_or_sweep(self.ctx, self.job_id, cleared)
        self.job_id = ""
        await self.save_task_state(key=str(self.context["ti"].id))
        return True

    async def open_record(self, plan: Plan, owner: str | None, requested_at: float, *, after_preflight: bool) -> str:
        """`owner` is the id of the task whose end is to end the job."""
        instance, key = self.context["ti"], await self.saved_key()
        origin, owner_ref = task_ref(instance), task_ref(instance, owner) if owner else None
        async with self._recording_refusal(plan, Reason.NOT_SUBMITTED), self.finding_job:
            attempt = await open_attempt(
                self.ctx,
                plan,
                key,
                origin=origin,
                owner=owner_ref,
                requested_at=requested_at,
                after_preflight=after_preflight,
            )
            self.job_id = attempt.id
        await self.save_task_state(key=key, id=attempt.id)
        await self._set_job_id(attempt.id)
        self.log(f"Opened the record of job {attempt.id}.")
        return attempt.id

    async def saved_key(self) -> str:
        """The key fixes the id, so it is saved before anything is made under that id."""
        state = await load_state(self.ctx.store, self.context)
        key: str = state["key"] if self._is_of_this_try(state) else str(self.context["ti"].id)
        await self.save_task_state(key=key)
        return key

    async def take_over_record(self, plan: Plan, gate_task_id: str) -> str | None:
        """The record that the gate before this task has opened, unless it is another job's or an earlier run's."""
        job_id = await self.pull(gate_task_id, "job_id")
        attempt = await self.ctx.store.find_attempt(job_id) if is_id(job_id) else None
        if not attempt or attempt.origin != task_ref(self.context["ti"], gate_task_id):
            return None
        if attempt.outcome and self._was_cleared:
            return None
        if attempt.plan_digest != plan.digest:
            why = f"Task {self.task.task_id} was given another job than task {gate_task_id}, and opened its own record."
            await stop_job(self.ctx, attempt.id, canceled(Reason.DONE, why))
            return None
        await self.save_task_state(key=attempt.key, id=attempt.id)
        attempt = await self.ctx.store.update_attempt(attempt.id, Attempt.set_origin, task_ref(self.context["ti"]))
        await admitting.renew_reservation(self.ctx, attempt)
        await self._set_job_id(attempt.id)
        self.log(f"Took over the record of job {attempt.id}, which task {gate_task_id} opened.")
        return attempt.id

    async def attach(self, job_id: object) -> Attempt:
        """For a task that is given an id: the job's last attempt."""
        async with self.finding_job:
            attempt = await self.ctx.store.latest_attempt(check_id(job_id))
            await self._set_job_id(attempt.id)
        self._job_already_ended = attempt.is_over and not self.resumed
        return attempt

    async def own(self, attempt: Attempt) -> None:
        """Tells the janitor that the job is to end with this task."""
        if (owner := task_ref(self.context["ti"])) != attempt.owner and attempt.phase < Phase.CLEANED_UP:
            await self.ctx.store.update_attempt(attempt.id, Attempt.set_owner, owner)

    async def create_secret(self, job_id: str) -> Attempt:
        attempt = await launching.ensure_secret(self.ctx, job_id)
        await admitting.renew_reservation(self.ctx, attempt)
        self.log(
            f"Secret {attempt.secret} holds {', '.join(attempt.secret.masked)}."
            if attempt.secret
            else "The job needs no Secret."
        )
        return attempt

    async def run_prerequisites(self, job_id: str) -> Attempt:
        while True:
            attempt = await launching.current_attempt(self.ctx, job_id)
            with capacity_feed(self.ctx, attempt.cluster):
                if not launching.is_unstaged(attempt) and not launching.is_unprobed(attempt):
                    passage = await self._ask_gate(attempt)
                    if not passage.must_wait:
                        return passage.attempt
                await self.wait(WaitFor("preparation", attempt.id))

    async def submit(self, job_id: str) -> Attempt:
        if not (await self.run_prerequisites(job_id)).submitted_at:
            await self.stop_if_task_stopped()
        return await launching.submit(self.ctx, job_id, self.log)

    async def raise_if_ended_early(self, attempt: Attempt) -> str:
        """For the steps before the watch: the id, unless the job ended before it was submitted."""
        if attempt.outcome and not attempt.submitted_at:
            await self._finish(await watch_attempt(self.ctx, attempt.id, self.log))
        return attempt.id

    async def run_with_retries(self, job_id: str) -> str:
        await through_outages(self.ctx, partial(self._watch_attempts, job_id), self.log, self._deadline)
        await track_briefly(self.ctx, job_id, self.log)
        return await self._finish(await self.ctx.store.latest_attempt(job_id))

    async def _watch_attempts(self, job_id: str) -> None:
        while attempt := await launching.next_attempt(self.ctx, job_id, self.log):
            if attempt.id != self.job_id:
                await self._set_job_id(attempt.id)
            await tell_lost_attempts(self.ctx, attempt, self.task, self.context)
            if launching.is_unlaunched_retry(attempt):
                await self.submit(attempt.id)
            each_attempt = bool(callbacks_of(self.task)) or not self.policy.deferrable
            await self.wait(WaitFor("end", attempt.id, each_attempt=each_attempt))
        if (last := await self.ctx.store.latest_attempt(job_id)).id != self.job_id:
            await self._set_job_id(last.id)
        await tell_lost_attempts(self.ctx, last, self.task, self.context)

    async def run_trials(self, sweep_id: str) -> Sweep:
        start = partial(start_what_fits, self.ctx, sweep_id, self.log)
        while not (sweep := await self.ctx.store.sweep(sweep_id)).outcome:
            if not sweep.trials:
                await self.stop_if_task_stopped()
            await through_outages(self.ctx, start, self.log, self._deadline)
            await self.wait(WaitFor("sweep", sweep_id))
        return sweep

    async def promote(self, job_id: str, conn_id: str, **wishes: Any) -> dict[str, Any]:
        model = await registry.candidate_of(self.ctx, job_id, conn_id, **wishes)
        return await registry.promote(self.ctx, conn_id, model, self.log)

    async def returned_by(self, job_id: str) -> Any:
        """What the function of a complete job returned. If the log's end was lost, it is read from the results."""
        text = await self.ctx.store.read_json(returned_file(job_id))
        with tempfile.TemporaryDirectory() as folder:
            if text is None:
                copy = await fetch_results(self.ctx, job_id, f"{function.FOLDER}/returned.json", folder, self.log)
                text = await asyncio.to_thread(copy.read_text)
        return json.loads(text)

    async def archive(self, attempt: Attempt) -> str:
        attempt = await refresh_job(self.ctx, attempt, self.log)
        if attempt.outcome:
            attempt = await watch_attempt(self.ctx, attempt.id, self.log, echo=False)
        attempt = await fill_gaps_again(self.ctx, attempt, self.log)
        gaps = [name for name, stream in attempt.archive.streams.items() if stream.whole is False]
        if attempt.phase < Phase.FINALIZED:
            self.log(f"Job {attempt.id} has not ended. Its archive is finished when it does.")
        elif gaps or attempt.archive.unseen_pods:
            self.task.log.warning("The log archive of %s has marked gaps: %s", attempt.id, ", ".join(gaps))
        else:
            self.log(f"The log archive of {attempt.id} is whole. Read it with `tao-airflow logs {attempt.id}`.")
        return attempt.id

    async def cancel(self, attempt: Attempt, reason: Reason) -> str:
        attempt = await stop_job(
            self.ctx, attempt.id, canceled(reason, f"Task {self.task.task_id} stopped it."), self.log
        )
        held = "" if attempt.cleanup.error else ", and holds nothing in the cluster"
        self.log(f"Job {attempt.id} is {attempt.outcome and attempt.outcome.state}{held}.")
        return attempt.id

    async def sweep(self, *, dry_run: bool, unsubmitted_after: float) -> list[GcAction]:
        this_airflow = task_ref(self.context["ti"]).airflow

        async def task_end(task: TaskRef) -> str | None:
            state = await state_of(task) if task.airflow == this_airflow else None
            return state if state in ENDED else None

        return await Janitor(self.ctx, dry_run=dry_run, unsubmitted_after=unsubmitted_after, task_end=task_end).sweep()

    async def _finish(self, attempt: Attempt) -> str:
        record, points = await self.ctx.store.record(attempt.id), await self.ctx.store.progress(attempt.id)
        status = summarise(record, attempt, points, self.ctx.now())
        products = {key: status[key] for key in ("results_dir", "metrics", "checkpoint", "gpu_hours")}
        await self.push(**products, goodput=status["goodput"], status=status)
        times = ", ".join(f"{seconds:g} s {name}" for name, seconds in status["seconds"].items())
        self.log(
            f"Job {attempt.id} is {status['state']}: {times}; {status['gpu_hours']:.3g} GPU-hours over all attempts."
        )
        if status["goodput"] is not None:
            self.log(f"Goodput: {describe_goodput(status['goodput_seconds'])}.")
        for warning in status["warnings"]:
            self.task.log.warning("%s", warning)
        if attempt.outcome and attempt.outcome.state == "COMPLETE" and attempt.outcome.suggestion:
            self.task.log.warning("%s %s", attempt.outcome.message, attempt.outcome.suggestion)
        if note := checkpoint_of(attempt, points).note:
            self.log(note)
        if not attempt.outcome or attempt.outcome.state != "COMPLETE":
            opener = f"{attempt.origin.task_id}, " if attempt.origin else ""
            hint = _CLEAR_THE_RECORD.format(opener=opener) if self._was_cleared and self._job_already_ended else ""
            raise Refused(f"Job {attempt.id}: {attempt.outcome}{hint}")
        for outlet in self.task.outlets:
            if isinstance(outlet, Asset):
                self.context["outlet_events"][outlet].extra = {"job_id": attempt.id, **products}
        return attempt.id

    @property
    def _was_cleared(self) -> bool:
        return self.context["ti"].max_tries > (self.task.retries or 0)

    async def _set_job_id(self, job_id: str) -> None:
        self.job_id = job_id
        await self.push(job_id=job_id)

    def _is_of_this_try(self, state: dict[str, Any]) -> bool:
        """Or of one that it retries. Only a clear raises max_tries."""
        return bool(state) and state["max_tries"] == self.context["ti"].max_tries

    async def save_task_state(self, **fields: str) -> None:
        await save_state(self.ctx.store, self.context, {"max_tries": self.context["ti"].max_tries, **fields})
