"""Helpers on clusters with CPU nodes, and under admission policies that state the rules of Autopilot and OpenShift."""

import json

import pytest

from tao_airflow.engine import launching
from tao_airflow.pod.platforms import OPENSHIFT_USER_IDS
from tao_airflow_sandbox import images
from tao_airflow_sandbox.binaries import KUBERNETES_MINOR
from tests.support.hubs import Hubs
from tests.support.waiting import eventually

RARE_GPU = "example.org/gpu"
NAMED = {"key": "kubernetes.io/hostname", "operator": "In"}
ON_GPU_1 = [{"weight": 100, "preference": {"matchExpressions": [NAMED | {"values": ["gpu-1"]}]}}]
LIKES_THE_CPU_NODE = {
    "spec": {"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": ON_GPU_1}}}
}
AUTOPILOT = """
variables.pod.containers.exists(c, 'nvidia.com/gpu' in c.?resources.?limits.orValue({})) || (
  !variables.pod.?tolerations.orValue([]).exists(t, t.?key.orValue('') == 'nvidia.com/gpu')
  && !('nvidia.com/gpu.count' in variables.pod.?nodeSelector.orValue({})))
"""
OPENSHIFT = """
(variables.pod.containers + variables.pod.?initContainers.orValue([])).all(
  c, c.?securityContext.?runAsUser.orValue(1000680000) / 10000 == 100068)
"""


@pytest.fixture
def cluster_objects(sandbox):
    made = []

    def create(*manifests):
        made.extend(manifests)
        sandbox.kubectl("create", "-f", "-", input="".join(map(json.dumps, manifests)))

    yield create
    sandbox.kubectl("delete", "--wait=false", "-f", "-", input="".join(map(json.dumps, made)))


