"""The environment of a process that is to outlive this one. It blocks."""

import os
from contextlib import suppress

from tao_airflow.compat.connections import find_connection


def detached_environment(*conn_ids: str | None) -> dict[str, str]:
    """A task's child has no supervisor to ask, so it gets the Connections that it needs as variables."""
    if "AIRFLOW_CTX_TASK_ID" not in os.environ:
        return dict(os.environ)
    from airflow.sdk.exceptions import AirflowException, AirflowRuntimeError

    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("_AIRFLOW", "AIRFLOW_CTX_"))
    }
    # A task is given a database URL with which Airflow cannot be imported. This one is never opened.
    environment.pop("AIRFLOW__CORE__SQL_ALCHEMY_CONN", None)
    environment["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"] = f"sqlite:///{os.devnull}"
    for conn_id in filter(None, conn_ids):
        with suppress(AirflowException, AirflowRuntimeError):
            if connection := find_connection(conn_id):
                environment[f"AIRFLOW_CONN_{conn_id.upper()}"] = connection.as_json()
    return environment
