"""A task's steps with the cluster left out. The checks before a job and the reporting after it are the real ones."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from tao_airflow.context import Context
from tao_airflow.engine.diagnosis.diverging import with_divergence
from tao_airflow.engine.logs.collector import save_progress
from tao_airflow.engine.logs.follower import returned_file
from tao_airflow.engine.opening import reserve_id
from tao_airflow.engine.planning import Plan
from tao_airflow.engine.promotion.candidates import Candidate
from tao_airflow.engine.promotion.contest import verdict_of
from tao_airflow.engine.records import close_record
from tao_airflow.job.checkpoint_patterns import is_pattern
from tao_airflow.job.command import find_tao_call
from tao_airflow.job.model import TaoJob
from tao_airflow.loading.connection_defaults import clusters_in_force
from tao_airflow.loading.shipping.archive import pack
from tao_airflow.operators.steps.checks import CheckSteps
from tao_airflow.operators.steps.job import JobSteps
from tao_airflow.operators.steps.registries import check_later_registries
from tao_airflow.operators.steps.steps import Steps
from tao_airflow.operators.steps.sweep import SweepSteps
from tao_airflow.pod.manifests import lint_manifest
from tao_airflow.scheduling.capacity.fit import CapacityVerdict
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.outcome import Outcome, canceled
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.state.reasons import Reason
from tao_airflow.state.sites import ClusterRef
from tao_airflow.state.stored_job import job_of
from tao_airflow.state.sweep import Sweep, Trial
from tao_airflow.supervisor.gc_actions import GcAction, GcOptions
from tao_airflow.supervisor.trial_runner import optuna_search
from tao_airflow.sweeps import rules
from tao_airflow.sweeps.opening import plan_trial
from tao_airflow.sweeps.status import result_of
from tao_airflow.testing.outcomes import Completes, Ending, Fails
from tao_airflow.training.metrics.own_lines import own_point
from tao_airflow.training.tao.networks.catalog import TRAINING_ACTIONS

EndingOf = Callable[[TaoJob], Ending]


class StepsWithoutCluster(Steps):
    def __init__(self, *arguments: Any, ending_of: EndingOf) -> None:
        super().__init__(*arguments)
        self.ending_of, self.checks = ending_of, _Checks(self)
        self.job, self.sweep = _Job(self, self.checks), _Sweep(self, self.checks)

    async def stop_if_task_stopped(self) -> None:
        pass

    async def promote(self, candidate: Candidate) -> dict[str, Any]:
        """The registry is empty, unless the task is given the holder's metrics."""
        return verdict_of(candidate, "1", (candidate.holder_metrics or {}).get(candidate.goal.metric))

    async def collect_garbage(self, options: GcOptions) -> list[GcAction]:
        return []


class _Checks(CheckSteps):
    async def plan(self, job: TaoJob, conn_id: str) -> Plan:
        clusters = clusters_in_force(job.clusters, conn_id, self._run.ctx.settings.job_defaults)
        plan = Plan(job, ClusterRef(next(iter(clusters), conn_id)), job.namespace or self._run.ctx.settings.namespace)
        lint_manifest(plan.preview(self._run.ctx.settings).job, job)
        return plan.asked_by(self._run.requester, self._run.ctx.settings)

    async def preflight(self, plan: Plan) -> Plan:
        await check_later_registries(self._run)
        return plan

    async def dry_run(self, job: TaoJob, conn_id: str) -> None:
        manifests = (await self.plan(job, conn_id)).preview(self._run.ctx.settings)
        await self._run.push(verdict="now", reason="A test has no cluster.", manifests=manifests.all)

    async def look_for_room(self, plan: Plan) -> CapacityVerdict:
        return CapacityVerdict("now", "A test has no cluster.")


