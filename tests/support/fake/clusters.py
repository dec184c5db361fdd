"""Two fake clusters, `on_prem` and `burst`, that share one store and can each be cut off."""

import asyncio
from types import SimpleNamespace

import aiohttp

from tao_airflow.context import Context
from tao_airflow.engine.planning import plan_job
from tao_airflow.errors import MissingConnection
from tao_airflow.job.model import parse_job
from tao_airflow.kube.api import ClusterPool
from tao_airflow.kube.client import Client
from tao_airflow.reporting.status import latest_status
from tao_airflow.settings import Settings
from tao_airflow.state import labels
from tao_airflow.state.sites import ClusterRef
from tao_airflow.store.async_store import AsyncStore
from tao_airflow.store.store import Store
from tao_airflow.supervisor import submitting
from tests.support import builders
from tests.support.fake.api_server import ApiServer, Reply, failure
from tests.support.fake.controllers import Controllers
from tests.support.fake.process import MemoryBackend, Process, Session, credentials
from tests.support.fake.world import FakeWorld, simulate

NAMES = ["on_prem", "burst"]
OUTAGE_SECONDS = 120


class _Controllers(Controllers):
    """Helpers succeed, and a job's pod leaves a checkpoint that is named after its attempt."""

    def __init__(self, api):
        super().__init__(api)
        own = self.command_of
        self.command_of = lambda pod: own(pod) if is_training(pod) else "sleep 1"
        self.runs = {}  # By attempt: when its pod began and ended, and its variables.

    def _set_state(self, pod, phase, state):
        if is_training(pod):
            job_id, now = pod["metadata"]["labels"]["job-name"], self._api.now()
            variables = {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}
            run = self.runs.setdefault(job_id, SimpleNamespace(began=now, ended=None, variables=variables))
            if (end := state.get("terminated")) and not run.ended:
                run.ended, end["message"] = now, f"{end['message']}checkpoint={job_id}.pt\n"
        super()._set_state(pod, phase, state)


def is_training(item):
    return not item["metadata"]["name"].startswith("tao-")


class FakeCluster:
    """`fault` is None, "refuses" or "hangs". `extra` is what its Connection holds."""

    def __init__(self, name, now):
        self.api, self.fault, self.requests = ApiServer(now), None, []
        self.controllers = _Controllers(self.api)
        self.api.objects["namespaces"]["tao"]["metadata"]["uid"] = f"uid-of-{name}"
        self.extra = {"server": f"https://{name}.invalid"}
        self.intercept = lambda method, path: None

    def handle(self, method, path, *rest):
        self.requests.append((method, path))
        if self.fault:
            return failure(503)
        if path.endswith("selfsubjectrulesreviews"):
            return Reply(201, {"status": {"resourceRules": [{"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"]}]}})
        reply = self.intercept(method, path) or self.api.handle(method, path, *rest)
        return reply if isinstance(reply.body, dict) else Reply(reply.status, self._until_cut(reply.body))

    async def _until_cut(self, chunks):
        async for chunk in chunks:
            if self.fault:
                raise aiohttp.ServerDisconnectedError
            yield chunk

    def fill(self):
        """With somebody else's pods."""
        for node in self.api.objects["nodes"]:
            pod = builders.pod(f"other-{node}", node, 8)
            pod["metadata"].setdefault("labels", {})
            self.api.add("pods", pod | {"status": {"phase": "Running"}})

    def empty(self):
        for pod in [pod for name, pod in self.api.objects["pods"].items() if name.startswith("other-")]:
            self.api.remove("pods", pod)

    def add_claim(self, name="data"):
        claim = {"metadata": {"name": name}, "spec": {"accessModes": ["ReadWriteMany"]}, "status": {"phase": "Bound"}}
        self.api.add("persistentvolumeclaims", claim)

    def jobs(self):
        return [name for plural, name in self.api.created if plural == "jobs" and not name.startswith("tao-")]

    def training_pods(self):
        pods = self.api.objects["pods"].values()
        return [pod for pod in pods if labels.STORE in pod["metadata"]["labels"] and is_training(pod)]


class _Session(Session):
    def __init__(self, cluster, process):
        super().__init__(cluster.handle, process)
        self._cluster = cluster

    async def request(self, *arguments, timeout, **options):  # noqa: ASYNC109
        if self._cluster.fault == "hangs":
            await asyncio.sleep(timeout.sock_read or 30)
            raise TimeoutError
        return await super().request(*arguments, timeout=timeout, **options)


class TwoClusters(FakeWorld):
    def __init__(self, faults):
        self.clusters = {name: FakeCluster(name, self.now) for name in NAMES}
        self.on_prem, self.burst = self.clusters.values()
        self._looked_at = NAMES[0]
        super().__init__(faults)
        self.settings = Settings(store="/store", namespace="tao", outage_timeout=OUTAGE_SECONDS, probe_paths=False)

    @property
    def cluster(self):
        return self.admin.clusters[ClusterRef(self._looked_at)]

    def _context(self, faults, _):
        process, timeout = Process(faults), self.settings.outage_timeout
        store = AsyncStore(Store(self.settings.store, MemoryBackend(self.files, process, self.now)), timeout)

        def load(ref, *_, **__):
            if ref.conn_id not in self.clusters:
                raise MissingConnection(f"Connection {ref.conn_id!r} is not defined here.")
            return SimpleNamespace(**vars(credentials()) | self.clusters[ref.conn_id].extra)

        def connect(ref):
            session = _Session(self.clusters.get(ref.conn_id, self.on_prem), process)
            return Client(ref, "test", timeout, load_credentials=load, session=session)

        return Context(self.settings, store, ClusterPool(connect), self.now, timeout)

    def job(self, command, **fields):
        usual = {"image": self.image, "secrets": {"KEY": "env:PATH"}, "clusters": NAMES, "gpu_count": 8}
        return parse_job(usual | {"name": "run", "command": command, "results_root": "s3://lake/results"} | fields)

    async def request(self, command, conn_id="kubernetes_default", **fields):
        """As `submit` does, up to the record and the Secret."""

        async def step(ctx):
            plan = await plan_job(ctx, self.job(command, **fields), conn_id)
            return (await submitting.open_checked(ctx, plan, self.log)).id

        with self.without_faults():
            return await self.run(step)

    async def status(self, job_id):
        return await self.admin.store.query(latest_status, job_id, self.now())

    async def until_status(self, job_id, text, **fields):
        async def found():
            status = await self.status(job_id)
            return text in status["message"] and fields.items() <= status.items() and status

        return await self.until(found)

    async def assert_clean(self):
        for cluster in self.clusters.values():
            cluster.fault = None
            cluster.empty()
        for name in NAMES:
            self._looked_at = name
            await super().assert_clean()
        assert not await self.waiting()

    async def close(self):
        for controllers in (self.controllers, self.on_prem.controllers, self.burst.controllers):
            await controllers.close()


def on_two_clusters(scenario, faults=None):
    return simulate(scenario, faults, TwoClusters)
