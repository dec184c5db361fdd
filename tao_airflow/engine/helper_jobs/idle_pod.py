"""A helper that does nothing, so that we can run commands beside a job's files. It never outlives its use."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from tao_airflow.context import Context
from tao_airflow.engine.contact import require_same_cluster
from tao_airflow.engine.helper_jobs.placement import beside_results
from tao_airflow.engine.helper_jobs.runner import describe_state, temporary_helper, watch_until
from tao_airflow.errors import Refused, TaoError
from tao_airflow.job.containers import MAIN_CONTAINER
from tao_airflow.job.model import TaoJob
from tao_airflow.kube.api import Api
from tao_airflow.kube.exec import Streams, run_in_pod
from tao_airflow.pod.facts import current_ranks
from tao_airflow.state.attempt import Attempt, Role
from tao_airflow.state.updates import LogFn, StatusUpdate
from tao_airflow.transfers.instructions import CONFIG, WORK

IDLE = ["sh", f"{CONFIG}/idle.sh"]
_START_SECONDS = 3600.0  # Its image may have to be pulled. Being stuck or queued has shorter limits.
_HEARTBEAT_SECONDS = 15.0
_QUEUE_SECONDS = 120.0


@dataclass(frozen=True)
class Pod:
    api: Api
    namespace: str
    name: str

    async def run(self, command: list[str], streams: Streams) -> int:
        return await run_in_pod(self.api, self.namespace, self.name, MAIN_CONTAINER, command, streams)

    async def check(
        self,
        script: str,
        *arguments: str,
        stdin: AsyncIterator[bytes] | None = None,
        stdout: Callable[[bytes], object] = len,
        idle_timeout: float | None = None,
    ) -> None:
        """Raises Refused with what the script wrote to stderr, unless it exits 0."""
        errors = bytearray()
        streams = Streams(stdout, errors.extend, stdin, idle_timeout=idle_timeout)
        if code := await self.run(["sh", "-c", script, "sh", *arguments], streams):
            raise Refused(errors[-1000:].decode(errors="replace").strip() or f"The command in the pod exited {code}.")


@asynccontextmanager
async def idle_pod(
    ctx: Context, parent: Attempt, role: Role, job: TaoJob, log: LogFn, seconds: float = _START_SECONDS
) -> AsyncIterator[Pod]:
    api = ctx.clusters[parent.cluster]
    if not await api.allowed("get", "", "pods/exec", parent.namespace):
        raise Refused(f"That takes the permission pods/exec in namespace {parent.namespace}, as in `tao-airflow rbac`.")

    def has_started(update: StatusUpdate) -> bool:
        if update.kind == "waiting":
            log(f"[{role}] {update}")
        return update.kind == "running"

    async with temporary_helper(ctx, parent, role, job.model_copy(update={"queue_timeout": _QUEUE_SECONDS})) as helper:
        helper = await watch_until(ctx, helper.id, seconds, has_started)
        if helper.outcome or helper.wait or not helper.pods:
            raise Refused(f"Its pod did not start. {describe_state(helper)}")
        pod = Pod(api, parent.namespace, current_ranks(helper.pods)[0].name)
        heartbeat = asyncio.create_task(_keep_alive(pod))
        try:
            yield pod
        finally:
            heartbeat.cancel()


@asynccontextmanager
async def results_reader(ctx: Context, attempt: Attempt, log: LogFn) -> AsyncIterator[Pod]:
    await require_same_cluster(ctx, attempt)
    async with idle_pod(ctx, attempt, Role.RESULTS_READER, await beside_results(ctx, attempt, IDLE), log) as pod:
        yield pod


async def _keep_alive(pod: Pod) -> None:
    while True:
        await asyncio.sleep(_HEARTBEAT_SECONDS)
        with suppress(TaoError):
            await pod.check(f"touch {WORK}/alive")
