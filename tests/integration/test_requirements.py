"""The pod's side of `requirements`, with real pip, real wheels and an index on loopback."""

import base64
import hashlib
import http.server
import re
import shutil
import subprocess
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from tao_airflow.engine.planning import Plan
from tao_airflow.loading.shipping.archive import pack
from tests.support import wheels
from tests.support.pod_shell import PodShell
from tests.support.sandbox import skip_unless_privileged
from tests.support.tiers import extended
from tests.support.waiting import eventually

LOCAL = ["--no-index", "--find-links /data/wheels"]
SHOW_SIX = "python3 -c 'import six; print(six.__version__, six.__file__)'"
PROJECT = """
[build-system]
requires = ["flit_core"]
build-backend = "flit_core.buildapi"
[project]
name = "mine"
version = "1"
description = ""
dependencies = ["six"]
"""


class Image(PodShell):
    """Its Python is a virtual environment that has only pip."""

    def __init__(self, root, pip):
        super().__init__(root, "dash")
        subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", root / "env"], check=True)
        [self.site] = root.glob("env/lib/*/site-packages")
        shutil.copytree(wheels.pip(pip), self.site, dirs_exist_ok=True)
        shutil.copytree(wheels.wheels(), root / "data/wheels")

    def start(self, command, *, env_vars=None, **fields):
        shutil.rmtree(self.root / "tao/work")
        (self.root / "tao/work").mkdir()
        super().start(command, env_vars={"PATH": "/env/bin:/bin", "PIP_RETRIES": "1", **(env_vars or {})}, **fields)

    @property
    def pins(self):
        return "".join(path.read_text() for path in self.results.glob(".tao/requirements-*")).splitlines()


@pytest.fixture
def pod(request, tmp_path):
    skip_unless_privileged()
    image = Image(tmp_path, getattr(request, "param", wheels.USUAL_PIP))
    yield image
    image.close()


@pytest.fixture
def index():
    state = SimpleNamespace(status=200, login=None, asked=threading.Event(), may_answer=threading.Event())
    state.may_answer.set()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.asked.set()
            state.may_answer.wait()
            name = self.path.partition("?")[0].strip("/").rpartition("/")[2]
            links = [path.name for path in wheels.wheels().glob(f"{name.replace('-', '_')}-*")]
            body = "<!DOCTYPE html>" + "".join(f'<a href="/files/{link}">{link}</a>' for link in links)
            body = (wheels.wheels() / name).read_bytes() if name.endswith(".whl") else body.encode()
            login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
            found = state.status if links or name.endswith(".whl") else 404
            self.send_response(found if state.login in (None, login) else 401)
            self.send_header("Content-Type", "text/html")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        state.host = f"127.0.0.1:{server.server_port}"
        yield state
        state.may_answer.set()
        server.shutdown()


@pytest.mark.parametrize("pod", [wheels.USUAL_PIP, extended(wheels.OLDEST_PIP)], indirect=True)
def test_what_the_image_has_stays_and_the_rest_is_there_for_the_pre_commands(pod):
    shutil.unpack_archive(wheels.wheel("six-1.16.0"), pod.site, "zip")
    wanted = [*LOCAL, "python-dateutil", "tabulate", "absent ; sys_platform == 'win32'"]
    assert pod.run(SHOW_SIX, requirements=wanted, pre_commands=["echo a b | tabulate -f tsv"]) == 0, pod.output
    assert pod.pins == ["python-dateutil==2.9.0.post0", "tabulate==0.9.0"]
    assert pod.lines[-3:-1] == ["tao: the requirements are in place", "a\tb"]
    assert pod.lines[-1].startswith("1.16.0 /env/")
    assert all(line.startswith("tao: pip: ") for line in pod.lines[:-3])


