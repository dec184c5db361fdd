"""A sweep as a task takes it: a retry goes on with it, and a clear starts another."""

from collections.abc import Callable
from typing import Any

from airflow.sdk import Asset

from tao_airflow.errors import Refused
from tao_airflow.loading.jobs import joined_overrides
from tao_airflow.loading.sweeps import LoadedSweep, overrides_of
from tao_airflow.operators.steps.saved_state import load_state
from tao_airflow.operators.steps.steps import Steps
from tao_airflow.reporting.status import job_status
from tao_airflow.state.sweep import Sweep
from tao_airflow.supervisor.sweeping import open_sweep
from tao_airflow.supervisor.trial_runner import optuna_search
from tao_airflow.sweeps.status import summarise_sweep
from tao_airflow.triggers.task_state import task_ref


async def run_sweep_task(steps: Steps, load: Callable[[], LoadedSweep], overrides: Any, conn_id: str) -> dict[str, Any]:
    sweep_id = await _find_previous(steps) or await _open(steps, load(), conn_id)
    await steps.push(id=sweep_id)
    return await _finish(steps, await steps.run_trials(sweep_id), overrides)


async def _find_previous(steps: Steps) -> str | None:
    async with steps.finding_job:
        if not (state := await load_state(steps.ctx.store, steps.context)).get("id"):
            return None
        steps.job_id = str(state["id"])
    stop = (await steps.ctx.store.sweep(steps.job_id)).stop
    return None if await steps.stop_if_cleared(state, stop) else steps.job_id


async def _open(steps: Steps, loaded: LoadedSweep, conn_id: str) -> str:
    await optuna_search()
    plan, task = await steps.plan(loaded.job, conn_id), task_ref(steps.context["ti"])
    with steps.sharing_view(plan):
        await steps.preflight(plan)
    key = await steps.saved_key()
    async with steps.finding_job:
        steps.job_id = (await open_sweep(steps.ctx, plan, loaded.search, key, task)).id
    await steps.save_task_state(key=key, id=steps.job_id)
    steps.log(f"Opened sweep {steps.job_id}, with seed {loaded.search.seed}.")
    return steps.job_id


async def _finish(steps: Steps, sweep: Sweep, overrides: Any) -> dict[str, Any]:
    result, store = summarise_sweep(sweep, sweep.trials), steps.ctx.store
    model: dict[str, Any] = {}
    if best := result["best"]:
        status = await store.query(job_status, best["job_id"], steps.ctx.now())
        model = {key: status[key] for key in ("checkpoint", "metrics", "results_dir")}
        varied = overrides_of(sweep.search.space, best["params"])
        model |= {"job_id": best["job_id"], "overrides": joined_overrides(overrides, varied)}
    await steps.push(**model, **{key: result[key] for key in ("gpu_hours", "best", "trials")})
    if result["state"] != "COMPLETE":
        raise Refused(f"Sweep {sweep.id}: {sweep.outcome}")
    steps.log(f"Sweep {sweep.id} has used {result['gpu_hours']:.3g} GPU-hours. {result['message']}")
    for outlet in steps.task.outlets:
        if isinstance(outlet, Asset):
            steps.context["outlet_events"][outlet].extra = {"sweep_id": sweep.id, **model}
    return result
