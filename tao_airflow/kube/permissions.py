"""The Kubernetes permissions that we use. Preflight checks this table, and `tao-airflow rbac` prints it."""

from collections.abc import Sequence
from dataclasses import dataclass

from tao_airflow.job.documents.nested import Json


@dataclass(frozen=True)
class Permission:
    group: str
    resource: str
    verbs: tuple[str, ...]
    without: str = ""  # What is lost without it. Empty where nothing works.
    cluster_wide: bool = False


_READ = ("list", "watch")
_OWN = ("create", "patch", "delete")
PERMISSIONS = (
    Permission("batch", "jobs", ("get", *_READ, *_OWN)),
    Permission("", "pods", _READ),
    Permission("", "pods/log", ("get",)),
    Permission("", "configmaps", _OWN),
    # No get or list: we never read a Secret back.
    Permission("", "secrets", _OWN),
    Permission("", "services", _OWN),
    Permission("", "events", _READ, "a failing mount is neither explained nor timed out"),
    Permission("", "pods/exec", ("get", "create"), "gaps in a log stay, and `cp`, promotion and code over 12 MB fail"),
    Permission("", "pods", ("delete",), "a pod on a lost node holds up the next attempt"),
    Permission("", "configmaps", ("list",), "gc misses ownerless ConfigMaps"),
    Permission("", "services", ("list",), "gc misses ownerless Services"),
    Permission("", "namespaces", ("get",), "the namespace goes unchecked"),
    Permission("", "persistentvolumeclaims", ("get",), "claims go unchecked"),
    Permission("", "serviceaccounts", ("get",), "the service account goes unchecked"),
    Permission("", "resourcequotas", _READ, "the gate ignores quotas"),
    Permission("", "limitranges", _READ, "the gate ignores default requests"),
    Permission("resource.k8s.io", "resourceclaimtemplates", ("get",), "a template's devices are not counted"),
    Permission("resource.k8s.io", "resourceclaims", ("get",), "a claim's devices are not counted"),
    Permission("kueue.x-k8s.io", "localqueues", ("get",), "a Kueue queue goes unchecked"),
    Permission("kueue.x-k8s.io", "workloads", _READ, "a wait in Kueue is not explained"),
    Permission("scheduling.volcano.sh", "podgroups", _READ, "a wait in Volcano is not explained"),
    Permission("trainer.kubeflow.org", "trainingruntimes", ("get",), "a TrainJob's runtime is not read"),
    Permission("trainer.kubeflow.org", "clustertrainingruntimes", ("get",), "it is not read", cluster_wide=True),
    Permission("", "nodes", _READ, "capacity is unknown", cluster_wide=True),
    Permission("", "pods", _READ, "capacity is unknown", cluster_wide=True),
    Permission("", "persistentvolumes", ("get",), "the gate ignores where volumes are", cluster_wide=True),
    Permission("node.k8s.io", "runtimeclasses", ("get",), "the runtime class goes unchecked", cluster_wide=True),
    Permission("scheduling.k8s.io", "priorityclasses", ("list",), "the gate ignores preemption", cluster_wide=True),
    Permission("resource.k8s.io", "deviceclasses", _READ, "devices are not counted", cluster_wide=True),
    Permission("resource.k8s.io", "resourceslices", _READ, "devices are not counted", cluster_wide=True),
    Permission("resource.k8s.io", "resourceclaims", _READ, "devices are not counted", cluster_wide=True),
    Permission("kueue.x-k8s.io", "clusterqueues", ("get",), "a Kueue quota goes unchecked", cluster_wide=True),
    Permission("kueue.x-k8s.io", "workloadpriorityclasses", ("get",), "the class goes unchecked", cluster_wide=True),
    Permission("scheduling.volcano.sh", "queues", ("get",), "a Volcano queue goes unchecked", cluster_wide=True),
)

# Kubernetes' right to type into a pod. `shell` asks for it, and nothing that Airflow does needs it.
SHELL_PERMISSION = Permission("", "pods/attach", ("create",))


def rbac_manifests(
    namespace: str, accounts: Sequence[str], account_namespace: str, *, namespace_only: bool, shell: bool = False
) -> list[Json]:
    named = [{"name": account, "namespace": account_namespace} for account in accounts]
    subjects = [{"kind": "ServiceAccount", **each} for each in named]
    manifests: list[Json] = [{"apiVersion": "v1", "kind": "ServiceAccount", "metadata": each} for each in named]
    scopes = {"Role": {"name": "tao-airflow", "namespace": namespace}}
    if not namespace_only:
        scopes["ClusterRole"] = {"name": f"tao-airflow-capacity-{namespace}"}
    for kind, metadata in scopes.items():
        verbs: dict[tuple[str, str], list[str]] = {}
        for each in (*PERMISSIONS, *[SHELL_PERMISSION] * shell):
            if each.cluster_wide == (kind == "ClusterRole"):
                verbs.setdefault((each.group, each.resource), []).extend(each.verbs)
        rules = [{"apiGroups": [group], "resources": [name], "verbs": held} for (group, name), held in verbs.items()]
        header: Json = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": kind, "metadata": metadata}
        role = {"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": metadata["name"]}
        manifests += [
            header | {"rules": rules},
            header | {"kind": f"{kind}Binding", "roleRef": role, "subjects": subjects},
        ]
    return manifests


def granted(rules: list[Json], group: str, resource: str, verb: str) -> bool:
    """Whether the rules of a SelfSubjectRulesReview allow it on every object of the kind."""
    return any(
        not rule.get("resourceNames")
        and {group, "*"} & set(rule.get("apiGroups") or ())
        and {resource, "*"} & set(rule.get("resources") or ())
        and {verb, "*"} & set(rule.get("verbs") or ())
        for rule in rules
    )
