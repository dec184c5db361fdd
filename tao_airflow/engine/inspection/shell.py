"""A shell in a job's running pod, or in a copy of one that has ended."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from tao_airflow.context import Context
from tao_airflow.engine.contact import require_same_cluster
from tao_airflow.engine.helper_jobs.idle_pod import IDLE, Pod, idle_pod
from tao_airflow.engine.helper_jobs.jobs import copy_of_pod
from tao_airflow.engine.helper_jobs.placement import on_gpu_nodes
from tao_airflow.engine.job_secret import look_up_values
from tao_airflow.engine.logs.viewer import check_rank
from tao_airflow.engine.observer import observe_once
from tao_airflow.errors import InvalidInput, MissingConnection, MissingSecretValue, Refused
from tao_airflow.kube.exec import Streams
from tao_airflow.kube.permissions import SHELL_PERMISSION
from tao_airflow.pod.facts import current_ranks
from tao_airflow.state.attempt import Attempt, Role
from tao_airflow.state.stored_job import job_of
from tao_airflow.state.updates import LogFn
from tao_airflow.transfers.instructions import WORK

_ENTER = f"""[ ! -d {WORK}/code ] || cd {WORK}/code
[ ! -d {WORK}/packages ] ||
  export PYTHONPATH="{WORK}/packages${{PYTHONPATH:+:$PYTHONPATH}}" PATH="{WORK}/packages/bin:$PATH"
[ $# != 0 ] || set -- "$(command -v bash || echo sh)"
TERM=${{TERM:-xterm}} exec "$@"
"""


def in_working_directory(command: Sequence[str]) -> list[str]:
    """Without a command, the image's best shell."""
    return ["sh", "-c", _ENTER, "sh", *command]


async def run_command(ctx: Context, job_id: str, rank: int, command: Sequence[str], log: LogFn) -> dict[str, Any]:
    out, errors = bytearray(), bytearray()
    async with pod_for_shell(ctx, job_id, rank, log) as pod:
        code = await pod.run(in_working_directory(command), Streams(out.extend, errors.extend))
    return {"exit_code": code, "stdout": out.decode(errors="replace"), "stderr": errors.decode(errors="replace")}


@asynccontextmanager
async def pod_for_shell(ctx: Context, job_id: str, rank: int, log: LogFn) -> AsyncIterator[Pod]:
    attempt = await ctx.store.latest_attempt(job_id)
    api, namespace = ctx.clusters[attempt.cluster], attempt.namespace
    check_rank(attempt, rank)
    await require_same_cluster(ctx, attempt)
    if not await api.allowed("create", "", SHELL_PERMISSION.resource, namespace):
        raise Refused(
            f"A shell shows the job's credentials, so it takes the right to create {SHELL_PERMISSION.resource} in "
            f"namespace {namespace}. Use your own kubeconfig, or an account that was given `tao-airflow rbac --shell`."
        )
    attempt, _ = await observe_once(ctx, attempt)
    pod = next((each for each in current_ranks(attempt.pods) if each.rank == rank), None)
    if not attempt.outcome and pod and pod.started_at and not pod.ended_at:
        yield Pod(api, namespace, pod.name)
    elif attempt.outcome or (pod and pod.exit_code is not None):
        async with _copy(ctx, attempt, log) as copy:
            yield copy
    else:
        why = f" {attempt.wait.reason}: {attempt.wait.message}" if attempt.wait else ""
        raise Refused(f"Rank {rank} of job {attempt.id} is not running yet.{why} Wait for it, or cancel it for a copy.")


@asynccontextmanager
async def _copy(ctx: Context, attempt: Attempt, log: LogFn) -> AsyncIterator[Pod]:
    job = copy_of_pod(job_of(attempt), IDLE)
    try:
        await asyncio.to_thread(look_up_values, ctx, job)
    except (MissingSecretValue, MissingConnection, InvalidInput) as error:
        log(f"Warning: the copy has none of the job's `secrets`. {error}")
        job = job.model_copy(update={"secrets": {}})
    log(f"The pod of job {attempt.id} has ended. Starting a copy of it without GPUs, which is removed afterwards.")
    async with idle_pod(ctx, attempt, Role.SHELL, await on_gpu_nodes(ctx, attempt, job) or job, log) as pod:
        await pod.check(f"until [ -e {WORK}/alive ]; do sleep 0.1 || sleep 1; done")  # Its code and packages are there.
        yield pod
