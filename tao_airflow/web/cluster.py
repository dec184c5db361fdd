"""The clusters: who holds their GPUs, what waits for them, and what each DAG has used."""

import asyncio
from collections import Counter, defaultdict
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query

from tao_airflow.context import Context
from tao_airflow.errors import TaoError
from tao_airflow.reporting import bad_nodes
from tao_airflow.reporting.cluster_usage import gpus_by_node
from tao_airflow.reporting.index import IndexEntry
from tao_airflow.scheduling.capacity.demand import Demand
from tao_airflow.scheduling.capacity.feed import capacity_feed
from tao_airflow.state.lease import Holders
from tao_airflow.state.line import Waiting
from tao_airflow.state.reasons import Reason
from tao_airflow.state.sites import ClusterRef
from tao_airflow.web.access import Visitor, VisitorDep
from tao_airflow.web.job_list import task_of
from tao_airflow.web.service import ServiceDep

router = APIRouter()
_MOST_WASTERS = 10
_JobNames = dict[tuple[str | None, str], str]  # From the namespace and name of a Job, or a helper's, to the id.


@router.get("/cluster")
async def show_cluster(
    service: ServiceDep, visitor: VisitorDep, days: Annotated[int, Query(ge=1, le=36500)] = 30
) -> dict[str, Any]:
    if not await asyncio.to_thread(visitor.may_see_nodes):
        raise HTTPException(403, "This view takes the right to read Cluster Activity. Ask an admin.")
    ctx = service.ctx
    (entries, _), places, in_queue = await asyncio.gather(
        service.index.entries(), ctx.store.known_namespaces(), service.waiting()
    )
    known = dict(places) or {ClusterRef(context=ctx.settings.context): ctx.settings.namespace}
    visible = [entry for entry in entries if visitor.sees(entry.task)]
    jobs = {(each.namespace, name): each.id for each in visible if not each.final for name in (each.id, *each.helpers)}
    clusters = await asyncio.gather(*(_cluster(ctx, visitor, *target, jobs) for target in known.items()))
    holders = await service.lease_holders()
    held: Counter[str] = Counter()
    for each in clusters:
        held |= each.pop("held")  # Two Connections to one cluster see the same pods.
    waiting = [_waiting_job(entry, visitor, in_queue, holders) for entry in visible if _is_waiting(entry, held)]
    return {
        "clusters": clusters,
        "waiting": sorted(waiting, key=lambda each: (each["position"] or 0, each["since"])),
        "others_waiting": sum(_is_waiting(entry, held) for entry in entries) - len(waiting),
        "blamed": _blamed(await bad_nodes.list_blamed(ctx.store, ctx.now()), visible, visitor),
        "may_forgive": visitor.is_admin,
        "gpu_use": _gpu_use(visible, held, holders, ctx.now() - days * 86400),
        "gpu_hours": _hours_by_dag(visible, days, ctx.now()),
    }


@router.post("/nodes/{node}/forgive")
async def forgive_node(node: str, service: ServiceDep, visitor: VisitorDep) -> dict[str, Any]:
    if not visitor.is_admin:
        raise HTTPException(403, "Forgiving a node affects every DAG's jobs, so it takes an admin.")
    await bad_nodes.forgive(service.ctx.store, node, service.ctx.now())
    await visitor.audit("forgive_tao_node", None, node=node)
    return {"node": node}


def _blamed(nodes: list[dict[str, Any]], visible: list[IndexEntry], visitor: Visitor) -> list[dict[str, Any]]:
    """Of a job that the visitor may not see, only the reason is told."""
    ids = {entry.id for entry in visible} if nodes else set()
    hidden = {"job_id": None, "message": ""}
    return [
        node
        | {"evidence": [why if visitor.is_admin or why["job_id"] in ids else why | hidden for why in node["evidence"]]}
        for node in nodes
    ]


