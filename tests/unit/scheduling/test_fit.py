import dataclasses
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tao_airflow.scheduling.capacity.demand import Demand, demand_of
from tao_airflow.scheduling.capacity.fit import check_fit, eligible_nodes
from tao_airflow.scheduling.capacity.view import ClusterView, slim_node, slim_pod
from tests.support.builders import (
    GPU,
    anti_affinity,
    claim_volume,
    container,
    expression,
    job,
    limit_range,
    node,
    node_affinity,
    pod,
    priority_class,
    quota,
    taint,
    volume,
)

MIG = "nvidia.com/mig-1g.10gb"
GPU_QUOTA = f"requests.{GPU}"
TWO = (node("a"), node("b"))


def view_of(nodes=TWO, pods=(), **rest):
    return ClusterView(
        nodes=None if nodes is None else map(slim_node, nodes),
        pods=None if pods is None else map(slim_pod, pods),
        **{"quotas": [], "volumes": [], "limit_ranges": [], **rest},
    )


def ask(manifest, nodes=TWO, pods=(), *, gpu=GPU, autoscaled=False, **rest):
    return check_fit(demand_of(manifest, gpu), view_of(nodes, pods, **rest), autoscaled=autoscaled)


def verdict(*args, **kwargs):
    return ask(*args, **kwargs).verdict


def eligible(manifest, nodes, **rest):
    return [each["metadata"]["name"] for each in eligible_nodes(demand_of(manifest, GPU), view_of(nodes, **rest))]


def test_a_demand_survives_json_and_carries_no_command_or_environment():
    main = container(gpus=1, command=["hush"], env=[{"name": "A", "value": "hush"}])
    demand = demand_of(job(2, containers=[main], volumes=[claim_volume("coco"), {"name": "shm"}]), GPU)
    text = json.dumps(dataclasses.asdict(demand))
    assert Demand(**json.loads(text)) == demand
    assert (demand.namespace, demand.pods, demand.claims) == ("tao", 2, ["coco"])
    assert "hush" not in text


def test_two_4_gpu_nodes_refuse_one_8_gpu_pod():
    answer = ask(job(1, 8), [node("a", 4), node("b", 4)])
    assert answer.verdict == "never"
    assert answer.details == ("a, b: has 4 nvidia.com/gpu allocatable, a pod needs 8",)
    assert "num_nodes=2, gpu_count=4." in answer.reason


@pytest.mark.parametrize(("pods", "expected"), [(2, "now"), (3, "later"), (4, "later"), (5, "never")])
def test_ranks_share_nodes_and_busy_differs_from_never(pods, expected):
    assert verdict(job(pods, 4), pods=[pod("p", "a", 5)]) == expected


def test_nodes_that_are_left_out_come_with_their_reasons():
    pool = {"pool": "h100"}
    nodes = [
        node("down", ready=False, labels=pool, taints=[taint("node.kubernetes.io/not-ready")]),
        node("cordoned", cordoned=True, labels=pool, taints=[taint("node.kubernetes.io/unschedulable")]),
        node("tainted", labels=pool, taints=[taint("team", "x")]),
        node("other"),
    ]
    answer = ask(job(nodeSelector=pool), nodes)
    assert answer.verdict == "later"
    assert answer.details == (
        "cordoned: is cordoned",
        "down: is NotReady",
        "other: lacks the label pool=h100 of the node selector",
        "tainted: has the untolerated taint team=x:NoSchedule",
    )
    assert verdict(job(3, nodeSelector=pool), nodes) == "never"


def test_a_node_under_pressure_or_not_ready_is_waited_for():
    assert verdict(job(), [node("a", taints=[taint("node.kubernetes.io/disk-pressure")])]) == "later"
    assert verdict(job(tolerations=[{"operator": "Exists"}]), [node("a", ready=False)]) == "later"


@pytest.mark.parametrize(("heartbeat", "expected"), [("10:05", "later"), ("11:00", "never")])
def test_a_rebooted_node_gets_time_to_advertise_its_gpus_again(heartbeat, expected):
    booted = node("a", 0, labels={"nvidia.com/gpu.count": "8"})
    times = {"lastTransitionTime": "2026-01-01T10:00:00Z", "lastHeartbeatTime": f"2026-01-01T{heartbeat}:00Z"}
    booted["status"]["conditions"][0] |= times
    assert verdict(job(), [booted]) == expected


