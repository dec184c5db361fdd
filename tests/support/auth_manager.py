"""Airflow's simple auth manager, with two users whose rights depend on the DAG, as they do under FAB or Keycloak."""

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class PerDagAuthManager(SimpleAuthManager):
    def is_authorized_dag(self, *, user, access_entity=None, details=None, **rest):
        if user.username == "outsider" and details and details.id == "tao_manual":
            return False
        if user.username == "no_logs" and access_entity == DagAccessEntity.TASK_LOGS:
            return False
        return super().is_authorized_dag(user=user, access_entity=access_entity, details=details, **rest)
