"""Airflow kills a stopped task five seconds after its signal, and a trainer may take minutes to save a checkpoint."""

import os
import subprocess
import sys
from contextlib import suppress

from airflow.sdk import BaseHook
from airflow.sdk.exceptions import AirflowException, AirflowRuntimeError

from tao_airflow.model.run import Run
from tao_airflow.store.store import Store


def finish_elsewhere(run: Run, store: Store) -> None:
    """Starts `tao-airflow cancel` in a session of its own. If that dies too, the janitor finishes the stop."""
    if run.settled:
        return
    environment = {name: value for name, value in os.environ.items() if not name.startswith("_AIRFLOW")}
    for conn_id in filter(None, (run.cluster.conn_id, store.conn_id)):
        with suppress(AirflowException, AirflowRuntimeError):  # The default Connection need not exist.
            environment[f"AIRFLOW_CONN_{conn_id.upper()}"] = BaseHook.get_connection(conn_id).as_json()
    quiet = subprocess.DEVNULL
    command = [sys.executable, "-m", "tao_airflow.cli", "cancel", run.id]
    subprocess.Popen(command, env=environment, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)
