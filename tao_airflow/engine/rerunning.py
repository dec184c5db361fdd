"""The plan for running a stored job again, with its code as it was."""

import posixpath
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tao_airflow.context import Context
from tao_airflow.engine.diverging import spoiled_checkpoints
from tao_airflow.engine.planning import Plan, joined_plan, plans_on
from tao_airflow.errors import InvalidInput, Refused
from tao_airflow.job.clouds import in_bucket
from tao_airflow.job.documents.nested import to_plain
from tao_airflow.job.documents.pointers import steps
from tao_airflow.job.model import TaoJob
from tao_airflow.job.requester import Requester
from tao_airflow.loading.jobs import changed, load_job
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.retry import needs_no_more_care
from tao_airflow.state.stored_job import job_of
from tao_airflow.training.checkpoints.resuming import has_never_run
from tao_airflow.transfers.ownership import is_root

_PLACES = ("results_root", "results_dir")


async def plan_rerun(
    ctx: Context, job_id: str, changes: Mapping[str, Any], *, resume: bool, requester: Requester | None = None
) -> Plan:
    """`changes` maps paths such as `env_vars.LR` to values. With `resume` the job goes on in the same results."""
    old = await ctx.store.latest_attempt(job_id)
    if resume and old.cached_from:
        old = await ctx.store.attempt(old.cached_from)
    if resume and (not needs_no_more_care(old) or old.results_deleted):
        why = "its results were deleted" if old.results_deleted else "it has not ended"
        raise Refused(f"Job {old.id} cannot be resumed, since {why}. Without --resume it runs in a folder of its own.")
    if resume and changes.keys() & _PLACES:
        raise InvalidInput("--resume goes on in the job's own results, so their place cannot be changed.")
    # One that never ran in a shared folder has no checkpoints of its own. It asks for those that are there.
    takes_over = resume and not (old.job.get("results_dir") and has_never_run(old) and not old.resumes)
    changes = {"cache": False, "resume": resume and not takes_over, **changes}
    plans, unusable = await _plans_of(ctx, old, changes, resume=resume)
    plan = await joined_plan(ctx, plans, unusable, requester)
    job, has_new_code = plan.job, any(steps(path)[0] == "code" for path in changes)
    plan = replace(plan, code=None if has_new_code else old.code)
    if plan.code:
        plan = replace(plan, archive=await ctx.store.call(ctx.store.blocking.code.read, plan.code))
    if takes_over:
        spoiled = spoiled_checkpoints(old, await ctx.store.progress(old.id)) if job.on_divergence == "fail" else []
        plan = replace(plan, resumes=old.training_id, resumed_from=old.id, diverged_checkpoints=tuple(spoiled))
    return plan


async def _plans_of(
    ctx: Context, old: Attempt, changes: Mapping[str, Any], *, resume: bool
) -> tuple[list[Plan], dict[str, str]]:
    """On its own cluster, unless its results are in a bucket or `changes` names others."""

    def plan_of(there: Attempt) -> Plan:
        fields = changed(_fields_of(there, resume=resume, keeps_place=not changes.keys() & _PLACES), changes)
        job = load_job(fields, base=Path.cwd())
        return Plan(job, there.cluster, job.namespace or there.namespace)

    own, is_moved = plan_of(old), any(steps(path)[0] == "clusters" for path in changes)
    if not own.job.clusters or not (is_moved or old.may_move or old.is_unplaced):
        return [own], {}
    if resume and not in_bucket(old.results_dir):
        if old.cluster.conn_id in own.job.clusters:
            return [own], {}
        raise InvalidInput(
            f"The results of job {old.id} are on a volume of {old.cluster.conn_id}, so it resumes there."
        )
    known = {site.name: plan_of(old.at(site)) for site in old.sites} | {old.cluster.conn_id: own}
    plans, unusable = await plans_on(ctx, own.job, own.job.clusters)
    return [known.get(plan.cluster.conn_id, plan) for plan in plans], unusable


def _fields_of(old: Attempt, *, resume: bool, keeps_place: bool) -> dict[str, Any]:
    job = job_of(old)
    fields = {name: to_plain(getattr(job, name)) for name in TaoJob.model_fields if name not in _PLACES}
    if not job.code:
        del fields["code"]  # As a job's key, it may not be empty.
    if job.nccl_probe == job.model_copy(update={"nccl_probe": None}).needs_nccl_probe:
        del fields["nccl_probe"]  # It was stored with its default, which follows from the shape.
    if resume:
        return fields | {"results_dir": old.results_dir}
    beside = old.results_dir if is_root(old) else posixpath.dirname(old.results_dir)
    return fields | ({"results_root": job.results_root or beside} if keeps_place else {})
