"""Connections and Variables. Airflow is imported on first use, which spares most commands a second. It blocks."""

import os
from contextlib import suppress
from typing import Any


def find_connection(conn_id: str) -> Any:
    """None if there is none, which is also Airflow's answer while its secrets backend is down."""
    from airflow.sdk import BaseHook
    from airflow.sdk.exceptions import AirflowNotFoundException

    try:
        return BaseHook.get_connection(conn_id)
    except AirflowNotFoundException:
        return None


def find_variable(key: str) -> Any:
    from airflow.sdk import Variable

    return Variable.get(key, default=None)


def missing_connection(conn_id: str) -> str:
    return (
        f"Connection {conn_id!r} is not defined here. Add it to Airflow. The command line does not read Airflow's "
        f"database: set AIRFLOW_CONN_{conn_id.upper()} or use a secrets backend."
    )


def detached_environment(*conn_ids: str | None) -> dict[str, str]:
    """For a process that outlives this one. A task's child has no supervisor to ask, and gets these as variables."""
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
