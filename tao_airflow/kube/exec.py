"""A command in a pod with its input, its output and a terminal, as `kubectl exec` has them."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
import msgspec

from tao_airflow.concurrency import meanwhile
from tao_airflow.kube.api import Api
from tao_airflow.kube.client import TransientApiError

_STDIN, _STDOUT, _STDERR, _STATUS, _RESIZE, _CLOSE = 0, 1, 2, 3, 4, 255
_CAN_CLOSE = "v5.channel.k8s.io"  # From Kubernetes 1.30 on.
Size = tuple[int, int]  # Columns and rows.


@dataclass(frozen=True)
class Streams:
    """With `sizes` the command gets a terminal, and its errors come with its output.

    An asynchronous `stdout` sets the pace at which the output is read.
    """

    stdout: Callable[[bytes], object]
    stderr: Callable[[bytes], object]
    stdin: AsyncIterator[bytes] | None = None
    sizes: AsyncIterator[Size] | None = None
    idle_timeout: float | None = None  # A command that is silent for this long counts as lost.


async def run_in_pod(api: Api, namespace: str, pod: str, container: str, command: list[str], streams: Streams) -> int:
    """Returns the command's exit code."""
    wanted = {"stdout": True, "stderr": not streams.sizes, "stdin": streams.stdin, "tty": streams.sizes}
    query = [("container", container), *((name, "true") for name, is_on in wanted.items() if is_on)]
    query += [("command", word) for word in command]
    path, report = f"{await api.path('Pod', namespace, pod)}/exec", bytearray()
    sinks = {_STDOUT: streams.stdout, _STDERR: streams.stderr, _STATUS: report.extend}
    async with api.client.websocket(path, query, [_CAN_CLOSE] * bool(streams.stdin) + ["v4.channel.k8s.io"]) as socket:
        with meanwhile(_send_input(socket, streams)), meanwhile(_send_sizes(socket, streams)), suppress(TimeoutError):
            while (frame := await socket.receive(streams.idle_timeout)).type == aiohttp.WSMsgType.BINARY:
                sink = sinks.get(frame.data[0]) if len(frame.data) > 1 else None
                if sink and asyncio.iscoroutine(taking := sink(frame.data[1:])):
                    await taking
    return _exit_code(bytes(report), command)


async def _send_input(socket: aiohttp.ClientWebSocketResponse, streams: Streams) -> None:
    with suppress(ConnectionError, aiohttp.ClientError):  # The command has ended, which the reader learns.
        if streams.stdin:
            async for chunk in streams.stdin:
                await socket.send_bytes(bytes([_STDIN]) + chunk)
            if socket.protocol == _CAN_CLOSE:
                await socket.send_bytes(bytes([_CLOSE, _STDIN]))


async def _send_sizes(socket: aiohttp.ClientWebSocketResponse, streams: Streams) -> None:
    with suppress(ConnectionError, aiohttp.ClientError):
        if streams.sizes:
            async for columns, rows in streams.sizes:
                await socket.send_bytes(bytes([_RESIZE]) + msgspec.json.encode({"Width": columns, "Height": rows}))


def _exit_code(report: bytes, command: list[str]) -> int:
    status = msgspec.json.decode(report) if report.endswith(b"}") else {}
    codes = [
        cause["message"] for cause in status.get("details", {}).get("causes", ()) if cause.get("reason") == "ExitCode"
    ]
    if status.get("status") != "Success" and not codes:
        raise TransientApiError(f"`{command[0]}` did not finish in the pod: {status.get('message', 'connection lost')}")
    return int(codes[0]) if codes else 0
