"""Claims for GPUs on the real API server, under the account that `tao-airflow rbac` prints. No driver runs here."""

import pytest

from tao_airflow_sandbox.binaries import KUBERNETES_MINOR
from tests.support import devices

pytestmark = pytest.mark.skipif(KUBERNETES_MINOR < 34, reason="resource.k8s.io/v1 came with Kubernetes 1.34")


@pytest.fixture
def four_gpus(space):
    """On one node, in a class of the test's own. Each template asks for as many as its name says."""
    group, name = f"/apis/{devices.API_VERSION}", space.name
    shared = {
        "deviceclasses": devices.device_class(name),
        "resourceslices": devices.resource_slice("gpu-1", [devices.device(index) for index in range(4)]),
    }
    for plural, each in shared.items():
        space.sandbox.call("POST", f"{group}/{plural}", each | {"metadata": {"name": name}})
    for count in 4, 5:
        template = devices.template(str(count), devices.request(count, of=name))
        space.sandbox.call("POST", f"{group}/namespaces/{name}/resourceclaimtemplates", template)
    yield
    for plural in shared:
        space.sandbox.call("DELETE", f"{group}/{plural}/{name}")


def test_capacity_and_preflight_count_a_claim(tao, four_gpus):
    def file(gpu_count, template):
        return tao.file(gpu_count=gpu_count, pod_overlay=devices.claiming(template))

    tao.configure(probe_paths=False)
    assert tao.json("capacity", file(4, "4"))["verdict"] == "now"
    assert "a pod needs 5" in tao.cli("capacity", file(5, "5"), code=1).stdout
    checks = tao.cli("preflight", file(4, "4")).stdout
    assert "resource claims can be counted" in checks
    assert "1 of the nodes offer" in checks
    assert "would get 4 GPUs" in tao.cli("preflight", file(1, "4"), code=1).stdout
