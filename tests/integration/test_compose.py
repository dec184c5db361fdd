"""docker-compose.yaml as Compose reads it. tests/dag_runs/test_deployment.py runs its Airflow."""

import re
import runpy
import subprocess
import sys

import pytest

from tao_airflow_sandbox import binaries, images
from tests.support.services import PASSWORDS, ROOT, VERSIONS, compose_config

DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()


@pytest.fixture(scope="module")
def services():
    return compose_config()["services"]


def test_every_port_is_on_loopback(services):
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


@pytest.mark.parametrize("name", PASSWORDS)
def test_no_password_has_a_default(name):
    with pytest.raises(AssertionError, match=rf"{name}.*make_env\.py"):
        compose_config(**{name: ""})


def test_every_password_is_one_of_the_random_ones(services):
    environments = [service.get("environment", {}) for service in services.values()]
    secret = re.compile("PASSWORDS?$|SECRET|_KEY$|_CONN|_BACKEND|BROKER_URL|_AUTH$")
    values = [value for each in environments for name, value in each.items() if secret.search(name)]
    assert len(set(values)) > 8
    assert [value for value in values if not any(each in value for each in PASSWORDS.values())] == []


def test_passwords_are_made_once_for_their_owner_alone_and_differ(tmp_path):
    complete = runpy.run_path(str(ROOT / "deploy/make_env.py"))["complete"]
    first, second = tmp_path / "first", tmp_path / "second"
    first.write_text("AIRFLOW_PORT=8081\nexport AIRFLOW_PASSWORD=mine")
    complete(first)
    complete(second)
    made = first.read_text()
    complete(first)
    assert (first.read_text(), made.count("AIRFLOW_PASSWORD"), first.stat().st_mode & 0o777) == (made, 1, 0o600)
    assert len({*made.splitlines(), *second.read_text().splitlines()}) == 2 * len(PASSWORDS) + 1


def test_every_service_that_keeps_running_has_a_health_check(services):
    assert {name for name, service in services.items() if "healthcheck" not in service} == {"init"}
    for service in services.values():
        assert "service_started" not in {wait["condition"] for wait in service.get("depends_on", {}).values()}


def test_images_are_pinned_to_the_versions_that_the_tests_run(services):
    named = [service["image"] for service in services.values() if "image" in service]
    tags = dict(image.rpartition("/")[2].split(":") for image in named + re.findall(r"(?m)^FROM (\S+)", DOCKERFILE))
    assert re.match(r"3\.11\.\d+-", tags.pop("python"))
    assert ".".join(re.findall(r"\d+", tags.pop("minio"))) == binaries.PACKAGES["minio"][0].partition("==")[2]
    [airflow] = re.findall(r"(?m)^apache-airflow==(\S+)", (ROOT / "requirements.lock").read_text())
    assert tags == {
        "postgres": VERSIONS["postgresql"],
        "redis": VERSIONS["redis-server"],
        "k3s": f"v{binaries.DEFAULT_KUBERNETES}-k3s1",
        "airflow": f"{airflow}-python3.11",
    }


def test_the_build_finds_its_files_and_stages(services):
    copies = [
        line.split()[1:-1] for line in DOCKERFILE.splitlines() if line.startswith("COPY") and "--from" not in line
    ]
    sources = [word for words in copies for word in words if not word.startswith("--")]
    assert "templates" in sources
    assert [source for source in sources if not (ROOT / source).exists()] == []
    targets = {service["build"]["target"] for service in services.values() if "build" in service}
    assert targets <= set(re.findall(r"(?m)^FROM \S+ AS (\S+)", DOCKERFILE))


def test_the_images_for_k3s_are_built_without_airflow_or_the_upper_layers(services):
    listing = "import sys, tao_airflow_sandbox.images; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-S", "-c", listing], cwd=ROOT, text=True).split()
    assert {name.split(".")[1] for name in loaded if name.startswith("tao_airflow.")} == {"errors"}
    assert services["worker"]["environment"]["AIRFLOW__TAO__TRANSFER_IMAGE"] == images.RCLONE


def test_a_users_cluster_replaces_k3s_and_is_not_changed():
    services = compose_config("deploy/own-cluster.yaml", CLUSTER_KUBECONFIG="/home/me/kubeconfig")["services"]
    init = services.pop("init")
    [mount] = init["volumes"]
    assert "k3s" not in {*services, *init["depends_on"]}
    assert (mount["source"], mount["target"]) == ("/home/me/kubeconfig", init["environment"]["CLUSTER_KUBECONFIG"])
    assert init["environment"]["TRIAL_SERVER"] == ""
    assert "sandbox.local" not in str(services)


@pytest.mark.parametrize(
    ("server", "user", "complaint"),
    [
        ("https://gpus.example:6443", {"token": "abc"}, None),
        ("https://gpus.example:6443", {"exec": {"command": "aws"}}, "uses exec, and so a file or program"),
        ("https://gpus.example:6443", {"client-key": "/home/me/key"}, "uses client-key"),
        ("https://127.0.0.1:6443", {"token": "abc"}, "is on loopback"),
    ],
)
def test_a_kubeconfig_that_cannot_work_in_a_container_is_refused(server, user, complaint):
    check = runpy.run_path(str(ROOT / "deploy/prepare.py"))["check_portable"]
    kubeconfig = {"clusters": [{"cluster": {"server": server}}], "users": [{"user": user}]}
    if complaint:
        with pytest.raises(SystemExit, match=complaint):
            check(kubeconfig)
    else:
        assert check(kubeconfig) is None