def test_the_reason_for_waiting_stays_the_same_while_other_pods_come_and_go():
    manifest = job(2, requests={"cpu": 32})
    first = ask(manifest, pods=[pod("p", "a", 2)])
    second = ask(manifest, pods=[pod("p", "a", 7, requests={"cpu": 40}), pod("q", "b", 1)])
    assert first.reason == second.reason
    assert first.reason.startswith("Waiting for free nvidia.com/gpu to place 2 pods")
    assert "a: has 6 of 8 nvidia.com/gpu free, a pod needs 8" in first.details


@pytest.mark.parametrize(("name", "size"), [("cpu", "1500m"), ("memory", "1Gi"), ("ephemeral-storage", "10G")])
def test_other_resources_count_like_gpus(name, size):
    nodes, load = [node("a", offers={name: size})], [pod("p", "a", requests={name: size})]
    assert verdict(job(1, 1, requests={name: size}), nodes) == "now"
    assert verdict(job(1, 1, limits={name: size}), nodes, load) == "later"
    assert verdict(job(2, 1, requests={name: size}), nodes) == "never"


def test_pod_slots_and_host_ports_count():
    assert "free pod slots" in ask(job(), [node("a", offers={"pods": 1})], [pod("p", "a")]).reason
    listening = [container(gpus=1, ports=[{"containerPort": 29500}])]
    assert verdict(job(3, containers=listening)) == "now"
    assert verdict(job(3, containers=listening, hostNetwork=True)) == "never"


def test_finished_and_unplaced_pods_hold_nothing():
    assert verdict(job(2), pods=[pod("p", "a", 8) | {"status": {"phase": "Succeeded"}}, pod("q", "", 8)]) == "now"


def test_a_pod_that_is_being_shrunk_holds_its_old_size():
    status = {"containerStatuses": [{"name": "tao", "resources": {"requests": {"cpu": "60"}}}]}
    shrinking = pod("p", "a", requests={"cpu": 1}) | {"status": status}
    assert verdict(job(2, requests={"cpu": 8}), pods=[shrinking]) == "later"


def test_waiting_for_a_daemon_set_to_leave_is_never():
    answer = ask(job(requests={"cpu": 64}), [node("a")], [pod("p", "a", requests={"cpu": "250m"}, owner="DaemonSet")])
    assert answer.verdict == "never"
    assert "gpu_count=8, cpu=63.75." in answer.reason


def cpu(name, cores, **fields):
    return container(name, requests={"cpu": cores}, **fields)


@pytest.mark.parametrize(
    ("spec", "cores"),
    [
        ({"containers": [cpu("a", 2), cpu("b", 3)]}, 5),
        ({"containers": [cpu("a", 2)], "initContainers": [cpu("i", 6), cpu("j", 4)]}, 6),
        ({"containers": [cpu("a", 2)], "initContainers": [cpu("s", 3, restartPolicy="Always"), cpu("i", 4)]}, 7),
        ({"containers": [cpu("a", 2)], "initContainers": [cpu("i", 4), cpu("s", 3, restartPolicy="Always")]}, 5),
        ({"containers": [cpu("a", 2)], "overhead": {"cpu": "1"}}, 3),
        ({"containers": [cpu("a", 2)], "resources": {"requests": {"cpu": "9"}}}, 9),
        ({"containers": [cpu("a", 2)], "resources": {"limits": {"cpu": "9"}}}, 2),
        ({"containers": [container()], "resources": {"limits": {"cpu": "9"}}}, 9),
    ],
)
def test_a_pods_request_is_added_up_as_the_scheduler_does(spec, cores):
    assert verdict(job(**spec), [node("a", cpu=cores)]) == "now"
    assert verdict(job(**spec), [node("a", cpu=f"{cores * 1000 - 1}m")]) == "never"


