"""Opens the attempt that follows a failed one."""

from msgspec.structs import replace

from tao_airflow.context import Context
from tao_airflow.engine.logs.collector import save_progress
from tao_airflow.engine.opening import reserve_id
from tao_airflow.engine.submission import demand_of_attempt
from tao_airflow.scheduling.capacity import gate
from tao_airflow.settings import NCCL_WORKAROUND_SECONDS
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.ids import derive_id
from tao_airflow.state.retry import Retry
from tao_airflow.state.stored_job import job_of
from tao_airflow.training.goodput import furthest, goodput_seconds
from tao_airflow.training.history import carried_over
from tao_airflow.training.progress import gpu_seconds


async def open_retry(ctx: Context, old: Attempt, retry: Retry) -> Attempt:
    job, key, now = job_of(old), f"retry/{old.key}", ctx.now()
    history = await ctx.store.progress(old.id)
    if seconds := goodput_seconds(old, history, now):
        seconds["waiting"] += max(now - (old.ended_at or now), 0)
    is_probe_stale = old.nccl_env and now - (old.probed_at or old.requested_at) > NCCL_WORKAROUND_SECONDS
    draft = Attempt(
        id=old.id,
        key=key,
        job=old.job | ({"memory": retry.memory} if retry.memory else {}),
        results_dir=old.results_dir,
        namespace=old.namespace,
        cluster=old.cluster,
        cluster_fingerprint=old.cluster_fingerprint,
        origin=old.origin,
        owner=old.owner,
        number=old.number + 1,
        retries_used=retry.retries_used,
        retry_of=old.id,
        first_attempt=old.first_attempt,
        avoid_nodes=retry.avoid_nodes,
        earlier_gpu_seconds=gpu_seconds(old, now),
        earlier_seconds=seconds,
        reached=furthest(old.reached, history),
        nccl_env=None if is_probe_stale else old.nccl_env,
        probed_at=old.probed_at,
        inputs_ready=old.inputs_ready,
        code=old.code,
        code_in_results=old.code_in_results,
        resumes=old.resumes,
        secrets_checked=True,
        first_requested_at=old.first_requested_at or old.requested_at,
        requested_at=now,
        waiting_since=now,
    )
    if draft.avoid_nodes:
        capacity = await gate.current_verdict(ctx, old.cluster, await demand_of_attempt(ctx, draft), with_pods=False)
        draft.must_avoid = capacity.verdict != "never"
    new = await reserve_id(ctx, lambda collisions: replace(draft, id=derive_id(job.title, key, collisions)))
    if earlier := carried_over(history):
        await save_progress(ctx, new.id, earlier)
    return new
