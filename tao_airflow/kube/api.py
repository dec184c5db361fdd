"""The Kubernetes calls that the provider makes, by kind of object."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Container
from typing import Any
from urllib.parse import quote

from tao_airflow.job.documents.nested import Json
from tao_airflow.kube.client import ApiError, Client, Query
from tao_airflow.state.sites import ClusterRef

Where = tuple[str, str | None, str | None]  # The kind, the namespace and the name.
_RESOURCES = {
    "ConfigMap": ("api/v1", "configmaps"),
    "Event": ("api/v1", "events"),
    "LimitRange": ("api/v1", "limitranges"),
    "Namespace": ("api/v1", "namespaces"),
    "Node": ("api/v1", "nodes"),
    "PersistentVolume": ("api/v1", "persistentvolumes"),
    "PersistentVolumeClaim": ("api/v1", "persistentvolumeclaims"),
    "Pod": ("api/v1", "pods"),
    "ResourceQuota": ("api/v1", "resourcequotas"),
    "Secret": ("api/v1", "secrets"),
    "Service": ("api/v1", "services"),
    "ServiceAccount": ("api/v1", "serviceaccounts"),
    "Job": ("apis/batch/v1", "jobs"),
    "RuntimeClass": ("apis/node.k8s.io/v1", "runtimeclasses"),
    "PriorityClass": ("apis/scheduling.k8s.io/v1", "priorityclasses"),
    "DeviceClass": ("apis/resource.k8s.io/v1", "deviceclasses"),
    "ResourceSlice": ("apis/resource.k8s.io/v1", "resourceslices"),
    "ResourceClaim": ("apis/resource.k8s.io/v1", "resourceclaims"),
    "ResourceClaimTemplate": ("apis/resource.k8s.io/v1", "resourceclaimtemplates"),
    "PodGroup": ("apis/scheduling.volcano.sh/v1beta1", "podgroups"),
    "Queue": ("apis/scheduling.volcano.sh/v1beta1", "queues"),
    "TrainingRuntime": ("apis/trainer.kubeflow.org/v1alpha1", "trainingruntimes"),
    "ClusterTrainingRuntime": ("apis/trainer.kubeflow.org/v1alpha1", "clustertrainingruntimes"),
    "LocalQueue": ("apis/kueue.x-k8s.io/{kueue}", "localqueues"),
    "ClusterQueue": ("apis/kueue.x-k8s.io/{kueue}", "clusterqueues"),
    "WorkloadPriorityClass": ("apis/kueue.x-k8s.io/{kueue}", "workloadpriorityclasses"),
    "Workload": ("apis/kueue.x-k8s.io/{kueue}", "workloads"),
}


def plural(kind: str) -> str:
    return _RESOURCES[kind][1]


class Api:
    def __init__(self, client: Client) -> None:
        self.client = client
        self._kueue_version = ""

    async def path(self, kind: str, namespace: str | None = None, name: str | None = None) -> str:
        group, resource = _RESOURCES[kind]
        if "{kueue}" in group:
            group = group.format(kueue=await self.kueue_version())
        scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
        return f"/{group}{scope}/{resource}" + (f"/{quote(name, safe='')}" if name else "")

    async def kueue_version(self, outage_timeout: float | None = None) -> str:
        """Raises a 404 where Kueue is not installed."""
        if not self._kueue_version:
            served = await self.client.call("GET", "/apis/kueue.x-k8s.io", outage_timeout=outage_timeout)
            self._kueue_version = served["preferredVersion"]["version"]
        return self._kueue_version

    async def _call(
        self, method: str, where: Where, body: object = None, query: Query | None = None, *, tolerate: Container[int]
    ) -> Json | None:
        """None for a tolerated status."""
        try:
            return await self.client.call(method, await self.path(*where), body, query)
        except ApiError as error:
            if error.status in tolerate:
                return None
            raise

    async def get(self, kind: str, namespace: str | None, name: str) -> Json | None:
        return await self._call("GET", (kind, namespace, name), tolerate=[404])

    async def pages(self, kind: str, namespace: str | None, **selectors: str) -> AsyncIterator[Json]:
        """Small pages keep each JSON parse short, and with it the event loop responsive."""
        path = await self.path(kind, namespace)
        query = {"limit": "500", **selectors}
        while True:
            page = await self.client.call("GET", path, query=query)
            yield page
            if not page["metadata"].get("continue"):
                return
            query["continue"] = page["metadata"]["continue"]

    async def items(self, kind: str, namespace: str | None, **selectors: str) -> list[Json]:
        return [item async for page in self.pages(kind, namespace, **selectors) for item in page["items"] or ()]

    async def create(self, manifest: Json, *, dry_run: bool = False) -> Json | None:
        """None if the name is taken, which it also is when the reply to our own request was lost."""
        where = manifest["kind"], manifest["metadata"]["namespace"], None
        query = {"fieldValidation": "Strict"} | ({"dryRun": "All"} if dry_run else {})
        return await self._call("POST", where, manifest, query, tolerate=[409])

    async def patch(self, kind: str, namespace: str, name: str, changes: Json, *, uid: str | None = None) -> None:
        """Does nothing if the object is gone, or is another than `uid`."""
        if uid:
            changes = changes | {"metadata": changes.get("metadata", {}) | {"uid": uid}}
        try:
            await self._call("PATCH", (kind, namespace, name), changes, tolerate=[404])
        except ApiError as error:
            if not uid or error.status not in (409, 422):
                raise
            found = await self.get(kind, namespace, name)
            if found and found["metadata"]["uid"] == uid:
                raise

    async def delete(self, kind: str, namespace: str, name: str, *, uid: str | None = None, now: bool = False) -> None:
        """Does nothing if the object is gone, or is another than `uid`. A Job stays until its pods are gone."""
        options: dict[str, Any] = {"propagationPolicy": "Foreground" if kind == "Job" else "Background"}
        if uid:
            options["preconditions"] = {"uid": uid}
        if now:
            options["gracePeriodSeconds"] = 0
        await self._call("DELETE", (kind, namespace, name), options, tolerate=[404, 409])

    async def version(self, outage_timeout: float | None = None) -> Json:
        return await self.client.call("GET", "/version", outage_timeout=outage_timeout)

    async def ping(self) -> Json:
        """The version, without waiting out an outage."""
        return await self.version(min(10.0, self.client.outage_timeout))

    async def rules(self, namespace: str) -> list[Json]:
        """What RBAC allows us in a namespace. Other authorizers, as on GKE, may allow more."""
        review = {"spec": {"namespace": namespace}}
        reply = await self.client.call("POST", "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews", review)
        return list(reply["status"].get("resourceRules") or ())

    async def metadata(self, kind: str, namespace: str, name: str) -> Json | None:
        """Asks with an empty dry-run patch, so that we need no right to read Secrets, and never see their values."""
        found = await self._call("PATCH", (kind, namespace, name), {}, {"dryRun": "All"}, tolerate=[404])
        return dict(found["metadata"]) if found else None

    async def allowed(self, verb: str, group: str, resource: str, namespace: str | None) -> bool:
        resource, _, subresource = resource.partition("/")
        attributes = {"verb": verb, "group": group, "resource": resource, "subresource": subresource}
        review = {"spec": {"resourceAttributes": attributes | {"namespace": namespace or ""}}}

        async def ask() -> bool:
            reply = await self.client.call("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)
            return bool(reply["status"]["allowed"])

        if await ask():
            return True
        await self.client.wait_until_started()
        return await ask()

    async def log(
        self,
        namespace: str,
        pod: str,
        container: str,
        *,
        since: str = "",
        follow: bool,
        idle_timeout: float | None = None,
    ) -> AsyncGenerator[bytes]:
        """One try at a container's timestamped output. The first item, empty, says that the stream is open."""
        query = {"container": container, "timestamps": "true", "follow": str(follow).lower()}
        if since:
            query["sinceTime"] = since
        path = await self.path("Pod", namespace, pod) + "/log"
        async with self.client.open("GET", path, query=query, idle_timeout=idle_timeout) as response:
            yield b""
            async for chunk in response.content.iter_any():
                yield chunk


class ClusterPool:
    """One client for each cluster, made on first use."""

    def __init__(self, connect: Callable[[ClusterRef], Client]) -> None:
        self._connect = connect
        self._apis: dict[ClusterRef, Api] = {}

    def __getitem__(self, cluster: ClusterRef) -> Api:
        if cluster not in self._apis:
            self._apis[cluster] = Api(self._connect(cluster))
        return self._apis[cluster]

    async def close(self) -> None:
        for api in self._apis.values():
            await api.client.close()
