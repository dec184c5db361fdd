"""The trigger on which every waiting step defers. The triggerer imports this on its event loop, so it stays light."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import asdict, fields
from importlib import import_module
from types import ModuleType
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from tao_airflow.concurrency import start_in
from tao_airflow.triggers.wait_for import TRIGGER_CLASSPATH, WaitFor

# Airflow gives on_kill 30 s, and a trainer's grace period is longer.
_ON_KILL_WAIT_SECONDS = 20.0
_running: set[asyncio.Task[Any]] = set()  # These may outlive their triggers.


class TaoTrigger(BaseTrigger):
    def __init__(self, **arguments: Any) -> None:
        """Arguments that a newer worker has added are kept, and otherwise ignored."""
        BaseTrigger.__init__(self)
        self._arguments = arguments
        self.wait_for = WaitFor(
            **{each.name: arguments[each.name] for each in fields(WaitFor) if each.name in arguments}
        )

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return TRIGGER_CLASSPATH, self._arguments | asdict(self.wait_for)

    async def run(self) -> AsyncIterator[TriggerEvent]:
        # Airflow calls on_kill only if its cancellation comes back with its message, which a gather would drop.
        waiting = start_in(_running, self._wait())
        try:
            await asyncio.wait([waiting])
        finally:
            waiting.cancel()
        yield TriggerEvent(waiting.result())

    async def on_kill(self) -> None:
        if self.wait_for.owns_job and self.task_instance:
            await asyncio.wait([start_in(_running, self._stop())], timeout=_ON_KILL_WAIT_SECONDS)

    async def cleanup(self) -> None:
        """Airflow 3.2 has no on_kill, and only cancels the trigger. Its task's state tells whether that was a stop."""
        task = asyncio.current_task()
        if not hasattr(BaseTrigger, "on_kill") and task and task.cancelling():
            await self.on_kill()

    async def _wait(self) -> dict[str, Any]:
        event: dict[str, Any] = await (await _runner()).wait_deferred(self.wait_for, self._write)
        return event

    async def _stop(self) -> None:
        await (await _runner()).stop_with_task(self.wait_for, self.task_instance, self._write)

    def _write(self, record: str) -> None:
        self.log.info("%s", record)


async def _runner() -> ModuleType:
    """Imported in a thread, since that would block the other triggers for a second."""
    return await asyncio.to_thread(import_module, "tao_airflow.triggers.runner")
