"""A job as it would be submitted, before it has a record."""

import asyncio
import os
import posixpath
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tao_airflow.context import Context
from tao_airflow.engine.data_home import earlier_on_volume, has_claims
from tao_airflow.engine.pulse import why_down
from tao_airflow.errors import InvalidInput, PermanentError, Refused, Unavailable
from tao_airflow.job.documents.nested import Json
from tao_airflow.job.model import TaoJob
from tao_airflow.job.parts import Queue
from tao_airflow.job.requester import DEFAULT_TEAM, Requester, local_user
from tao_airflow.job.teams import within_limits
from tao_airflow.kube.client import ApiError
from tao_airflow.loading.connection_defaults import clusters_in_force, with_connection_defaults, with_connection_prices
from tao_airflow.loading.teams import load_teams
from tao_airflow.pod.facts import kueue_queue_of
from tao_airflow.pod.launchers import has_mpi_peers
from tao_airflow.pod.manifests import Manifests, render_manifests
from tao_airflow.scheduling.capacity.demand import Demand, demand_of
from tao_airflow.scheduling.capacity.node_versions import MinimumVersions, minimums_for
from tao_airflow.settings import Settings
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.attempt_parts import EarlierAttempts, SecretFacts
from tao_airflow.state.code import Code
from tao_airflow.state.ids import derive_id, secret_name
from tao_airflow.state.sites import ClusterRef, Site
from tao_airflow.state.stored_job import read_stored_job, resolved_fields

# The record, the queue and the results' folder have these before the job has a cluster.
_SAME_EVERYWHERE = ("results_root", "results_dir", "team", "priority", "infra_retries", "queue_timeout")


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
    resumed_from: str = ""
    diverged_checkpoints: tuple[str, ...] = ()
    archive: bytes = field(default=b"", repr=False)  # Of `code`, since the earlier job may be deleted meanwhile.
    user: str | None = None
    team: str = DEFAULT_TEAM
    is_held_to_all_nodes: bool = False
    sites: tuple[Site, ...] = ()  # If it has several clusters. The other fields are then those of the first.

    def __post_init__(self) -> None:
        """Pods do not share results in a bucket, so an elastic job would start over whenever its workers restart."""
        if self.job.is_elastic and self.job.results_cloud:
            object.__setattr__(self, "job", self.job.model_copy(update={"min_nodes": None}))
            object.__setattr__(self, "is_held_to_all_nodes", True)

    def at(self, site: Site) -> "Plan":
        job = read_stored_job(site.fields_of(resolved_fields(self.job)))
        return replace(self, job=job, cluster=site.cluster, namespace=site.namespace, sites=())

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
            resumed_from=self.resumed_from,
            earlier=EarlierAttempts(diverged_checkpoints=list(self.diverged_checkpoints)),
            runs_once=not self.job.infra_retries,
            cluster=self.cluster,
            sites=list(self.sites),
            is_unplaced=bool(self.sites),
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
    """On the job's `clusters`, or else on `conn_id`."""
    _refuse_results_in_store(ctx, job)
    if clusters_in_force(job.clusters, conn_id, ctx.settings.job_defaults) != job.clusters:
        job = job.model_copy(update={"clusters": []})
    plans, unusable = await plans_on(ctx, job, job.clusters or [conn_id])
    if any(plan.job.mounts for plan in plans) and (home := await _home_of_data(ctx, job, plans, unusable)):
        return await checked_plan(ctx, home, requester)
    return await joined_plan(ctx, plans, unusable, requester)


async def plans_on(ctx: Context, job: TaoJob, conn_ids: list[str]) -> tuple[list[Plan], dict[str, str]]:
    """A plan for each Connection, and why the credentials of some cannot be had here."""
    plans, unusable = [], dict[str, str]()
    for conn_id in conn_ids:
        cluster = ClusterRef(conn_id, ctx.settings.context)
        try:
            found = await ctx.clusters[cluster].client.credentials()
        except Unavailable as error:
            if len(unusable) + 1 == len(conn_ids):
                raise
            plans.append(Plan(job, cluster, job.namespace or ctx.settings.namespace))
            unusable[conn_id] = str(error)
            continue
        with_connection_prices({}, conn_id, found.prices)  # A mistake in them is refused now.
        general = ctx.settings.job_defaults
        there = await asyncio.to_thread(with_connection_defaults, job, conn_id, found.job_defaults, general)
        plans.append(Plan(there, cluster, there.namespace or found.namespace or ctx.settings.namespace))
    return plans, unusable


async def _home_of_data(ctx: Context, job: TaoJob, plans: list[Plan], unusable: Mapping[str, str]) -> Plan | None:
    """The one cluster on which a job with volumes may run. Those that a Connection gives it bind it to none."""
    is_free = len(plans) > 1 or (not job.clusters and plans[0].cluster.conn_id == ClusterRef().conn_id)
    if is_free and (earlier := await earlier_on_volume(ctx, job)):
        name = earlier.cluster.conn_id
        if name in job.clusters or (not job.clusters and earlier.job.get("clusters")):
            return (await plans_on(ctx, job, [name]))[0][0]
    if len(plans) == 1 or not job.mounts:
        return None
    for plan in plans:
        claims = (await asyncio.to_thread(plan.demand, ctx.settings)).claims
        if plan.cluster.conn_id in unusable:
            raise Unavailable(unusable[plan.cluster.conn_id])
        if await has_claims(ctx, plan.cluster, plan.namespace, claims):
            return plan
    return None  # Preflight names the claim that each lacks.


async def joined_plan(
    ctx: Context, plans: list[Plan], unusable: Mapping[str, str], requester: Requester | None = None
) -> Plan:
    """One that waits at the clusters of all."""
    if len(plans) == 1:
        return await checked_plan(ctx, plans[0], requester)

    async def check(plan: Plan) -> tuple[Plan, str]:
        why = unusable.get(plan.cluster.conn_id) or await why_down(ctx, plan.cluster)
        return await checked_plan(ctx, plan, requester, is_down=bool(why)), why and f"It is down. {why}"

    checked = await asyncio.gather(*map(check, plans))
    jobs = [resolved_fields(plan.job) for plan, _ in checked]
    differing = {key for job in jobs for key in job if any(other.get(key) != job[key] for other in jobs)}
    if key := next((key for key in _SAME_EVERYWHERE if key in differing), None):
        raise InvalidInput(
            f"The job_defaults of the Connections {', '.join(plan.cluster.conn_id for plan in plans)} differ in {key}, "
            f"which must be the same on all of a job's clusters. Give the job its own {key}."
        )
    keys = sorted(differing | {"queue"})  # Kueue may give it one as it is submitted.
    sites = []
    for (plan, why), job in zip(checked, jobs, strict=True):
        own = {key: job.get(key) for key in keys}
        # Without its credentials it is not known what a Connection would add to the job.
        sites.append(Site(plan.cluster, plan.namespace, own, is_refused=plan.cluster.conn_id in unusable, note=why))
    return replace(checked[0][0], sites=tuple(sites))


async def checked_plan(
    ctx: Context, planned: Plan, requester: Requester | None = None, *, is_down: bool = False
) -> Plan:
    """With its team, and the queue that Kueue would give it. By default it is for this process's user."""
    _refuse_results_in_store(ctx, planned.job)
    planned = await asyncio.to_thread(planned.asked_by, requester or local_user(), ctx.settings)
    await asyncio.to_thread(planned.preview, ctx.settings)  # Whatever cannot be rendered is refused now.
    if not is_down and (queue := kueue_queue_of(await as_kueue_takes_it(ctx, planned))):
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
