"""Moves an alias only if it has not moved since it was read. MLflow cannot do that, so the store decides.

A winner is first written to the store, and then anyone may tell MLflow. Such a request can arrive after that of a later
winner, so each is noted before it is sent, and an alias that points at a noted version is put right.
"""

import hashlib
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from tao_airflow.context import Context
from tao_airflow.errors import DamagedFile, Unavailable
from tao_airflow.reporting.mlflow.api import Mlflow

_REQUEST_LIFE_SECONDS = 600.0
_MAX_ROUNDS = 20


class Decision(msgspec.Struct):
    turn: int = 0
    version: str | None = None
    replaces: str | None = None
    at: float = 0.0
    has_arrived: bool = True
    requests: dict[str, tuple[str, float]] = {}  # Those that may be under way, each with its version and its time.

    def is_undone_by(self, holder: str | None) -> bool:
        """Any other holder was chosen by hand."""
        is_late = any(holder == version for version, _ in self.requests.values())
        return holder != self.version and (is_late or (not self.has_arrived and holder == self.replaces))


class Alias:
    def __init__(self, ctx: Context, mlflow: Mlflow, name: str, alias: str) -> None:
        self._ctx, self._mlflow, self._name, self._alias = ctx, mlflow, name, alias
        self._file = ""

    async def settle(self) -> tuple[Decision, str | None]:
        """The last decision, and the version that holds the alias once MLflow has that decision."""
        model = (await self._mlflow.find("registered-models/get", name=self._name)).get("registered_model", {})
        # Not by the server's address, of which it may have several. A model that is made anew counts from 1 again.
        identity = repr((self._name, self._alias, model.get("creation_timestamp")))
        self._file = f"aliases/{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
        sent: list[str] = []
        for _ in range(_MAX_ROUNDS):
            seen = self._decoded(await self._ctx.store.read_json(self._file))
            holder = (await self._mlflow.aliases(self._name)).get(self._alias)
            if seen.is_undone_by(holder) and await self._exists(seen.version):
                await self._send(seen, sent)
            elif await self._confirm(seen, sent):
                return seen, holder
        raise Unavailable(f"@{self._alias} of {self._name} keeps moving. Check what else sets it.")

    async def move(self, seen: Decision, holder: str | None, version: str) -> bool:
        """False if another promotion has come before it, or right after."""

        def decide(saved: Decision) -> None:
            saved.turn, saved.version, saved.replaces = seen.turn + 1, version, holder
            saved.at, saved.has_arrived = self._ctx.now(), False

        return await self._change(seen, decide) and (await self.settle())[0].turn == seen.turn + 1

    async def _send(self, seen: Decision, sent: list[str]) -> None:
        request = {uuid.uuid4().hex: (str(seen.version), self._ctx.now())}
        if await self._change(seen, lambda saved: saved.requests.update(request)):
            await self._mlflow.post("registered-models/alias", name=self._name, alias=self._alias, version=seen.version)
            sent.extend(request)

    async def _confirm(self, seen: Decision, sent: list[str]) -> bool:
        def confirm(saved: Decision) -> None:
            oldest = self._ctx.now() - _REQUEST_LIFE_SECONDS
            saved.requests = {key: each for key, each in saved.requests.items() if key not in sent and each[1] > oldest}
            saved.has_arrived = True

        return await self._change(seen, confirm)

    async def _change(self, seen: Decision, change: Callable[[Decision], object]) -> bool:
        """Unless there has been another decision."""
        is_current = False

        def changed(stored: Any) -> Any:
            nonlocal is_current
            if is_current := (saved := self._decoded(stored)).turn == seen.turn:
                change(saved)
            return (stored or {}) | msgspec.to_builtins(saved)

        await self._ctx.store.update_json(self._file, changed)
        return is_current

    def _decoded(self, stored: Any) -> Decision:
        with suppress(msgspec.ValidationError):
            return msgspec.convert(stored or {}, Decision)
        raise DamagedFile(f"{self._ctx.store.blocking.location}/{self._file}.json is damaged. Delete it.")

    async def _exists(self, version: str | None) -> bool:
        return bool(version and await self._mlflow.find("model-versions/get", name=self._name, version=version))