def test_a_retry_gets_the_same_versions_after_a_release_and_other_requirements_are_chosen_anew(pod):
    (newest := pod.root / "data/wheels" / wheels.wheel("six-1.17.0").name).unlink()
    assert pod.run(SHOW_SIX, requirements=[*LOCAL, "six"]) == 0
    shutil.copy(wheels.wheel("six-1.17.0"), newest)
    for wanted, version in (("six", "1.16.0"), ("six>1", "1.17.0")):
        assert pod.run(SHOW_SIX, requirements=[*LOCAL, wanted]) == 0
        assert pod.lines[-1] == f"{version} /tao/work/packages/six.py"


def test_a_constraint_limits_a_version_and_asks_for_nothing(pod):
    limits = ["--only-if-needed six<1.17", "--only-if-needed tabulate==0.9.0"]
    assert pod.run("true", requirements=[*LOCAL, *limits, "python-dateutil"]) == 0, pod.output
    assert pod.pins == ["python-dateutil==2.9.0.post0", "six==1.16.0"]


def test_a_project_and_wheels_are_found_from_the_working_directory(pod, monkeypatch):
    (project := shutil.copytree(wheels.wheels(), pod.root / "project") / "src").mkdir()
    (project / "mine.py").write_text("import six")
    (project.parent / "pyproject.toml").write_text(PROJECT)
    code, archive = pack([str(project.parent)])
    (pod.root / "tao/code").mkdir()
    (pod.root / "tao/code/part-00").write_bytes(archive)
    monkeypatch.setattr("tests.support.pod_shell.Plan", partial(Plan, code=code))
    wanted = ["--no-index", "--find-links .", "."]
    assert pod.run("python3 -c 'import mine'", requirements=wanted, code="project") == 0, pod.output
    assert pod.pins == ["mine @ file:///tao/work/code", "six==1.17.0"]


def test_a_branch_is_pinned_to_its_commit(pod):
    (repository := pod.root / "data/repository").mkdir()
    (repository / "pyproject.toml").write_text(PROJECT)
    commit = "git init -q && git add . && git -c user.name=test -c user.email=test@example.org commit -qm A"
    for text in ("first", "second"):
        (repository / "mine.py").write_text(f"print({text!r})")
        subprocess.run(commit, shell=True, cwd=repository, check=True)
        assert pod.run("python3 -m mine", requirements=[*LOCAL, "git+file:///data/repository"]) == 0, pod.output
        assert pod.lines[-1] == "first"


def test_a_build_that_fails_gives_its_own_error(pod):
    (project := pod.root / "data/project").mkdir()
    (project / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "own"\nbackend-path = ["."]'
    )
    (project / "own.py").write_text("raise OSError('CUDA_HOME is not set')")
    assert (pod.run("true", requirements=[*LOCAL, "/data/project"]), pod.report["note"]) == (1, "BadRequirements")
    assert pod.report["detail"].startswith("OSError: CUDA_HOME is not set")


def test_hashes_hold_also_for_a_rank_that_did_not_choose(pod):
    wheel = pod.root / "data/wheels" / wheels.wheel("six-1.16.0").name
    pinned = f"six==1.16.0 --hash=sha256:{'0' * 64} --hash=sha256:{hashlib.sha256(wheel.read_bytes()).hexdigest()}"
    assert pod.run(SHOW_SIX, requirements=[*LOCAL, pinned]) == 0, pod.output
    wheel.write_bytes(wheel.read_bytes() + b"\0")
    assert pod.run(SHOW_SIX, requirements=[*LOCAL, pinned]) == 1
    assert (pod.report["note"], "DO NOT MATCH THE HASHES" in pod.report["detail"]) == ("BadRequirements", True)


def test_a_command_that_sets_its_own_python_path_keeps_them(pod):
    settings = pod.root / "env/pyvenv.cfg"  # An image's Python that is no virtual environment has a user's site.
    settings.write_text(settings.read_text().replace("site-packages = false", "site-packages = true"))
    command = "PYTHONPATH=. python3 -c 'import flit_core; print(flit_core.__file__)'"
    assert pod.run(command, requirements=[*LOCAL, "flit-core==3.12.0"]) == 0, pod.output
    assert pod.lines[-1].startswith("/tao/work/packages/")


