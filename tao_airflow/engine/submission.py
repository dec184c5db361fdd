"""Puts an attempt's objects into the cluster. Each step can be repeated, and finds what an earlier try made."""

import asyncio
from contextlib import suppress

from msgspec.structs import replace

from tao_airflow.context import Context
from tao_airflow.engine.job_secret import owns_secret
from tao_airflow.engine.planning import minimum_versions
from tao_airflow.engine.records import record_transition
from tao_airflow.errors import Refused
from tao_airflow.job.documents.nested import Json
from tao_airflow.job.model import TaoJob
from tao_airflow.kube.client import ApiError
from tao_airflow.kube.versions import kubernetes_version
from tao_airflow.pod import code
from tao_airflow.pod.facts import kueue_queue_of
from tao_airflow.pod.manifests import Manifests, labels_of, lint_manifest, render_manifests
from tao_airflow.pod.platforms import OPENSHIFT_USER_IDS, off_gpu_nodes, without_fallback_user
from tao_airflow.scheduling.capacity.demand import Demand, demand_of
from tao_airflow.state import labels
from tao_airflow.state.attempt import Attempt, Phase, Role
from tao_airflow.state.stored_job import job_of

_MIN_MULTI_NODE_VERSION = (1, 28)
_MIN_ELASTIC_VERSION = (1, 31)  # For successPolicy.


async def manifests_of(ctx: Context, attempt: Attempt) -> Manifests:
    job, store = job_of(attempt), await ctx.store.identity()
    return await asyncio.to_thread(
        render_manifests, job, attempt, ctx.settings, store=store, minimums=minimum_versions(job, ctx.settings)
    )


async def demand_of_attempt(ctx: Context, attempt: Attempt) -> Demand:
    job, unsized = job_of(attempt), replace(attempt, admission=replace(attempt.admission, size=None))
    manifests = await manifests_of(ctx, unsized)
    return demand_of(manifests.job, job.gpu_resource, job.gpu_count).at_least(job.least_nodes)


async def create_job(ctx: Context, attempt: Attempt) -> Attempt:
    if attempt.phase != Phase.OPEN:
        return attempt
    assert not attempt.is_unplaced
    api, manifests = ctx.clusters[attempt.cluster], await manifests_of(ctx, attempt)
    if not attempt.job_uid:
        lint_manifest(manifests.job, job_of(attempt))
        if attempt.job_field("num_nodes") > 1 and (too_old := too_old_for(job_of(attempt), await api.version())):
            raise Refused(too_old)
        if (gpus := demand_of(manifests.job, job_of(attempt).gpu_resource).gpus_per_pod) > attempt.gpus_per_pod:
            attempt = await ctx.store.update_attempt(attempt.id, Attempt.count_gpus, gpus)
        try:
            accepted, queue = await _accepted_job(ctx, attempt, manifests.job)
            if queue and not attempt.job.get("queue"):
                return await create_job(ctx, await ctx.store.update_attempt(attempt.id, Attempt.set_kueue_queue, queue))
            await asyncio.gather(*map(api.create, (*manifests.owned_objects, *await _code_config_maps(ctx, attempt))))
            created = await api.create(accepted)
        except ApiError as error:
            raise Refused(
                f"The cluster refused job {attempt.id}. {error} Correct the job or its pod_overlay."
            ) from None
        attempt = await _save_uid(ctx, attempt, created) if created else await find_lost_job(ctx, attempt)
        if not attempt.job_uid:
            raise Refused(
                f"Namespace {attempt.namespace} already has a Job named {attempt.id} that is not ours. "
                "It was left alone. Run the job again to get a new id."
            )
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": attempt.id, "uid": attempt.job_uid}
    owned = {"metadata": {"ownerReferences": [owner]}}
    await asyncio.gather(*(api.patch(kind, attempt.namespace, name, owned) for kind, name in owned_objects_of(attempt)))
    if attempt.outcome:  # Whoever cancelled it may have looked before the Job was there.
        await api.delete("Job", attempt.namespace, attempt.id, uid=attempt.job_uid)
        return attempt
    await record_transition(ctx, attempt, "PENDING", f"Submitted as {attempt.backend_ref}.")
    return await ctx.store.update_attempt(attempt.id, Attempt.mark_submitted, ctx.now())


