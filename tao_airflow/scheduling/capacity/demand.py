"""What a Job asks of a cluster, read from its manifest."""

import copy
from dataclasses import dataclass, field, replace
from typing import Self

from tao_airflow.job.documents.nested import Json
from tao_airflow.scheduling.capacity.matching import expression_holds, expressions_of
from tao_airflow.scheduling.capacity.resources import containers_of, footprint
from tao_airflow.state.labels import KUEUE_QUEUE

HOSTNAME = "kubernetes.io/hostname"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_JOB_LABELS = ("job-name", "batch.kubernetes.io/job-name", "controller-uid", "batch.kubernetes.io/controller-uid")
_RANK_LABEL = "batch.kubernetes.io/job-completion-index"
_POD_FIELDS = (
    "activeDeadlineSeconds",
    "hostNetwork",
    "nodeName",
    "nodeSelector",
    "overhead",
    "priorityClassName",
    "resources",
    "runtimeClassName",
    "tolerations",
)
_CONTAINER_FIELDS = ("name", "ports", "resources", "restartPolicy")


@dataclass(frozen=True)
class Demand:
    """`pods` pods alike. Every field is plain JSON, and `spec` has only the part of the pod spec that places it."""

    namespace: str
    pods: int
    gpu_resource: str
    spec: Json
    claims: list[str] = field(default_factory=list)
    node_terms: list[Json] | None = None
    one_per_node: bool = False
    looks_across_namespaces: bool = False
    unmodelled: list[str] = field(default_factory=list)
    spare_pods: int = 0  # How many more an elastic job takes if there is room.
    resource_claims: list[Json] = field(default_factory=list)
    claimed_gpus: int = 0  # What the job says that its claims give each pod.

    def at_least(self, pods: int) -> Self:
        return replace(self, pods=pods, spare_pods=self.pods - pods) if pods < self.pods else self

    def beside(self, nodes: list[str]) -> Self:
        """Of an elastic job's missing pods, when it has one on each of `nodes`. These evict nobody."""
        spec = {key: value for key, value in self.spec.items() if key != "priorityClassName"}
        apart = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes * self.one_per_node]
        terms = [term | {"matchFields": [*term.get("matchFields", ()), *apart]} for term in self.node_terms or [{}]]
        missing = self.pods + self.spare_pods - len(nodes)
        return replace(self, pods=1, spare_pods=missing - 1, spec=spec, node_terms=terms if apart else self.node_terms)

    @property
    def gpus_per_pod(self) -> int:
        return footprint(self.spec).get(self.gpu_resource, self.claimed_gpus)

    def counting(self, claimed_resource: str | None) -> Self:
        """With the resource that its claims' GPUs are counted as, if it asks for no others."""
        is_claimed = claimed_resource and self.gpu_resource not in footprint(self.spec)
        return replace(self, gpu_resource=str(claimed_resource)) if is_claimed else self

    @property
    def runtime_class(self) -> str | None:
        return self.spec.get("runtimeClassName") or None

    @property
    def priority_class(self) -> str | None:
        return self.spec.get("priorityClassName") or None


