"""A sandbox in which each contender has an account of its own, so that the audit log tells them apart."""

import asyncio
import json
import os
import shutil
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from tao_airflow.context import open_context
from tao_airflow.engine import submission
from tao_airflow.engine.opening import reserve_id
from tao_airflow.engine.planning import Plan
from tao_airflow.job.documents.nested import Json
from tao_airflow.job.model import parse_job
from tao_airflow.kube.informer import Informer
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.lease import Host
from tao_airflow.state.sites import ClusterRef
from tao_airflow_sandbox import images, launch
from tao_airflow_sandbox.cluster import Sandbox
from tao_airflow_sandbox.objects import CLAIM, NAMESPACE
from tests.support.tao import least_privileged_kubeconfig

T = TypeVar("T")
OURS, STOCK, KUBECTL = "ours", "stock", "kubectl"
# Waits without using the CPU, until `Rig.release`.
HELD = 'echo started; cat "/data/$HOLD"; echo "ended at $((6 * 7))"'


@dataclass(frozen=True)
class Request:
    at: float
    verb: str
    resource: str
    name: str
    uri: str


class Rig:
    def __init__(self, folder: Path, sandbox: Sandbox) -> None:
        self.folder, self.sandbox = folder, sandbox
        self.kubeconfigs = {
            who: least_privileged_kubeconfig(sandbox, NAMESPACE, folder / f"{who}.kubeconfig", account=who)
            for who in (STOCK, KUBECTL, OURS)  # The last one keeps the roles.
        }
        others = [f"--serviceaccount={NAMESPACE}:{who}" for who in (STOCK, KUBECTL)]
        sandbox.kubectl("create", "clusterrolebinding", "others", "--clusterrole=cluster-admin", *others)
        self.environment = {
            "AIRFLOW__TAO__NAMESPACE": NAMESPACE,
            "AIRFLOW__TAO__STORE": str(folder / "store"),
            "AIRFLOW__TAO__PROBE_PATHS": "False",
            **{
                f"AIRFLOW_CONN_{who.upper()}": json.dumps(
                    {"conn_type": "kubernetes", "extra": {"kube_config_path": str(path)}}
                )
                for who, path in (self.kubeconfigs | {"admin": sandbox.kubeconfig}).items()
            },
        }
        os.environ.update(self.environment)
        self.ctx = open_context(Host.COMMAND)
        self.store = self.ctx.store.blocking
        self.admin = self.ctx.clusters[ClusterRef("admin")]
        self.ended_at: dict[str, float] = {}  # By Job: when the API server first showed its container's end.
        self.running: set[str] = set()
        self._pods: Informer | None = None

    def watch_pods(self) -> None:
        self._pods = Informer(self.admin, "Pod", NAMESPACE, lambda *_: None, transform=self._notice)

    def _notice(self, pod: Json) -> None:
        job = pod["metadata"].get("labels", {}).get("job-name", "")
        for container in pod["status"].get("containerStatuses", ()):
            if "running" in container["state"]:
                self.running.add(job)
            if "terminated" in container["state"]:
                self.ended_at.setdefault(job, time.time())

    def requests(self, who: str, since: float = 0.0, until: float = float("inf")) -> list[Request]:
        found = {}
        for path in sorted(self.sandbox.folder.log.glob("audit*")):
            for line in path.read_text().split("\n")[:-1]:
                if f'"username":"system:serviceaccount:{NAMESPACE}:{who}"' in line:
                    event = json.loads(line)
                    about, at = event.get("objectRef", {}), seconds(event["requestReceivedTimestamp"])
                    request = Request(
                        at, event["verb"], about.get("resource", ""), about.get("name", ""), event["requestURI"]
                    )
                    found[event["auditID"]] = request  # A long request is logged at its start and at its end.
        return sorted((each for each in found.values() if since <= each.at < until), key=lambda each: each.at)

    async def job_created(self, who: str, since: float) -> Request:
        def created() -> Request | None:
            creates = (each for each in self.requests(who, since) if (each.verb, each.resource) == ("create", "jobs"))
            return next((each for each in creates if "dryRun" not in each.uri), None)

        return await until(created, f"a Job from {who}", every=1)

    def kubectl(self, *arguments: str) -> list[str]:
        """The command line of the contender kubectl."""
        own = [f"--kubeconfig={self.kubeconfigs[KUBECTL]}", f"--cache-dir={self.folder / 'kubectl'}"]
        return [str(self.sandbox.kubectl_path), *own, f"--namespace={NAMESPACE}", *arguments]

    def hold(self, name: str) -> str:
        os.mkfifo(self.sandbox.volume / name)
        return name

    async def release(self, name: str) -> None:
        await asyncio.to_thread((self.sandbox.volume / name).write_bytes, b"")

    async def open(self, key: str, fields: dict[str, Any]) -> Attempt:
        plan = Plan(parse_job(fields), ClusterRef(OURS), NAMESPACE)

        def draft(collisions: int) -> Attempt:
            return replace(plan.first_attempt(key, collisions, time.time()), cluster_fingerprint=[self.sandbox.server])

        return await reserve_id(self.ctx, draft)

    async def submit(self, key: str, fields: dict[str, Any]) -> str:
        """A record and its Job, as an operator leaves them before it defers."""
        return (await submission.create_job(self.ctx, await self.open(key, fields))).id

    async def close(self) -> None:
        if self._pods:
            self._pods.close()
        await self.ctx.close()


