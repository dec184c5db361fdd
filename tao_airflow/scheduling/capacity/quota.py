"""Whether a namespace's ResourceQuotas leave room for a Job and its pods."""

from collections.abc import Iterator
from dataclasses import dataclass

from tao_airflow.job.documents.nested import Json
from tao_airflow.scheduling.capacity.demand import Demand
from tao_airflow.scheduling.capacity.matching import expression_holds
from tao_airflow.scheduling.capacity.pod_defaults import DefaultedPod
from tao_airflow.scheduling.capacity.resources import (
    Amounts,
    amounts,
    containers_of,
    format_amount,
    pod_limits,
    pod_requests,
    stated,
)

_JOBS = "count/jobs.batch"
_STANDARD = ("cpu", "memory", "ephemeral-storage")


@dataclass(frozen=True)
class Allowance:
    """One line of a quota that the job draws on, for each of its pods or once for the Job."""

    quota: str
    key: str
    hard: int
    used: int
    per_pod: int
    per_job: int = 0
    is_scoped: bool = False  # The quota counts only some pods of its namespace.

    def needed(self, pods: int) -> int:
        return self.per_pod * pods + self.per_job

    def describe(self, pods: int) -> str:
        hard, used, needed = (format_amount(self.key, n) for n in (self.hard, self.used, self.needed(pods)))
        return f"ResourceQuota {self.quota}: {self.key} allows {hard}, {used} in use, the job needs {needed}"


def allowances(demand: Demand, pod: DefaultedPod, quotas: list[Json]) -> list[Allowance]:
    charges = _charges(pod)
    found = []
    for quota in quotas:
        name, used = quota["metadata"]["name"], amounts((quota.get("status") or {}).get("used"))
        covers_pod = _covers(quota, demand, pod)
        for key, hard in _hard(quota).items():
            if covers_pod and charges.get(key):
                is_scoped = bool(_scopes(quota))
                found.append(Allowance(name, key, hard, used.get(key, 0), per_pod=charges[key], is_scoped=is_scoped))
            elif pod.devices.charges.get(key) and not _scopes(quota):
                found.append(Allowance(name, key, hard, used.get(key, 0), per_pod=pod.devices.charges[key]))
            elif key == _JOBS and not _scopes(quota):
                found.append(Allowance(name, key, hard, used.get(key, 0), per_pod=0, per_job=1))
    return sorted(found, key=lambda each: (each.quota, each.key))


def unstated_resources(demand: Demand, pod: DefaultedPod, quotas: list[Json]) -> Iterator[str]:
    """A quota on CPU or memory refuses every pod with a container that does not say how much it takes."""
    if _has_pod_level_resources(pod):
        return
    for quota in quotas:
        if not _covers(quota, demand, pod):
            continue
        for key in sorted(_hard(quota)):
            kind, _, resource = key.rpartition(".")
            if resource in ("cpu", "memory") and kind in ("", "requests", "limits"):
                lacking = [
                    str(each.get("name"))
                    for each in containers_of(pod.spec)
                    if resource not in each["resources"][kind or "requests"]
                ]
                if lacking:
                    yield (
                        f"ResourceQuota {quota['metadata']['name']} demands {kind or 'requests'}.{resource} "
                        f"of every container, and {', '.join(lacking)} states none"
                    )


def _hard(quota: Json) -> Amounts:
    return amounts((quota.get("spec") or {}).get("hard") or (quota.get("status") or {}).get("hard"))


def _charges(pod: DefaultedPod) -> Amounts:
    """One pod's use under each quota key. Devices count under `requests.` alone."""
    charges = {"pods": 1, "count/pods": 1}
    for name, amount in pod_requests(pod.spec).items():
        charges[f"requests.{name}"] = amount
        if name in _STANDARD or name.startswith("hugepages-"):
            charges[name] = amount
    return charges | {f"limits.{name}": amount for name, amount in pod_limits(pod.spec).items() if name in _STANDARD}


def _scopes(quota: Json) -> list[Json]:
    spec = quota.get("spec") or {}
    plain = [{"scopeName": name, "operator": "Exists"} for name in spec.get("scopes") or ()]
    return [*plain, *((spec.get("scopeSelector") or {}).get("matchExpressions") or ())]


def _covers(quota: Json, demand: Demand, pod: DefaultedPod) -> bool:
    # The pod's own deadline counts here, not the Job's.
    terminating = "activeDeadlineSeconds" in pod.spec
    sized = _asks_cpu_or_memory([pod.spec] if _has_pod_level_resources(pod) else containers_of(pod.spec))
    within = {
        "Terminating": terminating,
        "NotTerminating": not terminating,
        "BestEffort": not sized,
        "NotBestEffort": sized,
        "CrossNamespacePodAffinity": demand.looks_across_namespaces,
    }
    priority = {"class": pod.priority_class} if pod.priority_class else {}
    return all(
        expression_holds({**scope, "key": "class"}, priority)
        if scope["scopeName"] == "PriorityClass"
        else within.get(scope["scopeName"], False)
        for scope in _scopes(quota)
    )


def _has_pod_level_resources(pod: DefaultedPod) -> bool:
    return bool(stated(pod.spec, "requests") or stated(pod.spec, "limits"))


def _asks_cpu_or_memory(holders: list[Json]) -> bool:
    sizes = [size for each in holders for size in (stated(each, "requests"), stated(each, "limits"))]
    return any(size.get("cpu") or size.get("memory") for size in sizes)
