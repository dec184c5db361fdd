"""Takes the stacks of a job's running pods, and keeps those of a job that timed out."""

import asyncio
from contextlib import suppress
from typing import Any

import msgspec

from tao_airflow.context import Context
from tao_airflow.engine.contact import require_same_cluster
from tao_airflow.engine.diagnosis.stacks import LOG_PREFIX, Process, Stacks, compare, read_processes
from tao_airflow.engine.observer import observe_once
from tao_airflow.errors import Refused, StoreUnavailable, TaoError
from tao_airflow.job.containers import MAIN_CONTAINER
from tao_airflow.kube.exec import Streams, run_in_pod
from tao_airflow.pod.facts import current_ranks
from tao_airflow.pod.templates import script
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.state.record import timestamp
from tao_airflow.state.updates import LogFn
from tao_airflow.transfers.instructions import WORK

_POD_SECONDS, _MAX_CONCURRENT_PODS = 30.0, 32
_MAX_LOGGED_LINES = 200
_INTO_LOG = f'[ ! -p {WORK}/out ] || printf "\\n%s\\n" "$1" >{WORK}/out'


def _stacks_file(job_id: str) -> str:
    return f"runs/{job_id}/stacks"


def running_pods(attempt: Attempt) -> list[PodFacts]:
    return [pod for pod in current_ranks(attempt.pods) if pod.started_at and not pod.ended_at]


async def _take_stacks(ctx: Context, attempt: Attempt) -> Stacks:
    api, slots, problems = ctx.clusters[attempt.cluster], asyncio.Semaphore(_MAX_CONCURRENT_PODS), list[str]()
    asking = script("part-hooks.sh") + script("stacks.sh")

    async def ask(pod: PodFacts) -> list[Process]:
        try:
            async with slots:
                return read_processes(await _run(ctx, attempt, pod, asking), pod.rank, pod.node)
        except (TaoError, TimeoutError) as error:
            why = str(error) or f"No answer came within {_POD_SECONDS:g} s."
            problems.append(f"Rank {pod.rank} on {pod.node} could not be asked. {why}")
            return []

    if not await api.allowed("get", "", "pods/exec", attempt.namespace):
        why = f"That takes the permission pods/exec in namespace {attempt.namespace}, as in `tao-airflow rbac`."
        return compare([], [why], ctx.now())
    found = await asyncio.gather(*map(ask, running_pods(attempt)))
    return compare([process for processes in found for process in processes], sorted(problems), ctx.now())


async def keep_stacks(ctx: Context, attempt: Attempt, log: LogFn) -> Stacks | None:
    """Before a timeout's stop: takes them, and saves them in the store and in rank 0's log. It never fails the stop."""
    with suppress(TaoError):
        if pods := running_pods(attempt):
            stacks = await _take_stacks(ctx, attempt)
            with suppress(StoreUnavailable):
                await ctx.store.within(0).replace_json(_stacks_file(attempt.id), msgspec.to_builtins(stacks))
            lines = "\n".join(LOG_PREFIX + line for line in stacks.lines()[:_MAX_LOGGED_LINES])
            if any(process.frames for process in stacks.processes):
                with suppress(TaoError, TimeoutError):
                    await _run(ctx, attempt, pods[0], _INTO_LOG, lines)
            else:
                log(stacks.summary)
            return stacks
    return None


async def stacks_of(ctx: Context, job_id: str, *, exact: bool = False) -> dict[str, Any]:
    """For whoever asks: as they are now, or as they were when a timeout ended the job."""
    attempt = await (ctx.store.attempt if exact else ctx.store.latest_attempt)(job_id)
    if not attempt.outcome:
        await require_same_cluster(ctx, attempt)
        attempt, _ = await observe_once(ctx, attempt)
    if is_live := bool(running_pods(attempt)) and not attempt.finalized:
        stacks = await _take_stacks(ctx, attempt)
    elif saved := await ctx.store.read_json(_stacks_file(attempt.id)):
        stacks = msgspec.convert(saved, Stacks)
    elif attempt.outcome:
        earlier = " `--exact` with an earlier attempt's id shows that one's." * bool(attempt.retry_of)
        raise Refused(f"Job {attempt.id} has ended as {attempt.outcome.reason}, and no stacks were taken.{earlier}")
    else:
        why = f" {attempt.wait.reason}: {attempt.wait.message}" if attempt.wait else ""
        raise Refused(f"Job {attempt.id} has no running pod yet.{why}")
    about = {"id": attempt.id, "live": is_live, "at": timestamp(stacks.at), "text": "\n".join(stacks.lines())}
    return dict(msgspec.to_builtins(stacks)) | about


async def _run(ctx: Context, attempt: Attempt, pod: PodFacts, shell_script: str, *arguments: str) -> str:
    out, command = bytearray(), ["/bin/sh", "-c", shell_script, "sh", *arguments]
    async with asyncio.timeout(_POD_SECONDS):
        api = ctx.clusters[attempt.cluster]
        await run_in_pod(api, attempt.namespace, pod.name, MAIN_CONTAINER, command, Streams(out.extend, len))
    return out.decode(errors="replace")
