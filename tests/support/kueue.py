"""Kueue's part for one namespace, as version 0.19 plays it. Its objects, its webhook's effect and the Jobs are real.

A Job with a queue gets a Workload, and is resumed when its GPUs fit the quota. An eviction sets `Evicted` and suspends
the Job. The quota is given back once no pod is active, though they may still be terminating.
"""

import asyncio
import base64
import json
import ssl
import threading
import time
from contextlib import suppress

from aiohttp import web

from tao_airflow.errors import TaoError
from tao_airflow.state.labels import KUEUE_QUEUE
from tao_airflow_sandbox import linux
from tao_airflow_sandbox.isolation import GATEWAY
from tests.support.builders import GPU
from tests.support.waiting import eventually

KINDS = {
    "Workload": ("kueue.x-k8s.io/v1beta2", "Namespaced"),
    "LocalQueue": ("kueue.x-k8s.io/v1beta2", "Namespaced"),
    "ClusterQueue": ("kueue.x-k8s.io/v1beta2", "Cluster"),
    "WorkloadPriorityClass": ("kueue.x-k8s.io/v1beta2", "Cluster"),
    "PodGroup": ("scheduling.volcano.sh/v1beta1", "Namespaced"),
    "Queue": ("scheduling.volcano.sh/v1beta1", "Cluster"),
}
PREEMPTION = (
    "Preempted to accommodate a workload (UID: 5c9e2a17-0b1d-4a44-9d0c-3f6f4f1f7a10, JobUID: 0d3b7c52-6e1f-4c0a-8a57-"
    "b1f2f0c9e6d4) due to prioritization in the ClusterQueue; preemptor path: /gpus; preemptee path: /gpus"
)
_WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"


def _plural(kind):
    return f"{kind.lower()}{'es' if kind.endswith('s') else 's'}"


