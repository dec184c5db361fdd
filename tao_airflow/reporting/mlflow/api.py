"""MLflow's REST API. Its own client takes credentials only from the process's variables, which all triggers share."""

import asyncio
import base64
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
from yarl import URL

from tao_airflow.compat.connections import find_connection, missing_connection
from tao_airflow.errors import InvalidInput, MissingConnection, Refused, Unavailable
from tao_airflow.job.credential_lint import scrub
from tao_airflow.job.documents.nested import Json

_REQUEST_SECONDS = 30.0
_MAX_NAME, _MAX_VALUE = 250, 5000


class Mlflow:
    def __init__(self, session: aiohttp.ClientSession, url: str, conn_id: str) -> None:
        self._session, self.url, self._conn_id = session, url, conn_id

    async def find(self, path: str, **query: str) -> Json:
        """Empty if there is no such thing."""
        return await self._call("GET", path, tolerate="RESOURCE_DOES_NOT_EXIST", params=query)

    async def post(self, path: str, **body: Any) -> Json:
        return await self._call("POST", path, json=body)

    async def create_if_absent(self, path: str, **body: Any) -> None:
        await self._call("POST", path, tolerate="RESOURCE_ALREADY_EXISTS", json=body)

    async def _call(self, method: str, path: str, *, tolerate: str = "", **content: Any) -> Json:
        where = f"MLflow at {self.url} (Connection {self._conn_id!r})"
        try:
            async with self._session.request(method, f"{self.url}/api/2.0/mlflow/{path}", **content) as response:
                answer = await response.json() if response.content_type == "application/json" else None
                said = answer.get("message", "") if isinstance(answer, dict) else await response.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise Unavailable(f"{where} does not answer: {str(error) or 'timed out'}. Check that it runs.") from None
        if response.ok and isinstance(answer, dict):
            return answer
        problem = f"{where} answered {response.status} to {path}: {scrub(' '.join(said.split())[:300]).rstrip('.')}."
        if response.status >= 500 or response.status in (408, 429):
            raise Unavailable(f"{problem} Check its log.")
        code = answer.get("error_code", "") if isinstance(answer, dict) else ""
        if code and code == tolerate:
            return {}
        raise Refused(problem if code else f"{problem} Check the Connection's address and login.")


@asynccontextmanager
async def connect(conn_id: str) -> AsyncIterator[Mlflow]:
    """A password without a login is a bearer token."""
    if not (connection := await asyncio.to_thread(find_connection, conn_id)):
        raise MissingConnection(missing_connection(conn_id))
    headers = {"Authorization": f"Bearer {connection.password}"} if connection.password else {}
    if connection.login:  # aiohttp 3.14 deprecates BasicAuth, and 3.13 lacks its successor.
        pair = f"{connection.login}:{connection.password or ''}"
        headers = {"Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}
    timeout = aiohttp.ClientTimeout(total=_REQUEST_SECONDS)
    async with aiohttp.ClientSession(headers=headers, timeout=timeout, trust_env=True) as session:
        yield Mlflow(session, address_of(connection), conn_id)


def address_of(connection: Any) -> str:
    """From an HTTP Connection. One that was written as a URI has its path in `schema`."""
    host, schema = (connection.host or "").strip(), (connection.schema or "").strip("/")
    schemes = [each for each in (schema, connection.conn_type) if each in ("http", "https")]
    with suppress(ValueError):
        url = URL((host if "://" in host else f"{(*schemes, 'http')[0]}://{host}").rstrip("/"))
        if url.host and "@" not in host:
            url = url.with_port(url.explicit_port or connection.port or None)
            return str(url if schema in schemes else url / schema).rstrip("/")
    raise InvalidInput(
        f"Connection {connection.conn_id!r} needs MLflow's address as its host, as in https://mlflow.example, "
        "with any login and password in their own fields."
    )


def valid_name(name: str) -> str:
    """MLflow's keys may be file names, so they hold few signs and nothing that leads out of a folder."""
    parts = re.sub(r"[^\w .:/-]", "_", re.sub(r"\[(\d+)\]", r".\1", name))[:_MAX_NAME].split("/")
    return "/".join(re.sub(r"^\.\.|^\.?$", "_", part) for part in parts)


def pairs(values: Mapping[str, Any]) -> list[Json]:
    """Tags or parameters."""
    named = {valid_name(key): str(value)[:_MAX_VALUE] for key, value in values.items() if value is not None}
    return [{"key": key, "value": value} for key, value in named.items()]


def by_key(items: list[Json] | None) -> dict[str, Any]:
    return {item["key"]: item.get("value", "") for item in items or ()}