class _Job(JobSteps):
    _run: StepsWithoutCluster

    async def open_record(self, plan: Plan, owner: str | None, *, after_preflight: bool) -> str:
        run, code = self._run, pack(plan.job.code, plan.job.allow_literals).code if plan.job.code else None
        draft = partial(plan.first_attempt, str(run.context["ti"].id), requested_at=run.began)
        attempt = await reserve_id(run.ctx, lambda collisions: replace(draft(collisions), origin=run.ref, code=code))
        await run.push(job_id=attempt.id)
        return attempt.id

    async def pass_gate(self, attempt: Attempt) -> str:
        return "now"

    async def create_secret(self, job_id: str) -> Attempt:
        return await self._run.ctx.store.attempt(job_id)

    run_prerequisites = create_secret

    async def submit(self, attempt: Attempt) -> Attempt:
        return attempt

    async def start(self, job_id: str) -> None:
        pass

    async def watch(self, job_id: str) -> str:
        if not (attempt := await self._run.ctx.store.attempt(job_id)).outcome:
            attempt = await _end_as_chosen(self._run.ctx, attempt, self._run.ending_of)
        return await self._hand_on(attempt)

    async def archive(self, attempt: Attempt) -> str:
        return attempt.id

    async def cancel(self, attempt: Attempt, reason: Reason) -> str:
        await _end(self._run.ctx, attempt, canceled(reason, f"Task {self._run.task.task_id} stopped it."))
        return attempt.id


class _Sweep(SweepSteps):
    _run: StepsWithoutCluster
    _has_cluster = False

    async def watch(self, sweep_id: str) -> Sweep:
        ctx, search = self._run.ctx, await optuna_search()
        while rules.wants_more(sweep := await ctx.store.sweep(sweep_id)):
            trial = Trial(len(sweep.trials), search.suggest(sweep.search, sweep.trials), ctx.now())
            plan = plan_trial(sweep, trial)
            attempt = await reserve_id(ctx, partial(plan.first_attempt, f"{sweep.key}/{trial.number}"))
            trial.job_id = (await _end_as_chosen(ctx, attempt, self._run.ending_of)).id
            await ctx.store.update_sweep(
                sweep_id, Sweep.add_trial, result_of(ctx.store.blocking, sweep, trial, ctx.now())
            )
        return await ctx.store.update_sweep(sweep_id, Sweep.end, rules.outcome_of(sweep), len(sweep.trials), ctx.now())


async def _end_as_chosen(ctx: Context, attempt: Attempt, ending_of: EndingOf) -> Attempt:
    job = job_of(attempt)
    if isinstance(ending := ending_of(job), Fails):
        return await _end(ctx, attempt, Outcome("ERROR", Reason(ending.reason), ending.message, "", ending.err_class))
    if point := own_point(1, ending.metrics):
        await save_progress(ctx, attempt.id, [point])
    await ctx.store.replace_json(returned_file(attempt.id), json.dumps(ending.returns))
    outcome = Outcome("COMPLETE", Reason.COMPLETED, "The test has it complete.")
    outcome = with_divergence(attempt, outcome, await ctx.store.progress(attempt.id))
    return await _end(ctx, attempt, outcome, _checkpoint(job, ending))


async def _end(ctx: Context, attempt: Attempt, outcome: Outcome, checkpoint: str = "") -> Attempt:
    def end(saved: Attempt) -> None:
        if not saved.outcome:
            saved.pods = {"pod": PodFacts("pod", 0, checkpoint=checkpoint)}
            saved.job = saved.job | {"checkpoint": "latest"}  # The test has made the choice.
            saved.outcome, saved.ended_at, saved.finalized = outcome, ctx.now(), True
            saved.mark_cleaned_up()

    await close_record(ctx, attempt := await ctx.store.update_attempt(attempt.id, end))
    return attempt


def _checkpoint(job: TaoJob, ending: Completes) -> str:
    if ending.checkpoint != "":
        return ending.checkpoint or ""
    if is_pattern(job.checkpoint):
        return re.sub(r"\*+|\?|\[[^\]]*\]", "1", re.sub(r"\[(\w)\]", r"\1", str(job.checkpoint)))
    makes_model = find_tao_call(job.command) and job.action in (*TRAINING_ACTIONS, "prune", "quantize")
    return f"{job.action}/model.pth" if makes_model else ""