@pytest.fixture
def enforce(space, cluster_objects):
    """Returns when the API server refuses `offender`, a pod's spec."""
    if KUBERNETES_MINOR < 30:
        pytest.skip("Admission policies came with Kubernetes 1.30.")

    def policy(resources, expression, message, offender):
        head = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": space.name}}
        rule = {"apiGroups": ["", "batch"], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": resources}
        here = {"matchLabels": {"kubernetes.io/metadata.name": space.name}}
        pod = "object.kind == 'Job' ? object.spec.template.spec : object.spec"
        spec = {
            "matchConstraints": {"resourceRules": [rule], "namespaceSelector": here},
            "variables": [{"name": "pod", "expression": pod}],
            "validations": [{"expression": expression, "message": message, "reason": "Forbidden"}],
        }
        binding = {"policyName": space.name, "validationActions": ["Deny"]}
        cluster_objects(
            head | {"kind": "ValidatingAdmissionPolicy", "spec": spec},
            head | {"kind": "ValidatingAdmissionPolicyBinding", "spec": binding},
        )

        def is_enforced():
            try:
                trial = {"metadata": {"name": "offender"}, "spec": offender}
                space.sandbox.call("POST", f"/api/v1/namespaces/{space.name}/pods?dryRun=All", trial)
            except Exception as error:
                return message in str(error)

        eventually(is_enforced, what="the policy to be enforced")

    return policy


def offer_rare_gpus(sandbox, count):
    status = {"status": {kind: {RARE_GPU: count} for kind in ("capacity", "allocatable")}}
    sandbox.kubectl("patch", "node", "gpu-2", "--subresource=status", "--type=merge", "-p", json.dumps(status))


@pytest.fixture
def rare_gpus(sandbox):
    """For a job that asks for these, gpu-1 is a CPU node."""
    offer_rare_gpus(sandbox, "1")
    yield {"gpu_resource": RARE_GPU, "pod_overlay": LIKES_THE_CPU_NODE}
    offer_rare_gpus(sandbox, None)


@pytest.fixture
def from_hub(sandbox):
    hubs = Hubs()
    hubs.push("org/net", {"weights": "fetched"})
    yield {"env_vars": {"HF_ENDPOINT": f"http://{sandbox.expose(hubs.port)}"}}
    hubs.close()


def nodes_by_role(tao, *roles):
    def seen():
        said = [event["message"].split() for event in tao.space.get("events") if event["reason"] == "Scheduled"]
        found = {role: {words[-1] for words in said if role in words[2]} for role in roles}
        return all(found.values()) and found

    return eventually(seen, what="the scheduler's events")


def test_helpers_leave_a_cpu_node_alone_and_bind_a_new_claim_beside_the_gpus(
    tao, sandbox, rare_gpus, from_hub, cluster_objects
):
    name = tao.space.name
    storage = {"storageClassName": name, "accessModes": ["ReadWriteOnce"]}
    waits = {"provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer"}
    cluster_objects({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": name}, **waits})
    for node in ("gpu-1", "gpu-2"):
        (tao.space.volume / node).mkdir()
        only = {"required": {"nodeSelectorTerms": [{"matchExpressions": [NAMED | {"values": [node]}]}]}}
        disk = {
            "capacity": {"storage": "1Gi"},
            "hostPath": {"path": str(tao.space.volume / node)},
            "nodeAffinity": only,
        }
        metadata = {"name": f"{name}-{node}"}
        cluster_objects({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": storage | disk})
    claim = storage | {"resources": {"requests": {"storage": "1Gi"}}}
    metadata = {"name": "new", "namespace": name}
    cluster_objects({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": claim})

    assert "A pod could use /data/results" in tao.cli("preflight", tao.file(**rare_gpus)).output
    tao.cli("delete-results", tao.run(**rare_gpus)["id"], "--yes")
    volumes = [*tao.job()["volumes"], {"claim": "new", "mount_path": "/new"}]
    job_id = tao.launch(volumes=volumes, inputs={"/new/net": "hf://org/net"}, **rare_gpus, **from_hub)
    assert tao.watch(job_id).result().outcome.state == "COMPLETE"
    roles = "path-probe", "results-remover", "staging"
    assert nodes_by_role(tao, *roles) == {role: {"gpu-2"} for role in roles}


def test_with_no_gpu_node_up_the_training_image_is_pulled_nowhere(tao):
    tao.configure(autoscaled=True)
    assert "No GPU node that suits the job is up" in tao.cli("preflight", tao.file(gpu_resource=RARE_GPU)).output
    assert tao.space.get("jobs") == []


def test_under_autopilots_rules_every_helper_is_accepted(tao, enforce, from_hub):
    container = {"name": "a", "image": images.BUSYBOX}
    offender = {"containers": [container], "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}]}
    enforce(["pods", "jobs"], AUTOPILOT, "GPU nodes are for pods that ask for a GPU", offender)
    job = {"node_selector": {"nvidia.com/gpu.count": "8"}, "inputs": {"/in/net": "hf://org/net"}, **from_hub}

    assert "A pod could use /data/results" in tao.cli("preflight", tao.file(**job)).output
    job_id = tao.watch(tao.launch("cat /in/net/weights", **job)).result().id
    assert tao.logs(job_id).endswith("fetched\n")
    tao.cli("delete-results", job_id, "--yes")
    assert not (tao.space.volume / "results" / job_id).exists()


def test_on_openshift_a_transfer_names_no_user_and_a_refused_one_is_told_at_once(tao, enforce, from_hub):
    offender = {"containers": [{"name": "a", "image": images.BUSYBOX, "securityContext": {"runAsUser": 1000}}]}
    enforce(["pods"], OPENSHIFT, "unable to validate against any security context constraint", offender)
    overlay = {"spec": {"securityContext": {"runAsNonRoot": True}}}
    job = {"inputs": {"/in/net": "hf://org/net"}, "pod_overlay": overlay, **from_hub}

    def stage():
        return tao.start(launching.run_prerequisites, tao.open(**job)).result().outcome

    assert stage().reason == "PodRefused"
    tao.space.kubectl("annotate", "namespace", tao.space.name, f"{OPENSHIFT_USER_IDS}=1000680000/10000")
    # The pod is admitted. OpenShift would now give it a user; here the kubelet finds that it has none.
    assert stage().reason == "CreateContainerConfigError"


@pytest.mark.extended
def test_with_no_gpu_node_up_results_are_deleted_from_the_transfer_image(tao, sandbox, rare_gpus):
    job_id = tao.run(**rare_gpus)["id"]
    offer_rare_gpus(sandbox, None)
    tao.cli("delete-results", job_id, "--yes")
    eventually(lambda: any(images.RCLONE in event["message"] for event in tao.space.get("events")), what="its event")
    assert not (tao.space.volume / "results" / job_id).exists()
