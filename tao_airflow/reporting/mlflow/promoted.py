"""Brings the marks of promoted models up to date. An alias set by hand, or an earlier release, has left none."""

from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field

from tao_airflow.context import Context
from tao_airflow.errors import MissingConnection, TaoError
from tao_airflow.reporting.mlflow.api import Mlflow, connect
from tao_airflow.reporting.mlflow.registry import Version
from tao_airflow.store.promoted import PromotedModel, read_promoted, update_promoted

_DEFAULT_CONN_ID = "mlflow_default"


@dataclass
class Registries:
    """What they have said."""

    unmarked: list[PromotedModel] = field(default_factory=list)
    deleted: list[PromotedModel] = field(default_factory=list)
    never_asked: dict[str, TaoError] = field(default_factory=dict)  # By Connection. Their models are not known.

    def doubt_about(self, tracked_by: str | None) -> TaoError | None:
        """Most sites have no MLflow, so a missing Connection counts only for the jobs that name it."""
        for conn_id, error in self.never_asked.items():
            if conn_id == tracked_by or not isinstance(error, MissingConnection):
                return error
        return None


async def ask_registries(ctx: Context, conn_ids: Iterable[str] = (), *, save: bool) -> Registries:
    marks, said, asked = await ctx.store.query(read_promoted), Registries(), []
    for conn_id in sorted({_DEFAULT_CONN_ID, *conn_ids, *marks.asked, *(each.conn_id for each in marks.models)}):
        try:
            async with connect(conn_id) as mlflow:
                await _compare(mlflow, conn_id, marks.models, said)
            asked.append(conn_id)
        except TaoError as error:
            if conn_id not in marks.asked_for_all:
                said.never_asked[conn_id] = error
    if save and asked:
        await ctx.store.query(update_promoted, said.unmarked, said.deleted, asked)
    return said


async def _compare(mlflow: Mlflow, conn_id: str, marks: list[PromotedModel], said: Registries) -> None:
    ours = {(each.name, each.number): each async for each in _versions_from_jobs(mlflow)}
    kept = {key for key, each in ours.items() if not each.has_copy}
    for name in sorted({name for name, _ in ours}):
        kept |= {(name, number) for number in (await mlflow.aliases(name)).values()} & ours.keys()
    for key in sorted(kept):
        said.unmarked.append(PromotedModel(conn_id, mlflow.registry, *key, str(ours[key].job_id), ours[key].source))
    for mark in marks:
        # A search leaves out what the login may not read, so only this answer says that a version is gone.
        is_missed = mark.registry == mlflow.registry and (mark.name, mark.version) not in ours
        if is_missed and not await mlflow.find("model-versions/get", name=mark.name, version=mark.version):
            said.deleted.append(mark)


async def _versions_from_jobs(mlflow: Mlflow) -> AsyncIterator[Version]:
    query = {"filter": "tags.`tao.job_id` LIKE '%'", "max_results": "1000"}
    while True:
        page = await mlflow.find("model-versions/search", **query)
        for each in page.get("model_versions", ()):
            yield Version.of(each)
        if not (token := page.get("next_page_token")):
            return
        query["page_token"] = token
