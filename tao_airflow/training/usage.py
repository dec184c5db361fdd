"""When an attempt held GPUs, and what that cost."""

from collections import Counter
from collections.abc import Mapping

from tao_airflow.state.attempt import Attempt
from tao_airflow.state.usage import Rate, Span, Use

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
