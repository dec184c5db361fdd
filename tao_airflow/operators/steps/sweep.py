"""A sweep's steps."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tao_airflow.errors import Refused
from tao_airflow.loading.jobs import joined_overrides
from tao_airflow.loading.sweeps import LoadedSweep, overrides_of
from tao_airflow.operators.steps.checks import CheckSteps
from tao_airflow.operators.steps.execution import Execution
from tao_airflow.operators.steps.own_job import find_own, open_own
from tao_airflow.reporting.status import job_status
from tao_airflow.state.sweep import Sweep
from tao_airflow.supervisor.supervising import through_outages
from tao_airflow.supervisor.sweeps import ensure_sweeps_secret
from tao_airflow.supervisor.trial_runner import optuna_search
from tao_airflow.sweeps.opening import open_sweep
from tao_airflow.sweeps.status import summarise_sweep
from tao_airflow.triggers.wait_for import WaitFor


class SweepSteps:
    _has_cluster = True

    def __init__(self, run: Execution, checks: CheckSteps) -> None:
        self._run, self._checks = run, checks

    async def find_or_open(self, load: Callable[[], LoadedSweep], conn_id: str) -> str:
        run = self._run
        if not (sweep_id := await find_own(run)):
            loaded = load()
            await optuna_search()
            plan = await self._checks.plan(loaded.job, conn_id)
            with self._checks.sharing_view(plan):
                plan = await self._checks.preflight(plan)
            opening = partial(open_sweep, run.ctx, plan, loaded.search, origin=run.ref, has_cluster=self._has_cluster)
            sweep_id = (await open_own(run, opening)).id
            run.log(f"Opened sweep {sweep_id}, with seed {loaded.search.seed}.")
        await run.push(id=sweep_id)
        return sweep_id

    async def watch(self, sweep_id: str) -> Sweep:
        run = self._run
        while not (sweep := await run.ctx.store.sweep(sweep_id)).outcome:
            if not sweep.trials:
                await run.stop_if_task_stopped()
            await through_outages(run.ctx, partial(ensure_sweeps_secret, run.ctx, sweep), run.log, run.deadline)
            await run.wait(WaitFor("sweep", sweep_id))
        return sweep

    async def hand_on(self, sweep: Sweep, overrides: Any) -> dict[str, Any]:
        run, result = self._run, summarise_sweep(sweep, sweep.trials)
        model: dict[str, Any] = {}
        if best := result["best"]:
            status = await run.ctx.store.query(job_status, best["job_id"], run.ctx.now())
            model = {key: status[key] for key in ("checkpoint", "metrics", "results_dir")}
            varied = overrides_of(sweep.search.space, best["params"])
            model |= {"job_id": best["job_id"], "overrides": joined_overrides(overrides, varied)}
        await run.push(**model, **{key: result[key] for key in ("gpu_hours", "best", "trials")})
        if result["state"] != "COMPLETE":
            raise Refused(f"Sweep {sweep.id}: {sweep.outcome}")
        run.log(f"Sweep {sweep.id} has used {result['gpu_hours']:.3g} GPU-hours. {result['message']}")
        run.describe_asset_events({"sweep_id": sweep.id, **model})
        return result
