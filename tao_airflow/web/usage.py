"""What the jobs that a visitor may see have used."""

import asyncio
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Depends, Response

from tao_airflow.engine.pricing import current_prices
from tao_airflow.reporting.spreadsheet import to_csv
from tao_airflow.reporting.usage import FIGURES, UsageQuery, usage_chart, usage_rows
from tao_airflow.state.task_ref import TaskRef
from tao_airflow.state.usage import Use
from tao_airflow.store.usage import read_uses
from tao_airflow.web.access import VisitorDep
from tao_airflow.web.service import ServiceDep

router = APIRouter()


class _Report(NamedTuple):
    query: UsageQuery
    uses: list[Use]
    rows: list[dict[str, Any]]
    warnings: list[str]


async def _report(
    service: ServiceDep, visitor: VisitorDep, by: str = "team", since: str = "", until: str = ""
) -> _Report:
    ctx, query, warnings = service.ctx, UsageQuery.parse(by, since, until), list[str]()

    def warn(line: object) -> None:
        """A warning may name another DAG's job."""
        if visitor.is_admin:
            warnings.append(str(line).removeprefix("Warning: "))
        else:
            warnings[:] = ["The figures may be incomplete. This page tells an admin why."]

    def of_visible(uses: list[Use]) -> _Report:
        dags = {(use.airflow, use.dag_id) for use in uses}
        seen = {(url, dag_id) for url, dag_id in dags if visitor.sees(TaskRef(url, dag_id, "", "") if dag_id else None)}
        visible = [use for use in uses if (use.airflow, use.dag_id) in seen]
        return _Report(query, visible, usage_rows(visible, query, prices), warnings)

    prices, now = await current_prices(ctx, warn), ctx.now()
    return await asyncio.to_thread(of_visible, await read_uses(ctx.store, prices, min(query.since, now), now, warn))


@router.get("/usage")
def show_usage(report: Annotated[_Report, Depends(_report)], visitor: VisitorDep) -> dict[str, Any]:
    query, uses, rows, warnings = report
    chart = usage_chart(uses, query, [row[query.by] for row in rows])
    tags = sorted({key for use in uses for key in use.tags})
    return {
        "by": query.by,
        "rows": rows,
        "chart": chart,
        "tags": tags,
        "warnings": warnings[:10],
        "sees_all": visitor.is_admin,
    }


@router.get("/usage.csv")
def download_usage(report: Annotated[_Report, Depends(_report)]) -> Response:
    headers = {"Content-Disposition": 'attachment; filename="tao-usage.csv"'}
    return Response(to_csv([report.query.by, *FIGURES], report.rows), media_type="text/csv", headers=headers)
