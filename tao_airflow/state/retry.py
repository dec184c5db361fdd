"""Whether a failed attempt is followed by another, and what that one does differently."""

from dataclasses import dataclass

from tao_airflow.job.model import TaoJob
from tao_airflow.job.quantity import format_bytes, parse_quantity
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.reasons import Reason


@dataclass(frozen=True)
class Retry:
    memory: str | None
    avoid_nodes: list[str]
    retries_used: int


def plan_retry(job: TaoJob, attempt: Attempt) -> Retry | None:
    """Progress refills the budget. It also ends the job's own memory of nodes, which all jobs' list then keeps."""
    outcome = attempt.outcome
    if attempt.retries_blocked or outcome is None or outcome.err_class != "ERR_INFRA":
        return None
    used, avoided = (0, []) if attempt.progressed else (attempt.retries_used, attempt.avoid_nodes)
    if outcome.reason == Reason.OOM_KILLED:
        memory = _more_memory(job, used)
        return Retry(memory, avoided, used + 1) if memory else None
    gave_way = outcome.reason == Reason.PREEMPTED or (job.queue and outcome.reason == Reason.EVICTED)
    if gave_way and not outcome.blames_node and job.may_run_again:
        return Retry(job.memory, avoided, used)
    if not outcome.retriable or used >= job.max_infra_retries:
        return None
    blamed = [outcome.node] if outcome.blames_node and outcome.node else []
    return Retry(job.memory, sorted({*avoided, *blamed}), used + 1)


def _more_memory(job: TaoJob, retries_used: int) -> str | None:
    if not job.memory or not job.max_memory:
        return None
    now, most = parse_quantity(job.memory), parse_quantity(job.max_memory)
    # Setting max_memory asks for these retries, also where infra_retries defaults to none.
    if now >= most or (job.infra_retries is not None and retries_used >= job.infra_retries):
        return None
    return format_bytes(min(2 * now, most))
