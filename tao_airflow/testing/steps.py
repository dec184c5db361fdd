"""A task's steps with the cluster left out. The checks before a job and the reporting after it are the real ones."""

import json
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from msgspec.structs import replace

from tao_airflow.engine.cleanup import close_record
from tao_airflow.engine.logs.collector import save_progress
from tao_airflow.engine.logs.follower import returned_file
from tao_airflow.engine.opening import reserve_id
from tao_airflow.engine.planning import Plan
from tao_airflow.job.command import find_tao_call
from tao_airflow.job.model import TaoJob
from tao_airflow.loading.shipping.archive import pack
from tao_airflow.operators.steps.steps import Steps
from tao_airflow.pod.manifests import lint_manifest
from tao_airflow.reporting.mlflow.registry import candidate_of
from tao_airflow.state.attempt import Attempt, ClusterRef, PodFacts
from tao_airflow.state.outcome import Outcome, canceled
from tao_airflow.state.reasons import Reason
from tao_airflow.state.stored_job import job_of
from tao_airflow.state.sweep import Sweep, Trial
from tao_airflow.supervisor.janitor import GcAction
from tao_airflow.supervisor.trial_runner import optuna_search
from tao_airflow.sweeps import rules
from tao_airflow.sweeps.status import result_of
from tao_airflow.sweeps.trials import trial_job
from tao_airflow.testing.outcomes import Completes, Ending, Fails
from tao_airflow.training.own_metrics import own_point
from tao_airflow.training.tao.checkpoints import is_pattern
from tao_airflow.training.tao.networks.catalog import TRAINING_ACTIONS
from tao_airflow.triggers.task_state import task_ref


class StepsWithoutCluster(Steps):
    def __init__(self, *arguments: Any, ending_of: Callable[[TaoJob], Ending]) -> None:
        super().__init__(*arguments)
        self._ending_of = ending_of

    async def plan(self, job: TaoJob, conn_id: str) -> Plan:
        plan = Plan(job, ClusterRef(conn_id), job.namespace or self.ctx.settings.namespace)
        lint_manifest(plan.preview(self.ctx.settings).job, job)
        return plan

    def sharing_view(self, plan: Plan) -> AbstractContextManager[object]:
        return nullcontext()

    async def preflight(self, plan: Plan) -> None:
        pass

    async def dry_run(self, plan: Plan) -> None:
        await self.push(verdict="now", reason="A test has no cluster.", manifests=plan.preview(self.ctx.settings).all)

    async def wait_for_room(self, plan: Plan) -> str:
        return "now"

    async def pass_gate(self, job_id: str) -> str:
        return "now"

    async def stop_if_task_stopped(self) -> None:
        pass

    async def open_record(self, plan: Plan, owner: str | None, requested_at: float, *, after_preflight: bool) -> str:
        origin, key = task_ref(self.context["ti"]), str(self.context["ti"].id)
        code = pack(plan.job.code, plan.job.allow_literals).code if plan.job.code else None
        own: dict[str, Any] = {"origin": origin, "code": code, "plan_digest": plan.digest}
        attempt = await reserve_id(self.ctx, lambda count: replace(plan.first_attempt(key, count, requested_at), **own))
        await self.push(job_id=attempt.id)
        return attempt.id

    async def create_secret(self, job_id: str) -> Attempt:
        return await self.ctx.store.attempt(job_id)

    run_prerequisites = submit = create_secret

    async def run_with_retries(self, job_id: str) -> str:
        attempt = await self.ctx.store.attempt(job_id)
        if not attempt.outcome:
            attempt = await self._end_as_chosen(attempt)
        return await self._finish(attempt)

    async def run_trials(self, sweep_id: str) -> Sweep:
        ctx, search = self.ctx, await optuna_search()
        while rules.wants_more(sweep := await ctx.store.sweep(sweep_id)):
            trial = Trial(len(sweep.trials), search.suggest(sweep.search, sweep.trials), ctx.now())
            plan = Plan(trial_job(sweep, trial), sweep.cluster, sweep.namespace, sweep.code)
            attempt = await reserve_id(ctx, partial(plan.first_attempt, f"{sweep.key}/{trial.number}"))
            trial.job_id = (await self._end_as_chosen(attempt)).id
            await ctx.store.update_sweep(
                sweep_id, Sweep.add_trial, result_of(ctx.store.blocking, sweep, trial, ctx.now())
            )
        return await ctx.store.update_sweep(sweep_id, Sweep.end, rules.outcome_of(sweep), len(sweep.trials), ctx.now())

    async def promote(self, job_id: str, conn_id: str, **wishes: Any) -> dict[str, Any]:
        """The registry is empty, unless the task is given the holder's metrics."""
        model = await candidate_of(self.ctx, job_id, conn_id, **wishes)
        to_beat = model.holder_metrics[model.metric] if model.holder_metrics else None
        values = {"value": model.metrics[model.metric], "holder_value": to_beat}
        return {"name": model.name, "version": "1", "promoted": to_beat is None or model.beats(to_beat), **values}

    async def archive(self, attempt: Attempt) -> str:
        return attempt.id

    async def cancel(self, attempt: Attempt, reason: Reason) -> str:
        await self._end(attempt, canceled(reason, f"Task {self.task.task_id} stopped it."))
        return attempt.id

    async def sweep(self, *, dry_run: bool, unsubmitted_after: float) -> list[GcAction]:
        return []

    async def _end_as_chosen(self, attempt: Attempt) -> Attempt:
        job = job_of(attempt)
        if isinstance(ending := self._ending_of(job), Fails):
            return await self._end(
                attempt, Outcome("ERROR", Reason(ending.reason), ending.message, "", ending.err_class)
            )
        if point := own_point(1, ending.metrics):
            await save_progress(self.ctx, attempt.id, [point])
        await self.ctx.store.replace_json(returned_file(attempt.id), json.dumps(ending.returns))
        outcome = Outcome("COMPLETE", Reason.COMPLETED, "The test has it complete.")
        return await self._end(attempt, outcome, _checkpoint(job, ending))

    async def _end(self, attempt: Attempt, outcome: Outcome, checkpoint: str = "") -> Attempt:
        def end(saved: Attempt) -> None:
            if not saved.outcome:
                saved.pods = {"pod": PodFacts("pod", 0, checkpoint=checkpoint)}
                saved.job = saved.job | {"checkpoint": "latest"}  # The test has made the choice.
                saved.outcome, saved.ended_at, saved.finalized, saved.cleaned_up = outcome, self.ctx.now(), True, True

        await close_record(self.ctx, attempt := await self.ctx.store.update_attempt(attempt.id, end))
        return attempt


def _checkpoint(job: TaoJob, ending: Completes) -> str:
    if ending.checkpoint != "":
        return ending.checkpoint or ""
    if is_pattern(job.checkpoint):
        return re.sub(r"[*?]|\[[^\]]*\]", "1", str(job.checkpoint))
    makes_model = find_tao_call(job.command) and job.action in (*TRAINING_ACTIONS, "prune", "quantize")
    return f"{job.action}/model.pth" if makes_model else ""