@pytest.mark.parametrize(
    ("terms", "names"),
    [
        ([{"matchExpressions": [expression("size", "In", "80")]}], "b"),
        ([{"matchExpressions": [expression("size", "NotIn", "80")]}], "ac"),
        ([{"matchExpressions": [expression("size", "Exists"), expression("size", "Lt", "80")]}], "a"),
        ([{"matchExpressions": [expression("size", "Gt", "9")]}], "b"),
        ([{"matchExpressions": [expression("size", "DoesNotExist")]}, {}], "c"),
        ([{"matchFields": [expression("metadata.name", "In", name)]} for name in "ab"], "ab"),
    ],
)
def test_required_node_affinity(terms, names):
    nodes = [node("a", labels={"size": "9"}), node("b", labels={"size": "80"}), node("c")]
    assert eligible(job(affinity=node_affinity(*terms)), nodes) == list(names)


@pytest.mark.parametrize(
    ("toleration", "names"),
    [
        ({"key": "team", "value": "x"}, "ac"),
        ({"key": "team", "operator": "Exists", "effect": "NoExecute"}, "bc"),
        ({"key": "team"}, "c"),
        ({"operator": "Exists"}, "abc"),
    ],
)
def test_tolerations(toleration, names):
    taints = taint("team", "x"), taint("team", "y", "NoExecute"), taint("team", "z", "PreferNoSchedule")
    nodes = [node(name, taints=[each]) for name, each in zip("abc", taints, strict=True)]
    assert eligible(job(tolerations=[toleration]), nodes) == list(names)


def test_a_node_name_skips_the_scheduler():
    nodes = [node("a", cordoned=True, taints=[taint("team")]), node("b")]
    assert (verdict(job(nodeName="a"), nodes), eligible(job(nodeName="a"), nodes)) == ("now", ["a"])


def test_a_volume_ties_the_job_to_its_nodes():
    manifest, volumes = job(2, volumes=[claim_volume("coco")]), [volume("pv", expression("zone", "In", "1"))]
    answer = ask(manifest, [node("a", labels={"zone": "1"}), node("b")], volumes=volumes)
    assert (answer.verdict, answer.details[1]) == ("never", "b: is outside the node affinity of volume pv")


def test_a_runtime_class_adds_its_overhead_selector_and_tolerations():
    runtime = {
        "overhead": {"podFixed": {"cpu": "2"}},
        "scheduling": {"nodeSelector": {"kata": "yes"}, "tolerations": [{"key": "kata"}]},
    }
    kata = {"labels": {"kata": "yes"}, "taints": [taint("kata")]}
    nodes = [node("a", cpu=2, **kata), node("b", cpu=1, **kata), node("c")]
    assert eligible(job(runtimeClassName="kata"), nodes, runtime_class=runtime) == ["a"]


@pytest.mark.parametrize(
    ("affinity", "expected", "warns"),
    [
        (anti_affinity({"job-name": "train"}), "never", False),
        (anti_affinity({}, matchLabelKeys=["batch.kubernetes.io/job-name"]), "never", False),
        (anti_affinity({}), "never", True),
        (anti_affinity({"app": "other"}), "now", True),
        (anti_affinity({"job-name": "train"}, topology="zone"), "now", True),
        (anti_affinity({"job-name": "train"}, namespaces=["other"]), "now", True),
    ],
)
def test_one_rank_per_node_counts_and_other_anti_affinity_warns(affinity, expected, warns):
    answer = ask(job(3, 1, affinity=affinity))
    assert (answer.verdict, bool(answer.warnings)) == (expected, warns)


def test_pods_that_the_job_would_preempt_are_no_obstacle():
    classes = [priority_class("high", 9), priority_class("polite", 9, preemptionPolicy="Never")]
    busy = [pod("p", "a", 8)]
    assert verdict(job(2), pods=[pod("placeholder", "a", 8, priority=-1)]) == "now"
    assert verdict(job(2, priorityClassName="high"), pods=busy, priority_classes=classes) == "now"
    assert verdict(job(2, priorityClassName="polite"), pods=busy, priority_classes=classes) == "later"
    assert verdict(job(2), pods=busy, priority_classes=[priority_class("usual", 1, globalDefault=True)]) == "now"
    assert verdict(job(2, priorityClassName="high"), pods=busy) == "unknown"


