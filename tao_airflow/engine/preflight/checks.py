"""Preflight: everything that can be known to stop a job, in one report. It installs and changes nothing."""

import asyncio
from collections.abc import Awaitable, Sequence

from tao_airflow.compat.webhooks import find_webhook
from tao_airflow.context import Context
from tao_airflow.engine.diagnosis.log_rules import load_rules
from tao_airflow.engine.helper_jobs.path_probe import ProbeKeys, probe_paths
from tao_airflow.engine.job_secret import look_up_values
from tao_airflow.engine.planning import Plan, minimum_versions
from tao_airflow.engine.preflight.lookups import RBAC_REMEDY, exists
from tao_airflow.engine.preflight.queues import check_queue
from tao_airflow.engine.preflight.resource_claims import check_resource_claims
from tao_airflow.engine.preflight.store import check_janitor, check_store
from tao_airflow.engine.preflight.teams import check_team
from tao_airflow.engine.secret_values import withheld_key, withheld_tokens
from tao_airflow.engine.submission import too_old_for
from tao_airflow.errors import InvalidInput, MissingConnection, MissingSecretValue, PreflightMayPass, Refused, TaoError
from tao_airflow.job.documents.nested import Json
from tao_airflow.job.model import TaoJob
from tao_airflow.kube.api import Api
from tao_airflow.kube.permissions import PERMISSIONS, granted
from tao_airflow.loading.shipping.selection import select_files
from tao_airflow.scheduling.capacity.demand import Demand
from tao_airflow.scheduling.capacity.feed import capacity_feed
from tao_airflow.scheduling.capacity.fit import eligible_nodes
from tao_airflow.scheduling.capacity.node_versions import check_nodes, minimums_for
from tao_airflow.scheduling.capacity.report import count
from tao_airflow.scheduling.capacity.view import ClusterView
from tao_airflow.state.checks import Check, TransientCheck
from tao_airflow.state.sites import ClusterRef
from tao_airflow.training.tao.spec.check import spec_warnings

_NOT_ELASTIC = Check(
    "results",
    "warning",
    "With results in a bucket the job runs on all of num_nodes, since its pods do not see each other's checkpoints.",
    "For min_nodes to apply, put the results on a volume that all nodes mount.",
)


async def preflight(
    ctx: Context, cluster: ClusterRef, namespace: str, plan: Plan | None, keys: ProbeKeys | None = None
) -> list[Check]:
    """Without a plan, only the set-up is checked. Raises Unavailable if the cluster does not answer."""
    api = ctx.clusters[cluster]
    version = await api.ping()
    credentials = await api.client.credentials()
    reached = Check("cluster", "passed", f"Kubernetes {version.get('gitVersion')} at {credentials.server}.")
    job = plan.job if plan else None
    demand = plan.demand(ctx.settings) if plan else Demand(namespace, 1, "nvidia.com/gpu", {"containers": []})
    fix = f"Create it with `kubectl create namespace {namespace}`, or set `namespace` or [tao] namespace."
    with capacity_feed(ctx, cluster):  # The probe is placed from the same list of nodes.
        groups = await asyncio.gather(
            asyncio.to_thread(check_store, ctx.store.blocking, ctx.settings),
            asyncio.to_thread(check_janitor, ctx.store.blocking, ctx.now()),
            asyncio.to_thread(_failure_rules, ctx.settings.failure_rules),
            asyncio.to_thread(_notify, ctx.settings.notify),
            check_team(ctx, plan),
            exists("namespace", f"Namespace {namespace}", api.get("Namespace", None, namespace), fix),
            _permissions(api, namespace, job),
            _nodes(ctx, cluster, demand, job),
            *(_of_job(ctx, plan, demand, version) if plan else ()),
        )
        checks = [reached, *(check for group in groups for check in group)]
        if not credentials.namespace and not (job and job.namespace):
            checks += _context_namespace(namespace, credentials.context_namespace)
        if plan:
            checks += [Check("spec", "warning", warning) for warning in spec_warnings(plan.job)]
            checks += [_NOT_ELASTIC] * plan.is_held_to_all_nodes
            checks += await probe_paths(ctx, plan, checks, keys or ProbeKeys())
    return checks


def refuse_failures(checks: list[Check]) -> None:
    if failed := [check for check in checks if check.status == "failed"]:
        lines = [str(check).removeprefix("failed: ") for check in failed]
        may_pass = all(isinstance(check, TransientCheck) for check in failed)
        raise (PreflightMayPass if may_pass else Refused)(
            "\n  ".join(["Preflight failed, and nothing was submitted.", *lines])
        )


