"""Which job or sweep is a task's own: a retry of the task goes on with it, and a clear stops it."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from tao_airflow.operators.steps.execution import Execution
from tao_airflow.operators.steps.saved_state import load_state, save_state
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.ids import is_sweep_id
from tao_airflow.state.outcome import canceled
from tao_airflow.state.reasons import Reason
from tao_airflow.state.sweep import Sweep
from tao_airflow.supervisor.supervising import stop_job_or_sweep

Opened = TypeVar("Opened", Attempt, Sweep)


class OwnJob:
    def __init__(self, run: Execution) -> None:
        self._run = run

    async def find(self) -> str | None:
        """The id of what an earlier try has opened. After a clear there is none."""
        run = self._run
        async with run.finding_job:
            state = await load_state(run.ctx.store, run.context)
            if is_sweep_id(either_id := str(state.get("id", ""))):
                run.job_id, stop = either_id, (await run.ctx.store.sweep(either_id)).stop
            elif either_id and await run.ctx.store.find_attempt(either_id):
                run.job_id, stop = either_id, (await run.ctx.store.latest_attempt(either_id)).outcome
            else:
                return None
        if self._is_of_this_try(state) and not (stop and stop.reason == Reason.TASK_CLEARED):
            return run.job_id
        kind = "sweep" if is_sweep_id(either_id) else "job"
        run.log(f"The task was cleared. Making sure that its earlier {kind} {either_id} has ended.")
        await stop_job_or_sweep(
            run.ctx, either_id, canceled(Reason.TASK_CLEARED, f"Task {run.task.task_id} was cleared.")
        )
        run.job_id = ""
        await self._save(key=str(run.context["ti"].id))
        return None

    async def open(self, open_with_key: Callable[[str], Awaitable[Opened]]) -> Opened:
        """The key fixes the id, so it is saved before anything is made under that id."""
        run = self._run
        state = await load_state(run.ctx.store, run.context)
        key: str = state["key"] if self._is_of_this_try(state) else str(run.context["ti"].id)
        await self._save(key=key)
        async with run.finding_job:
            run.job_id = (opened := await open_with_key(key)).id
        await self._save(key=key, id=opened.id)
        return opened

    def _is_of_this_try(self, state: dict[str, Any]) -> bool:
        """Or of one that it retries. Only a clear raises max_tries."""
        return bool(state) and state["max_tries"] == self._run.context["ti"].max_tries

    async def _save(self, **fields: str) -> None:
        run = self._run
        await save_state(run.ctx.store, run.context, {"max_tries": run.context["ti"].max_tries, **fields})
