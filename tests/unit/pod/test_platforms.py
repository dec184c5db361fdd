import pytest

from tao_airflow.engine.diagnosis.assessment import gang_release_time
from tao_airflow.engine.planning import Plan
from tao_airflow.pod.affinity import REQUIRED, requiring
from tao_airflow.pod.platforms import off_gpu_nodes
from tao_airflow.settings import Settings
from tao_airflow.state.outcome import Wait
from tao_airflow.state.reasons import Reason
from tao_airflow.state.sites import ClusterRef
from tao_airflow.state.snapshot import JobSnapshot
from tests.support import snapshots

ZONE, HOST, CARD = (
    {"key": key, "operator": "In", "values": ["a"]}
    for key in ("topology.kubernetes.io/zone", "kubernetes.io/hostname", "cloud.google.com/gke-accelerator")
)


def plan(**fields):
    return Plan(snapshots.tao_job(**fields), ClusterRef(), "tao")


def template(**fields):
    return plan(**fields).preview(Settings()).job["spec"]["template"]


def on_nodes(*terms):
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": t} for t in terms]}}}}


def test_a_requirement_joins_each_of_the_users_terms():
    assert requiring(on_nodes([ZONE], [CARD]), "matchExpressions", [HOST]) == on_nodes([ZONE, HOST], [CARD, HOST])


@pytest.mark.parametrize(
    ("terms", "kept"),
    [([[CARD, HOST, ZONE]], on_nodes([ZONE])["affinity"]), ([[CARD], [ZONE]], {"nodeAffinity": {}})],
)
def test_off_gpu_nodes_a_helper_keeps_its_zone_and_all_that_is_not_about_gpus(terms, kept):
    dedicated = {"key": "dedicated", "operator": "Exists"}
    selector = {CARD["key"]: "nvidia-l4", "team": "a"}
    before = template(node_selector=selector, tolerations=[dedicated], pod_overlay={"spec": on_nodes(*terms)})
    pod = off_gpu_nodes(before, "rclone:1")["spec"]
    assert (pod["affinity"], pod["nodeSelector"], pod["tolerations"]) == (kept, {"team": "a"}, [dedicated])
    assert pod["containers"][0]["image"] == "rclone:1"


def test_several_nodes_opt_out_of_a_mesh_unless_the_overlay_opts_in():
    def injected(**fields):
        return template(**fields)["metadata"]["labels"].get("sidecar.istio.io/inject")

    undone = {"metadata": {"labels": {"sidecar.istio.io/inject": None}}}
    assert [injected(), injected(num_nodes=2), injected(num_nodes=2, pod_overlay=undone)] == [None, "false", None]


def test_gpus_from_a_claim_each_get_a_process_and_their_nodes_are_tolerated():
    none = {"nvidia.com/gpu": None}
    main = {"name": "tao", "resources": {"claims": [{"name": "gpus"}], "limits": none, "requests": none}}
    pod = template(gpu_count=4, num_nodes=2, pod_overlay={"spec": {"containers": [main]}})["spec"]
    variables = {each["name"]: each.get("value") for each in pod["containers"][0]["env"]}
    assert (variables["NUM_GPU_PER_NODE"], variables["NPROC_PER_NODE"]) == ("4", "4")
    assert "NVIDIA_VISIBLE_DEVICES" not in variables
    assert pod["containers"][0]["resources"] == {"claims": [{"name": "gpus"}], "limits": {}, "requests": {}}
    assert pod["tolerations"][0]["key"] == "nvidia.com/gpu"


@pytest.mark.parametrize(
    ("reason", "about", "least", "most"),
    [
        ("TriggeredScaleUp", "pending", 900, 2700),
        ("Nominated", "pending", 900, 2700),
        ("Nominated", "placed", 15, 45),
        ("NotTriggerScaleUp", "pending", 15, 45),
    ],
)
def test_a_partly_placed_job_keeps_its_nodes_while_another_is_on_its_way(reason, about, least, most):
    planned = plan(num_nodes=2)
    attempt = planned.first_attempt("key")
    attempt.set_wait(Wait("queue", Reason.PARTLY_PLACED, ""), snapshots.NOW)
    pods = [{"metadata": {"uid": uid}, "spec": {"nodeName": node}} for uid, node in (("placed", "a"), ("pending", ""))]
    snapshot = JobSnapshot(job=snapshots.job(), pods=pods, events=[{"reason": reason, "about": about}])
    assert least <= gang_release_time(planned.job, attempt, snapshot, Settings()) - snapshots.NOW <= most
