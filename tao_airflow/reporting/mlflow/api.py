"""MLflow's REST API. Its own client takes credentials only from the process's variables, which all triggers share."""

import asyncio
import base64
import re
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiohttp
from yarl import URL

from tao_airflow.compat.connections import find_connection, missing_connection
from tao_airflow.errors import InvalidInput, MissingConnection, Refused, TaoError, Unavailable
from tao_airflow.job.credential_lint import scrub
from tao_airflow.job.documents.nested import Json

_REQUEST_SECONDS = 30.0
_UPLOAD_SILENCE_SECONDS = 1800.0  # A server that proxies a bucket answers once it has sent the file on.
_MAX_NAME, _MAX_VALUE = 250, 5000
# What Airflow's HTTP hook takes for options. All else in an extra is a header.
_OPTIONS = {"verify", "verify_ssl", "cert", "headers", "proxy", "proxies", "stream", "timeout", "trust_env"}
_OPTIONS |= {"allow_redirects", "max_redirects", "check_response"}
_DATABRICKS = re.compile(
    r"^(uc:|databricks(-uc)?(:|$))|\.(databricks\.(com|us|azure\.\w+)|azuredatabricks\.net)([:/]|$)"
)


class Mlflow:
    def __init__(self, session: aiohttp.ClientSession, url: str, conn_id: str, headers: Mapping[str, str]) -> None:
        self._session, self.url, self.conn_id, self._headers = session, url, conn_id, headers

    @property
    def registry(self) -> str:
        """Each of a server's workspaces has models of its own."""
        workspace = self._headers.get("x-mlflow-workspace")
        return f"{self.url} (workspace {workspace})" if workspace else self.url

    async def find(self, path: str, /, **query: str) -> Json:
        """Empty if there is no such thing."""
        return await self._call("GET", path, tolerate="RESOURCE_DOES_NOT_EXIST", params=query)

    async def post(self, path: str, **body: Any) -> Json:
        return await self._call("POST", path, json=body)

    async def add_keys(self, path: str, **body: Any) -> None:
        """Its database refuses a key that another process is adding just then, and takes it later."""
        try:
            await self.post(path, **body)
        except Refused:
            await self.post(path, **body)

    async def aliases(self, name: str) -> dict[str, str]:
        """The version that holds each alias of a registered model."""
        model = (await self.find("registered-models/get", name=name)).get("registered_model", {})
        return {each["alias"]: str(each["version"]) for each in model.get("aliases", ())}

    async def create_if_absent(self, path: str, **body: Any) -> None:
        await self._call("POST", path, tolerate="RESOURCE_ALREADY_EXISTS", json=body)

    async def put(self, url: URL, size: int, chunks: AsyncIterator[bytes]) -> None:
        """A file, to a server that proxies artifacts. Only the Connection's own host gets its credentials."""
        faults: list[TaoError] = []
        loop = asyncio.get_running_loop()

        async def body() -> AsyncIterator[bytes]:
            try:
                async for chunk in chunks:
                    silence.reschedule(loop.time() + _UPLOAD_SILENCE_SECONDS)
                    yield chunk
            except TaoError as error:  # aiohttp would report it as a lost connection.
                faults.append(error)
                raise

        own = URL(self.url)
        headers = dict(self._headers) if (url.scheme, url.host) == (own.scheme, own.host) else {}
        headers |= {"content-length": str(size), "content-type": "application/octet-stream"}
        options: Json = {
            "headers": headers,
            "allow_redirects": False,
            "timeout": aiohttp.ClientTimeout(connect=_REQUEST_SECONDS),
        }
        try:
            async with asyncio.timeout(_UPLOAD_SILENCE_SECONDS) as silence:
                await self._request("PUT", url, f"the upload of {url.name}", data=body(), **options)
        except TimeoutError:
            raise Unavailable(f"MLflow at {self.url} fell silent during the upload of {url.name}.") from None
        except TaoError as error:
            raise (*faults, error)[0] from None

    async def _call(self, method: str, path: str, **content: Any) -> Json:
        # aiohttp would take any header but this one along to another host.
        options: Json = {"headers": self._headers, "allow_redirects": self._headers.keys() <= {"authorization"}}
        return await self._request(method, URL(f"{self.url}/api/2.0/mlflow/{path}"), path, **options, **content)

    async def _request(self, method: str, url: URL, path: str, *, tolerate: str = "", **content: Any) -> Json:
        where = f"MLflow at {self.url} (Connection {self.conn_id!r})"
        try:
            async with self._session.request(method, url, **content) as response:
                answer = await response.json() if response.content_type == "application/json" else None
                said = answer.get("message", "") if isinstance(answer, dict) else await response.text(errors="replace")
        except aiohttp.ClientSSLError as error:
            raise Unavailable(
                f"{where} cannot be reached over TLS: {error}. Check `verify` and `cert` in its extra."
            ) from None
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise Unavailable(f"{where} does not answer: {str(error) or 'timed out'}. Check that it runs.") from None
        if response.status < 300 and isinstance(answer, dict):
            return answer
        problem = f"{where} answered {response.status} to {path}: {scrub(' '.join(said.split())[:300]).rstrip('.')}."
        if response.status >= 500 or response.status in (408, 429):
            raise Unavailable(f"{problem} Check its log.")
        code = answer.get("error_code", "") if isinstance(answer, dict) else ""
        if code and code == tolerate:
            return {}
        raise Refused(problem if code else f"{problem} Check the Connection's address and login.")