def _of_job(ctx: Context, plan: Plan, demand: Demand, version: Json) -> Sequence[Awaitable[list[Check]]]:
    job, namespace, api = plan.job, plan.namespace, ctx.clusters[plan.cluster]
    checks: list[Awaitable[list[Check]]] = [
        asyncio.to_thread(_code, plan),
        _secrets(ctx, job, version),
        *(_claim(api, namespace, claim) for claim in demand.claims),
    ]
    if name := job.image_pull_secret:
        fix = f"Create that pull Secret in namespace {namespace}; docs/getting-started.md shows how."
        checks.append(exists("pull secret", f"Secret {name}", api.metadata("Secret", namespace, name), fix))
    if name := job.service_account:
        fix = f"Create it in namespace {namespace}, or correct `service_account`."
        checks.append(
            exists("service account", f"Service account {name}", api.get("ServiceAccount", namespace, name), fix)
        )
    if name := demand.runtime_class:
        fix = "`kubectl get runtimeclass` lists those that exist. Correct [tao] runtime_class or `pod_overlay`."
        checks.append(exists("runtime class", f"RuntimeClass {name}", api.get("RuntimeClass", None, name), fix))
    if name := demand.priority_class:
        fix = "`kubectl get priorityclass` lists those that exist. Correct `priority_class` or `pod_overlay`."
        checks.append(exists("priority class", f"PriorityClass {name}", _has_priority_class(api, name), fix))
    return [*checks, check_queue(ctx, plan, demand)]


async def _has_priority_class(api: Api, name: str) -> bool:
    return any(each["metadata"]["name"] == name for each in await api.items("PriorityClass", None))


def _context_namespace(used: str, of_context: str | None) -> list[Check]:
    """kubectl would use the context's. Doing so would move the jobs of those who rely on the default."""
    if used != "default" or of_context in (None, used):
        return []
    message = f"Jobs go to namespace default, not to {of_context}, which the kubeconfig's context names."
    return [Check("namespace", "warning", message, f"To use that one, set [tao] namespace = {of_context}.")]


def _code(plan: Plan) -> list[Check]:
    """Code that cannot be shipped is bad input, like any other fault in the job."""
    if not plan.job.code or plan.code:
        return []
    selection = select_files(plan.job.code)
    size = sum(file.size for file in selection.files.values())
    shipped = Check("code", "passed", f"{count(len(selection.files), 'file')} with {size:,} bytes will be shipped.")
    return [shipped, *(Check("code", "warning", warning) for warning in selection.warnings)]


def _failure_rules(path: str) -> list[Check]:
    try:
        return [Check("failure rules", "passed", f"{path} can be used.")] if path and load_rules(path) else []
    except InvalidInput as error:
        return [Check("failure rules", "warning", str(error))]


def _notify(conn_id: str) -> list[Check]:
    """Never a failure, since no job is to depend on notices."""
    try:
        return [Check("notices", "passed", f"{find_webhook(conn_id)} has a URL, not tried.")] if conn_id else []
    except TaoError as error:
        return [Check("notices", "warning", f"No notice can be sent from here. {error}")]


async def _claim(api: Api, namespace: str, name: str) -> list[Check]:
    lookup = asyncio.ensure_future(api.get("PersistentVolumeClaim", namespace, name))
    [check] = await exists(
        "claim", f"Claim {name}", lookup, f"Create it in namespace {namespace}, or correct `volumes`."
    )
    if check.status == "passed" and (claim := lookup.result()) and (phase := claim["status"].get("phase")) != "Bound":
        remedy = (
            f"That is normal if its storage class waits for a first pod. Otherwise see `kubectl describe pvc {name}`."
        )
        return [Check("claim", "warning", f"Claim {name} is {phase}, not Bound.", remedy)]
    return [check]


