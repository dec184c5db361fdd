"""When things happened to a job. Its record has the times at which they were noticed."""

from msgspec.structs import replace

from tao_airflow.state.attempt import Attempt
from tao_airflow.state.record import TERMINAL, Record, Transition, timestamp


def timeline(record: Record, attempt: Attempt | None) -> list[Transition]:
    """A job that ended before anyone looked gets its Running step, and every job the time of its real end."""
    if not attempt or not attempt.ended_at or not record.transitions or record.transitions[-1].state not in TERMINAL:
        return record.transitions
    *before, end = record.transitions
    started = min((pod.started_at for pod in attempt.pods.values() if pod.started_at), default=None)
    if started and all(step.state != "RUNNING" for step in before):
        before.append(Transition(timestamp(started), "RUNNING", "It began to run.", end.source))
    ended = min(timestamp(attempt.ended_at), end.ts)
    steps = sorted((replace(step, ts=min(step.ts, ended)) for step in before), key=lambda step: step.ts)
    return [*steps, replace(end, ts=ended)]
