"""A command in a pod, against a server that speaks the API server's channel protocol."""

import asyncio
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tao_airflow.engine.helper_jobs.idle_pod import Pod
from tao_airflow.errors import Refused
from tao_airflow.kube.api import Api
from tao_airflow.kube.client import Client, TransientApiError
from tao_airflow.state.sites import ClusterRef

SUCCESS = b'\x03{"status":"Success"}'
FAILURE = b'\x03{"status":"Failure","details":{"causes":[{"reason":"ExitCode","message":"1"}]}}'


def check(frames, *, hangs=False, **options):
    async def execute(request):
        socket = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
        await socket.prepare(request)
        for frame in frames:
            await socket.send_bytes(frame)
        await (socket.receive() if hangs else socket.close())
        return socket

    async def run():
        app = web.Application()
        app.router.add_get("/api/v1/namespaces/tao/pods/pod/exec", execute)
        async with TestServer(app) as server:
            address = str(server.make_url(""))
            credentials = SimpleNamespace(server=address, headers=list, tls=True, server_name=None, proxy=None)
            client = Client(ClusterRef(), "test", 1, load_credentials=lambda *_, **__: credentials)
            try:
                await Pod(Api(client), "tao", "pod").check("cat log", **options)
            finally:
                await client.close()

    asyncio.run(run())


def test_a_slow_reader_gets_all_the_output_in_order():
    taken = []

    async def take(chunk):
        await asyncio.sleep(0.01 * (chunk == b"one"))
        taken.append(chunk)

    check([b"\x01", b"\x01one", b"\x02noise", b"\x01two", SUCCESS], stdout=take)
    assert taken == [b"one", b"two"]


def test_a_command_that_fails_is_explained_by_its_errors():
    with pytest.raises(Refused, match="No such file"):
        check([b"\x02cat: No such file", FAILURE])


@pytest.mark.parametrize("hangs", [True, False])
def test_output_without_an_end_is_not_taken_for_whole(hangs):
    with pytest.raises(TransientApiError, match="connection lost"):
        check([b"\x01one"], hangs=hangs, idle_timeout=0.2)
