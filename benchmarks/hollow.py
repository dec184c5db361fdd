"""Nodes without a kubelet. Their pods are real objects, whose states and output come from here."""

import asyncio
import ssl
import time
from collections import defaultdict
from contextlib import suppress
from datetime import UTC, datetime

from aiohttp import web

from benchmarks.rig import Rig, many, seconds, until
from tao_airflow.job.documents.nested import Json
from tao_airflow_sandbox import linux, objects
from tao_airflow_sandbox.isolation import GATEWAY
from tao_airflow_sandbox.objects import NAMESPACE


def placement(number: int) -> Json:
    """For a pod's spec. No heartbeat comes from its node, which must not evict it."""
    return {"nodeName": f"hollow-{number // objects.GPUS_PER_NODE}", "tolerations": [{"operator": "Exists"}]}


def _stamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f000Z")


class Hollow:
    """Pods are known by their Job's name. The API server fetches their logs from here, as it would from a kubelet."""

    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._pods: dict[str, Json] = {}
        self._lines: dict[str, list[tuple[float, str]]] = defaultdict(list)
        self._printed: dict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._ended: set[str] = set()

    async def start(self, pods: int) -> None:
        sandbox = self._rig.sandbox
        listener = linux.listen_in_network_of(sandbox.init_pid, GATEWAY)
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(sandbox.folder.run / "server.crt", sandbox.folder.run / "server.key")
        self._server = web.ServerRunner(
            web.Server(self._serve_log, handler_cancellation=True, access_log=None), shutdown_timeout=0.1
        )
        await self._server.setup()
        await web.SockSite(self._server, listener, ssl_context=tls, backlog=2048).start()
        reached = {
            "addresses": [{"type": "InternalIP", "address": GATEWAY}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": listener.getsockname()[1]}},
        }
        nodes = [objects.node(name) for name in {placement(number)["nodeName"] for number in range(pods)}]
        nodes = [node | {"status": node["status"] | reached} for node in nodes]
        await many(self._rig.admin.client.call("POST", "/api/v1/nodes", node) for node in nodes)

    async def close(self) -> None:
        await self._server.cleanup()

    async def find(self, jobs: list[str]) -> None:
        """Waits for the Job controller to make their pods."""
        for _ in range(600):
            for pod in await self._rig.admin.items("Pod", NAMESPACE):
                self._pods[pod["metadata"]["labels"]["job-name"]] = pod
            if self._pods.keys() >= set(jobs):
                return
            await asyncio.sleep(1)
        raise TimeoutError("The Job controller did not make all pods.")

    async def run(self, jobs: list[str]) -> None:
        await self.find(jobs)
        for job in jobs:
            self.print(job)
        await many(self._set_state(job, "Running", {"running": {"startedAt": _stamp(time.time())}}) for job in jobs)

    def print(self, job: str) -> None:
        lines = self._lines[self._name(job)]
        lines.append((time.time(), f"step {len(lines)}: train_loss=0.4413, val_mAP=0.7946, lr=0.0002, 3.41 it/s\n"))
        self._wake(job)

    async def chatter(self, jobs: list[str], every: float) -> None:
        """Until it is cancelled, each job prints a line that often, and they take turns."""
        began, printed = time.monotonic(), 0
        while True:
            await asyncio.sleep(0.05)
            while printed < (time.monotonic() - began) / every * len(jobs):
                self.print(jobs[printed % len(jobs)])
                printed += 1

    def output(self, job: str) -> str:
        return "".join(text for _, text in self._lines[self._name(job)])

    async def end(self, exit_codes: dict[str, int]) -> None:
        async def one(job: str, code: int) -> None:
            self.print(job)
            self._ended.add(self._name(job))
            lines = self._lines[self._name(job)]
            times = {"startedAt": _stamp(lines[0][0]), "finishedAt": _stamp(time.time())}
            state = {"terminated": {"exitCode": code, "message": f"lines={len(lines)}\n", **times}}
            await self._set_state(job, "Failed" if code else "Succeeded", state)

        await many((one(job, code) for job, code in exit_codes.items()), at_once=32)
        await until(lambda: self._rig.ended_at.keys() >= exit_codes.keys(), "the pods' ends to show")

    def _name(self, job: str) -> str:
        return str(self._pods[job]["metadata"]["name"])

    def _wake(self, job: str) -> None:
        if waiting := self._printed.pop(self._name(job), None):
            waiting.set()

    async def _set_state(self, job: str, phase: str, state: Json) -> None:
        admin, container = self._rig.admin, self._pods[job]["spec"]["containers"][0]
        known = {"name": container["name"], "image": container["image"], "imageID": "", "restartCount": 0}
        status = {"phase": phase, "containerStatuses": [known | {"ready": phase == "Running", "state": state}]}
        await admin.client.call(
            "PATCH", f"{await admin.path('Pod', NAMESPACE, self._name(job))}/status", {"status": status}
        )

    async def _serve_log(self, request: web.BaseRequest) -> web.StreamResponse:
        pod, since = request.path.split("/")[-2], seconds(request.query.get("sinceTime", "1970-01-01T00:00:00Z"))
        response, sent = web.StreamResponse(), 0
        with suppress(ConnectionError):
            await response.prepare(request)
            while True:
                printed, last = self._printed[pod], pod in self._ended or request.query.get("follow") != "true"
                lines, sent = self._lines[pod][sent:], len(self._lines[pod])
                await response.write("".join(f"{_stamp(at)} {text}" for at, text in lines if at >= since).encode())
                if last:
                    break
                await printed.wait()
        return response
