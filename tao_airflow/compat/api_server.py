"""The API server's login, auth manager and database, for the page. It blocks."""

import json
from typing import Any

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.resource_details import AccessView, DagAccessEntity, DagDetails
from airflow.api_fastapi.auth.managers.simple.user import SimpleAuthManagerUser
from airflow.api_fastapi.core_api.security import GetUserDep
from airflow.models.dag import DagModel
from airflow.models.log import Log
from airflow.models.taskinstance import TaskInstance
from airflow.serialization.definitions.operatorlink import XComOperatorLink
from airflow.utils.session import create_session

from tao_airflow.state.task_ref import TaskRef

__all__ = ["AccessView", "DagAccessEntity", "GetUserDep", "get_auth_manager"]


def is_admin(user: Any) -> bool:
    if isinstance(user, SimpleAuthManagerUser):
        return (user.role or "").upper() == "ADMIN"
    # Auth managers have no word for an admin. Whoever may edit roles can grant themselves the rest.
    return get_auth_manager().is_authorized_custom_view(method="PUT", resource_name="Roles", user=user)


def dag_details(dag_id: str) -> DagDetails:
    return DagDetails(id=dag_id, team_name=DagModel.get_team_name(dag_id))


def add_audit_event(event: str, user: str, task: TaskRef | None, extra: dict[str, Any]) -> None:
    where: dict[str, Any] = {"dag_id": task.dag_id, "run_id": task.run_id, "task_id": task.task_id} if task else {}
    with create_session() as session:
        session.add(Log(event=event, owner=user, extra=json.dumps(extra), **where))


def read_xcom(operator: Any, ti_key: Any, key: str) -> str:
    return XComOperatorLink(key, key).get_link(operator, ti_key=ti_key, **_region_of(ti_key))


def _region_of(ti_key: Any) -> dict[str, Any]:
    """Airflow 3.4 finds a looped task's XComs by a region that it does not tell a plugin's link.

    The key of a task that is mapped within a loop fits one in each iteration, and then no XCom is found.
    """
    if not hasattr(TaskInstance, "region_id"):
        return {}
    names = {name: getattr(ti_key, name) for name in ("dag_id", "run_id", "task_id")}
    with create_session() as session:
        rows = session.query(TaskInstance.region_id).filter_by(**names, region_index=ti_key.map_index).all()
    return {"region_id": rows[0].region_id} if len(rows) == 1 else {}
