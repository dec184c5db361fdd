"""An Airflow plugin that lets the public API change one thing at a time, which SQLite needs.

Each such request writes the audit log on the event loop. There it would wait for the lock of another request, which
waits for the loop. The Trigger button of a paused DAG sends two at once.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from airflow.sdk.plugins_manager import AirflowPlugin


class _OneWriter:
    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app, self._lock = app, asyncio.Lock()

    async def __call__(self, scope: Mapping[str, Any], *channels: object) -> None:
        if scope.get("method", "GET") == "GET" or not scope["path"].startswith("/api/"):
            return await self._app(scope, *channels)
        async with self._lock:
            return await self._app(scope, *channels)


class OneWriterPlugin(AirflowPlugin):
    name = "tao_airflow_sandbox"
    fastapi_root_middlewares = [{"name": "One writer", "middleware": _OneWriter}]  # noqa: RUF012
