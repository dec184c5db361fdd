"""A view of a cluster, and the reservations on it, in the terms of `schedule`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from tao_airflow.job.documents.nested import Json
from tao_airflow.scheduling.admission.schedule import Holder, Need, Pool, Shape
from tao_airflow.scheduling.capacity.demand import Demand
from tao_airflow.scheduling.capacity.fit import CapacityVerdict, check_fit
from tao_airflow.scheduling.capacity.placement import fit_nodes
from tao_airflow.scheduling.capacity.pod_defaults import DefaultedPod, apply_defaults
from tao_airflow.scheduling.capacity.quota import Allowance, allowances
from tao_airflow.scheduling.capacity.resources import HOST_PORT, Amounts
from tao_airflow.scheduling.capacity.view import ClusterView
from tao_airflow.state.attempt import Role
from tao_airflow.state.queue import QueueEntry


@dataclass(frozen=True)
class JudgedDemand:
    """What follows from a demand and all of the view but the pods that come and go."""

    demand: Demand
    pod: DefaultedPod
    verdict: CapacityVerdict
    allowances: Mapping[str, list[Allowance]]  # By the name of their quota's pool.
    shape: Shape


def judge_demand(demand: Demand, view: ClusterView, *, autoscaled: bool) -> JudgedDemand:
    demand = demand.counting(view.devices.gpu_resource)
    pod, nodes, by_quota = apply_defaults(demand, view), None, defaultdict(list)
    if view.nodes is not None and view.pods is not None and pod.priority_known and not autoscaled:
        usable = [fit.name for fit in fit_nodes(demand, pod, view) if not fit.barred and not fit.down]
        evicts_below = float("-inf") if pod.preempts_below is None else pod.preempts_below
        nodes = Need(usable, pod.takes, demand.pods, demand.one_per_node, evicts_below)
    for each in allowances(demand, pod, view.quotas or []):
        by_quota[f"{demand.namespace}/{each.quota}"].append(each)
    quotas = [Need([name], {each.key: each.needed(demand.pods) for each in lines}) for name, lines in by_quota.items()]
    verdict = check_fit(demand, view, autoscaled=autoscaled)
    charges = {name: {each.key: each.per_pod for each in lines if each.per_pod} for name, lines in by_quota.items()}
    per_pod = [Need([name], takes) for name, takes in charges.items() if takes]
    shape = Shape(nodes, quotas, demand.gpu_resource, demand.spare_pods, per_pod)
    return JudgedDemand(demand, pod, verdict, by_quota, shape)


def pools_of(
    view: ClusterView, demands: Mapping[str, JudgedDemand], entries: Mapping[str, QueueEntry], store: str, now: float
) -> dict[str, Pool]:
    """`store` is the identity by which our pods are known."""
    ports = {name: 1 for each in demands.values() for name in each.pod.takes if name.startswith(HOST_PORT)}
    pools = {(name := node["metadata"]["name"]): Pool(name, node["allocatable"] | ports) for node in view.nodes or ()}
    in_namespace, of_job = defaultdict(list), defaultdict(list)
    for pod in view.pods or ():
        job = pod["job"] if pod["job"] and pod["job"]["store"] == store else None
        name = f"job {job['id']}" if job else "pod {namespace}/{name}".format(**{"namespace": ""} | pod["metadata"])
        holder = Holder(name, pod["takes"], bool(job), job and job["ends_at"], pod["priority"])
        if pod["node"] in pools:
            pools[pod["node"]].give(holder)
        if job:
            in_namespace[pod["metadata"]["namespace"]].append(holder)
        if job and job["role"] in (Role.JOB, Role.NCCL_PROBE):  # The probe runs within its job's reservation.
            of_job[job["first_attempt"]].append(pod)
    quotas: dict[str, dict[str, Allowance]] = defaultdict(dict)
    for each in demands.values():
        for name, lines in each.allowances.items():
            quotas[name] |= {line.key: line for line in lines}
    for name, by_key in quotas.items():
        pools[name] = _quota_pool(name, by_key.values(), in_namespace[name.partition("/")[0]])
    for key, entry in entries.items():
        ends_at = entry.max_seconds and now + entry.max_seconds
        for name, takes in _reserved(entry, demands[entry.demand], of_job[key]) if entry.admitted_at else ():
            if name in pools:
                pools[name].give(Holder(f"job {entry.job_id}", takes, True, ends_at))
    return pools


def _quota_pool(name: str, lines: Iterable[Allowance], our_pods: list[Holder]) -> Pool:
    """A quota tells only its sum, which may lag behind the pods. Our pods' limits equal their requests."""
    pool = Pool(name, {line.key: line.hard for line in lines})
    for line in lines:
        resource, unexplained = line.key.removeprefix("requests.").removeprefix("limits."), line.used
        for pod in our_pods:
            charge = pod.takes.get(resource.removeprefix("count/"), 0)
            charge = min(charge, unexplained) if line.is_scoped else charge
            pool.give(Holder(pod.name, {line.key: charge}, True, pod.ends_at))
            unexplained -= charge
        # Our finished Jobs count until they expire.
        pool.give(Holder("", {line.key: max(unexplained, 0)}, is_ours=bool(line.per_job)))
    return pool


def _reserved(entry: QueueEntry, judged: JudgedDemand, pods: list[Json]) -> Iterator[tuple[str, Amounts]]:
    """What is reserved in each pool for the pods that the view does not show there yet."""
    nodes = list(entry.nodes)
    placed = (pod for pod in pods if pod["node"] and not pod.get("awaits_claims"))
    for pod in sorted(placed, key=lambda pod: pod["node"] not in entry.nodes):
        if nodes:
            nodes.remove(pod["node"] if pod["node"] in nodes else nodes[-1])
    yield from ((node, judged.pod.takes) for node in nodes)
    unmade = max(max(judged.demand.pods, len(entry.nodes)) - len(pods), 0)
    for name, lines in judged.allowances.items():
        yield name, {line.key: line.per_pod * unmade + line.per_job * (not entry.submitted) for line in lines}