@asynccontextmanager
async def connect(conn_id: str, *, for_registry: bool = False) -> AsyncIterator[Mlflow]:
    if not (connection := await asyncio.to_thread(find_connection, conn_id)):
        raise MissingConnection(missing_connection(conn_id))
    if for_registry:
        refuse_unity_catalog(connection)
    url, extra = address_of(connection), await asyncio.to_thread(lambda: connection.extra_dejson)
    headers, tls = _headers_of(connection, extra), await asyncio.to_thread(_tls_of, conn_id, extra)
    timeout = aiohttp.ClientTimeout(total=_REQUEST_SECONDS)
    # A promotion pauses between its requests, and the server may close an idle connection just as an upload begins.
    connector = aiohttp.TCPConnector(ssl=tls, force_close=for_registry)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout, trust_env=True) as session:
        yield Mlflow(session, url, conn_id, headers)


def refuse_unity_catalog(connection: Any) -> None:
    """Databricks' other registry has no aliases."""
    if connection.conn_type == "databricks" or _DATABRICKS.search((connection.host or "").strip().lower()):
        raise Refused(
            f"Connection {connection.conn_id!r} leads to Databricks or Unity Catalog, whose registry "
            "TaoPromoteOperator does not support. Give that task the mlflow_conn_id of an MLflow server, or register "
            "the model in a task of your own."
        )


def _headers_of(connection: Any, extra: Mapping[str, Any]) -> dict[str, str]:
    """A password without a login is a bearer token."""
    given = {name: value for name, value in extra.items() if name not in _OPTIONS and isinstance(value, str)}
    nested = extra.get("headers") or {}
    headers = {name.lower(): str(value) for name, value in (given | nested).items()} if isinstance(nested, dict) else {}
    is_valid = all(re.fullmatch(r"[\w.-]+", name) and text.isprintable() for name, text in headers.items())
    if not is_valid or not isinstance(nested, dict):
        raise InvalidInput(
            f'The extra of Connection {connection.conn_id!r} takes headers as in {{"X-MLFLOW-WORKSPACE": "vision"}}, '
            "each on one line."
        )
    if connection.login:  # aiohttp 3.14 deprecates BasicAuth, and 3.13 lacks its successor.
        pair = f"{connection.login}:{connection.password or ''}"
        return {"authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"} | headers
    return ({"authorization": f"Bearer {connection.password}"} if connection.password else {}) | headers


def _tls_of(conn_id: str, extra: Mapping[str, Any]) -> ssl.SSLContext | bool:
    verify, cert = extra.get("verify", extra.get("verify_ssl", True)), extra.get("cert")
    verify = {"true": True, "false": False, "none": True, "": True}.get(str(verify).lower(), verify)
    if verify is True and not cert:
        return True
    try:
        context = ssl.create_default_context(cafile=None if isinstance(verify, bool) else verify)
        if verify is False:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if cert:
            certificate, key = (cert, None) if isinstance(cert, str) else cert
            context.load_cert_chain(certificate, key, password="")  # Or OpenSSL would ask for one.
    except (OSError, TypeError, ValueError) as error:
        raise InvalidInput(
            f"The certificates of Connection {conn_id!r} cannot be read here: {error}. In its extra, `verify` is the "
            "path of a CA's file, and `cert` that of a certificate with its key, or a list of the two."
        ) from None
    return context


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
