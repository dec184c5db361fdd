"""A job as it would be submitted, before it has a record."""

import asyncio
import os
import posixpath
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tao_airflow.context import Context
from tao_airflow.errors import InvalidInput, PermanentError, Refused, Unavailable
from tao_airflow.job.documents.nested import Json
from tao_airflow.job.model import TaoJob
from tao_airflow.job.parts import Queue
from tao_airflow.job.requester import DEFAULT_TEAM, Requester, local_user
from tao_airflow.job.teams import within_limits
from tao_airflow.kube.client import ApiError
from tao_airflow.loading.teams import load_teams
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


class TeamsRefusal(PermanentError):
    """The teams file keeps a job out. `plan` says whose job it was, for the record and the notice."""

    plan: "Plan"


class NotAllowed(TeamsRefusal, Refused):
    """It is over a limit, or not of the team that it names."""


class BrokenTeamsFile(TeamsRefusal, InvalidInput):
    """No job is taken until that is corrected."""


@dataclass(frozen=True)
class Plan:
    job: TaoJob
    cluster: ClusterRef
    namespace: str
    code: Code | None = None  # An earlier job's, in place of what the paths in the job hold now.
    resumes: str = ""
    diverged_checkpoints: tuple[str, ...] = ()
    archive: bytes = field(default=b"", repr=False)  # Of `code`, since the earlier job may be deleted meanwhile.
    user: str | None = None
    team: str = DEFAULT_TEAM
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
            user=self.user,
            team=self.team,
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
        job = self.job
        return demand_of(self.preview(settings).job, job.gpu_resource, job.gpu_count).at_least(job.least_nodes)

    def asked_by(self, requester: Requester, settings: Settings) -> "Plan":
        """With its owner and team. Refuses what is over that team's limits."""
        plan = replace(self, user=requester.user)
        try:
            teams = load_teams(settings.teams)
        except InvalidInput as error:
            raise plan._refusal(BrokenTeamsFile(str(error))) from None
        try:
            plan = replace(plan, team=teams.usual_team(requester))  # In case the named team refuses it.
            plan = replace(plan, team=teams.team_of(requester, self.job.team))
            if plan.team not in teams.teams:
                return plan
            job = within_limits(self.job, plan.team, teams[plan.team], self.gpus(settings), settings.job_defaults)
        except Refused as error:
            raise plan._refusal(NotAllowed(str(error))) from None
        return replace(plan, job=job)

    def gpus(self, settings: Settings) -> int:
        """The fewest that it can run on."""
        demand = self.demand(settings)
        return demand.pods * demand.gpus_per_pod

    def _refusal(self, error: TeamsRefusal) -> TeamsRefusal:
        error.plan = self
        return error


async def plan_job(ctx: Context, job: TaoJob, conn_id: str, requester: Requester | None = None) -> Plan:
    _refuse_results_in_store(ctx, job)
    cluster, namespace = await default_target(ctx, conn_id)
    return await checked_plan(ctx, Plan(job, cluster, job.namespace or namespace), requester)


async def checked_plan(ctx: Context, planned: Plan, requester: Requester | None = None) -> Plan:
    """With its team, and the queue that Kueue would give it. By default it is for this process's user."""
    _refuse_results_in_store(ctx, planned.job)
    planned = await asyncio.to_thread(planned.asked_by, requester or local_user(), ctx.settings)
    await asyncio.to_thread(planned.preview, ctx.settings)  # Whatever cannot be rendered is refused now.
    if queue := kueue_queue_of(await as_kueue_takes_it(ctx, planned)):
        return replace(planned, job=planned.job.model_copy(update={"queue": Queue(kueue=queue)}))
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
