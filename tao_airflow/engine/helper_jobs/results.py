"""Deletes or measures a results folder. A pod does it: only pods reach the volume, and the bucket as jobs do."""

import re

from tao_airflow.context import Context
from tao_airflow.engine.contact import require_same_cluster
from tao_airflow.engine.helper_jobs.placement import beside_results
from tao_airflow.engine.helper_jobs.runner import temporary_helper, watch_helper
from tao_airflow.errors import Refused
from tao_airflow.job.clouds import in_bucket
from tao_airflow.state.attempt import Attempt, Role
from tao_airflow.state.updates import LogFn, no_log
from tao_airflow.transfers.instructions import CONFIG, rclone_remote

_QUEUE_SECONDS = 60.0  # Somebody waits at the prompt.
_MEASURE_BUCKET = f'sh {CONFIG}/rclone.sh size --json "$1/"'
_MEASURE_VOLUME = """[ -e "$1" ] || { echo '"bytes":0'; exit; }
size=$(du -sk "$1") && echo "\\"bytes\\":$((${size%%[!0-9]*} * 1024))\""""


async def delete(ctx: Context, attempts: list[Attempt], log: LogFn) -> None:
    """The folder that these share. The caller has made sure that nothing needs it."""
    last = attempts[-1]
    command = ["sh", f"{CONFIG}/remove.sh", last.results_dir, *(each.id for each in attempts)]
    await _run(ctx, last, Role.RESULTS_REMOVER, command, f"Not all of {last.results_dir} could be deleted.", log, log)
    for each in attempts:
        await ctx.store.update_attempt(each.id, Attempt.mark_results_deleted)


async def measure(ctx: Context, attempt: Attempt) -> int | None:
    """In bytes."""
    folder = attempt.results_dir
    script, path = (_MEASURE_BUCKET, rclone_remote(folder)) if in_bucket(folder) else (_MEASURE_VOLUME, folder)
    command, lines = ["sh", "-c", script, "sh", path], list[object]()
    await _run(ctx, attempt, Role.RESULTS_READER, command, f"{folder} could not be measured.", no_log, lines.append)
    found = re.search(r'"bytes":([0-9]+)', "\n".join(map(str, lines)))
    return int(found[1]) if found else None


async def _run(
    ctx: Context, attempt: Attempt, role: Role, command: list[str], failure: str, log: LogFn, output: LogFn
) -> None:
    await require_same_cluster(ctx, attempt)
    job = await beside_results(ctx, attempt, command, queue_timeout=_QUEUE_SECONDS)
    async with temporary_helper(ctx, attempt, role, job) as helper:
        outcome = (await watch_helper(ctx, helper.id, log, output=output)).outcome
    assert outcome
    if outcome.state != "COMPLETE":
        evidence = "".join(f"\n  | {line}" for line in outcome.log_lines)
        raise Refused(f"{failure} {outcome.headline}{evidence}")
