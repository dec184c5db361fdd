"""A job's stacks for whoever asks: as they are now, or as they were when a timeout ended it."""

from typing import Any

import msgspec

from tao_airflow.context import Context
from tao_airflow.engine.diagnosis.stacks import Stacks
from tao_airflow.engine.observer import observe_once
from tao_airflow.engine.opening import require_same_cluster
from tao_airflow.engine.stacks import running_pods, stacks_file, take_stacks
from tao_airflow.errors import Refused
from tao_airflow.state.record import timestamp


async def stacks_of(ctx: Context, job_id: str, *, exact: bool = False) -> dict[str, Any]:
    attempt = await (ctx.store.attempt if exact else ctx.store.latest_attempt)(job_id)
    if not attempt.outcome:
        await require_same_cluster(ctx, attempt)
        attempt, _ = await observe_once(ctx, attempt)
    if is_live := bool(running_pods(attempt)) and not attempt.finalized:
        stacks = await take_stacks(ctx, attempt)
    elif saved := await ctx.store.read_json(stacks_file(attempt.id)):
        stacks = msgspec.convert(saved, Stacks)
    elif attempt.outcome:
        earlier = " `--exact` with an earlier attempt's id shows that one's." * bool(attempt.retry_of)
        raise Refused(f"Job {attempt.id} has ended as {attempt.outcome.reason}, and no stacks were taken.{earlier}")
    else:
        why = f" {attempt.wait.reason}: {attempt.wait.message}" if attempt.wait else ""
        raise Refused(f"Job {attempt.id} has no running pod yet.{why}")
    about = {"id": attempt.id, "live": is_live, "at": timestamp(stacks.at), "text": "\n".join(stacks.lines())}
    return dict(msgspec.to_builtins(stacks)) | about