async def _cluster(
    ctx: Context, visitor: Visitor, cluster: ClusterRef, namespace: str, jobs: _JobNames
) -> dict[str, Any]:
    held: Counter[str] = Counter()
    about = {"conn_id": cluster.conn_id, "context": cluster.context, "held": held}
    try:
        with capacity_feed(ctx, cluster) as feed:  # Its watches stay open for as long as somebody keeps asking.
            view = await feed.view(Demand(namespace, 1, "", {}))
    except TaoError as error:
        return about | {"nodes": [], "problem": str(error)}
    nodes = gpus_by_node(view, ctx.settings.job_defaults.get("gpu_resource"))
    for node in nodes:
        holders: Counter[tuple[str | None, str | None]] = Counter()
        for pod in node.pop("pods"):
            job_id = jobs.get((pod["namespace"], pod["job_id"]))
            name = f"{pod['namespace']}/{pod['name']}" if visitor.is_admin and not job_id else None
            holders[job_id, name] += pod["gpus"]
            held[pod["job_id"]] += pod["gpus"]
        node["holders"] = [{"job_id": job_id, "pod": name, "gpus": gpus} for (job_id, name), gpus in holders.items()]
    unseen = "list nodes" if view.nodes is None else "list pods in all namespaces" if view.pods is None else None
    problem = unseen and f"Airflow's account may not {unseen}. `tao-airflow rbac` prints the roles."
    return about | {"nodes": nodes, "problem": problem}


def _is_waiting(entry: IndexEntry, held: Counter[str]) -> bool:
    """One that holds all its GPUs waits for none, whatever its record last said."""
    has_all = 0 < (entry.num_nodes or 0) * (entry.gpu_count or 0) <= held[entry.id]
    return entry.state == "PENDING" and entry.attempt is not None and not has_all


def _waiting_job(entry: IndexEntry, visitor: Visitor, in_queue: Waiting, holders: Holders) -> dict[str, Any]:
    shape = {"num_nodes": entry.num_nodes, "gpu_count": entry.gpu_count, "since": entry.submitted_at}
    why: dict[str, Any] = {"position": None, "priority": None, "unwatched": entry.is_unwatched(holders)}
    why |= {"reason": entry.reason or "Preparing", "message": entry.message}
    if entry.id in in_queue:
        position, place = in_queue[entry.id]
        why |= {"position": position, "priority": place.priority}
        why |= {"reason": Reason.CAPACITY_GATE, "message": place.why + entry.avoiding}
    whose = {"owner": entry.owner, "team": entry.team}
    return {"job_id": entry.id, **whose, "task": task_of(entry.task, visitor), **shape, **why}


def _gpu_use(entries: list[IndexEntry], held: Counter[str], holders: Holders, since: float) -> dict[str, Any]:
    """Jobs whose GPUs cannot be read, or that nobody watches, count neither as holding nor as working."""
    measured = [each for each in entries if each.working_gpus is not None and not each.is_unwatched(holders)]
    wasters = [each for each in entries if each.idle_gpu_hours and (each.ended_at or since) >= since]
    wasters.sort(key=lambda each: -(each.idle_gpu_hours or 0))
    shown = ("id", "idle_gpu_hours", "gpu_hours", "utilization", "findings")
    return {
        "held": sum(held[each.id] or (each.num_nodes or 0) * (each.gpu_count or 0) for each in measured),
        "working": sum(each.working_gpus or 0 for each in measured),
        "wasters": [{name: getattr(each, name) for name in shown} for each in wasters[:_MOST_WASTERS]],
    }


def _hours_by_dag(entries: list[IndexEntry], days: int, now: float) -> list[dict[str, Any]]:
    """A job that began before the period counts for the share of its running time that lies within it."""
    since = now - days * 86400
    hours: dict[str | None, list[float]] = defaultdict(list)
    for entry in entries:
        if entry.gpu_hours and (within := (entry.ended_at or now) - since) > 0:
            share = min(within / entry.running_seconds, 1) if entry.running_seconds else 1
            hours[entry.task.dag_id if entry.task else None].append(entry.gpu_hours * share)
    ranked = sorted(hours.items(), key=lambda item: -sum(item[1]))
    return [{"dag_id": dag_id, "jobs": len(each), "gpu_hours": round(sum(each), 6)} for dag_id, each in ranked]
