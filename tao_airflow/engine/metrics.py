"""What an attempt's end adds to Airflow's metrics. `docs/production.md` lists them."""

from tao_airflow.compat import metrics
from tao_airflow.state.attempt import Attempt
from tao_airflow.training.goodput import goodput, goodput_seconds
from tao_airflow.training.progress import Point, gpu_seconds, time_spent


def count_end(attempt: Attempt, history: list[Point], now: float) -> None:
    assert attempt.outcome
    dag_id = attempt.origin.dag_id if attempt.origin else "none"
    metrics.count("attempts.ended", state=attempt.outcome.state, reason=str(attempt.outcome.reason), dag_id=dag_id)
    metrics.count("gpu_seconds", round(gpu_seconds(attempt, now) - attempt.earlier.gpu_seconds), dag_id=dag_id)
    for phase, spent in time_spent(attempt, now).items():
        metrics.timing("attempts.duration", spent, phase=phase, dag_id=dag_id)
    seconds = goodput_seconds(attempt, history, now)
    for part, total in seconds.items():
        metrics.count("goodput_seconds", round(total - attempt.earlier.seconds.get(part, 0)), part=part, dag_id=dag_id)
    if (share := goodput(seconds)) is not None:
        metrics.gauge("goodput", share, dag_id=dag_id)
