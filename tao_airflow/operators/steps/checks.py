"""The steps that need no record."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from functools import partial

from msgspec.structs import replace

from tao_airflow.engine.clusters.checking import check_plan
from tao_airflow.engine.diagnosis.assessment import queue_timeout
from tao_airflow.engine.helper_jobs.path_probe import ProbeKeys
from tao_airflow.engine.opening import left_to_queue, record_refusal, refuse_never
from tao_airflow.engine.planning import Plan, TeamsRefusal, plan_job
from tao_airflow.engine.preflight.checks import refuse_failures
from tao_airflow.engine.queueing import admitting
from tao_airflow.errors import Refused, TaoError, Unavailable
from tao_airflow.job.credential_lint import scrub
from tao_airflow.job.model import TaoJob
from tao_airflow.loading.teams import load_teams
from tao_airflow.operators.steps.execution import Execution
from tao_airflow.operators.steps.registries import check_later_registries
from tao_airflow.pod.manifests import lint_manifest
from tao_airflow.pod.templates import as_yaml
from tao_airflow.scheduling.capacity import verdicts
from tao_airflow.scheduling.capacity.feed import capacity_feed
from tao_airflow.scheduling.capacity.fit import CapacityVerdict
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.reasons import Reason
from tao_airflow.state.sites import ClusterRef
from tao_airflow.supervisor.notices import notify_of_end
from tao_airflow.triggers.task_state import task_ref
from tao_airflow.triggers.wait_for import WaitFor


class CheckSteps:
    def __init__(self, run: Execution) -> None:
        self._run = run

    async def plan(self, job: TaoJob, conn_id: str) -> Plan:
        try:
            return await plan_job(self._run.ctx, job, conn_id, self._run.requester)
        except TeamsRefusal as error:
            await self._record_refusal(error.plan, Reason.NOT_SUBMITTED, str(error))
            raise

    def sharing_view(self, plan: Plan) -> AbstractContextManager[object]:
        """The steps within it list the cluster's nodes and pods once."""
        return capacity_feed(self._run.ctx, plan.cluster)

    async def dry_run(self, job: TaoJob, conn_id: str) -> None:
        """What a submit would do, with no record opened. Only preflight's probe runs in the cluster."""
        plan = await plan_job(self._run.ctx, job, conn_id, self._run.requester)
        manifests = await asyncio.to_thread(plan.preview, self._run.ctx.settings)
        lint_manifest(manifests.job, plan.job)
        for line in ("::group::The manifests, under a sample id", as_yaml(manifests.all), "::endgroup::"):
            self._run.log(line)
        plan = await self._check(plan)
        capacity = await admitting.capacity_of(self._run.ctx, plan)
        await self._run.push(verdict=capacity.verdict, reason=capacity.reason, manifests=manifests.all)
        self._run.log(f"Dry run: nothing was submitted. Capacity: {verdicts.refuse_never(capacity)}")

    async def preflight(self, plan: Plan) -> Plan:
        async with self.recording_refusal(plan, Reason.PREFLIGHT_FAILED):
            await check_later_registries(self._run)
            return await self._check(plan)

    async def _check(self, plan: Plan) -> Plan:
        instance, siblings = self._run.context["ti"], ""
        if (task := task_ref(instance)).map_index >= 0:
            siblings = repr((replace(task, map_index=-1), instance.try_number, self._run.context["dag_run"].start_date))
        check = partial(check_plan, self._run.ctx, plan, ProbeKeys(repr(task), siblings))
        try:
            plan, checks = await check()
        except Unavailable as error:
            self._run.task.log.warning("%s Waiting for up to %g s.", error, self._run.ctx.outage_timeout)
            await self._run.ctx.clusters[plan.cluster].version()
            plan, checks = await check()
        for each in checks:
            (self._run.task.log.warning if each.status == "warning" else self._run.task.log.info)("Preflight %s", each)
        refuse_failures(checks)
        return plan

    @asynccontextmanager
    async def recording_refusal(self, plan: Plan, reason: Reason) -> AsyncIterator[None]:
        try:
            yield
        except Refused as error:
            await self._record_refusal(plan, reason, str(error))
            raise

    async def record_refused_input(self, job: TaoJob, conn_id: str, message: str) -> None:
        """It needs no cluster."""
        settings, requester = self._run.ctx.settings, self._run.requester
        plan = Plan(
            job, ClusterRef(conn_id, settings.context), job.namespace or settings.namespace, user=requester.user
        )
        with suppress(TaoError):
            plan = dataclasses.replace(plan, team=load_teams(settings.teams).usual_team(requester))
        await self._record_refusal(plan, Reason.NOT_SUBMITTED, scrub(message))

    async def _record_refusal(self, plan: Plan, reason: Reason, message: str) -> None:
        instance, outcome = self._run.context["ti"], Outcome("ERROR", reason, message, err_class="ERR_PROGRAM")
        with suppress(TaoError):
            refused = await record_refusal(self._run.ctx, plan, f"refused/{instance.id}", task_ref(instance), outcome)
            notify_of_end(self._run.ctx, refused.id, self._run.log)
            await self._run.push(job_id=refused.id)

    async def wait_for_room(self, plan: Plan) -> CapacityVerdict:
        """Without a record there is no place in the queue. The submit passes the gate in order."""
        run, limit = self._run, plan.job.queue_timeout
        demand, cluster = plan.demand(run.ctx.settings), [plan.cluster.conn_id, plan.cluster.context]
        with self.sharing_view(plan):
            while (capacity := await self.look_for_room(plan)).verdict == "later":
                if limit and run.ctx.now() >= run.began + limit:
                    raise Refused(str(queue_timeout(limit, capacity.reason)))
                await run.wait(
                    WaitFor("capacity", "", cluster, dataclasses.asdict(demand), limit and run.began + limit)
                )
        return capacity

    async def look_for_room(self, plan: Plan) -> CapacityVerdict:
        """Refuses a job that can never fit."""
        ctx = self._run.ctx
        with self.sharing_view(plan):
            async with self.recording_refusal(plan, Reason.NOT_SUBMITTED):
                capacity = await refuse_never(ctx, plan)
            if plan.sites:
                return capacity
            if plan.job.queue:
                return left_to_queue(plan.job, capacity)
            if plan.job.cache:
                return CapacityVerdict("unknown", "The job waits at the gate only if it has changed.")
            if plan.job.needs_staging:
                return CapacityVerdict("unknown", "The job stages its data first, and then waits at the gate.")
            return verdicts.refuse_never(await verdicts.current_verdict(ctx, plan.cluster, plan.demand(ctx.settings)))