@asynccontextmanager
async def rig_in(folder: Path) -> AsyncIterator[Rig]:
    try:
        with launch.running(folder / "sandbox") as sandbox:
            rig = Rig(folder, sandbox)
            try:
                yield rig
            finally:
                await rig.close()
    finally:
        shutil.rmtree(folder / "sandbox/volume", ignore_errors=True)


def our_job(command: str, **fields: Any) -> dict[str, Any]:
    place = {"volumes": [{"claim": CLAIM, "mount_path": "/data"}], "results_root": "/data/results"}
    return {"image": images.BUSYBOX, "command": command, "start_timeout": 3600, **place, **fields}


def plain_job(name: str, command: str, env: dict[str, str], **pod: Any) -> Json:
    """The least that kubectl or the stock operator would send for the same work."""
    container = {
        "name": "base",
        "image": images.BUSYBOX,
        "command": ["sh", "-c", command],
        "env": [{"name": name, "value": value} for name, value in env.items()],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    }
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": CLAIM}}]
    spec = {"restartPolicy": "Never", "containers": [container], "volumes": volumes, **pod}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "namespace": NAMESPACE},
        "spec": {"backoffLimit": 0, "template": {"spec": spec}},
    }


def seconds(timestamp: str) -> float:
    """Airflow's database leaves the zone out, and means UTC."""
    return datetime.fromisoformat(timestamp.removesuffix("Z").removesuffix("+00:00") + "+00:00").timestamp()


async def until(condition: Callable[[], T | None], what: str, *, within: float = 600, every: float = 0.1) -> T:
    deadline = time.monotonic() + within
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {within:g} s for {what}.")
        await asyncio.sleep(every)
    return value


async def many(calls: Iterable[Awaitable[T]], at_once: int = 8) -> list[T]:
    turns = asyncio.Semaphore(at_once)

    async def one(call: Awaitable[T]) -> T:
        async with turns:
            return await call

    return await asyncio.gather(*map(one, calls))


async def timed(command: list[str], **options: Any) -> float:
    began = time.monotonic()
    process = await asyncio.create_subprocess_exec(*command, **{"stdout": asyncio.subprocess.DEVNULL, **options})
    if await process.wait():
        raise RuntimeError(f"{' '.join(command)} exited with code {process.returncode}.")
    return time.monotonic() - began


def say(line: str) -> None:
    print(f"  {time.strftime('%H:%M:%S')} {line}", flush=True)
