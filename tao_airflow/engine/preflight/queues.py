"""Preflight's checks of Kueue and Volcano: whether the job's queue could ever admit it."""

import asyncio
from collections.abc import Iterator

from tao_airflow.context import Context
from tao_airflow.engine.planning import Plan, as_kueue_takes_it
from tao_airflow.engine.preflight.lookups import RBAC_REMEDY, exists
from tao_airflow.job.documents.nested import Json
from tao_airflow.kube.api import Api
from tao_airflow.kube.client import ApiError
from tao_airflow.pod.facts import condition
from tao_airflow.pod.manifests import workload_priority_class
from tao_airflow.scheduling.capacity.demand import Demand
from tao_airflow.scheduling.capacity.resources import amounts, format_amount, pod_requests
from tao_airflow.state.checks import Check

_ABSENT = "The job would wait for ever. Install {} and create it, or correct `queue`."


async def check_queue(ctx: Context, plan: Plan, demand: Demand) -> list[Check]:
    job, api = plan.job, ctx.clusters[plan.cluster]
    if not job.queue:
        if (taken := await as_kueue_takes_it(ctx, plan)) and taken["spec"].get("suspend"):
            message = f"Kueue suspends every Job in namespace {plan.namespace}, and admits none that names no queue."
            return [Check("queue", "failed", message, "Set `queue: {kueue: NAME}` to a LocalQueue of the namespace.")]
        return []
    if job.queue.volcano:
        return await _volcano(api, job.queue.volcano)
    checks = await _kueue(api, plan.namespace, str(job.queue.kueue), demand)
    if name := workload_priority_class(job):
        fix = "`kubectl get workloadpriorityclass` lists those that exist. Correct `priority_class`."
        lookup = api.get("WorkloadPriorityClass", None, name)
        checks += await exists("priority class", f"WorkloadPriorityClass {name}", lookup, fix)
    return checks


async def _volcano(api: Api, name: str) -> list[Check]:
    lookup = asyncio.ensure_future(api.get("Queue", None, name))
    [check] = await exists("queue", f"Queue {name}", lookup, _ABSENT.format("Volcano"))
    if check.status == "passed" and (state := _status(lookup.result()).get("state")) in ("Closed", "Closing"):
        remedy = f"Have it opened with `vcctl queue operate --action open --name {name}`, or use another."
        return [Check("queue", "failed", f"Queue {name} is {state}, and takes no job.", remedy)]
    return [check]


async def _kueue(api: Api, namespace: str, name: str, demand: Demand) -> list[Check]:
    lookup = asyncio.ensure_future(api.get("LocalQueue", namespace, name))
    [check] = await exists("queue", f"LocalQueue {name}", lookup, _ABSENT.format("Kueue"))
    if check.status != "passed" or not (local := lookup.result()):
        return [check]
    if said := condition({"status": _status(local)}, "Active", status="False"):
        message = f"LocalQueue {name} admits nothing. {said.get('reason')}: {said.get('message')}"
        remedy = "Have its administrator create its ClusterQueue or lift the `stopPolicy`, or use another queue."
        return [Check("queue", "failed", message, remedy)]
    if not (cluster_queue := local.get("spec", {}).get("clusterQueue")):
        return [check]
    try:
        found = await api.get("ClusterQueue", None, cluster_queue)
    except ApiError as error:
        message = f"The quota of ClusterQueue {cluster_queue} could not be looked up: {error.message}"
        return [Check("queue", "unchecked", message, RBAC_REMEDY)]
    return (list(quota_checks(found, demand)) if found else []) or [check]


def quota_checks(cluster_queue: Json, demand: Demand) -> Iterator[Check]:
    """All of a job's pods get one flavor, so its largest counts."""
    spec, title = cluster_queue.get("spec", {}), f"ClusterQueue {cluster_queue['metadata']['name']}"
    can_borrow = spec.get("cohortName") or spec.get("cohort")
    quotas = [
        quota
        for group in spec.get("resourceGroups", ())
        for flavor in group.get("flavors", ())
        for quota in flavor.get("resources", ())
    ]
    for name, each in pod_requests(demand.spec).items():
        own = [quota for quota in quotas if quota["name"] == name]
        if not own:  # Kueue's configuration, which we cannot read, may tell it to ignore the resource.
            remedy = f"Unless Kueue ignores {name}, the job is never admitted. Do not ask for it, or have it covered."
            yield Check("queue", "warning", f"{title} has no quota for {name}.", remedy)
        elif not can_borrow or all("borrowingLimit" in quota for quota in own):
            keys = ("nominalQuota", "borrowingLimit") if can_borrow else ("nominalQuota",)
            most = max(sum(amounts({name: quota[key]})[name] for key in keys) for quota in own)
            if (needed := each * demand.pods) > most:
                sizes = f"{format_amount(name, needed)} {name}, and {title} allows {format_amount(name, most)} at most"
                yield Check("queue", "failed", f"The job needs {sizes}.", "Ask for less, or have the quota raised.")


def _status(item: Json | None) -> Json:
    return (item or {}).get("status") or {}
