"""Reads the runtime that a TrainJob refers to."""

from tao_airflow.concurrency import run_blocking
from tao_airflow.errors import Unavailable
from tao_airflow.job.documents.nested import Json
from tao_airflow.job.kubeflow import FindRuntime
from tao_airflow.kube.api import Api
from tao_airflow.kube.client import ApiError, Client
from tao_airflow.loading.connection_defaults import clusters_in_force
from tao_airflow.settings import INTERACTIVE_OUTAGE_SECONDS, Settings
from tao_airflow.state.lease import Host
from tao_airflow.state.sites import ClusterRef


def runtimes_at(conn_id: str, settings: Settings, host: Host) -> FindRuntime:
    """From the first of the job's clusters that has it. An outage raises `Unavailable` rather than pass for absence."""

    async def read(conn_id: str, kind: str, namespace: str | None, name: str) -> Json | str:
        timeout = min(settings.outage_timeout, INTERACTIVE_OUTAGE_SECONDS)
        client = Client(ClusterRef(conn_id, settings.context), host, timeout)
        try:
            namespace = namespace or (await client.credentials()).namespace or settings.namespace
            found = await Api(client).get(kind, namespace if kind == "TrainingRuntime" else None, name)
        except ApiError as error:
            if error.status != 403:
                raise
            return "may not be read in the cluster (`tao-airflow rbac` prints the permission)"
        finally:
            await client.close()
        return found or "not in the cluster either"

    async def read_first(kind: str, namespace: str | None, name: str, clusters: list[str]) -> Json | str:
        outage = None
        for each in clusters_in_force(clusters, conn_id, settings.job_defaults) or [conn_id]:
            try:
                if not isinstance(found := await read(each, kind, namespace, name), str):
                    return found
            except Unavailable as error:
                outage = error
        if outage:
            raise outage
        return found

    return lambda *wanted: run_blocking(read_first(*wanted))