@pytest.mark.parametrize(
    ("wanted", "status", "note", "evidence"),
    [
        (["sixx"], 200, "BadRequirements", "No matching distribution found for sixx"),
        (["six==1.16.0", "six>1.16"], 200, "BadRequirements", "conflict.*six==1.16.0"),
        (["six"], 403, "BadRequirements", "/simple/six/: 403 Client Error"),
        (["six"], 503, "IndexUnreachable", "/simple/six/.*503"),
        extended(["six"], 429, "IndexUnreachable", "/simple/six/.*429"),
        extended(["/data/absent-1-py3-none-any.whl"], 200, "BadRequirements", "No such file"),
    ],
)
def test_a_failure_is_the_jobs_or_the_indexes(pod, index, wanted, status, note, evidence):
    index.status = status
    assert pod.run("echo ran", requirements=[f"--index-url http://{index.host}/simple", *wanted]) == 1
    assert (pod.report["note"], pod.pins, "ran" in pod.lines) == (note, [], False), pod.output
    assert re.search(evidence, pod.report["detail"]), pod.report


def test_an_index_that_cannot_be_reached_is_not_the_jobs_fault(pod, refusing_endpoint):
    assert pod.run("true", requirements=["six"], env_vars={"PIP_INDEX_URL": refusing_endpoint}) == 1
    assert (pod.report["note"], "Connection refused" in pod.report["detail"]) == ("IndexUnreachable", True), pod.report


@pytest.mark.parametrize("wanted", ["/data/project", "git+{}/project.git"])
def test_an_outage_that_a_build_or_git_meets_is_none_of_the_jobs_either(pod, refusing_endpoint, wanted):
    (pod.root / "data/project").mkdir()
    (pod.root / "data/project/pyproject.toml").write_text(PROJECT)
    assert pod.run("true", requirements=[f"--index-url {refusing_endpoint}", wanted.format(refusing_endpoint)]) == 1
    assert pod.report["note"] == "IndexUnreachable", pod.output


def test_credentials_reach_the_index_and_no_file_or_line(pod, index):
    index.login, name = "ada:pass/word-1", wheels.wheel("tabulate").name
    secrets = {"PASSWORD": "pass%2Fword-1", "KEY": "signed-2", "INDEX": f"http://ada:pass%2Fword-1@{index.host}/simple"}
    wanted = [
        "--index-url ${INDEX}",
        "six",
        f"tabulate @ http://ada:${{PASSWORD}}@{index.host}/files/{name}?k=${{KEY}}",
    ]
    assert pod.run("python3 -c 'import six, tabulate'", requirements=wanted, credentials=secrets) == 0, pod.output
    assert pod.pins == ["six==1.17.0", f"tabulate @ http://{index.host}/files/{name}?k=${{KEY}}"]
    kept = [path for folder in ("data/results", "tao/config") for path in (pod.root / folder).rglob("*")]
    assert not re.search(b"word-1|signed-2", b"".join([pod.output, *map(Path.read_bytes, filter(Path.is_file, kept))]))


def test_an_image_without_pip_says_so(pod):
    shutil.rmtree(pod.site / "pip")
    assert pod.run("true", requirements=["six"]) == 1
    assert (pod.report["note"], pod.report["detail"]) == ("NoPip", "/env/bin/python3 has no pip 22.2 or newer")


def test_an_image_without_python_says_so(tmp_path):
    skip_unless_privileged()
    pod = PodShell(tmp_path, "busybox")
    assert pod.run("true", requirements=["six"]) == 1
    assert (pod.report["note"], pod.report["detail"]) == ("NoPip", "there is no python3 on the PATH")


def test_a_stop_is_heard_while_pip_waits(pod, index):
    index.may_answer.clear()
    pod.start("echo ran", requirements=[f"--index-url http://{index.host}", "six"], env_vars={"PIP_TIMEOUT": "600"})
    eventually(index.asked.is_set, 60, "pip to ask", interval=0.02)
    assert pod.stop_after("tao: pip: installing the requirements") == 143
    assert (pod.report["stopped"], pod.report["note"], "ran" in pod.lines) == ("1", "", False)
