"""Refuses before a training the registry that a later task could not promote its model in."""

import asyncio
from contextlib import suppress

from jinja2 import TemplateError

from tao_airflow.compat.connections import find_connection
from tao_airflow.operators.steps.execution import Execution
from tao_airflow.reporting.mlflow.api import refuse_unity_catalog


async def check_later_registries(run: Execution) -> None:
    for task in run.task.get_flat_relatives(upstream=False):
        if not getattr(getattr(task, "operator_class", task), "promotes", False):
            continue
        arguments = getattr(task, "partial_kwargs", None) or vars(task)
        if isinstance(conn_id := arguments.get("mlflow_conn_id", "mlflow_default"), str):
            with suppress(TemplateError, LookupError):  # It may need what has yet to run.
                conn_id = str(await asyncio.to_thread(run.task.render_template, conn_id, run.context))
                if connection := await asyncio.to_thread(find_connection, conn_id):
                    refuse_unity_catalog(connection)