def demand_of(job_manifest: Json, gpu_resource: str, gpu_count: int = 0) -> Demand:
    metadata, job = job_manifest.get("metadata") or {}, job_manifest["spec"]
    namespace, name = metadata.get("namespace") or "default", metadata.get("name") or ""
    pod = job["template"]["spec"]
    labels = {**dict.fromkeys(_JOB_LABELS, name), **((job["template"].get("metadata") or {}).get("labels") or {})}
    affinity = pod.get("affinity") or {}
    node_affinity = (affinity.get("nodeAffinity") or {}).get(_REQUIRED)
    repelling = (affinity.get("podAntiAffinity") or {}).get(_REQUIRED) or []
    spreading = [term for term in repelling if _spreads_own_pods(term, labels, namespace)]
    pods, spec = job.get("parallelism") or 1, _placing_part(pod)
    if KUEUE_QUEUE in (metadata.get("labels") or {}):  # A ResourceFlavor adds its tolerations at admission.
        spec["tolerations"] = [{"operator": "Exists"}]
    resource_claims = [dict(each) for each in pod.get("resourceClaims") or () if isinstance(each, dict)]
    return Demand(
        namespace=namespace,
        pods=min(pods, job.get("completions") or pods),
        gpu_resource=gpu_resource,
        spec=spec,
        claims=_claims(pod),
        node_terms=copy.deepcopy(node_affinity.get("nodeSelectorTerms") or []) if node_affinity else None,
        one_per_node=bool(spreading),
        looks_across_namespaces=_looks_across_namespaces(affinity),
        unmodelled=_unmodelled(
            pod, any(term not in spreading or not _only_own_pods(term, labels, name) for term in repelling)
        ),
        resource_claims=resource_claims,
        claimed_gpus=gpu_count if resource_claims else 0,
    )


def _placing_part(pod: Json) -> Json:
    part = {key: pod[key] for key in _POD_FIELDS if pod.get(key) is not None}
    for kind in ("initContainers", "containers"):
        part[kind] = [{key: each[key] for key in _CONTAINER_FIELDS if each.get(key)} for each in pod.get(kind) or ()]
    part = copy.deepcopy(part)
    if "activeDeadlineSeconds" in part:  # A quota asks only whether there is one, and jobs that are alike share work.
        part["activeDeadlineSeconds"] = 1
    for container in containers_of(part):
        resources = container.get("resources") or {}
        limits = resources.get("limits") or {}
        container["resources"] = {"requests": {**limits, **(resources.get("requests") or {})}, "limits": dict(limits)}
    return part


def _claims(pod: Json) -> list[str]:
    names = ((volume.get("persistentVolumeClaim") or {}).get("claimName") for volume in pod.get("volumes") or ())
    return list(dict.fromkeys(name for name in names if name))


def _spreads_own_pods(term: Json, labels: dict[str, str], namespace: str) -> bool:
    selector, namespaces = term.get("labelSelector"), term.get("namespaces") or ()
    at_home = namespace in namespaces or term.get("namespaceSelector") == {}
    by_default = not namespaces and term.get("namespaceSelector") is None
    return (
        term.get("topologyKey") == HOSTNAME
        and selector is not None
        and (at_home or by_default)
        and all(expression_holds(each, labels) for each in expressions_of(selector))
        and _RANK_LABEL not in (term.get("matchLabelKeys") or ())
        and not any(key in labels for key in term.get("mismatchLabelKeys") or ())
    )


def _only_own_pods(term: Json, labels: dict[str, str], job_name: str) -> bool:
    return any(labels.get(key) == job_name for key in term.get("matchLabelKeys") or ()) or any(
        each.get("operator") == "In" and each.get("values") == [job_name]
        for each in expressions_of(term["labelSelector"])
    )


def _looks_across_namespaces(affinity: Json) -> bool:
    terms: list[Json] = []
    for kind in ("podAffinity", "podAntiAffinity"):
        rules = affinity.get(kind) or {}
        terms += rules.get(_REQUIRED) or ()
        preferred = rules.get("preferredDuringSchedulingIgnoredDuringExecution") or ()
        terms += (each.get("podAffinityTerm") or {} for each in preferred)
    return any(term.get("namespaces") or term.get("namespaceSelector") is not None for term in terms)


def _unmodelled(pod: Json, repels_others: bool) -> list[str]:
    spread = pod.get("topologySpreadConstraints") or ()
    present = {
        "required pod affinity": ((pod.get("affinity") or {}).get("podAffinity") or {}).get(_REQUIRED),
        "required pod anti-affinity beyond one rank per node": repels_others,
        "topology spread constraints": any(each.get("whenUnsatisfiable") == "DoNotSchedule" for each in spread),
        "scheduling gates": pod.get("schedulingGates"),
    }
    return [what for what, found in present.items() if found]
