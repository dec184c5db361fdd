"""GPUs through Dynamic Resource Allocation, from the API server's objects to verdicts and the queue."""

import asyncio
import functools
import itertools

import pytest

from tao_airflow.engine.planning import plan_job
from tao_airflow.engine.preflight.resource_claims import check_resource_claims
from tao_airflow.engine.queueing.admitting import capacity_of
from tao_airflow.reporting.cluster_usage import gpus_by_node
from tao_airflow.scheduling.capacity.demand import Demand
from tao_airflow.scheduling.capacity.device_selectors import selector_input, selects
from tao_airflow.scheduling.capacity.devices import quota_key
from tao_airflow.scheduling.capacity.feed import capacity_feed
from tao_airflow.state.sites import ClusterRef
from tests.support import builders as build
from tests.support.builders import GPU
from tests.support.devices import (
    A100,
    DRIVER,
    allocation,
    claim,
    claiming,
    device,
    device_class,
    request,
    resource_slice,
    template,
)
from tests.support.fake.api_server import failure
from tests.support.fake.world import simulate, simulated
from tests.unit.scheduling.test_gate import join, status
from tests.unit.scheduling.test_teams import with_teams

OWN = f"device.attributes['{DRIVER}']"
LARGE = f"device.capacity['{DRIVER}'].memory.isGreaterThan(quantity('40Gi'))"
UNREADABLE = f"cel.bind(gpu, {OWN}, gpu.index == 0)"
EIGHT = [device(index) for index in range(8)]
GPU_LABEL = {"nvidia.com/gpu.present": "true"}


@pytest.mark.parametrize(
    ("expression", "answer"),
    [
        (f"device.driver == '{DRIVER}' && {OWN}.type == \"gpu\"", True),
        (f"{OWN}.productName.lowerAscii().matches('^.*a100.*$')", False),
        (f"{OWN}.productName.contains('H100') // It's a comment.\n && !({OWN}.index > 3)", True),
        (f"{OWN}.productName != 'a && !b // c'", True),
        (f"{OWN}.index in [0, 1]", False),
        (f"'index' in {OWN} && !has(device.attributes['other.io'].index)", True),
        (LARGE, True),
        (f"device.capacity['{DRIVER}'].memory.compareTo(quantity('81920Mi')) == 0", True),
        (f"{OWN}.cudaComputeCapability.isLessThan(semver('10.0.0'))", True),
        (f"{OWN}.absent == 1 && false", False),
        (f"{OWN}.absent == 1 || true", True),
        (f"{OWN}.absent == 1", None),
        (f"{OWN}.index == '2'", None),
        (f"{OWN}.index", None),
        (f"{OWN}.productName.matches('(')", None),
        (f"{OWN}.cudaComputeCapability.isLessThan(semver('10.0.0-rc1'))", None),
        (UNREADABLE, None),
        ("true ? true : false", None),
        ("1 < 2 < 3", None),
        ("device.__class__ == 1", None),
        ("", None),
    ],
)
def test_a_selector_is_answered_or_left_open(expression, answer):
    assert selects(expression, selector_input(DRIVER, device(2))) is answer


def add(world, *objects):
    for each in objects:
        plural = each["kind"].lower() + ("es" if each["kind"].endswith("s") else "s")
        world.api.add(plural, each)


def use_dra(world, resource=GPU, **devices_by_node):
    """Takes the device plugin off both nodes. By default each has eight H100."""
    names = sorted(world.api.objects["nodes"])
    for name, key in zip(names, ("first", "second"), strict=True):
        replace_node(world, build.node(name, 0, labels=GPU_LABEL))
        add(world, resource_slice(name, devices_by_node.get(key, EIGHT)))
    add(world, device_class(DRIVER, resource), device_class("mig.nvidia.com", kind="mig"))
    return names


def replace_node(world, node):
    world.api.remove("nodes", world.api.objects["nodes"][node["metadata"]["name"]])
    add(world, node)


def hold(world, node, count, name="held"):
    held = claim(name, request(count)) | {"status": allocation(node, [f"gpu-{index}" for index in range(count)])}
    held["metadata"]["namespace"] = "other"
    add(world, held)
    return held