async def _secrets(ctx: Context, job: TaoJob, version: Json) -> list[Check]:
    checks = []
    if too_old := too_old_for(job, version):
        checks.append(Check("version", "failed", too_old))
    if name := withheld_key(job, ctx.host):
        message = f"The job uses s3:// and names no keys. It is not given the {name} of this worker."
        remedy = (
            "Unless the bucket is public, give the job or `job_defaults` an `s3_conn_id`, a `service_account`, or "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in `secrets`."
        )
        checks.append(Check("secrets", "warning", message, remedy))
    for name in withheld_tokens(job, ctx.host):
        message = f"The job has inputs from a hub and names no {name}. It is not given that of this worker."
        remedy = f'Unless they are public, give the job or `job_defaults` `secrets: {{{name}: "env:{name}"}}`.'
        checks.append(Check("secrets", "warning", message, remedy))
    try:
        if names := sorted(await asyncio.to_thread(look_up_values, ctx, job)):
            checks.append(Check("secrets", "passed", f"Values were found for {', '.join(names)}."))
    except InvalidInput as error:
        checks.append(Check("secrets", "failed", str(error)))
    except (MissingConnection, MissingSecretValue) as error:  # Airflow says the same while its secrets backend is down.
        checks.append(TransientCheck("secrets", "failed", str(error)))
    return checks


async def _permissions(api: Api, namespace: str, job: TaoJob | None) -> list[Check]:
    unused = {"kueue.x-k8s.io", "scheduling.volcano.sh"}
    if job and job.queue:
        unused.remove("kueue.x-k8s.io" if job.queue.kueue else "scheduling.volcano.sh")
    if not (job and (job.pod_overlay.get("spec") or {}).get("resourceClaims")):
        unused.add("resource.k8s.io")
    unused.add("trainer.kubeflow.org")  # Loading has read the runtime by now, or said why not.
    if job and job.num_nodes == 1:
        unused.add("services")
    if job and not (job.secrets or job.inputs or job.clouds or job.launcher == "mpi"):
        unused.add("secrets")
    rules = await api.rules(namespace)
    doubtful = [
        (each, verb)
        for each in PERMISSIONS
        for verb in each.verbs
        if not each.cluster_wide and not {each.group, each.resource} & unused
        if not granted(rules, each.group, each.resource, verb)
    ]
    answers = await asyncio.gather(
        *(api.allowed(verb, each.group, each.resource, namespace) for each, verb in doubtful)
    )
    missing = [pair for pair, allowed in zip(doubtful, answers, strict=True) if not allowed]
    checks = []
    if needed := [f"{verb} {each.resource}" for each, verb in missing if not each.without]:
        checks.append(
            Check("permissions", "failed", f"In namespace {namespace} we may not {', '.join(needed)}.", RBAC_REMEDY)
        )
    if useful := {
        each.without: f"without {verb} {each.resource}, {each.without}" for each, verb in missing if each.without
    }:
        checks.append(
            Check("permissions", "warning", f"In namespace {namespace}: {'; '.join(useful.values())}.", RBAC_REMEDY)
        )
    return checks or [Check("permissions", "passed", f"All that are needed in namespace {namespace} are held.")]


async def _nodes(ctx: Context, cluster: ClusterRef, demand: Demand, job: TaoJob | None) -> list[Check]:
    if job and not (job.gpu_count or demand.resource_claims):
        return []
    with capacity_feed(ctx, cluster) as feed:
        view = await feed.view(demand, with_pods=False)
    checks = check_resource_claims(demand, view.devices)
    if job and not job.gpu_count:
        return checks
    return checks + _gpu_nodes(ctx, demand.counting(view.devices.gpu_resource), view, job)


def _gpu_nodes(ctx: Context, demand: Demand, view: ClusterView, job: TaoJob | None) -> list[Check]:
    if view.nodes is None:
        return [
            Check("GPU nodes", "unchecked", "Nodes cannot be seen without the permission to list nodes.", RBAC_REMEDY)
        ]
    nodes = [node for node in view.nodes if node["expected"].get(demand.gpu_resource)]
    if not nodes and not job and (nodes := [node for node in view.nodes if node.get("gpu_products")]):
        demand = demand.counting("GPUs through resource claims")
    if not nodes and view.devices.doubts:
        return []
    if not nodes:
        remedy = "Install the NVIDIA GPU Operator. If GPU nodes are added on demand, set [tao] autoscaled = True."
        return [Check("GPU nodes", "warning", f"No node has allocatable {demand.gpu_resource}.", remedy)]
    checks = [Check("GPU nodes", "passed", f"{len(nodes)} of the nodes offer {demand.gpu_resource}.")]
    if ctx.settings.skip_node_runtime_check:
        return [*checks, Check("GPU host runtime", "unchecked", "Skipped by [tao] skip_node_runtime_check.")]
    least = (job and minimum_versions(job, ctx.settings)) or minimums_for("", None, None, None, {})
    return checks + check_nodes(least, eligible_nodes(demand, view) if job else nodes)
