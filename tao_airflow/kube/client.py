"""HTTP to one API server: plain JSON, a timeout on every call, and retries through transient errors."""

import asyncio
import contextvars
import re
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import aiohttp
import msgspec

from tao_airflow.compat import metrics
from tao_airflow.errors import Refused, TaoError, Unavailable
from tao_airflow.job.documents.nested import Json
from tao_airflow.kube.credentials import Credentials
from tao_airflow.kube.exec_plugin import PluginFailed
from tao_airflow.kube.proxy import HOW_TO_BYPASS, without_password
from tao_airflow.retrying import monotonic, retry_for
from tao_airflow.state.sites import ClusterRef

T = TypeVar("T")
Query = Mapping[str, str] | list[tuple[str, str]]

_HEADERS_TTL_SECONDS = 20.0
_MIN_RELOAD_INTERVAL_SECONDS = 1.0
# The Connection may name a new address by now.
_ADDRESS_TTL_SECONDS = 10.0
# Every account may read this, once the API server has started.
_VERSION = "/version"
# A thousand jobs may start or end in the same second. A request that hangs gives up its slot to the next.
_MAX_CONCURRENT_REQUESTS, _SLOT_HOLD_SECONDS = 8, 0.5
_STREAM_BUFFER_BYTES = 32 << 10
_LOAD_TIMEOUT_SECONDS = 45.0
_PING_SECONDS = 120.0


class ApiError(Refused):
    """The API server understood and said no."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"Kubernetes answered {status}: {message}")
        self.status, self.message = status, message


class TransientApiError(Unavailable):
    """The same request may succeed later."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class CredentialsFailed(TransientApiError):
    """This process's own trouble, which says nothing of the cluster."""


class StreamIdle(TransientApiError):
    """An open stream sent nothing for as long as its reader would wait."""


