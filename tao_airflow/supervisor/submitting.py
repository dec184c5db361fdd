"""Starting, following and cancelling a job or a sweep outside a DAG, for the command line and for `TaoClient`."""

import asyncio
import math
import os
import uuid
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from tao_airflow.configuration import read_settings
from tao_airflow.context import Context, open_context
from tao_airflow.engine import launching
from tao_airflow.engine.clusters.checking import check_plan
from tao_airflow.engine.clusters.moving import given_up_before
from tao_airflow.engine.contact import force_hint, is_cluster_gone, is_silence
from tao_airflow.engine.opening import open_attempt, refuse_never
from tao_airflow.engine.planning import Plan, TeamsRefusal, default_target, plan_job
from tao_airflow.engine.preflight.checks import preflight, refuse_failures
from tao_airflow.engine.queueing.admitting import capacity_of
from tao_airflow.engine.records import record_lost_contact
from tao_airflow.engine.stopping import request_stop
from tao_airflow.engine.watching import close_by_force, refresh_job, stop_job
from tao_airflow.errors import DamagedFile, Refused, RetryableError, Unavailable, WrongCluster
from tao_airflow.job.documents.nested import Json
from tao_airflow.job.model import TaoJob
from tao_airflow.loading.jobs import load_job
from tao_airflow.loading.sweeps import LoadedSweep
from tao_airflow.reporting.mlflow.runs import track_briefly
from tao_airflow.reporting.notices.contents import refusal_notice
from tao_airflow.scheduling.capacity.fit import CapacityVerdict
from tao_airflow.settings import INTERACTIVE_OUTAGE_SECONDS
from tao_airflow.state.attempt import Attempt, Phase
from tao_airflow.state.checks import Check
from tao_airflow.state.ids import is_sweep_id
from tao_airflow.state.lease import Host
from tao_airflow.state.outcome import canceled
from tao_airflow.state.reasons import Reason
from tao_airflow.state.sites import ClusterRef
from tao_airflow.state.sweep import Sweep
from tao_airflow.state.updates import LogFn
from tao_airflow.supervisor.leases import holding_lease
from tao_airflow.supervisor.notices import notify, notify_of_end
from tao_airflow.supervisor.supervising import supervise
from tao_airflow.supervisor.sweeps import ensure_sweeps_secret, look_after_sweep
from tao_airflow.supervisor.trial_runner import optuna_search
from tao_airflow.sweeps.opening import open_sweep

T = TypeVar("T")


async def with_context(host: Host, work: Callable[[Context], Awaitable[T]], *, patient: bool) -> T:
    """Somebody waits for the answer, so only a `patient` call sits out a long outage."""
    async with open_context(host, outage_timeout=math.inf if patient else INTERACTIVE_OUTAGE_SECONDS) as ctx:
        return await work(ctx)


def load(source: Any, **options: Any) -> TaoJob:
    """As `load_job`, from this process's folder, settings and variables."""
    return load_job(source, base=Path.cwd(), defaults=read_settings().job_defaults, environ=os.environ, **options)


def render(job: TaoJob) -> list[Json]:
    settings = read_settings()
    return Plan(job, ClusterRef(), job.namespace or settings.namespace).preview(settings).all


async def check(ctx: Context, job: TaoJob | None, conn_id: str) -> list[Check]:
    """Without a job, only the set-up."""
    plan = await plan_job(ctx, job, conn_id) if job else None
    return (await check_plan(ctx, plan))[1] if plan else await preflight(ctx, *await default_target(ctx, conn_id), None)


async def forecast(ctx: Context, job: TaoJob, conn_id: str) -> CapacityVerdict:
    return await capacity_of(ctx, await plan_job(ctx, job, conn_id))


async def planned(ctx: Context, planning: Awaitable[Plan], log: LogFn) -> Plan:
    """For a job that is meant to run, so a refusal is news."""
    try:
        return await planning
    except TeamsRefusal as error:
        _notify_of_refusal(ctx, error.plan, error, log)
        raise


def _notify_of_refusal(ctx: Context, plan: Plan, error: Exception, log: LogFn) -> None:
    notify(ctx, refusal_notice(plan.job.title, plan.user, plan.team, str(error), ctx.now()), log)