def deny(world, plural, status=403):
    world.intercept = lambda method, path: failure(status, "no") if f"/{plural}" in path else None


async def planned(world, **fields):
    return await plan_job(world.admin, world.job("true", **fields), ClusterRef().conn_id)


async def verdict(world, **fields):
    plan = await planned(world, **fields)
    return await world.run(lambda ctx: capacity_of(ctx, plan))


async def view_of(world, demand):
    with capacity_feed(world.admin, ClusterRef()) as feed:
        return await feed.view(demand)


@simulated
async def test_plain_requests_are_served_by_the_class_that_names_them(world):
    first, second = use_dra(world)
    assert (await verdict(world, gpu_count=8, num_nodes=2)).verdict == "now"
    assert "num_nodes=2, gpu_count=8" in (await verdict(world, gpu_count=9)).reason
    hold(world, first, 3)
    assert (await verdict(world, gpu_count=8, num_nodes=2)).verdict == "later"
    shown = gpus_by_node(await view_of(world, Demand("tao", 1, "", {})))
    assert [(each["name"], each["resource"], each["total"], each["free"]) for each in shown] == [
        (first, GPU, 8, 5),
        (second, GPU, 8, 8),
    ]
    assert shown[0]["product"] == "NVIDIA H100 80GB HBM3"


@simulated
async def test_without_such_a_class_a_plain_request_is_told_to_use_a_claim(world):
    use_dra(world, None)
    answer = await verdict(world)
    assert answer.verdict == "never"
    assert "Ask for devices of class gpu.nvidia.com with a claim" in answer.reason
    assert [each["total"] for each in gpus_by_node(await view_of(world, Demand("tao", 1, "", {})))] == [8, 8]


@simulated
async def test_devices_beside_busy_device_plugins_are_used(world):
    first, _ = use_dra(world, first=[])
    replace_node(world, build.node(first, 8))
    add(world, build.pod("other", first, 8, priority=0))
    assert (await verdict(world, gpu_count=8)).verdict == "now"


TAINTED = [device(index, taints=[{"key": "xid", "effect": "NoSchedule"}]) for index in range(8)]
ONE_OF = {"name": "gpus", "firstAvailable": [{"name": "any", "deviceClassName": DRIVER, "count": 99}]}
SAME_ROOT = [{"matchAttribute": "resource.kubernetes.io/pcieRoot"}]


@pytest.mark.parametrize(
    ("asked", "devices", "expected", "says"),
    [
        (template("t", request(8)), EIGHT, "now", "1 pod of 8 deviceclass.resource.kubernetes.io/gpu.nvidia.com"),
        (template("t", request(5), request(4, name="more")), EIGHT, "never", "a pod needs 9"),
        (template("t", request(1, LARGE)), [device(0, A100)], "never", f"has 0 {DRIVER} devices where {LARGE}"),
        (template("t", request(1, of="absent")), EIGHT, "never", "has 0 deviceclass.resource.kubernetes.io/absent"),
        (template("t", request(8)), TAINTED, "later", "Waiting for free"),
        (template("t", request(8, tolerations=[{"operator": "Exists"}])), TAINTED, "unknown", "tainted"),
        (template("t", request(2, UNREADABLE)), EIGHT, "unknown", "cannot be evaluated"),
        (template("t", request(9, UNREADABLE)), EIGHT, "never", "a pod needs 9"),
        (template("t", request(2), constraints=SAME_ROOT), EIGHT, "unknown", "has constraints"),
        (template("t", ONE_OF), EIGHT, "unknown", "has firstAvailable"),
        (template("t", request(0, allocationMode="All")), EIGHT, "unknown", "has allocationMode All"),
        (template("t", request(99, adminAccess=True)), EIGHT, "unknown", "has adminAccess"),
        (template("t", request(2)), [device(0, allowMultipleAllocations=True)], "unknown", "shared"),
        (template("t", request(1)), [device(0, consumesCounters=[{}])], "unknown", "partitions"),
        (
            template("t", request(1, f"{OWN}.index < 2"), request(1, f"{OWN}.index > 0", name="more")),
            EIGHT,
            "unknown",
            "overlap",
        ),
        (template("other", request(1)), EIGHT, "unknown", "ResourceClaimTemplate t does not exist"),
    ],
)
def test_a_claim_template_is_counted_or_doubted(asked, devices, expected, says):
    async def scenario(world):
        use_dra(world, None, first=devices, second=[])
        add(world, asked)
        answer = await verdict(world, pod_overlay=claiming("t"))
        assert answer.verdict == expected
        assert says in str(answer)

    simulate(scenario)


