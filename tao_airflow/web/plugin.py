"""Every Airflow process loads this, so all that only the API server needs is imported when it is asked for."""

import logging
from functools import cached_property
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator, BaseOperatorLink
from airflow.sdk.plugins_manager import AirflowPlugin

import tao_airflow
from tao_airflow.addresses import LINK_NAME, PREFIX, ROUTE, framed_path, job_or_run_path, page_path
from tao_airflow.state.ids import is_id

if TYPE_CHECKING:
    from airflow.sdk.types import TaskInstanceKey

_OTHER_VIEWS = {"TaoCapacitySensor": "cluster", "TaoJanitorOperator": ""}


class TaoJobLink(BaseOperatorLink):
    """A link declared on an operator is saved only when its task ends. This one is worked out on each request."""

    name = LINK_NAME

    @cached_property
    def operators(self) -> list[type[BaseOperator]]:  # type: ignore[override]
        from tao_airflow.operators.function import TaoFunctionOperator  # noqa: PLC0415

        exported = [getattr(tao_airflow, name) for name in tao_airflow.__all__ if name.endswith(("Operator", "Sensor"))]
        return [*exported, TaoFunctionOperator]

    def get_link(self, operator: BaseOperator, *, ti_key: "TaskInstanceKey") -> str:
        from tao_airflow.compat.api_server import read_xcom  # noqa: PLC0415

        job_id = read_xcom(operator, ti_key, "id") if operator.task_type == "TaoSweepOperator" else None
        job_id = job_id or read_xcom(operator, ti_key, "job_id")
        if not is_id(job_id) and operator.task_type in _OTHER_VIEWS:
            return framed_path(_OTHER_VIEWS[operator.task_type])
        return job_or_run_path(job_id, ti_key)


class TaoPlugin(AirflowPlugin):
    name = "tao_airflow"

    def __init__(self) -> None:
        self.operator_extra_links = [TaoJobLink()]
        view = {"name": "TAO jobs", "href": page_path(), "url_route": ROUTE, "destination": "nav"}
        self.external_views = [view | {"icon": page_path("assets/icon.svg"), "nav_top_level": True}]

    @cached_property
    def fastapi_apps(self) -> list[Any]:  # type: ignore[override]
        try:
            from tao_airflow.web.app import create_app  # noqa: PLC0415

            return [{"name": "TAO jobs", "url_prefix": PREFIX, "app": create_app()}]
        except Exception:  # It builds on Airflow's internals, and must not take a newer API server down with it.
            logging.getLogger(__name__).exception("The TAO jobs page is off. Upgrade tao-airflow to suit this Airflow.")
            return []
