import pytest

from tao_airflow.errors import InvalidInput, Refused
from tao_airflow.kube.versions import kubernetes_version
from tao_airflow.scheduling.capacity.node_versions import MinimumVersions, check_nodes, minimums_for
from tao_airflow.scheduling.capacity.view import slim_node
from tests.support.builders import node

ALL_PARTS = frozenset({"driver", "cuda", "container_toolkit"})
TAO = "nvcr.io/nvidia/tao/tao-toolkit:7.1.0-pyt"


def minimums(image=TAO, driver=None, cuda=None, toolkit=None, **environ):
    return minimums_for(image, driver, cuda, toolkit, environ)


def labelled(name, driver, cuda):
    labels = {
        "nvidia.com/cuda.driver-version.full": driver,
        "nvidia.com/cuda.driver-version.major": driver.split(".")[0],
        "nvidia.com/cuda.runtime-version.full": cuda,
    }
    return slim_node(node(name, labels=labels))


def statuses(wanted, *nodes):
    return [check.status for check in check_nodes(wanted, nodes)]


@pytest.mark.parametrize(
    ("reply", "version"),
    [
        ({"gitVersion": "v1.30.4-eks-a737599", "major": "1", "minor": "30+"}, (1, 30)),
        ({"gitVersion": "v1.9.3+k3s1"}, (1, 9)),
        ({"major": "1", "minor": "28+"}, (1, 28)),
        ({"gitVersion": "v0.0.0-master+$Format:%H$", "major": "1", "minor": "34"}, (1, 34)),
    ],
)
def test_vendors_kubernetes_versions_parse(reply, version):
    assert kubernetes_version(reply) == version


def test_a_reply_without_a_version_is_refused():
    with pytest.raises(Refused, match="version cannot be read"):
        kubernetes_version({"gitVersion": "unknown", "minor": ""})


@pytest.mark.parametrize(
    ("image", "strict"),
    [
        (TAO, True),
        ("mirror.example:5000/ml/tao-toolkit:10.0.0-deploy@sha256:abc", True),
        ("nvcr.io/nvidia/tao/tao-toolkit:6.25.11-pyt", False),
        ("nvcr.io/nvidia/pytorch:25.01-py3", False),
        ("mirror.example:7000/tao-toolkit", False),
    ],
)
def test_the_defaults_are_strict_for_tao_7_and_later(image, strict):
    assert minimums(image) == MinimumVersions("580", "13.0", "1.19.0", ALL_PARTS if strict else frozenset())


def test_the_jobs_minimum_comes_before_the_environments():
    found = minimums(driver="590", TAO_MIN_DRIVER_VERSION="535", TAO_MIN_CONTAINER_TOOLKIT_VERSION="1.19.1")
    assert found == MinimumVersions("590", "13.0", "1.19.1", ALL_PARTS)


def test_a_bad_minimum_names_its_source():
    with pytest.raises(InvalidInput, match="TAO_MIN_CUDA_VERSION is 'new'"):
        minimums(TAO_MIN_CUDA_VERSION="new")


def test_a_new_node_passes_but_its_container_toolkit_stays_unchecked():
    assert statuses(minimums(), labelled("a", "580.65.06", "13.0")) == ["passed", "passed", "unchecked"]


def test_too_old_fails_for_tao_and_warns_for_other_images():
    old = labelled("a", "99.1", "9.2")
    assert statuses(minimums(), old) == ["failed", "failed", "unchecked"]
    assert statuses(minimums("busybox"), old) == ["warning", "warning", "unchecked"]
    assert "install NVIDIA driver 580 or newer" in check_nodes(minimums(), [old])[0].remedy


def test_stating_one_minimum_does_not_enforce_the_other_defaults():
    wanted = minimums("busybox", driver="535")
    assert statuses(wanted, labelled("a", "550.54", "12.4")) == ["passed", "warning", "unchecked"]
    assert statuses(wanted, labelled("a", "525.1", "12.0")) == ["failed", "warning", "unchecked"]


def test_deprecated_labels_are_read():
    labels = {
        "driver.major": "550",
        "driver.minor": "54",
        "driver.rev": "",
        "runtime.major": "13",
        "runtime.minor": "1",
    }
    old = slim_node(node("a", labels={f"nvidia.com/cuda.{key}": value for key, value in labels.items()}))
    driver, cuda, _ = check_nodes(minimums(), [old])
    assert (driver.message, cuda.status) == ("Older than the minimum 580: 550.54 on a.", "passed")


def test_what_no_label_tells_is_unchecked():
    assert set(statuses(minimums())) == {"unchecked"}
    assert set(statuses(minimums(), labelled("a", "580.65", "13.0"), slim_node(node("b")))) == {"unchecked"}
    assert statuses(minimums(driver="580.65"), labelled("a", "580", "13")) == ["unchecked", "passed", "unchecked"]


def test_where_only_some_nodes_are_old_they_are_named_and_a_selector_is_offered():
    driver = check_nodes(minimums(), [labelled("old", "550.54", "12.4"), labelled("new", "580.65", "13.0")])[0]
    assert driver.message.endswith("550.54 on old.")
    assert 'node_selector: {nvidia.com/cuda.driver-version.major: "580"}' in driver.remedy