def install_definitions(sandbox, kinds=KINDS):
    """By default Kueue's and Volcano's."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    for kind, (api_version, scope) in kinds.items():
        group, version = api_version.split("/")
        name = f"{_plural(kind)}.{group}"
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": name, "annotations": {"api-approved.kubernetes.io": "unapproved"}},
            "spec": {
                "group": group,
                "scope": scope,
                "names": {"kind": kind, "plural": _plural(kind)},
                "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
            },
        }
        sandbox.call(
            "PATCH", f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{name}?fieldManager=t", definition
        )
        eventually(lambda path=f"/apis/{api_version}", kind=kind: f'"{kind}"' in sandbox.read(path))


def put(space, kind, name, *, job=None, conditions=(), spec=None, **status):
    """A condition is its type, status, reason and message."""
    api_version, scope = KINDS[kind]
    owners = (
        [{"apiVersion": "batch/v1", "kind": "Job", "name": job["metadata"]["name"], "uid": job["metadata"]["uid"]}]
        if job
        else []
    )
    held = [dict(zip(("type", "status", "reason", "message"), each, strict=True)) for each in conditions]
    item = {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, "ownerReferences": owners}}
    place = f"/namespaces/{space.name}" if scope == "Namespaced" else ""
    path = f"/apis/{api_version}{place}/{_plural(kind)}/{name}?fieldManager=t&force=true"
    space.sandbox.call("PATCH", path, item | {"spec": spec or {}, "status": {"conditions": held, **status}})


class _Workload:
    def __init__(self):
        self.conditions, self.written = {}, None
        self.active, self.admitted_at, self.past_seconds, self.requeues = True, None, 0, 0

    def set(self, kind, status, reason, message=""):
        self.conditions[kind] = kind, str(status), reason, message

    @property
    def eviction(self):
        return self.conditions.get("Evicted") if self.conditions.get("Evicted", "  ")[1] == "True" else None


class Kueue:
    def __init__(self, space):
        self.holds = False  # As if others used the quota.
        self.manages_all = False  # manageJobsWithoutQueueName
        self.flavor_tolerations = []
        self.admitted = []  # The Jobs, each time that one was resumed.
        self._space, self._quotas, self._workloads = space, {}, {}
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._listener = linux.listen_in_network_of(space.sandbox.init_pid, GATEWAY)
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)
        self._thread.start()
        self._register_webhook()

    def close(self):
        self._space.sandbox.call("DELETE", f"{_WEBHOOKS}/{self._space.name}")
        self._closing.set()
        self._thread.join(30)

    def add_queue(self, name, gpus=16, *, inactive=None):
        cluster_queue = f"{self._space.name}-{name}"
        flavor = {"name": "gpus", "resources": [{"name": GPU, "nominalQuota": gpus}]}
        put(self._space, "ClusterQueue", cluster_queue, spec={"resourceGroups": [{"flavors": [flavor]}]})
        active = (
            ("False", inactive, "Can't submit new workloads to clusterQueue") if inactive else ("True", "Ready", "")
        )
        put(self._space, "LocalQueue", name, spec={"clusterQueue": cluster_queue}, conditions=[("Active", *active)])
        self._quotas[name] = gpus

    def evict(self, job_id, reason="Preempted", message=PREEMPTION, *, wait=True):
        """It stays out until `holds` is set to False."""
        with self._lock:
            workload, self.holds = self._workloads[job_id], True
            workload.active = not reason.startswith("Deactivated")
            workload.requeues += reason == "PodsReadyTimeout"
            workload.set("Evicted", True, reason, message)
        eventually(lambda: not wait or workload.admitted_at is None, what="the quota to be given back")

    def _register_webhook(self):
        space = self._space
        authority = base64.b64encode((space.sandbox.folder.run / "ca.crt").read_bytes()).decode()
        hook = {
            "name": "mjob.kueue.test",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": {"url": f"https://{GATEWAY}:{self._listener.getsockname()[1]}/", "caBundle": authority},
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": space.name}},
            "rules": [{"apiGroups": ["batch"], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["jobs"]}],
        }
        space.sandbox.call("POST", _WEBHOOKS, {"metadata": {"name": space.name}, "webhooks": [hook]})
        pod = {"spec": {"restartPolicy": "Never", "containers": [{"name": "a", "image": "a"}]}}
        job = {"metadata": {"name": "trial", "labels": {KUEUE_QUEUE: "any"}}, "spec": {"template": pod}}
        path = f"/apis/batch/v1/namespaces/{space.name}/jobs?dryRun=All"
        eventually(lambda: json.loads(space.sandbox.call("POST", path, job))["spec"]["suspend"], what="the webhook")

    async def _serve(self):
        tls, run = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), self._space.sandbox.folder.run
        tls.load_cert_chain(run / "server.crt", run / "server.key")
        server = web.ServerRunner(web.Server(self._mutate, access_log=None), shutdown_timeout=0.1)
        await server.setup()
        await web.SockSite(server, self._listener, ssl_context=tls).start()
        while not await asyncio.to_thread(self._closing.wait, 0.3):
            await asyncio.to_thread(self._reconcile_all)
        await server.cleanup()

    async def _mutate(self, request):
        review = await request.json()
        own = review["request"]["object"]["metadata"].get("labels", {})
        own = ({KUEUE_QUEUE: "default"} if "default" in self._quotas else {}) | own
        changes = {"/metadata/labels": own, "/spec/suspend": True} if KUEUE_QUEUE in own or self.manages_all else {}
        patch = json.dumps([{"op": "add", "path": path, "value": value} for path, value in changes.items()])
        answer = {"allowed": True, "patchType": "JSONPatch", "patch": base64.b64encode(patch.encode()).decode()}
        return web.json_response(review | {"response": answer | {"uid": review["request"]["uid"]}})

    def _reconcile_all(self):
        jobs = [
            job for job in self._space.get("jobs") if job["metadata"].get("labels", {}).get(KUEUE_QUEUE) in self._quotas
        ]
        live = [job for job in jobs if not _is_over(job)]
        for job in live:
            with self._lock, suppress(TaoError):  # It has changed or gone meanwhile.
                self._reconcile(job, live)

    def _reconcile(self, job, live):
        name = job["metadata"]["name"]
        workload = self._workloads.setdefault(name, _Workload())
        if workload.admitted_at and (eviction := workload.eviction):
            if job["spec"]["suspend"] and not job["status"].get("active"):
                workload.past_seconds += round(time.time() - workload.admitted_at)
                workload.set("QuotaReserved", False, "Pending", eviction[3])
                workload.set("Admitted", False, "NoReservation")
                workload.admitted_at = None
        elif not workload.admitted_at and workload.active:
            self._try_to_admit(job, workload, live)
        status = {"accumulatedPastExecutionTimeSeconds": workload.past_seconds}
        status |= {"requeueState": {"count": workload.requeues}, "conditions": list(workload.conditions.values())}
        if workload.written != (workload.active, status):
            put(self._space, "Workload", f"job-{name}", job=job, spec={"active": workload.active}, **status)
            workload.written = workload.active, status
        if job["spec"]["suspend"] == (runs := bool(workload.admitted_at and not workload.eviction)):
            job["spec"]["suspend"] = not runs
            if runs and _gpus(job) and not job["status"].get("startTime"):
                job["spec"]["template"]["spec"]["tolerations"] += self.flavor_tolerations
            self._space.sandbox.call("PUT", f"/apis/batch/v1/namespaces/{self._space.name}/jobs/{name}", job)
            self.admitted += [job] * runs

    def _try_to_admit(self, job, workload, live):
        quota, needed = self._quotas[job["metadata"]["labels"][KUEUE_QUEUE]], _gpus(job)
        holders = [each for each in live if self._workloads.get(each["metadata"]["name"], _Workload()).admitted_at]
        lacking = needed + (quota if self.holds else sum(map(_gpus, holders))) - quota
        if uncovered := sorted(_requests(job).keys() - {GPU}):
            why = f"resource {uncovered[0]} unavailable in ClusterQueue"
        elif needed and lacking > 0:
            why = f"insufficient unused quota for {GPU} in flavor gpus, {lacking} more needed"
        else:
            workload.conditions, workload.admitted_at = {}, time.time()
            for kind in ("QuotaReserved", "Admitted"):
                workload.set(kind, True, kind)
            return
        workload.set("QuotaReserved", False, "Pending", f"couldn't assign flavors to pod set main: {why}")


def _requests(job):
    return job["spec"]["template"]["spec"]["containers"][0].get("resources", {}).get("requests", {})


def _gpus(job):
    return int(_requests(job).get(GPU, 0)) * job["spec"]["parallelism"]


def _is_over(job):
    ended = any(each["type"] in ("Complete", "Failed") for each in job["status"].get("conditions", ()))
    return ended or "deletionTimestamp" in job["metadata"]
