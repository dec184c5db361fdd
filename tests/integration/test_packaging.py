"""The package as users install it, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import fields
from pathlib import Path

import pytest
import yaml

from tao_airflow.settings import Settings
from tests.support.tiers import extended

pytestmark = pytest.mark.xdist_group("packaging")
ROOT = Path(__file__).parents[2]
HEAVY = {"airflow", "kubernetes", "kubernetes_asyncio", "aiohttp", "pydantic"}
JOB = {
    "image": "trainer:1",
    "command": "dino train -e {config_path}",
    "spec": {"train": {"num_epochs": 1}},
    "num_nodes": 2,
    "volumes": [{"claim": "data", "mount_path": "/data"}],
    "results_root": "/data/results",
}


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository with what the package is built from."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for name in ("tao_airflow", "tao_airflow_sandbox", "templates"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Source"]):
        run(*git, *words, cwd=folder, env={"PATH": os.environ["PATH"]})
    return folder


class Installed:
    """A Python that has our dependencies, but not the checkout: with -S, the .pth file that names it is not read."""

    def __init__(self, folder, requirement):
        self.folder, self.target = folder, folder / "site"
        offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile"]
        run(sys.executable, "-m", "pip", "install", *offline, "--target", self.target, requirement)
        self.dependencies = folder / "dependencies"
        self.dependencies.mkdir()
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "tao_airflow" not in entry.name:
                (self.dependencies / entry.name).symlink_to(entry)

    def python(self, *arguments):
        path = os.pathsep.join(map(str, (self.target, self.dependencies)))
        environment = os.environ | {"PYTHONPATH": path, "AIRFLOW_HOME": str(self.folder / "airflow")}
        return run(sys.executable, "-S", *arguments, cwd=self.folder, env=environment).stdout


@pytest.fixture(scope="module")
def from_wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=source)
    return Installed(folder, *folder.glob("*.whl"))


@pytest.fixture(scope="module")
def from_git(source, tmp_path_factory):
    return Installed(tmp_path_factory.mktemp("git"), f"git+{source.as_uri()}")


@pytest.mark.parametrize("way", ["from_wheel", extended("from_git")])
def test_it_works_outside_the_checkout(way, request, source):
    installed = request.getfixturevalue(way)
    package = installed.target / "tao_airflow"
    assert installed.python("-c", "import tao_airflow; print(*tao_airflow.__path__)").strip() == str(package)
    assert files_in(package / "_templates") == files_in(source / "templates")
    assert files_in(package) >= files_in(source / "tao_airflow")

    (installed.folder / "job.json").write_text(json.dumps(JOB))
    printed = installed.python(installed.target / "bin/tao-airflow", "render", "job.json")
    manifests = {manifest["kind"]: manifest for manifest in yaml.safe_load_all(printed)}
    assert manifests.keys() == {"ConfigMap", "Service", "Job"}
    assert manifests["ConfigMap"]["data"]["run.sh"] == (source / "templates/pod/run.sh").read_text()


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.mark.parametrize(("kind", "name"), [("triggers", "tao_airflow.triggers.trigger"), ("links", "TaoJobLink")])
def test_airflow_lists_the_providers_classes(from_wheel, kind, name):
    assert name in from_wheel.python("-m", "airflow", "providers", kind, "--output", "json")


def test_airflow_lists_the_provider(from_wheel):
    printed = from_wheel.python("-m", "airflow", "providers", "list", "--output", "json")
    assert "tao-airflow" in [provider["package_name"] for provider in json.loads(printed.splitlines()[-1])]


def test_airflow_knows_the_settings_and_every_public_name_loads(from_wheel):
    program = """
import json, os
from airflow.sdk import conf
from tao_airflow import *
from tao_airflow.configuration import read_settings
from tao_airflow.settings import Settings
del os.environ["TAO_STATE_DIR"]
assert read_settings() == Settings(), read_settings()
print(json.dumps({name: conf.get("tao", name) for name in vars(Settings())}))
"""
    settings = json.loads(from_wheel.python("-c", program).splitlines()[-1])
    assert settings.keys() == {setting.name for setting in fields(Settings)}
    assert (settings["probe_paths"], settings["transfer_image"]) == ("True", Settings().transfer_image)


def heavy_imports(*arguments):
    done = run(sys.executable, "-X", "importtime", "-m", "tao_airflow.cli", *arguments)
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "click" in loaded
    return done.stdout, loaded & HEAVY


def test_help_loads_nothing_heavy():
    printed, heavy = heavy_imports("--help")
    assert "submit" in printed
    assert heavy == set()


def test_the_status_of_a_finished_job_loads_nothing_heavy(tmp_path, monkeypatch):
    monkeypatch.setenv("TAO_STATE_DIR", str(shutil.copytree(ROOT / "tests/samples/store-1", tmp_path / "store")))
    printed, heavy = heavy_imports("status", "dino-train-f19a57")
    assert "COMPLETE" in printed
    assert heavy == set()