@pytest.mark.parametrize(
    ("key", "needed"),
    [
        (GPU_QUOTA, 8),
        ("cpu", 4),
        ("requests.cpu", 4),
        ("limits.cpu", 6),
        ("limits.memory", 200),
        ("pods", 2),
        ("count/pods", 2),
        ("count/jobs.batch", 1),
    ],
)
def test_quota_in_use_is_later_and_quota_too_small_is_never(key, needed):
    manifest = job(2, 4, requests={"cpu": 2}, limits={"cpu": 3, "memory": 100})
    assert verdict(manifest, quotas=[quota({key: needed})]) == "now"
    assert verdict(manifest, quotas=[quota({key: needed}, {key: 1})]) == "later"
    answer = ask(manifest, quotas=[quota({key: needed - 1})])
    assert answer.verdict == "never"
    assert f"ResourceQuota team ({key})" in answer.reason


def test_quota_keys_that_kubernetes_does_not_enforce_are_ignored():
    assert verdict(job(), quotas=[quota({GPU: 0, f"limits.{GPU}": 0, f"requests.{MIG}": 0})]) == "now"


def by_priority(operator, *values):
    return {
        "scopeSelector": {"matchExpressions": [{"scopeName": "PriorityClass", **expression("", operator, *values)}]}
    }


@pytest.mark.parametrize(
    ("scope", "inside", "outside"),
    [
        ({"scopes": ["Terminating"]}, {"activeDeadlineSeconds": 60}, {}),
        ({"scopes": ["NotTerminating"]}, {}, {"activeDeadlineSeconds": 60}),
        ({"scopes": ["BestEffort"]}, {}, {"requests": {"cpu": 1}}),
        ({"scopes": ["NotBestEffort"]}, {"limits": {"memory": 1}}, {}),
        ({"scopes": ["CrossNamespacePodAffinity"]}, {"affinity": anti_affinity({}, namespaces=["x"])}, {}),
        (by_priority("In", "high"), {"priorityClassName": "high"}, {}),
        (by_priority("NotIn", "high"), {}, {"priorityClassName": "high"}),
    ],
)
def test_a_scoped_quota_covers_only_its_pods(scope, inside, outside):
    quotas = [quota({"pods": 0}, **scope)]
    assert (verdict(job(**inside), quotas=quotas), verdict(job(**outside), quotas=quotas)) == ("never", "now")


def test_a_quota_that_demands_a_request_refuses_a_pod_without_unless_a_limit_range_supplies_it():
    quotas, defaults = [quota({"requests.cpu": 3})], [limit_range(defaultRequest={"cpu": 2})]
    answer = ask(job(requests={"cpu": 1}, initContainers=[container("fetch")]), quotas=quotas)
    assert answer.verdict == "never"
    assert "demands requests.cpu of every container, and fetch states none" in answer.reason
    assert verdict(job(1), quotas=quotas, limit_ranges=defaults) == "now"
    assert verdict(job(2), quotas=quotas, limit_ranges=defaults) == "never"
    assert verdict(job(1), quotas=quotas, limit_ranges=None) == "now"


@pytest.mark.parametrize(
    "refusing",
    [
        limit_range(max={GPU: 4}),
        limit_range(min={"cpu": 3}),
        limit_range(default={"memory": "1Gi"}),
        limit_range("Pod", max={"cpu": 3}),
        limit_range(maxLimitRequestRatio={"cpu": "1.5"}),
    ],
)
def test_a_limit_range_that_would_refuse_the_pod_is_never(refusing):
    answer = ask(job(requests={"cpu": 2, "memory": "2Gi"}, limits={"cpu": 4}), limit_ranges=[refusing])
    assert answer.verdict == "never"
    assert "LimitRange sizes" in answer.reason


def test_the_largest_shape_stays_within_the_quota():
    assert "num_nodes=2, gpu_count=6." in ask(job(2), quotas=[quota({GPU_QUOTA: 12})]).reason


