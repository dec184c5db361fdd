"""The trigger on which every waiting step defers."""

import asyncio
import contextvars
import logging
from collections.abc import AsyncIterator
from dataclasses import asdict
from importlib import import_module
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from tao_airflow.lifecycle.site import Site
from tao_airflow.lifecycle.stopping import stop
from tao_airflow.model.errors import TaoError, Unavailable
from tao_airflow.model.run import Outcome
from tao_airflow.triggers.task_state import task_ref, why_stopped
from tao_airflow.triggers.waits import WaitFor, wait

# Airflow gives on_kill 30 s, and a trainer's grace period is longer.
_ON_KILL_WAITS = 20.0
_stopping: set[asyncio.Task[None]] = set()


class TaoTrigger(BaseTrigger):
    def __init__(self, **wait_for: Any) -> None:
        super().__init__()
        self.wait_for = WaitFor(**wait_for)

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.TaoTrigger", asdict(self.wait_for)

    async def run(self) -> AsyncIterator[TriggerEvent]:
        event: dict[str, Any] = {}
        try:
            # Imported now, since on a busy machine that would use up on_kill's time.
            await asyncio.to_thread(import_module, "airflow.sdk.execution_time.task_runner")
            async with Site.shared("triggerer") as site:
                await wait(site, self.wait_for, self._say)
        except TaoError as error:
            # A trigger's exception would reach the task as a bare "Trigger failure".
            event = {"error": str(error), "may_pass": isinstance(error, Unavailable)}
        yield TriggerEvent(event)

    async def on_kill(self) -> None:
        if not self.wait_for.owns_job or not self.task_instance:
            return
        outcome = await why_stopped(task_ref(self.task_instance), success_stops=self.wait_for.success_stops)
        if outcome:
            self._say(f"{outcome.message} Stopping job {self.wait_for.job_id}.")
            task = asyncio.create_task(self._stop(outcome), context=contextvars.Context())
            _stopping.add(task)
            task.add_done_callback(_stopping.discard)
            await asyncio.wait([task], timeout=_ON_KILL_WAITS)

    async def _stop(self, outcome: Outcome) -> None:
        try:
            async with Site.shared("triggerer") as site:
                await stop(site, self.wait_for.job_id, outcome)
        except TaoError as error:
            logging.getLogger(__name__).error("Job %s is left to the janitor: %s", self.wait_for.job_id, error)

    def _say(self, line: str) -> None:
        self.log.info("%s", line)
