"""A job as it would be submitted, before it has a record."""

import asyncio
import os
import posixpath
from contextlib import suppress
from dataclasses import dataclass, replace

from tao_airflow.context import Context
from tao_airflow.errors import InvalidInput, Unavailable
from tao_airflow.job.documents.nested import Json
from tao_airflow.job.model import TaoJob
from tao_airflow.job.parts import Queue
from tao_airflow.kube.client import ApiError
from tao_airflow.pod.facts import kueue_queue_of
from tao_airflow.pod.launchers import has_mpi_peers
from tao_airflow.pod.manifests import Manifests, render_manifests
from tao_airflow.scheduling.capacity.demand import Demand, demand_of
from tao_airflow.scheduling.capacity.node_versions import MinimumVersions, minimums_for
from tao_airflow.settings import Settings
from tao_airflow.state.attempt import Attempt, ClusterRef, Code
from tao_airflow.state.attempt_parts import EarlierAttempts, SecretFacts
from tao_airflow.state.ids import derive_id, secret_name
from tao_airflow.state.stored_job import resolved_fields


@dataclass(frozen=True)
class Plan:
    job: TaoJob
    cluster: ClusterRef
    namespace: str
    code: Code | None = None  # An earlier job's, in place of what the paths in the job hold now.
    resumes: str = ""
    diverged_checkpoints: tuple[str, ...] = ()
    is_held_to_all_nodes: bool = False

    def __post_init__(self) -> None:
        """Pods do not share results in a bucket, so an elastic job would start over whenever its workers restart."""
        if self.job.is_elastic and self.job.results_cloud:
            object.__setattr__(self, "job", self.job.model_copy(update={"min_nodes": None}))
            object.__setattr__(self, "is_held_to_all_nodes", True)

    def first_attempt(self, key: str, collisions: int = 0, requested_at: float = 0.0) -> Attempt:
        job_id = derive_id(self.job.title, key, collisions)
        return Attempt(
            id=job_id,
            key=key,
            first_attempt=job_id,
            job=resolved_fields(self.job),
            results_dir=(self.job.results_dir or posixpath.join(self.job.results_root or "", job_id)).rstrip("/"),
            namespace=self.namespace,
            code=self.code,
            resumes=self.resumes,
            earlier=EarlierAttempts(diverged_checkpoints=list(self.diverged_checkpoints)),
            runs_once=not self.job.infra_retries,
            cluster=self.cluster,
            requested_at=requested_at,
            waiting_since=requested_at,
        )

    def preview(self, settings: Settings) -> Manifests:
        """The manifests, under a sample id."""
        attempt = self.first_attempt("preview")
        if self.job.secrets or self.job.clouds or has_mpi_peers(self.job):
            attempt.secret = SecretFacts(secret_name(attempt.id), sorted(self.job.secrets))
        return render_manifests(
            self.job, attempt, settings, store="preview", minimums=minimum_versions(self.job, settings)
        )

    def demand(self, settings: Settings) -> Demand:
        return demand_of(self.preview(settings).job, self.job.gpu_resource).at_least(self.job.least_nodes)


async def plan_job(ctx: Context, job: TaoJob, conn_id: str) -> Plan:
    _refuse_results_in_store(ctx, job)
    cluster, namespace = await default_target(ctx, conn_id)
    return await checked_plan(ctx, Plan(job, cluster, job.namespace or namespace))


async def checked_plan(ctx: Context, planned: Plan) -> Plan:
    """With the queue that Kueue would give it."""
    _refuse_results_in_store(ctx, job := planned.job)
    await asyncio.to_thread(planned.preview, ctx.settings)  # Whatever cannot be rendered is refused now.
    if queue := kueue_queue_of(await as_kueue_takes_it(ctx, planned)):
        return replace(planned, job=job.model_copy(update={"queue": Queue(kueue=queue)}))
    return planned


async def as_kueue_takes_it(ctx: Context, plan: Plan) -> Json | None:
    """Where Kueue is installed, the Job of a plan without a queue as the API server would store it."""
    api = ctx.clusters[plan.cluster]
    with suppress(ApiError, Unavailable):  # Preflight reports these, and the submit asks again.
        if not plan.job.queue and await api.kueue_version(outage_timeout=0):
            return await api.create(plan.preview(ctx.settings).job, dry_run=True)
    return None


async def default_target(ctx: Context, conn_id: str) -> tuple[ClusterRef, str]:
    """The cluster, and the namespace of jobs that name none."""
    cluster = ClusterRef(conn_id, ctx.settings.context)
    return cluster, (await ctx.clusters[cluster].client.credentials()).namespace or ctx.settings.namespace


def minimum_versions(job: TaoJob, settings: Settings) -> MinimumVersions | None:
    if settings.skip_node_runtime_check:
        return None
    versions = job.min_driver_version, job.min_cuda_version, job.min_container_toolkit_version
    return minimums_for(job.image, *versions, os.environ)


def _refuse_results_in_store(ctx: Context, job: TaoJob) -> None:
    results, store = f"{(job.results_dir or job.results_root or '').rstrip('/')}/", f"{ctx.store.blocking.location}/"
    if results.startswith(store) or (job.results_dir and store.startswith(results)):
        raise InvalidInput(
            f"The results would go to {results}, which overlaps the store at {store}. Pods must not be able to "
            "write what Airflow trusts. Put the results or [tao] store elsewhere."
        )
