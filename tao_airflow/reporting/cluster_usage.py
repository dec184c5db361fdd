"""Who holds a cluster's GPUs."""

from typing import Any

from tao_airflow.job.documents.nested import Json
from tao_airflow.scheduling.capacity.view import ClusterView


def gpus_by_node(view: ClusterView, site_resource: str | None = None) -> list[dict[str, Any]]:
    """An item for each kind of GPU on each node. `used` is None where pods may not be listed."""
    on_node: dict[str, list[Json]] = {}
    for pod in view.pods or ():
        on_node.setdefault(pod["node"], []).append(pod)
    items = []
    for node in sorted(view.nodes or (), key=lambda node: node["metadata"]["name"]):
        name, labels = node["metadata"]["name"], node["metadata"]["labels"]
        products = node.get("gpu_products", {})  # Of Dynamic Resource Allocation.
        for resource, total in sorted(node["expected"].items()):
            if not total or not (resource.startswith("nvidia.com/") or resource in (*products, site_resource)):
                continue
            pods = [
                pod["metadata"] | {"job_id": pod["job"] and pod["job"]["id"], "gpus": gpus}
                for pod in on_node.get(name, ())
                if (gpus := pod["takes"].get(resource))
            ]
            status = "NotReady" if not node["ready"] else "Cordoned" if node["cordoned"] else "Ready"
            used = sum(pod["gpus"] for pod in pods)
            free = max(node["allocatable"].get(resource, 0) - used, 0) if status == "Ready" else 0
            counts = {"used": None, "free": None} if view.pods is None else {"used": used, "free": free}
            product = labels.get(f"{resource}.product") or products.get(resource)
            about = {"name": name, "status": status, "resource": resource, "product": product}
            items.append(about | {"total": total, **counts, "pods": pods})
    return items
