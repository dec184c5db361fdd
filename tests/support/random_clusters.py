"""Seeded random clusters, each with a Job that may or may not fit it."""

import random
from dataclasses import dataclass

from tests.support import builders as build
from tests.support.builders import GPU, container, expression, taint

MIG = "nvidia.com/mig-1g.10gb"
CASE_LABEL = "oracle.test/case"


@dataclass
class Case:
    """`name` is also the Job's namespace, and the value of its nodes' label and taint."""

    name: str
    gpu_resource: str
    job: dict
    nodes: list
    load: list
    rules: list
    volume: dict | None
    runtime_class: dict | None


def priority_classes(run):
    return [build.priority_class(f"{run}-low", -10), build.priority_class(f"{run}-high", 10)]


class Dice(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def pick(self, *options):
        return self.choice(options)

    def some(self, probability, **choices):
        return {key.replace("_", "-"): self.choice(of) for key, of in choices.items() if self.chance(probability)}


def random_case(seed, run):
    dice, name = Dice(seed), f"{run}-{seed}"
    gpu = MIG if dice.chance(0.15) else GPU
    nodes = [_node(dice, f"{name}-n{number}", name, gpu) for number in range(dice.randint(2, 5))]
    spec = _placement(dice, name, nodes) | _sizes(dice, gpu)
    if dice.chance(0.15):
        spec["priorityClassName"] = f"{run}-high"
    volume = runtime_class = None
    if dice.chance(0.2):
        volume = build.volume(name, expression("zone", dice.pick("In", "NotIn"), dice.pick("a", "b")))
        spec["volumes"] = [build.claim_volume("data")]
    if dice.chance(0.15):
        runtime_class, spec["runtimeClassName"] = _runtime_class(dice, name), name
    load = [
        _load(dice, f"{node['metadata']['name']}-p{number}", node, gpu, name, run, spec.get("priorityClassName"))
        for node in nodes
        for number in range(dice.pick(0, 1, 1, 2))
    ]
    job = build.job(dice.pick(1, 2, 2, 3, 4), namespace=name, terminationGracePeriodSeconds=0, **spec)
    return Case(name, gpu, job, nodes, load, _namespace_rules(dice, gpu, run), volume, runtime_class)


def _node(dice, name, case, gpu):
    taints = [taint(CASE_LABEL, case)]
    if dice.chance(0.2):
        taints.append(taint("team", dice.pick("x", "y"), dice.pick("NoSchedule", "NoExecute", "PreferNoSchedule")))
    node = build.node(
        name,
        gpus=0,
        cpu=dice.pick("7500m", 16, 32),
        memory=dice.pick("32Gi", "64G", "128Gi"),
        offers={gpu: dice.pick(0, 4, 4, 8, 8, 8), "ephemeral-storage": "100Gi", "pods": dice.pick(2, 3, 110, 110)},
        labels={CASE_LABEL: case, **dice.some(0.9, zone="aab", size=("40", "80", "141"))},
        taints=taints,
        ready=dice.chance(0.88),
        cordoned=dice.chance(0.1),
    )
    node["status"]["conditions"].append({"type": "DiskPressure", "status": str(dice.chance(0.07))})
    return node


def _placement(dice, case, nodes):
    tolerations = (
        {"key": "team", "value": "x"},
        {"key": "team", "operator": "Exists", "effect": "NoSchedule"},
        {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"},
    )
    spec = {
        "nodeSelector": {CASE_LABEL: case, **dice.some(0.15, zone="ab")},
        "tolerations": [{"key": CASE_LABEL, "value": case}, *(each for each in tolerations if dice.chance(0.25))],
        "affinity": {},
    }
    if dice.chance(0.3):
        spec["affinity"] |= build.node_affinity(*(_term(dice, nodes) for _ in range(dice.randint(1, 2))))
    if dice.chance(0.2):
        spec["affinity"] |= build.anti_affinity({"job-name": "train"})
    if dice.chance(0.1):
        spec["activeDeadlineSeconds"] = 3600
    return spec


def _term(dice, nodes):
    if dice.chance(0.3):
        name = dice.choice(nodes)["metadata"]["name"]
        return {"matchFields": [expression("metadata.name", dice.pick("In", "NotIn"), name)]}
    options = (
        expression("size", dice.pick("Gt", "Lt"), dice.pick("80", "100")),
        expression("zone", dice.pick("In", "NotIn"), dice.pick("a", "b")),
        expression("size", dice.pick("Exists", "Exists", "DoesNotExist")),
    )
    return {"matchExpressions": dice.sample(options, dice.pick(1, 1, 2))}


def _sizes(dice, gpu):
    def sized(name, limits=(), **fields):
        size = dice.some(0.7, cpu=("500m", 2, 4, 7), memory=("1Gi", "8Gi", "16G", "31.5Gi"))
        size |= dice.some(0.15, ephemeral_storage=("30Gi", "60Gi"))
        if dice.chance(0.3):
            return container(name, limits=size | dict(limits), **fields)
        return container(name, requests=size, limits=dict(limits), **fields)

    ports = {"ports": [{"containerPort": 29500, "hostPort": 29500}]} if dice.chance(0.08) else {}
    starters = [sized("fetch"), sized("sidecar", restartPolicy="Always")]
    spec = {
        "containers": [sized("tao", {gpu: dice.pick(0, 1, 2, 2, 4, 4, 8)}, **ports)],
        "initContainers": dice.sample(starters, dice.pick(0, 0, 1, 2)),
    }
    if dice.chance(0.1):
        spec["resources"] = {dice.pick("requests", "limits"): {"cpu": dice.pick("15", "16")}}
    return spec


def _runtime_class(dice, name):
    return {
        "apiVersion": "node.k8s.io/v1",
        "kind": "RuntimeClass",
        "metadata": {"name": name},
        "handler": "nvidia",
        "overhead": {"podFixed": {"cpu": dice.pick("250m", "4")}},
        "scheduling": {
            "nodeSelector": dice.some(0.3, size=("80",)),
            "tolerations": [{"key": "team", "operator": "Exists"}],
        },
    }


def _load(dice, name, node, gpu, case, run, jobs_priority):
    offered = int(node["status"]["allocatable"][gpu])
    resident = dice.chance(0.15)
    pod = build.pod(
        name,
        node["metadata"]["name"],
        owner="Node" if resident else None,
        requests=dice.some(0.6, cpu=(1, 4, 7), memory=("4Gi", "24Gi"), ephemeral_storage=("45Gi",)),
        limits={} if resident else {gpu: min(offered, dice.pick(1, 2, 4, 8))},
        tolerations=[{"operator": "Exists"}],
        terminationGracePeriodSeconds=0,
    )
    if not resident and dice.chance(0.4):
        # These use up the quota. They are never preempted, which would change it while the Job's pods are created.
        pod["metadata"]["namespace"], priority = case, jobs_priority
    else:
        pod["metadata"]["namespace"], priority = run, dice.pick(None, None, None, f"{run}-low", f"{run}-high")
    pod["metadata"]["labels"] = {CASE_LABEL: case, "resident": str(resident)}
    if priority:
        pod["spec"]["priorityClassName"] = priority
    return pod


def _namespace_rules(dice, gpu, run):
    rules = []
    if dice.chance(0.15):
        defaults = {"defaultRequest": {"cpu": dice.pick("100m", 3), "memory": "2Gi"}}
        bounds = dice.pick({}, {}, {"default": {"cpu": 4}}, {"max": {"memory": "16Gi"}})
        rules.append(build.limit_range(**defaults, **bounds))
    if dice.chance(0.3):
        limits = {
            f"requests.{gpu}": dice.pick(4, 8, 16),
            dice.pick("cpu", "requests.cpu", "limits.cpu"): dice.pick(8, 32),
            "requests.memory": "100Gi",
            dice.pick("pods", "count/pods"): dice.pick(2, 4),
            dice.pick("count/jobs.batch", f"limits.{gpu}"): dice.pick(0, 1),
        }
        keys = dice.sample(sorted(limits), 1) + [f"requests.{gpu}"] * dice.chance(0.6)
        rules.append(build.quota({key: limits[key] for key in keys}))
    if dice.chance(0.15):
        by_class = {"scopeName": "PriorityClass", "operator": dice.pick("In", "NotIn"), "values": [f"{run}-high"]}
        scopes = [{"scopes": [each]} for each in ("Terminating", "NotTerminating", "BestEffort", "NotBestEffort")]
        scope = dice.pick(*scopes, {"scopeSelector": {"matchExpressions": [by_class]}})
        rules.append(build.quota({"pods": dice.pick(1, 3)}, name="scoped", **scope))
    return rules
