"""Whether a failed attempt is followed by another, and what that one does differently."""

import random
from dataclasses import dataclass

from tao_airflow.job.quantity import format_bytes, parse_quantity
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.reasons import Reason

# What failed lies outside the job's nodes, so a retry at once would meet it again. Two are in `log_rules.yaml`.
_SERVICE_FAULTS = ("ServiceFault", "StorageFault", Reason.FETCH_FAILED, Reason.UPLOAD_FAILED)
_FIRST_BACKOFF_SECONDS, _BACKOFF_FACTOR, _MAX_BACKOFF_SECONDS = 15.0, 4, 900.0


@dataclass(frozen=True)
class Retry:
    memory: str | None
    avoid_nodes: list[str]
    retries_used: int
    backoff_seconds: float = 0.0


def plan_retry(attempt: Attempt) -> Retry | None:
    """Progress refills the budget. It also ends the job's own memory of nodes, which all jobs' list then keeps."""
    outcome, memory = attempt.outcome, attempt.job.get("memory")
    if attempt.runs_once or attempt.retries_blocked or outcome is None or outcome.err_class != "ERR_INFRA":
        return None
    used, avoided = (0, []) if attempt.progressed else (attempt.earlier.retries_used, attempt.avoidance.own_nodes)
    if attempt.gpus and attempt.gpus.throttled_nodes:
        avoided = sorted({*avoided, *attempt.gpus.throttled_nodes})
    if outcome.reason == Reason.OOM_KILLED:  # These end at max_memory, and so need no budget.
        more = _more_memory(memory, attempt.job.get("max_memory"))
        return Retry(more, avoided, used) if more else None
    gave_way = outcome.reason == Reason.PREEMPTED or (attempt.job.get("queue") and outcome.reason == Reason.EVICTED)
    if gave_way and not outcome.blames_node:
        return Retry(memory, avoided, used)
    if not outcome.retriable or used >= attempt.job_field("infra_retries"):
        return None
    blamed = [outcome.node] if outcome.blames_node and outcome.node else []
    backoff = _backoff(attempt.id, used) if outcome.reason in _SERVICE_FAULTS else 0.0
    return Retry(memory, sorted({*avoided, *blamed}), used + 1, backoff)


def why_no_retry(attempt: Attempt) -> str:
    """A sentence, if its kind of fault is retried and only `infra_retries` has ruled that out."""
    outcome = attempt.outcome
    if not (attempt.finalized and outcome and outcome.retriable) or attempt.retries_blocked or plan_retry(attempt):
        return ""
    allowed = attempt.job_field("infra_retries")
    return f"It is not tried again, as infra_retries is {allowed}{', and they are used up' * bool(allowed)}."


def needs_no_more_care(attempt: Attempt) -> bool:
    """This attempt is over, and none that does not exist yet will follow it."""
    return attempt.is_over and (bool(attempt.retried_by) or plan_retry(attempt) is None)


def _backoff(attempt_id: str, retries_used: int) -> float:
    """Jobs that one fault has struck do not all come back at the same moment."""
    seconds = min(_FIRST_BACKOFF_SECONDS * _BACKOFF_FACTOR**retries_used, _MAX_BACKOFF_SECONDS)
    return float(round(seconds * random.Random(attempt_id).uniform(1, 1.25)))


def _more_memory(memory: str | None, max_memory: str | None) -> str | None:
    if not memory or not max_memory:
        return None
    now, most = parse_quantity(memory), parse_quantity(max_memory)
    return format_bytes(min(2 * now, most)) if now < most else None