async def _code_config_maps(ctx: Context, attempt: Attempt) -> list[Json]:
    """They get no owner, since that patch would write each to etcd again. The clean-up or the janitor deletes them."""
    if not attempt.code or not code.config_map_names(attempt):
        return []
    archive = await ctx.store.call(ctx.store.blocking.code.read, attempt.code)
    return await asyncio.to_thread(code.config_maps, attempt, archive, labels_of(attempt, await ctx.store.identity()))


async def _accepted_job(ctx: Context, attempt: Attempt, job: Json) -> tuple[Json, str | None]:
    """The Job as this platform takes it, proven by a dry run, and the Kueue queue that it gets."""
    api, image, template = ctx.clusters[attempt.cluster], ctx.settings.transfer_image, job["spec"]["template"]

    async def dry_run(pod: Json) -> tuple[Json, str | None]:
        changed = job | {"spec": job["spec"] | {"template": pod}}
        return changed, kueue_queue_of(await api.create(changed, dry_run=True))

    # OpenShift refuses only the pod, so a dry run of the Job would not tell.
    if (userless := without_fallback_user(template, image)) != template:
        with suppress(ApiError):
            namespace = await api.get("Namespace", None, attempt.namespace)
            if namespace and OPENSHIFT_USER_IDS in namespace["metadata"].get("annotations", ()):
                template = userless
    try:
        return await dry_run(template)
    except ApiError:
        if attempt.role in (Role.JOB, Role.NCCL_PROBE):
            raise
    return await dry_run(off_gpu_nodes(template, image))


async def find_lost_job(ctx: Context, attempt: Attempt) -> Attempt:
    """Finds the Job of a submit whose reply, or whose process, was lost. A known UID is never replaced."""
    if attempt.job_uid or attempt.is_unplaced:
        return attempt
    found = await ctx.clusters[attempt.cluster].get("Job", attempt.namespace, attempt.id)
    marks = found["metadata"].get("labels", {}) if found else {}
    if found and marks.get(labels.JOB_ID) == attempt.id and marks.get(labels.STORE) == await ctx.store.identity():
        return await _save_uid(ctx, attempt, found)
    return attempt


async def _save_uid(ctx: Context, attempt: Attempt, job: Json) -> Attempt:
    uid = job["metadata"]["uid"]
    saved = await ctx.store.update_attempt(attempt.id, Attempt.adopt_job, uid, suspended=bool(kueue_queue_of(job)))
    if saved.job_uid != uid:  # A racing submit's Job has come and gone, and this one would do the work again.
        await ctx.clusters[attempt.cluster].delete("Job", attempt.namespace, attempt.id, uid=uid)
    return saved


def owned_objects_of(attempt: Attempt) -> list[tuple[str, str]]:
    owned_objects = [("ConfigMap", attempt.id)]
    if attempt.job_field("num_nodes") > 1:
        owned_objects.append(("Service", attempt.id))
    if owns_secret(attempt):
        owned_objects.append(("Secret", attempt.secret.name))
    return owned_objects


def too_old_for(job: TaoJob, version: Json) -> str:
    if job.is_elastic:
        least, what, fix = _MIN_ELASTIC_VERSION, "Elastic", "leave min_nodes out"
    else:
        least, what, fix = _MIN_MULTI_NODE_VERSION, "Multi-node", "set num_nodes to 1"
    if job.num_nodes == 1 or kubernetes_version(version) >= least:
        return ""
    return (
        f"{what} jobs need Kubernetes {least[0]}.{least[1]} or newer, and this cluster runs "
        f"{version.get('gitVersion')}. Upgrade it, or {fix}."
    )
