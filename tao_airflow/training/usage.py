"""For how long an attempt waited, ran and held GPUs, and what that cost."""

from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import datetime

from tao_airflow.state.attempt import Attempt
from tao_airflow.state.lease import Holders, is_unwatched
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.state.record import Record
from tao_airflow.state.usage import Rate, Span, Use
from tao_airflow.training.metrics.points import Point

_OTHER_PRODUCTS = "default"


def gpu_spans(attempt: Attempt, now: float) -> list[Span]:
    """A pod holds its GPUs from the moment that a kubelet takes it."""
    end, gpus = attempt.ended_at or now, attempt.gpus_per_pod
    pods = Counter(
        (pod.placed_at, pod.ended_at or end, attempt.rates.get(pod.node or "", Rate()))
        for pod in attempt.pods.values()
        if pod.placed_at
    )
    if unseen := attempt.seen.unseen_seconds:  # Only its length is known.
        start = attempt.submitted_at or attempt.requested_at
        pods[start, start + unseen, attempt.rates.get("", Rate())] += int(attempt.job_field("num_nodes"))
    return [
        Span(start, stop, count * gpus, rate.product, rate.price)
        for (start, stop, rate), count in pods.items()
        if gpus and stop > start
    ]


def known_until(record: Record, attempt: Attempt, history: list[Point], holders: Holders | None, now: float) -> float:
    """Up to when its time counts. Without contact, or without a watcher among `holders`, its pods may be long gone."""
    if attempt.ended_at or not attempt.job_uid:
        return now
    if record.state == "UNKNOWN" and record.transitions:
        return min(datetime.fromisoformat(record.transitions[-1].ts).timestamp(), now)
    if holders is None or not is_unwatched(attempt, holders, now):
        return now
    signs = [attempt.pods_seen_at, attempt.submitted_at or 0, *(point.get("at", 0) for point in history)]
    signs += [at or 0 for pod in attempt.pods.values() for at in (pod.placed_at, pod.started_at, pod.ended_at)]
    return min(max(signs), now)


def gpu_seconds(attempt: Attempt, now: float) -> float:
    """Of this attempt and those before it."""
    return attempt.earlier.gpu_seconds + own_gpu_seconds(attempt, now)


def own_gpu_seconds(attempt: Attempt, now: float) -> float:
    return sum((span.gpu_seconds for span in gpu_spans(attempt, now)), 0.0)


def time_spent(attempt: Attempt, now: float) -> dict[str, float]:
    """Seconds that this attempt spent waiting for GPUs, starting, and running."""
    end = attempt.ended_at or now
    pods = list(attempt.pods.values())
    first = _earliest(pod for pod in pods if pod.started_at) or _earliest(pods)
    placed = min((first.placed_at if first else None) or end, end)
    started = min((first.started_at if first else None) or end, end)
    was_suspended = attempt.wait or len(pods) > attempt.job_field("num_nodes") or attempt.seen.unseen_seconds
    running = seconds_running(pods, end) + attempt.seen.unseen_seconds if was_suspended else end - started
    starting = started - placed
    spans = {"waiting": end - attempt.requested_at - starting - running, "starting": starting, "running": running}
    return {phase: round(max(span, 0.0), 1) for phase, span in spans.items()}


def seconds_running(pods: Iterable[PodFacts], now: float) -> float:
    """For how long any of them ran."""
    total, until = 0.0, 0.0
    for start, end in sorted((pod.started_at, pod.ended_at or now) for pod in pods if pod.started_at):
        total, until = total + max(end - max(start, until), 0.0), max(until, end)
    return total


def _earliest(pods: Iterable[PodFacts]) -> PodFacts | None:
    return min((pod for pod in pods if pod.placed_at), key=lambda pod: pod.placed_at or 0.0, default=None)


def nodes_of(attempt: Attempt) -> set[str]:
    """The empty name stands for those of a run that nobody saw."""
    seen = {pod.node or "" for pod in attempt.pods.values() if pod.placed_at}
    return seen | {""} if attempt.seen.unseen_seconds else seen


def price_of(product: str | None, prices: Mapping[str, float]) -> float | None:
    return prices.get(product or _OTHER_PRODUCTS, prices.get(_OTHER_PRODUCTS))


def tells_products_apart(prices: Mapping[str, float]) -> bool:
    return bool(prices.keys() - {_OTHER_PRODUCTS})


def rates_of(attempt: Attempt, labels: Mapping[str, str], prices: Mapping[str, float]) -> dict[str, Rate]:
    """`labels` has the product of each node that names one. Without `prices`, those that it has stand."""
    if attempt.rates_are_final or not prices:
        return attempt.rates
    products = {node: rate.product for node, rate in attempt.rates.items() if rate.product} | dict(labels)
    otherwise = (attempt.gpus and attempt.gpus.product) or None
    named = {node: products.get(node, otherwise) for node in sorted(nodes_of(attempt))}
    return {node: Rate(product, price_of(product, prices)) for node, product in named.items()}


def is_priced(attempt: Attempt) -> bool:
    """By all that is known of its GPUs."""
    is_named = attempt.gpus and attempt.gpus.product
    rates = map(attempt.rates.get, nodes_of(attempt))
    return all(rate and (rate.product or not is_named) for rate in rates)


def own_cost(attempt: Attempt, now: float) -> float | None:
    """None unless it has held GPUs, and all of them have a price."""
    spans = gpu_spans(attempt, now)
    if not spans or any(span.price is None for span in spans):
        return None
    return round(sum(span.gpu_seconds / 3600 * (span.price or 0) for span in spans), 6)


def cost(attempt: Attempt, now: float) -> float | None:
    """Of this attempt and those before it."""
    own, earlier = own_cost(attempt, now), attempt.earlier
    if not earlier.gpu_seconds:
        return own
    if earlier.cost is None or (own is None and gpu_spans(attempt, now)):
        return None
    return round(earlier.cost + (own or 0), 6)


def use_of(attempt: Attempt, job: Attempt, now: float) -> Use | None:
    """`job` is the attempt itself, or the one that a helper ran for. None if it held no GPU."""
    if not (spans := gpu_spans(attempt, now)):
        return None
    task, idle = job.owner or job.origin, attempt.gpus.idle_gpu_hours if attempt.gpus else None
    dag_id, airflow = (task.dag_id, task.airflow) if task else (None, "")
    tags = job.job.get("tags") or {}
    ended_at, cluster = attempt.ended_at or now, attempt.cluster.conn_id
    return Use(attempt.id, ended_at, job.team, job.user, dag_id, airflow, tags, idle, tuple(spans), cluster)
