"""From a plan and a search to a stored sweep, and from that to the plans of its trials."""

import asyncio

from msgspec.structs import replace

from tao_airflow.context import Context
from tao_airflow.engine.contact import cluster_fingerprint
from tao_airflow.engine.planning import Plan
from tao_airflow.loading.shipping.archive import pack
from tao_airflow.state.attempt_parts import SecretFacts
from tao_airflow.state.ids import derive_sweep_id
from tao_airflow.state.stored_job import resolved_fields
from tao_airflow.state.sweep import Search, Sweep, Trial
from tao_airflow.state.task_ref import TaskRef
from tao_airflow.sweeps.trials import trial_job


def plan_trial(sweep: Sweep, trial: Trial) -> Plan:
    jobs = (resolved_fields(trial_job(replace(sweep, job=site.fields_of(sweep.job)), trial)) for site in sweep.sites)
    sites = tuple(site.with_job(job) for site, job in zip(sweep.sites, jobs, strict=True))
    job = trial_job(sweep, trial)
    return Plan(job, sweep.cluster, sweep.namespace, sweep.code, user=sweep.user, team=sweep.team, sites=sites)


async def open_sweep(
    ctx: Context, plan: Plan, search: Search, key: str, origin: TaskRef | None = None, *, has_cluster: bool = True
) -> Sweep:
    """After preflight. The same `key` opens the same sweep. All its trials run the code as it is now."""
    fingerprint = await cluster_fingerprint(ctx, plan.cluster, plan.namespace) if has_cluster and not plan.sites else []
    packed = await asyncio.to_thread(pack, plan.job.code, plan.job.allow_literals) if plan.job.code else None
    collisions = 0
    while True:
        draft = Sweep(
            id=derive_sweep_id(plan.job.title, key, collisions),
            key=key,
            search=search,
            job=resolved_fields(plan.job),
            namespace=plan.namespace,
            cluster=plan.cluster,
            cluster_fingerprint=fingerprint,
            sites=list(plan.sites),
            secret=SecretFacts(was_checked=True),
            code=packed and packed.code,
            origin=origin,
            user=plan.user,
            team=plan.team,
            opened_at=ctx.now(),
        )
        if packed:  # Before the sweep, whose trials anyone may then start, and after, in case the janitor came between.
            await ctx.store.call(ctx.store.blocking.code.put, *packed)
        if sweep := await ctx.store.open_sweep(draft):
            break
        collisions += 1
    if packed:
        await ctx.store.call(ctx.store.blocking.code.add_user, packed.code, sweep.id)
        await ctx.store.call(ctx.store.blocking.code.put, *packed)
    return sweep