async def open_checked(ctx: Context, plan: Plan, log: LogFn) -> Attempt:
    """Its Secret is made here, where its variables are. From then on any process can submit it."""
    began = ctx.now()
    plan = await _require_preflight(ctx, plan, log)
    attempt = await open_attempt(ctx, plan, uuid.uuid4().hex, requested_at=began, after_preflight=True)
    await launching.ensure_secret(ctx, attempt.id)
    return await ctx.store.update_attempt(attempt.id, Attempt.request_submit)


async def open_checked_sweep(ctx: Context, loaded: LoadedSweep, conn_id: str, log: LogFn) -> Sweep:
    await optuna_search()
    plan = await _require_preflight(ctx, await planned(ctx, plan_job(ctx, loaded.job, conn_id), log), log)
    await refuse_never(ctx, plan)
    return await ensure_sweeps_secret(ctx, await open_sweep(ctx, plan, loaded.search, uuid.uuid4().hex))


async def _require_preflight(ctx: Context, plan: Plan, log: LogFn) -> Plan:
    plan, checks = await check_plan(ctx, plan)
    for each in checks:
        if each.status in ("warning", "unchecked"):
            log(f"Preflight {each}")
    try:
        refuse_failures(checks)
    except Refused as error:
        _notify_of_refusal(ctx, plan, error, log)
        raise
    return plan


async def start(ctx: Context, attempt: Attempt, log: LogFn) -> None:
    """Takes it as far as it goes without a wait at the gate, so that a refusal reaches whoever asked."""
    try:
        async with holding_lease(ctx, attempt.first_id):
            attempt = await launching.launch_unless_blocked(ctx, attempt.id, log)
    finally:
        notify_of_end(ctx, attempt.id, log)
    if attempt.is_at_gate:
        log(f"Job {attempt.id} waits at the gate. `tao-airflow queue` shows its place.")


async def follow(ctx: Context, either_id: str, log: LogFn) -> None:
    """Looks after a job or a sweep until its end."""
    attempt = None if is_sweep_id(either_id) else await ctx.store.latest_attempt(either_id)
    if attempt and attempt.phase == Phase.OPEN and not attempt.origin:  # Its command may have died before asking.
        await ctx.store.update_attempt(attempt.id, Attempt.request_submit)
    await supervise(ctx, either_id, log, log)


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
    for old in await given_up_before(ctx, attempt) if attempt and force else ():
        await ctx.store.update_attempt(old.id, Attempt.give_up_cleanup)
    if attempt and attempt.phase < Phase.CLEANED_UP:
        if await is_cluster_gone(ctx, attempt, force=force):
            await close_by_force(ctx, job_id, who[0].upper() + who[1:])
        elif attempt.job_uid:
            log(f"Stopping {attempt.id}. It has {attempt.job_field('grace_period')} s to save a checkpoint.")
    cluster, usual = (attempt.cluster, attempt.namespace) if attempt else await default_target(ctx, conn_id)
    await request_stop(ctx, job_id, outcome, (cluster, namespace or usual))
    stopped = await stop_job(ctx, job_id, outcome, log)
    if force and stopped.sites and stopped.cleanup.error:  # One of its other clusters has a Secret, and is gone.
        stopped = await ctx.store.update_attempt(stopped.id, Attempt.give_up_cleanup)
    await track_briefly(ctx, job_id, log)
    return stopped


async def cancel_sweep(ctx: Context, sweep_id: str, who: str, log: LogFn, *, force: bool) -> Sweep:
    outcome = canceled(Reason.CANCELED, f"The sweep was cancelled from {who}.")
    sweep = await ctx.store.update_sweep(sweep_id, Sweep.request_stop, outcome)
    job_ids = [trial.job_id for trial in sweep.running if trial.job_id]
    await asyncio.gather(*(cancel(ctx, job_id, who, log, force=force) for job_id in job_ids))
    await look_after_sweep(ctx, sweep_id, log)
    # A cluster that is gone has taken the Secret along.
    return await (ctx.store.update_sweep(sweep_id, Sweep.forget_secret) if force else ctx.store.sweep(sweep_id))
