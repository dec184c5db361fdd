"""Starting, following and cancelling a job outside a DAG, for the command line and for `TaoClient`."""

import uuid
from contextlib import suppress

from tao_airflow.context import Context
from tao_airflow.engine.contact import is_cluster_gone, is_silence
from tao_airflow.engine.opening import force_hint, open_attempt
from tao_airflow.engine.planning import Plan, default_target
from tao_airflow.engine.records import record_lost_contact
from tao_airflow.engine.stopping import request_stop
from tao_airflow.errors import DamagedFile, Refused, RetryableError, Unavailable, WrongCluster
from tao_airflow.services import launching
from tao_airflow.services.background import leave_in_background
from tao_airflow.services.preflight import preflight, refuse_failures
from tao_airflow.services.watching import close_by_force, refresh_job, stop_job
from tao_airflow.state.attempt import Attempt, ClusterRef, Phase
from tao_airflow.state.outcome import canceled
from tao_airflow.state.reasons import Reason
from tao_airflow.state.updates import LogFn


async def open_checked(ctx: Context, plan: Plan, log: LogFn) -> Attempt:
    began, checks = ctx.now(), await preflight(ctx, plan.cluster, plan.namespace, plan)
    for check in checks:
        if check.status in ("warning", "unchecked"):
            log(f"Preflight {check}")
    refuse_failures(checks)
    return await open_attempt(ctx, plan, uuid.uuid4().hex, requested_at=began, after_preflight=True)


async def start(ctx: Context, attempt: Attempt, log: LogFn, *, wait: bool) -> Attempt:
    """Without `wait`, a job on one node that has to wait at the gate is left to a process in the background."""
    if wait or attempt.job_field("num_nodes") > 1:
        return await launching.launch(ctx, attempt.id, log)
    attempt = await launching.launch_unless_blocked(ctx, attempt.id, log)
    if await leave_in_background(ctx, attempt.id):
        log(f"Job {attempt.id} waits at the gate. `tao-airflow queue` shows its place.")
    return attempt


async def follow(ctx: Context, attempt: Attempt, log: LogFn) -> Attempt:
    """Watches the job to its end."""
    if attempt.origin:
        return await launching.follow_attempts(ctx, attempt.id, log)
    await launching.launch(ctx, attempt.id, log)  # It may have been detached before its submit.
    return await launching.run_with_retries(ctx, attempt.id, log)


async def refresh(ctx: Context, attempt: Attempt, log: LogFn) -> Attempt:
    try:
        return await refresh_job(ctx, attempt, log)
    except (Unavailable, Refused, WrongCluster) as error:
        hint = f" {force_hint(attempt)}" * is_silence(error)
        log(f"Warning: this is the record's last word, since the cluster could not be asked. {error}{hint}")
        if is_silence(error):
            await record_lost_contact(ctx, attempt, error)
        return attempt


async def cancel(
    ctx: Context,
    job_id: str,
    who: str,
    log: LogFn,
    *,
    force: bool,
    conn_id: str = ClusterRef().conn_id,
    namespace: str | None = None,
) -> Attempt:
    """The job is looked for through `conn_id` in `namespace` if the store cannot be read."""
    outcome, attempt = canceled(Reason.CANCELED, f"It was cancelled from {who}."), None
    with suppress(RetryableError, DamagedFile):
        attempt = await ctx.store.within(0).latest_attempt(job_id)
    if attempt and attempt.phase < Phase.CLEANED_UP:
        if await is_cluster_gone(ctx, attempt, force=force):
            await close_by_force(ctx, job_id, who[0].upper() + who[1:])
        elif attempt.job_uid:
            log(f"Stopping {attempt.id}. It has {attempt.job_field('grace_period')} s to save a checkpoint.")
    cluster, usual = (attempt.cluster, attempt.namespace) if attempt else await default_target(ctx, conn_id)
    await request_stop(ctx, job_id, outcome, (cluster, namespace or usual))
    return await stop_job(ctx, job_id, outcome, log)