class Client:
    def __init__(
        self,
        ref: ClusterRef,
        component: str,
        outage_timeout: float,
        *,
        load_credentials: Callable[..., Credentials] = Credentials,
        session: aiohttp.ClientSession | None = None,
    ) -> None:
        """`component` names this process in errors."""
        self._load_credentials = load_credentials
        self.outage_timeout = outage_timeout
        self.timeout = min(30.0, max(outage_timeout / 3, 2.0))
        self._ref, self._component = ref, component
        self._credentials: Credentials | None = None
        self._headers: list[tuple[str, str]] = []
        self._loaded_at = self._headers_at = self._hung_until = float("-inf")
        self._should_reload = False
        self._lock = asyncio.Lock()
        # For each method and for logs, so that neither dead nodes' logs nor a crowd's clean-up holds up a new Job.
        self._slots = defaultdict[str, asyncio.Semaphore](partial(asyncio.Semaphore, _MAX_CONCURRENT_REQUESTS))
        # Each followed log holds a connection, so there can be no limit.
        self._session = session or aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), auto_decompress=True)

    async def close(self) -> None:
        await self._session.close()

    async def credentials(self) -> Credentials:
        async with self._lock:
            now = monotonic()
            if self._credentials is None or (
                self._should_reload and now - self._loaded_at > _MIN_RELOAD_INTERVAL_SECONDS
            ):
                # While its backend is down, the default Connection must not give way to another cluster's credentials.
                needed = bool(self._credentials and self._credentials.from_connection)
                try:
                    self._credentials = await self._in_thread(
                        partial(self._load_credentials, self._ref, self._component, needs_connection=needed)
                    )
                except TaoError as error:
                    if self._credentials is None:
                        raise
                    self._loaded_at, self._should_reload = monotonic(), False
                    raise CredentialsFailed(str(error)) from None  # Airflow's API may be down for a moment.
                self._loaded_at, self._headers_at, self._should_reload = monotonic(), float("-inf"), False
            if now - self._headers_at > _HEADERS_TTL_SECONDS:
                try:
                    self._headers = await self._in_thread(self._credentials.headers)
                except PluginFailed as error:
                    raise CredentialsFailed(str(error)) from None  # It has worked before.
                self._headers_at = monotonic()
            return self._credentials

    async def _in_thread(self, call: Callable[[], T]) -> T:
        """A secrets backend, or a person at a terminal, may never answer. Its thread is then left behind."""
        if monotonic() >= self._hung_until:
            with suppress(TimeoutError):
                return await asyncio.wait_for(_in_daemon_thread(call), _LOAD_TIMEOUT_SECONDS)
            self._hung_until = monotonic() + _LOAD_TIMEOUT_SECONDS
        raise CredentialsFailed(
            f"The credentials for Connection {self._ref.conn_id!r} did not load within {_LOAD_TIMEOUT_SECONDS:g} s "
            f"on the {self._component}. Check Airflow's secrets backend, and that nothing waits for someone to sign in."
        )

    async def call(
        self,
        method: str,
        path: str,
        body: object = None,
        query: Query | None = None,
        *,
        outage_timeout: float | None = None,
    ) -> Json:
        """Repeats the request through transient errors, so it must be one that can be repeated."""

        async def once() -> Json:
            async with self.open(method, path, body, query) as response:
                data = await response.read()
            try:
                return msgspec.json.decode(data, type=Json)
            except msgspec.DecodeError:
                raise TransientApiError(
                    f"{response.url.origin()} did not answer in JSON. Is it an API server?"
                ) from None

        seconds = self.outage_timeout if outage_timeout is None else outage_timeout
        return await retry_for(seconds, once, _is_transient, f"{method} {path}")

    async def wait_until_started(self) -> None:
        await retry_for(self.outage_timeout, self._check_started, _is_transient, "GET /readyz")

    @asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        body: object = None,
        query: Query | None = None,
        *,
        idle_timeout: float | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """One try. Once the answer has begun, `idle_timeout` is how long it may send nothing."""
        try:
            response = await self._answer(method, path, body, query, idle_timeout)
        except ApiError as error:
            if error.status != 403:
                raise
            await self._check_started()
            response = await self._answer(method, path, body, query, idle_timeout)  # It may have started meanwhile.
        try:
            async with response:
                if path.endswith("/log"):
                    _shrink_buffer(response)
                yield response
        except TimeoutError:
            raise StreamIdle(f"The API server at {response.url.origin()} stopped answering.") from None
        except (aiohttp.ClientError, ConnectionError) as error:
            raise self._unreachable(str(response.url.origin()), error) from None

    async def _check_started(self) -> None:
        """Until it has read its RBAC rules, an API server forbids what they allow. At first that includes /readyz."""
        for path in (_VERSION, "/readyz"):
            with suppress(ApiError):
                (await self._answer("GET", path)).release()

    async def _answer(
        self, method: str, path: str, body: object = None, query: Query | None = None, idle_timeout: float | None = None
    ) -> aiohttp.ClientResponse:
        """The beginning of a good answer, which the caller must release."""
        credentials = await self.credentials()
        slots = self._slots["log" if path.endswith("/log") else method]
        headers = {"User-Agent": "tao-airflow"}
        if method == "PATCH":  # The reply would otherwise hold a Secret's values.
            headers["Accept"] = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
        if body is not None:
            headers["Content-Type"] = "application/merge-patch+json" if method == "PATCH" else "application/json"
        try:
            async with _slot_in(slots), asyncio.timeout(self.timeout):
                response = await self._session.request(
                    method,
                    credentials.server + path,
                    params=query,
                    data=None if body is None else msgspec.json.encode(body),
                    headers=[*self._headers, *headers.items()],
                    timeout=aiohttp.ClientTimeout(sock_read=idle_timeout or self.timeout),
                    **_transport(credentials),
                )
            if response.status < 400:
                return response
            async with response:
                raise self._failure(credentials, path, response, await response.read())
        except (aiohttp.ClientError, TimeoutError, ConnectionError) as error:
            raise self._unreachable(credentials.server, error) from None

    @asynccontextmanager
    async def websocket(
        self, path: str, query: Query, protocols: list[str]
    ) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        """It is pinged, so that a silent command is no fault and a lost connection is."""
        credentials = await self.credentials()
        try:
            async with asyncio.timeout(self.timeout):
                socket = await self._session.ws_connect(
                    credentials.server + path,
                    params=query,
                    headers=self._headers,
                    protocols=protocols,
                    heartbeat=_PING_SECONDS,
                    **_transport(credentials),
                )
        except aiohttp.WSServerHandshakeError as error:
            raise ApiError(error.status, "pods/exec was refused") from None
        except (aiohttp.ClientError, TimeoutError, ConnectionError) as error:
            raise self._unreachable(credentials.server, error) from None
        async with socket:
            yield socket

    def _unreachable(self, server: str, error: Exception) -> TransientApiError:
        metrics.count("api_errors", status="timeout" if isinstance(error, TimeoutError) else "unreachable")
        if isinstance(error, aiohttp.ClientConnectorError):
            self._should_reload |= monotonic() - self._loaded_at > _ADDRESS_TTL_SECONDS
        if isinstance(error, aiohttp.ClientSSLError):
            self._should_reload = True
        evidence = f"no answer in {self.timeout:.0f} s" if isinstance(error, TimeoutError) else str(error)
        evidence = re.sub(r" ssl:(<[^>]*>|\w+)", "", evidence)  # aiohttp prints its own argument.
        if self._credentials and (proxy := self._credentials.proxy):
            if isinstance(error, aiohttp.ClientResponseError | aiohttp.InvalidURL):  # These quote the proxy's password.
                evidence = f"{getattr(error, 'status', '')} {getattr(error, 'message', '')}".strip()
            return TransientApiError(
                f"The API server at {server} cannot be reached from the {self._component} through the proxy "
                f"{without_password(proxy)}: {evidence or type(error).__name__}. Check the proxy and the cluster. "
                f"{HOW_TO_BYPASS}"
            )
        return TransientApiError(
            f"The API server at {server} cannot be reached from the {self._component}: "
            f"{evidence or type(error).__name__}. Check that the cluster is up and that this address is right."
        )

    def _failure(self, credentials: Credentials, path: str, response: aiohttp.ClientResponse, data: bytes) -> Exception:
        status, message = response.status, _message(data)
        if status not in (400, 404, 409):  # These answer questions, such as whether a name is taken.
            metrics.count("api_errors", status=str(status))
        # An auth provider that failed leaves no token, and the server then takes us for the anonymous user.
        if status == 401 or (status == 403 and "system:anonymous" in message):
            self._should_reload = True
            return CredentialsFailed(
                f"The API server at {credentials.server} does not accept the credentials ({status}), also after "
                f"reading them again. Renew the token or certificate of Connection {self._ref.conn_id!r} or the "
                f"kubeconfig, and check that its exec plugin runs on the {self._component}."
            )
        quota_race = status == 409 and "fulfilled on resourcequotas" in message
        starting = status == 403 and path == _VERSION
        if status in (408, 429) or status >= 500 or quota_race or starting:
            after = response.headers.get("Retry-After", "")
            return TransientApiError(
                f"The API server at {credentials.server} keeps answering {status}: {message}. Check its health.",
                min(float(after), 60.0) if after.isdigit() else 0.0,
            )
        return ApiError(status, message)


