"""deploy/helm-values.yaml and the manual's `rbac` command, with the real helm and the real API server."""

import configparser
import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from tao_airflow.cli import main
from tao_airflow.configuration import read_settings
from tao_airflow.kube.permissions import PERMISSIONS
from tao_airflow_sandbox import binaries
from tests.support.sandbox import Space

ROOT = Path(__file__).parents[2]
VALUES = ROOT / "deploy/helm-values.yaml"
CHART = os.environ.get("TAO_TEST_HELM_CHART")
pytestmark = [
    pytest.mark.extended,
    pytest.mark.skipif(not CHART, reason="Set TAO_TEST_HELM_CHART to what `helm pull apache-airflow/airflow` saves."),
]


def render(namespace, executor):
    helm = binaries.prefix("helm", ("kubernetes-helm ==4.2.0",)) / "bin/helm"
    options = ["--namespace", namespace, "--values", VALUES, "--set", f"executor={executor}"]
    done = subprocess.run([helm, "template", "airflow", CHART, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [each for each in yaml.safe_load_all(done.stdout) if each]


def manuals_rights(jobs, airflow):
    section = (ROOT / "docs/production.md").read_text().partition("## Airflow's Helm chart")[2]
    command = re.search(r"^tao-airflow (rbac [^|]*)", section, re.M)[1].replace("\\\n", "")
    names = {"tao-jobs": jobs, "airflow": airflow}
    return CliRunner().invoke(main, [names.get(word, word) for word in shlex.split(command)]).stdout


def is_allowed(sandbox, account, namespace, permission, verb):
    resource, _, subresource = permission.resource.partition("/")
    asked = {"group": permission.group, "resource": resource, "subresource": subresource, "verb": verb}
    asked["namespace"] = "" if permission.cluster_wide else namespace
    review = {"spec": {"user": f"system:serviceaccount:{account}", "resourceAttributes": asked}}
    answer = sandbox.call("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review)
    return json.loads(answer)["status"]["allowed"]


@pytest.mark.parametrize("executor", ["CeleryExecutor", "KubernetesExecutor"])
def test_each_component_has_the_image_the_settings_and_the_rights(sandbox, space, executor, monkeypatch):
    airflow = Space(sandbox)
    rendered = render(airflow.name, executor)
    rights = [each for each in rendered if each["kind"] in ("ServiceAccount", "Role", "RoleBinding")]
    airflow.kubectl("create", "--validate=false", "-f", "-", input=yaml.safe_dump_all(rights))
    others = [each for each in rendered if each not in rights]
    airflow.kubectl("create", "--dry-run=server", "-f", "-", input=yaml.safe_dump_all(others))
    sandbox.kubectl("apply", "--validate=false", "-f", "-", input=manuals_rights(space.name, airflow.name))

    [files] = [each["data"] for each in rendered if each["metadata"]["name"] == "airflow-config"]
    pods = {
        each["metadata"]["name"].removeprefix("airflow-"): each["spec"]["template"]["spec"]
        for each in rendered
        if each["kind"] in ("Deployment", "StatefulSet")
    }
    if executor == "KubernetesExecutor":
        pods["worker"] = yaml.safe_load(files["pod_template_file.yaml"])["spec"]
    for name in ("worker", "triggerer", "api-server"):
        container, account = pods[name]["containers"][0], f"{airflow.name}:{pods[name]['serviceAccountName']}"
        assert container["image"] == "registry.example.com/airflow-with-tao:3.3.2"
        assert "AIRFLOW_CONN_TAO_STORE" in [variable["name"] for variable in container["env"]]
        wanted = [(each, verb) for each in PERMISSIONS for verb in each.verbs]
        sandbox.wait_until(
            lambda account=account, wanted=wanted: all(
                is_allowed(sandbox, account, space.name, *one) for one in wanted
            ),
            f"{account} to have its rights",
        )

    config = configparser.ConfigParser(interpolation=None)
    config.read_string(files["airflow.cfg"])
    for name, value in config["tao"].items():
        monkeypatch.setenv(f"AIRFLOW__TAO__{name.upper()}", value)
    settings = read_settings()
    assert (settings.store, settings.namespace) == ("s3://tao_store@bucket/tao", "tao-jobs")
    assert settings.job_defaults == {"image_pull_secret": "ngc"}
