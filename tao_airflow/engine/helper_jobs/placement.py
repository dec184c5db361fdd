"""Keeps a helper on its job's GPU nodes.

Elsewhere it could fill a small node's disk with the training image, or bind a new volume where the job cannot run.
"""

from typing import Any

from tao_airflow.context import Context
from tao_airflow.engine.helper_jobs.jobs import for_transfers, without_gpus
from tao_airflow.engine.planning import Plan
from tao_airflow.job.clouds import in_bucket
from tao_airflow.job.documents.nested import Json
from tao_airflow.job.model import TaoJob
from tao_airflow.job.overlay_merge import merge_overlay
from tao_airflow.pod.affinity import GPU_NODE_LABELS, named, preferring, requiring
from tao_airflow.scheduling.capacity.demand import HOSTNAME
from tao_airflow.scheduling.capacity.feed import capacity_feed
from tao_airflow.scheduling.capacity.fit import eligible_nodes
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.stored_job import job_of
from tao_airflow.transfers.containers import needs_a_user_from_its_image

_ZONE = "topology.kubernetes.io/zone"
_MAX_NODES = 50


async def on_gpu_nodes(ctx: Context, parent: Attempt, helper: TaoJob) -> TaoJob | None:
    """None if no such node is up. Where nodes cannot be listed, those with a usual GPU label are only preferred."""
    job, pod = job_of(parent), helper.pod_overlay.get("spec") or {}
    if not job.gpu_count:
        return helper
    # Without its queue, since Kueue gives a flavor's tolerations only to pods that ask for its GPUs.
    demand = Plan(job.model_copy(update={"queue": None}), parent.cluster, parent.namespace).demand(ctx.settings)
    with capacity_feed(ctx, parent.cluster) as feed:
        view = await feed.view(demand, with_pods=False)
    if view.nodes is None:
        affinity = preferring(
            pod, [{"matchExpressions": [{"key": key, "operator": "Exists"}]} for key in GPU_NODE_LABELS]
        )
    else:
        nodes = [node for node in eligible_nodes(demand, view) if node["ready"] and not node["cordoned"]]
        if not nodes:
            return None
        used = {each.node for each in parent.pods.values()}  # These have the image.
        nodes.sort(key=lambda node: node["metadata"]["name"] not in used)
        affinity = requiring(pod, "matchExpressions", _expressions(nodes[:_MAX_NODES]))
    return helper.model_copy(update={"pod_overlay": merge_overlay(helper.pod_overlay, {"spec": affinity})})


async def beside_results(ctx: Context, parent: Attempt, command: list[str], **fields: Any) -> TaoJob:
    """A helper that reaches the job's results as the job does.

    The job's image has the user who owns its files. With no GPU node up, the small transfer image must do.
    """
    job = job_of(parent)
    if in_bucket(parent.results_dir):
        return for_transfers(job, ctx.settings.transfer_image, command, **fields)
    # The job's own nodes have its image, which others might not pull in time.
    blamed = parent.outcome.node if parent.outcome and parent.outcome.blames_node else None
    healthy = sorted({pod.node for pod in parent.pods.values() if pod.node and pod.node != blamed})
    affinity = preferring(job.pod_overlay.get("spec") or {}, [named(node) for node in healthy[:8]])
    job = job.model_copy(update={"pod_overlay": merge_overlay(job.pod_overlay, {"spec": affinity})})
    helper = without_gpus(job, command, **fields)
    if placed := await on_gpu_nodes(ctx, parent, helper):
        return placed
    pod = helper.pod_overlay["spec"]
    if needs_a_user_from_its_image(pod, next(iter(pod["containers"]), {})):
        return helper
    return helper.model_copy(update={"image": ctx.settings.transfer_image})


def _expressions(nodes: list[Json]) -> list[Json]:
    """The zones say no more than the names, but still hold where a helper is not allowed on GPU nodes."""
    values = {key: {node["metadata"]["labels"].get(key) for node in nodes} for key in (HOSTNAME, _ZONE)}
    return [{"key": key, "operator": "In", "values": sorted(found)} for key, found in values.items() if all(found)]
