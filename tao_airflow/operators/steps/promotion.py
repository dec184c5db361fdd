"""A promotion's steps. The holder's evaluation is the task's own job, which a retry goes on with and a stop ends."""

from typing import Any

from tao_airflow.engine.promotion.candidates import Candidate
from tao_airflow.engine.promotion.contest import contest
from tao_airflow.engine.promotion.registering import register
from tao_airflow.engine.promotion.rematch import plan_rematch, record_rematch
from tao_airflow.errors import Refused
from tao_airflow.operators.steps.job import JobSteps
from tao_airflow.operators.steps.own_job import let_go_of_own
from tao_airflow.reporting.mlflow.api import connect
from tao_airflow.reporting.mlflow.registry import Version
from tao_airflow.state.attempt import Attempt


class PromotionSteps(JobSteps):
    async def promote(self, candidate: Candidate) -> dict[str, Any]:
        run = self._run
        since = began.timestamp() if (began := run.context["dag_run"].start_date) else None
        async with connect(candidate.goal.conn_id, for_registry=True) as mlflow:
            while True:
                if job_id := await self.find_own():
                    await self.start(job_id)
                    await record_rematch(run.ctx, mlflow, candidate, await self.watch(job_id), run.log)
                    await let_go_of_own(run)
                await run.push(job_id=candidate.training.id)
                version = await register(run.ctx, mlflow, candidate, run.log)
                found = await contest(run.ctx, mlflow, candidate, version, run.log, since=since)
                if not isinstance(found, Version):
                    return found
                await self._open_rematch(candidate, found)

    async def _open_rematch(self, candidate: Candidate, holder: Version) -> None:
        run = self._run
        plan = await plan_rematch(run.ctx, candidate, holder, run.requester)
        run.log(f"Evaluating {holder} again, since it has no score from the same data and the same evaluation.")
        with self._checks.sharing_view(plan):
            await self.open_checked(plan)

    async def _hand_on(self, attempt: Attempt) -> str:
        """The holder's metrics and results are not this task's to hand on."""
        if not attempt.outcome or attempt.outcome.state != "COMPLETE":
            raise Refused(
                f"The holder could not be evaluated, so it keeps the alias. Job {attempt.id}: {attempt.outcome}\n"
                "Clear this task to try again, or give it `holder_metrics`, or move the alias in MLflow."
            )
        return attempt.id