def _in_daemon_thread(call: Callable[[], T]) -> asyncio.Future[T]:
    """A pool's threads are joined at exit, which a hung exec plugin would prevent."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
    return asyncio.wrap_future(future)


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, TransientApiError)


@asynccontextmanager
async def _slot_in(slots: asyncio.Semaphore) -> AsyncIterator[None]:
    held = [await slots.acquire()]

    def leave() -> None:
        if held:
            held.clear()
            slots.release()

    timer = asyncio.get_running_loop().call_later(_SLOT_HOLD_SECONDS, leave)
    try:
        yield
    finally:
        timer.cancel()
        leave()


def _shrink_buffer(response: aiohttp.ClientResponse) -> None:
    """asyncio's 256 KiB for each TLS connection would be most of a running job's memory, and there is no setting."""
    tls: Any = getattr(response.connection and response.connection.transport, "_ssl_protocol", None)
    if isinstance(getattr(tls, "_ssl_buffer", None), bytearray):
        tls.max_size, tls._ssl_buffer = _STREAM_BUFFER_BYTES, bytearray(_STREAM_BUFFER_BYTES)
        tls._ssl_buffer_view = memoryview(tls._ssl_buffer)


def _transport(credentials: Credentials) -> dict[str, Any]:
    return {"ssl": credentials.tls, "server_hostname": credentials.server_name, "proxy": credentials.proxy}


def _message(data: bytes) -> str:
    try:
        return str(msgspec.json.decode(data, type=Json).get("message", ""))
    except msgspec.DecodeError:
        return data[:300].decode(errors="replace").strip()