@pytest.mark.parametrize("nodes", [[], [node("a", 0)]])
def test_no_gpus_at_all_names_the_gpu_operator_and_the_override(nodes):
    answer = ask(job(), nodes)
    assert answer.verdict == "never"
    assert "GPU Operator" in answer.reason
    assert "[tao] autoscaled = True" in answer.reason


def test_an_autoscaled_cluster_is_held_back_by_quota_alone():
    for answer in ask(job(), [], autoscaled=True), ask(job(2), pods=[pod("p", "a", 1)], autoscaled=True):
        assert answer.verdict == "now"
        assert "autoscaled" in answer.reason
    assert verdict(job(), [], autoscaled=True, quotas=[quota({GPU_QUOTA: 8}, {GPU_QUOTA: 1})]) == "later"
    assert verdict(job(), [], autoscaled=True, quotas=[quota({GPU_QUOTA: 4})]) == "never"


@pytest.mark.parametrize(("unread", "denied"), [("nodes", "list nodes"), ("pods", "list pods in all namespaces")])
def test_a_missing_permission_gives_unknown_and_is_named(unread, denied):
    answer = ask(job(), denied=(denied,), **{unread: None})
    assert answer.verdict == "unknown"
    assert denied in answer.reason


def test_what_can_be_read_still_proves_what_it_can():
    assert verdict(job(3), pods=None) == "never"
    assert verdict(job(), None, None, quotas=[quota({GPU_QUOTA: 4})]) == "never"
    assert verdict(job(), None, None, quotas=[quota({GPU_QUOTA: 8}, {GPU_QUOTA: 8})]) == "later"
    assert "ResourceQuotas" in ask(job(), quotas=None).warnings[0]


def test_mig_resources_are_counted_under_their_own_name():
    nodes = [node("a", 0, offers={MIG: 7})]
    assert verdict(job(7, 0, limits={MIG: 1}), nodes, gpu=MIG) == "now"
    assert verdict(job(8, 0, limits={MIG: 1}), nodes, gpu=MIG) == "never"
    assert f"but there is {MIG}" in ask(job(1, 1), nodes).reason


@pytest.mark.parametrize("label", [{"replicas": "4"}, {"sharing-strategy": "mps"}, {"product": "T4-SHARED"}])
def test_several_gpus_on_time_sliced_nodes_are_flagged(label):
    whole = node("b", labels={f"{GPU}.replicas": "1", f"{GPU}.sharing-strategy": "none"})
    nodes = [node("a", labels={f"{GPU}.{key}": value for key, value in label.items()}), whole]
    assert "time-sliced or otherwise shared on a," in ask(job(1, 2), nodes).warnings[0]
    assert ask(job(1, 1), nodes).warnings == ()


def test_the_report_on_a_thousand_nodes_is_short():
    answer = ask(job(requests={"cpu": 999}), [node(f"n{i}", cpu=1 + i % 100) for i in range(1000)])
    assert len(answer.details) == 21
    assert answer.details[-1] == "and 800 more nodes"


def test_views_of_the_same_pods_share_their_sums():
    view = view_of(pods=[pod("p", "a", 1)])
    assert dataclasses.replace(view, quotas=None).usage(0) is view.usage(0)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 8), st.integers(1, 16)), min_size=1, max_size=4), st.integers(1, 16))
def test_the_largest_shape_fits_and_no_other_has_more_gpus(sizes, cores):
    nodes = [node(f"n{i}", gpus, cpu=cpus) for i, (gpus, cpus) in enumerate(sizes)]
    text = ask(job(1, 9, requests={"cpu": cores}), nodes).reason.rpartition("would fit is ")[2].rstrip(".")
    shape = {key: int(value) for key, value in (pair.split("=") for pair in text.split(", "))}
    requests = {"cpu": shape.get("cpu", cores)}
    assert verdict(job(shape["num_nodes"], shape["gpu_count"], requests=requests), nodes) == "now"
    for gpus in range(1, 9):
        assert (
            verdict(job(shape["num_nodes"] * shape["gpu_count"] // gpus + 1, gpus, requests=requests), nodes) == "never"
        )