@simulated
async def test_a_named_claim_is_counted_only_for_a_pod_that_has_it_alone(world):
    use_dra(world)
    add(world, claim("mine", request(9)))
    overlay = claiming("mine", "resourceClaimName")
    assert (await verdict(world, pod_overlay=overlay)).verdict == "never"
    assert "several pods share" in (await verdict(world, pod_overlay=overlay, num_nodes=2)).reason


@simulated
async def test_a_quota_on_a_class_counts(world):
    use_dra(world)
    add(world, template("four", request(4)), build.quota({quota_key(DRIVER): 6}, {quota_key(DRIVER): 4}))
    assert (await verdict(world, pod_overlay=claiming("four"))).verdict == "later"
    assert (await verdict(world, pod_overlay=claiming("four"), num_nodes=2)).verdict == "never"
    assert (await verdict(world, gpu_count=7)).verdict == "never"


@simulated
async def test_a_node_that_has_lost_its_slices_in_a_reboot_or_is_publishing_them_is_no_reason_to_refuse(world):
    _, second = use_dra(world, second=[])
    assert (await verdict(world, gpu_count=8, num_nodes=2)).verdict == "never"
    replace_node(world, build.node(second, 0, labels=GPU_LABEL, ready=False))
    assert (await verdict(world, gpu_count=8, num_nodes=2)).verdict == "later"
    replace_node(world, build.node(second, 0, labels=GPU_LABEL))
    add(world, resource_slice(second, EIGHT[:4], generation=2, slices=2))
    assert (await verdict(world, gpu_count=8, num_nodes=2)).verdict == "unknown"


@pytest.mark.parametrize("plural", ["deviceclasses", "resourceslices", "resourceclaims", "resourceclaimtemplates"])
def test_what_may_not_be_read_gives_unknown(plural):
    async def scenario(world):
        use_dra(world)
        add(world, template("t", request(1)))
        deny(world, plural)
        jobs = [{"pod_overlay": claiming("t")}, *[{}] * (plural != "resourceclaimtemplates")]
        for fields in jobs:
            answer = await verdict(world, **fields)
            assert answer.verdict == "unknown"
            assert f" {plural} (`tao-airflow rbac`" in answer.reason

    simulate(scenario)


@simulated
async def test_a_claim_that_cannot_be_read_does_not_let_a_job_past_busy_device_plugins(world):
    add(world, *(build.pod(f"on-{name}", name, 8) for name in list(world.api.objects["nodes"])))
    deny(world, "resource.k8s.io")
    overlay = {"spec": {"resourceClaims": [{"name": "nvlink", "resourceClaimTemplateName": "channel"}]}}
    assert (await verdict(world, pod_overlay=overlay)).verdict == "later"


@pytest.mark.parametrize("reply", [200, 403, 404])
def test_a_cluster_with_device_plugins_is_asked_once_and_only_before_a_refusal(reply):
    async def scenario(world):
        asked = []

        def intercept(method, path):
            if "resource.k8s.io" in path:
                asked.append(path)
                return failure(reply, "no") if reply != 200 else None
            return None

        world.intercept = intercept
        add(world, build.node("without-gpus", 0))
        assert (await verdict(world, gpu_count=8)).verdict == "now"
        assert asked == []
        assert (await verdict(world, gpu_count=9)).verdict == "never"
        assert set(asked) == {"/apis/resource.k8s.io/v1/deviceclasses"}
        assert len(asked) == 1 or reply == 403  # The client repeats a refusal once, in case the server is starting.

    simulate(scenario)


