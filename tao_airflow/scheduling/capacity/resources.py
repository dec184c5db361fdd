"""What a pod takes from a node, added up as the scheduler does it."""

import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, Literal

from tao_airflow.job.documents.nested import Json
from tao_airflow.job.quantity import format_bytes, parse_quantity

Amounts = dict[str, int]
"""Resources by name: `cpu` in thousandths of a core, all others in whole bytes or devices."""

# A host port is counted like a device of which every node has one.
HOST_PORT = "host port "


def amounts(quantities: Mapping[str, Any] | None) -> Amounts:
    return {name: _amount(name, quantity) for name, quantity in (quantities or {}).items()}


@lru_cache(maxsize=4096)  # A cluster's many pods repeat a few quantities.
def _amount(name: str, quantity: str) -> int:
    return math.ceil(parse_quantity(quantity) * (1000 if _is_cpu(name) else 1))


def _is_cpu(name: str) -> bool:
    return name in ("cpu", "requests.cpu", "limits.cpu")


def format_amount(name: str, amount: int) -> str:
    """An amount as a quantity for people to read. Odd sizes are rounded down, so that they still fit."""
    if _is_cpu(name):
        return f"{amount / 1000:.3f}".rstrip("0").rstrip(".")
    if not name.removeprefix("requests.").removeprefix("limits.").startswith(("memory", "ephemeral-", "hugepages-")):
        return str(amount)
    if amount >= 2**30 and amount % 10**9:
        return f"{amount * 100 // 2**30 / 100:.2f}".rstrip("0").rstrip(".") + "Gi"
    return format_bytes(amount)


def add(total: Amounts, more: Amounts) -> None:
    for name, amount in more.items():
        total[name] = total.get(name, 0) + amount


def highest(*candidates: Amounts) -> Amounts:
    result: Amounts = {}
    for candidate in candidates:
        for name, amount in candidate.items():
            result[name] = max(result.get(name, 0), amount)
    return result


def containers_of(spec: Json) -> list[Json]:
    return [*(spec.get("initContainers") or ()), *(spec.get("containers") or ())]


def stated(holder: Json, kind: Literal["requests", "limits"]) -> Amounts:
    """The requests or limits that a container, a container's status or a pod spec states itself."""
    return amounts((holder.get("resources") or {}).get(kind))


def container_total(spec: Json, kind: Literal["requests", "limits"], statuses: Iterable[Json] = ()) -> Amounts:
    """The peak over a pod's life: init containers run one by one, beside the sidecars that started before them."""
    # While a container is resized in place, the larger of its old and new size is held.
    held = {status.get("name"): stated(status, kind) for status in statuses}

    def size(container: Json) -> Amounts:
        own, actual = stated(container, kind), held.get(container.get("name"))
        return highest(own, actual) if actual and actual != own else own

    running: Amounts = {}
    peak: Amounts = {}
    for container in spec.get("initContainers") or ():
        if container.get("restartPolicy") == "Always":
            add(running, size(container))
        else:
            step = stated(container, kind)
            add(step, running)
            peak = highest(peak, step)
    for container in spec.get("containers") or ():
        add(running, size(container))
    return highest(running, peak) if peak else running


def pod_requests(spec: Json, statuses: Iterable[Json] = ()) -> Amounts:
    total = container_total(spec, "requests", statuses) | stated(spec, "requests")
    add(total, amounts(spec.get("overhead")))
    return total


def pod_limits(spec: Json) -> Amounts:
    total = container_total(spec, "limits") | stated(spec, "limits")
    add(total, {name: amount for name, amount in amounts(spec.get("overhead")).items() if total.get(name)})
    return total


def footprint(spec: Json, statuses: Iterable[Json] = ()) -> Amounts:
    """All that a pod takes from its node: its requests, a pod slot and its host ports."""
    taken = {name: amount for name, amount in pod_requests(spec, statuses).items() if amount > 0}
    taken["pods"] = 1
    sidecars = [each for each in spec.get("initContainers") or () if each.get("restartPolicy") == "Always"]
    for container in (*sidecars, *(spec.get("containers") or ())):
        for port in container.get("ports") or ():
            if number := port.get("hostPort") or (spec.get("hostNetwork") and port.get("containerPort")):
                taken[f"{HOST_PORT}{number}/{port.get('protocol') or 'TCP'}"] = 1
    return taken
