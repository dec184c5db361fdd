"""When things happened to a job. Its record has the times at which they were noticed."""

from msgspec.structs import replace

from tao_airflow.state.attempt import Attempt
from tao_airflow.state.reasons import Reason
from tao_airflow.state.record import TERMINAL, Record, Transition, timestamp


def timeline(record: Record, attempt: Attempt | None) -> list[Transition]:
    """The start and the end have their real times. What was noticed only after the end did not happen to the job."""
    if not attempt or not record.transitions:
        return record.transitions
    starts = [timestamp(pod.started_at) for pod in attempt.pods.values() if pod.started_at]
    *before, end = record.transitions
    if end.state not in TERMINAL:
        return _with_real_start(record.transitions, starts)
    if starts and all(step.state != "RUNNING" for step in before):
        before.append(Transition(min(starts), "RUNNING", "It began to run.", end.source))
    before = _with_real_start(before, starts)
    if not attempt.ended_at or (attempt.outcome and attempt.outcome.reason == Reason.CLUSTER_GONE):
        return [*before, end]  # Nobody saw its real end.
    ended = min(timestamp(attempt.ended_at), end.ts)
    kept = [step for at, step in enumerate(before) if at == 0 or step.ts <= ended]
    return [replace(step, ts=min(step.ts, ended)) for step in (*kept, end)]


def _with_real_start(steps: list[Transition], starts: list[str]) -> list[Transition]:
    """A job runs from when its last rank has started."""
    at = next((at for at, step in enumerate(steps) if step.state == "RUNNING"), None)
    if at is None:
        return steps
    began = max((start for start in starts if start <= steps[at].ts), default=steps[at].ts)
    moved = [step if step.state == "UNKNOWN" else replace(step, ts=min(step.ts, began)) for step in steps[: at + 1]]
    return [*sorted(moved, key=lambda step: step.ts), *steps[at + 1 :]]