@pytest.mark.parametrize(
    ("fields", "expected", "says"),
    [
        ({"gpu_count": 4, "pod_overlay": claiming("four")}, "passed", "can be counted"),
        ({"gpu_count": 0, "pod_overlay": claiming("four")}, "failed", "would get 4 GPUs"),
        ({"gpu_count": 8, "pod_overlay": claiming("four")}, "failed", "gpu_count is 8"),
        ({"gpu_count": 4, "pod_overlay": claiming("typo")}, "failed", "no ResourceClaimTemplate typo"),
        (
            {"gpu_count": 4, "pod_overlay": {"spec": {"resourceClaims": claiming("four")["spec"]["resourceClaims"]}}},
            "failed",
            "would get 8 GPUs, 4 of them by claim",
        ),
    ],
)
def test_preflight_holds_gpu_count_to_the_claims(fields, expected, says):
    async def scenario(world):
        use_dra(world)
        add(world, template("four", request(4)))
        demand = (await planned(world, **fields)).demand(world.settings)
        [check] = check_resource_claims(demand, (await view_of(world, demand)).devices)
        assert check.status == expected
        assert says in check.message

    simulate(scenario)


async def allocate(world, node, lag=0):
    """Plays the scheduler's and the claim controller's part on one node. Fails if its GPUs are overbooked."""
    held, numbers = {}, itertools.count()
    while True:
        await asyncio.sleep(0.2)
        pods = {
            pod["metadata"]["uid"]: pod
            for pod in world.api.objects["pods"].values()
            if pod["spec"].get("nodeName") and pod["status"]["phase"] in ("Pending", "Running")
        }
        await asyncio.sleep(lag)
        for uid in held.keys() - pods.keys():
            world.api.remove("resourceclaims", held.pop(uid)[0])
        for uid in sorted(pods.keys() - held.keys()):
            spec = pods[uid]["spec"]
            claims = spec.get("resourceClaims")
            count = int(
                claims[0]["resourceClaimTemplateName"] if claims else spec["containers"][0]["resources"]["limits"][GPU]
            )
            free = sorted({each["name"] for each in EIGHT}.difference(*(names for _, names in held.values())))
            assert len(free) >= count
            made = claim(f"claim-{next(numbers)}", request(count))
            held[uid] = made | {"status": allocation(node, free[:count], pod=pods[uid])}, free[:count]
            add(world, held[uid][0])


def on_one_node(scenario):
    """With a template for each number of GPUs, named by that number."""

    @functools.wraps(scenario)
    async def run(world):
        first, _ = use_dra(world, second=[])
        add(world, *(template(str(count), request(count)) for count in range(1, 9)))
        async with asyncio.TaskGroup() as group:
            allocating = group.create_task(allocate(world, first, lag=2))
            await scenario(world)
            allocating.cancel()

    return run


def by_claim(count):
    return {"gpu_count": count, "pod_overlay": claiming(str(count))}


@simulated
@on_one_node
async def test_plain_requests_and_claims_share_one_queue(world):
    jobs = [
        await join(world, "first", "sleep 100", **by_claim(6)),
        await join(world, "large", gpu_count=8),
        await join(world, "small", **by_claim(2)),
    ]
    await asyncio.sleep(30)
    first, large, small = (job_id for job_id, _ in jobs)
    assert await world.waiting() == [large, small]
    assert f"held by job {first} (6)" in status(world, large)["message"]
    await asyncio.gather(*(process for _, process in jobs))
    assert world.jobs_created() == [first, large, small]


@with_teams("teams: {a: {max_gpus: 4}}")
@on_one_node
async def test_claimed_gpus_count_for_a_team(world):
    first, process = await join(world, "first", "sleep 900", team="a", **by_claim(4))
    second, later = await join(world, "second", team="a", **by_claim(2))
    await asyncio.sleep(30)
    assert "Team a holds 4 GPUs, its max_gpus is 4, and the job needs 2" in status(world, second)["message"]
    await asyncio.gather(process, later)
    assert status(world, first)["gpu_hours"] == pytest.approx(1, rel=0.02)
