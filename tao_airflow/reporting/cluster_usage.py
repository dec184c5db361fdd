"""Who holds each cluster's GPUs. The watches behind it stay open for as long as somebody keeps asking."""

from typing import Any

from tao_airflow.context import Context
from tao_airflow.job.documents.nested import Json
from tao_airflow.scheduling.capacity.demand import Demand
from tao_airflow.scheduling.capacity.feed import capacity_feed
from tao_airflow.scheduling.capacity.view import ClusterView
from tao_airflow.state.attempt import ClusterRef


class Clusters:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx

    async def known(self) -> dict[ClusterRef, str]:
        """Those where a job has run, or else the default one, each with one of our namespaces."""
        settings = self._ctx.settings
        known = await self._ctx.store.known_namespaces()
        return dict(known) or {ClusterRef(context=settings.context): settings.namespace}

    async def view(self, cluster: ClusterRef, namespace: str) -> ClusterView:
        with capacity_feed(self._ctx, cluster) as feed:
            return await feed.view(Demand(namespace, 1, "", {}))


def gpus_by_node(view: ClusterView) -> list[dict[str, Any]]:
    """An item for each kind of GPU on each node. `used` is None where pods may not be listed."""
    on_node: dict[str, list[Json]] = {}
    for pod in view.pods or ():
        on_node.setdefault(pod["node"], []).append(pod)
    items = []
    for node in sorted(view.nodes or (), key=lambda node: node["metadata"]["name"]):
        name, labels = node["metadata"]["name"], node["metadata"]["labels"]
        for resource, total in sorted(node["expected"].items()):
            if not total or not resource.startswith("nvidia.com/"):
                continue
            pods = [
                {"namespace": pod["metadata"]["namespace"], "name": pod["metadata"]["name"], "gpus": gpus}
                for pod in on_node.get(name, ())
                if (gpus := pod["takes"].get(resource))
            ]
            status = "NotReady" if not node["ready"] else "Cordoned" if node["cordoned"] else "Ready"
            used = sum(pod["gpus"] for pod in pods)
            free = max(node["allocatable"].get(resource, 0) - used, 0) if status == "Ready" else 0
            counts = {"used": None, "free": None} if view.pods is None else {"used": used, "free": free}
            about = {"name": name, "status": status, "resource": resource, "product": labels.get(f"{resource}.product")}
            items.append(about | {"total": total, **counts, "pods": pods})
    return items
