"""What `TaoNotifier` does."""

from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from typing import Any
from urllib.parse import urlencode

from tao_airflow.compat.task_runner import masked
from tao_airflow.compat.users import triggering_user
from tao_airflow.concurrency import run_blocking
from tao_airflow.context import Context, open_context
from tao_airflow.errors import TaoError
from tao_airflow.job.credential_lint import scrub
from tao_airflow.reporting.notices.contents import attempt_notice, end_notice, whose
from tao_airflow.reporting.notices.sending import deliver, post_unsaved, save
from tao_airflow.settings import INTERACTIVE_OUTAGE_SECONDS
from tao_airflow.state.ids import is_id, is_sweep_id
from tao_airflow.state.lease import Host
from tao_airflow.state.notice import Notice
from tao_airflow.triggers.task_state import task_ref


def notify(conn_id: str, context: Mapping[str, Any]) -> None:
    run_blocking(_notify(conn_id, _subject_of(context), _task_notice(context), is_lost="next_job_id" in context))


async def _notify(conn_id: str, either_id: str | None, notice: Notice, *, is_lost: bool) -> None:
    async with AsyncExitStack() as stack:
        try:
            ctx = await stack.enter_async_context(open_context(Host.WORKER, outage_timeout=INTERACTIVE_OUTAGE_SECONDS))
            with suppress(TaoError):
                notice = (await _notice_of(ctx, either_id, is_lost=is_lost) if either_id else None) or notice
            letters = await save(ctx, conn_id, [notice])
        except TaoError:  # The store or the settings may be the very reason why the task has failed.
            await post_unsaved(conn_id, notice)
            return
        for letter in letters:
            try:
                await deliver(ctx, letter)
            except TaoError:
                if not ctx.settings.notify:  # No janitor looks for it.
                    await ctx.store.call(ctx.store.blocking.notices.discard, letter)
                raise


async def _notice_of(ctx: Context, either_id: str, *, is_lost: bool) -> Notice | None:
    if is_sweep_id(either_id):
        return end_notice(await ctx.store.sweep(either_id))
    if not is_lost:
        return end_notice(await ctx.store.latest_attempt(either_id))
    attempt = await ctx.store.attempt(either_id)
    return attempt_notice(attempt, attempt.outcome) if attempt.outcome else None


def _subject_of(context: Mapping[str, Any]) -> str | None:
    """The id of the task's job or sweep. A callback on the task's own worker needs no XCom for that."""
    if "next_job_id" in context:
        return str(context["attempt"]["id"])
    if either_id := getattr(getattr(context.get("task"), "_execution", None), "job_id", None):
        return str(either_id)
    with suppress(Exception):  # Not every process that runs callbacks can read XComs.
        instance = context["ti"]
        for key in ("id", "job_id"):
            if is_id(found := instance.xcom_pull(instance.task_id, key=key, map_indexes=instance.map_index)):
                return str(found)
    return None


def _task_notice(context: Mapping[str, Any]) -> Notice:
    """A DAG's own callback is given a reason, and perhaps no task."""
    dag, run_id, instance = context["dag"], context["run_id"], context.get("ti")
    run, task = context.get("dag_run"), task_ref(instance) if instance and "reason" not in context else None
    state = getattr(instance if task else run, "state", None)
    subject = f"Task {dag.dag_id}.{task.task_id}" if task else f"Run {run_id} of DAG {dag.dag_id}"
    title = f"{subject} has the state {getattr(state, 'value', state)}" if state else f"{subject} needs a look"
    cause = str(context.get("exception") or context.get("reason") or "").encode(errors="replace").decode()
    return Notice(
        key=f"task/{title}/{getattr(instance, 'id', None)}/{getattr(run, 'start_date', None)}",
        title=title,
        cause=scrub(masked(cause)),
        whose=whose(triggering_user(run) or dag.owner, None, task),
        page="?" + urlencode({"dag_id": dag.dag_id, "run_id": run_id}),
    )
