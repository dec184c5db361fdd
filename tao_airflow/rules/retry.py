"""Whether a failed attempt is followed by another, and what that one does differently."""

from dataclasses import dataclass

from tao_airflow.model.job import TaoJob
from tao_airflow.model.run import Run
from tao_airflow.rules.quantity import format_bytes, parse_quantity


@dataclass(frozen=True)
class Retry:
    memory: str | None
    avoid_nodes: list[str]
    retries_used: int


def plan_retry(job: TaoJob, run: Run) -> Retry | None:
    outcome = run.outcome
    if run.closed or outcome is None or outcome.err_class != "ERR_INFRA":
        return None
    if outcome.reason == "OOMKilled":
        return _with_more_memory(job, run)
    if job.queue and outcome.reason in ("Preempted", "Evicted") and not outcome.blames_node:
        return Retry(job.memory, run.avoid_nodes, run.retries_used)  # The queue took its GPUs back: no failure.
    if not outcome.retriable or run.retries_used >= job.max_infra_retries:
        return None
    blamed = [outcome.node] if outcome.blames_node and outcome.node else []
    return Retry(job.memory, sorted({*run.avoid_nodes, *blamed}), run.retries_used + 1)


def _with_more_memory(job: TaoJob, run: Run) -> Retry | None:
    if not job.memory or not job.max_memory:
        return None
    now, most = parse_quantity(job.memory), parse_quantity(job.max_memory)
    # Setting max_memory asks for these retries, also where infra_retries defaults to none.
    if now >= most or (job.infra_retries is not None and run.retries_used >= job.infra_retries):
        return None
    return Retry(format_bytes(min(2 * now, most)), run.avoid_nodes, run.retries_used + 1)
