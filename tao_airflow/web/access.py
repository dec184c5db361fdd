"""Who may see and do what. Airflow's auth manager decides; a job has the rights of the DAG that started it."""

import asyncio
from functools import cached_property
from typing import Annotated, Literal
from urllib.parse import urlsplit

from fastapi import Depends, HTTPException, Request

from tao_airflow.addresses import airflow_url
from tao_airflow.compat.api_server import (
    AccessView,
    DagAccessEntity,
    GetUserDep,
    add_audit_event,
    dag_details,
    get_auth_manager,
    is_admin,
)
from tao_airflow.state.task_ref import TaskRef


class Visitor:
    """Its `may_` methods block on the auth manager. FastAPI makes one in a thread for each request."""

    def __init__(self, user: GetUserDep) -> None:
        self._user, self._manager = user, get_auth_manager()
        self._airflow = airflow_url()
        self._dag_ids = self._manager.get_authorized_dag_ids(user=user, method="GET")
        self.is_admin = is_admin(user)

    @cached_property
    def name(self) -> str:
        return str(self._user.get_name())

    def is_local(self, task: TaskRef) -> bool:
        """Another Airflow that shares the store may have a DAG of the same name."""
        return not task.airflow or not self._airflow or task.airflow.rstrip("/") == self._airflow

    def sees(self, task: TaskRef | None) -> bool:
        return self.is_admin or (task is not None and task.dag_id in self._dag_ids and self.is_local(task))

    def may_read_logs(self, task: TaskRef | None) -> bool:
        return self._may("GET", DagAccessEntity.TASK_LOGS, task)

    def may_cancel(self, task: TaskRef | None) -> bool:
        return self._may("PUT", DagAccessEntity.TASK_INSTANCE, task)

    def may_see_nodes(self) -> bool:
        return self._manager.is_authorized_view(access_view=AccessView.CLUSTER_ACTIVITY, user=self._user)

    async def audit(self, event: str, task: TaskRef | None, **details: str) -> None:
        local_task = task if task and self.is_local(task) else None
        await asyncio.to_thread(add_audit_event, event, self.name, local_task, details)

    def _may(self, method: Literal["GET", "PUT"], entity: DagAccessEntity, task: TaskRef | None) -> bool:
        if self.is_admin or task is None or not self.sees(task):
            return self.is_admin
        details = dag_details(task.dag_id)
        return self._manager.is_authorized_dag(method=method, access_entity=entity, details=details, user=self._user)


VisitorDep = Annotated[Visitor, Depends()]


async def refuse_cross_site(request: Request) -> None:
    """Browsers say where a request comes from; over plain HTTP only in `Origin`. Other clients send neither."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site is not None:
        allowed = site in ("same-origin", "none")
    else:
        hosts = {request.headers.get("host"), urlsplit(airflow_url()).netloc} - {""}
        allowed = origin is None or origin.partition("://")[2] in hosts
    if not allowed:
        raise HTTPException(403, "This request comes from another site, and was refused. Use the page in Airflow.")
