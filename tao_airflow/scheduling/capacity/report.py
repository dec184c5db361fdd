"""The capacity gate's evidence in words: what each node lacks, and what would fit instead."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from tao_airflow.scheduling.capacity.demand import Demand
from tao_airflow.scheduling.capacity.placement import Fit, pods_within
from tao_airflow.scheduling.capacity.quota import Allowance
from tao_airflow.scheduling.capacity.resources import HOST_PORT, Amounts, format_amount

_MAX_LINES = 20
_MAX_NAMES = 4


def count(n: int, noun: str) -> str:
    return f"{n} {noun}" if n == 1 else f"{n} {noun}s"


def some_of(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - _MAX_NAMES} more" if len(ordered) > _MAX_NAMES else ""
    return ", ".join(ordered[:_MAX_NAMES]) + more


def resource_name(name: str) -> str:
    return "pod slots" if name == "pods" else name


def describe_job(demand: Demand, takes: Amounts) -> str:
    sizes = [
        f"{format_amount(name, takes[name])} {name}" for name in (demand.gpu_resource, "cpu", "memory") if name in takes
    ]
    return count(demand.pods, "pod") + (f" of {', '.join(sizes)}" if sizes else "")


def node_lines(fits: list[Fit], takes: Amounts, *, with_room: bool) -> tuple[str, ...]:
    """A line for each group of alike nodes, the nearest misses first."""
    groups: dict[tuple[bool, bool, str], list[str]] = defaultdict(list)
    for fit in fits:
        if with_room or not fit.pods_now:
            groups[not fit.pods_at_best, bool(fit.barred), "; ".join(_findings(fit, takes))].append(fit.name)
    ordered = sorted(groups.items(), key=lambda group: (group[0][:2], -len(group[1]), min(group[1])))
    lines = [f"{some_of(names)}: {text}" for (_, _, text), names in ordered[:_MAX_LINES]]
    if rest := sum(len(names) for _, names in ordered[_MAX_LINES:]):
        lines.append(f"and {count(rest, 'more node')}")
    return tuple(lines)


def _findings(fit: Fit, takes: Amounts) -> Iterator[str]:
    yield from fit.barred
    yield from fit.down
    for name, amount in takes.items():
        needs = f"a pod needs {format_amount(name, amount)}"
        if name.startswith(HOST_PORT):
            if not fit.free[name]:
                yield f"{name} is taken"
        elif fit.ceiling[name] < amount:
            beside = " beside its DaemonSet and static pods"
            where = beside if fit.ceiling[name] < fit.node["expected"].get(name, 0) else " allocatable"
            yield f"has {format_amount(name, fit.ceiling[name])} {resource_name(name)}{where}, {needs}"
        elif fit.pods_at_best and fit.free[name] < amount:
            free, ceiling = format_amount(name, fit.free[name]), format_amount(name, fit.ceiling[name])
            yield f"has {free} of {ceiling} {resource_name(name)} free, {needs}"
    if fit.pods_now:
        best = f" now and {fit.pods_at_best} when empty" if fit.pods_at_best > fit.pods_now else ""
        yield f"has room for {count(fit.pods_now, 'pod')}{best}" + (" (one rank per node)" if fit.one_only else "")


def waits_on(fits: list[Fit], takes: Amounts) -> list[str]:
    """What keeps pods off the nodes that could take more. It has no figures, which change with every pod."""
    short: set[str] = set()
    down: dict[str, list[str]] = defaultdict(list)
    for fit in fits:
        if fit.pods_now < fit.pods_at_best:
            for outage in fit.down:
                down[outage].append(fit.name)
            if not fit.down:
                short.update(name for name, amount in takes.items() if fit.free[name] // amount == fit.pods_now)
    # Whoever frees a node's GPUs frees CPU and memory with them.
    scarce = [name for name in short if "/" in name] or short
    busy = [f"free {' and '.join(sorted(resource_name(name) for name in scarce))}"] if scarce else []
    return busy + [f"a node that {outage} ({some_of(names)})" for outage, names in sorted(down.items())]


def largest_shape(demand: Demand, takes: Amounts, fits: list[Fit], allowed: list[Allowance]) -> str:
    """The most GPUs that the empty cluster and the quota give to pods no larger than the job's."""
    gpu = demand.gpu_resource
    usable = [fit for fit in fits if not fit.barred and all(fit.ceiling.values())]
    if not usable or demand.resource_claims:  # `gpu_count` does not size a claim.
        return ""
    smallest = takes | {gpu: 1} if gpu in takes else takes
    if not any(pods_within(fit.ceiling, smallest, fit.one_only) for fit in usable):
        best = max(usable, key=lambda fit: (min(fit.ceiling[name] / n for name, n in smallest.items()), fit.name))
        sized = {name: amount if name == gpu else min(amount, best.ceiling[name]) for name, amount in takes.items()}
    else:
        sized = takes
    # Alike nodes are tried once: (GPUs, pods that everything else allows) -> nodes.
    others = {name: amount for name, amount in sized.items() if name != gpu}
    kinds = Counter((fit.ceiling.get(gpu, 0), pods_within(fit.ceiling, others, fit.one_only)) for fit in usable)

    def pods_with(gpus: int) -> int:
        placed = sum(n * (min(has // gpus, room) if gpus else room) for (has, room), n in kinds.items())
        return min([placed, *(_pods_allowed(each, takes, sized | {gpu: gpus}, placed) for each in allowed)])

    sizes = range(1, min(takes[gpu], max(has for has, _ in kinds)) + 1) if gpu in takes else range(1)
    gpus = max(sizes, key=lambda size: (size * pods_with(size), size))
    if not (pods := pods_with(gpus)):
        return ""
    shrunk = "".join(
        f", {name}={format_amount(name, amount)}" for name, amount in sized.items() if amount < takes[name]
    )
    return f"The largest shape that would fit is num_nodes={pods}, gpu_count={gpus}{shrunk}."


def _pods_allowed(allowance: Allowance, takes: Amounts, sized: Amounts, placed: int) -> int:
    if not allowance.per_pod:
        return placed if allowance.hard else 0
    name = allowance.key.removeprefix("requests.").removeprefix("limits.")
    return allowance.hard // max(1, allowance.per_pod - takes.get(name, 0) + sized.get(name, 0))
