"""The sandbox is a real cluster, and a good guest on its host."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest

from tao_airflow.errors import InvalidInput, Refused
from tao_airflow_sandbox import host_supervisor, images, launch
from tao_airflow_sandbox.cluster import Sandbox
from tao_airflow_sandbox.folder import Folder
from tests.support.sandbox import Space, skip_unless_privileged
from tests.support.tiers import extended
from tests.support.waiting import eventually

CLI = [sys.executable, "-m", "tao_airflow.cli", "sandbox"]


def start_pod(space, script, image=images.BUSYBOX, name="probe", limits=None, **spec):
    container = {
        "name": "main",
        "image": image,
        "command": ["sh", "-ec", script],
        "resources": {"limits": limits or {}},
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    }
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": space.claim}}]
    spec = {"restartPolicy": "Never", "containers": [container], "volumes": volumes, **spec}
    space.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})


def output_of(space, name="probe"):
    def last_phase():
        return {space.get("pod", name)["status"]["phase"]} & {"Succeeded", "Failed"}

    phase = eventually(last_phase, timeout=120, what=f"the pod {name} to end")
    output = space.kubectl("logs", name)
    assert phase == {"Succeeded"}, output
    return output


def test_a_pod_sized_for_a_gpu_server_runs_and_writes_to_the_claim(space):
    limits = {"nvidia.com/gpu": 8, "cpu": 16, "memory": "128Gi"}
    script = "hostname > /data/out; which bash python || echo plain"
    start_pod(space, script, limits=limits, securityContext={"runAsUser": 1000})
    assert output_of(space) == "plain\n"
    assert (space.volume / "out").read_text() == "probe\n"


@pytest.mark.extended
def test_the_stand_in_trains_in_its_image(space):
    (space.volume / "spec.yaml").write_text("results_dir: /data")
    start_pod(space, "dino train -e /data/spec.yaml train.num_epochs=2", images.TRAINER)
    assert output_of(space).endswith("Execution status: PASS\n")
    assert (space.volume / "train/dino_model_latest.pth").is_file()


def test_the_tao_image_has_every_command_of_the_wheel_and_a_read_only_environment(space, real_tao):
    listing = "from importlib.metadata import *; print(*distribution('nvidia-tao-pytorch').entry_points.names)"
    script = f'python -c "{listing}"; grep {images.CACHE_MOUNT} /proc/mounts | cut -d" " -f4 | cut -d, -f1'
    start_pod(space, script, images.TAO)
    commands, access = output_of(space).splitlines()
    assert (sorted(commands.split()), access) == (images.TAO_COMMANDS, "ro")


def test_the_tao_image_says_how_to_install_tao(space):
    start_pod(space, "ln -sfn /nowhere /opt/tao; dino train 2>&1 || echo failed", images.TAO)
    assert output_of(space).endswith("`tao-airflow sandbox install-tao`, then run the job again.\nfailed\n")


def test_pods_reach_the_api_server_and_nothing_outside(space):
    program = """
import os, socket, ssl, urllib.request
account = "/var/run/secrets/kubernetes.io/serviceaccount"
for host in (os.environ["KUBERNETES_SERVICE_HOST"], "kubernetes.default.svc"):
    url = f"https://{host}:{os.environ['KUBERNETES_SERVICE_PORT']}/api"
    request = urllib.request.Request(url, headers={"Authorization": "Bearer " + open(account + "/token").read()})
    print(urllib.request.urlopen(request, context=ssl.create_default_context(cafile=account + "/ca.crt")).status)
try:
    socket.getaddrinfo("registry.outside.example", 443)
except socket.gaierror as error:
    print("no such name" if error.errno == socket.EAI_NONAME else error)
"""
    (space.volume / "program.py").write_text(program)
    start_pod(space, "bash -c 'python /data/program.py'; ip route | cut -d' ' -f1", images.TRAINER)
    assert output_of(space).splitlines() == ["200", "200", "no such name", "10.88.0.0/16", "10.96.0.0/16"]


@pytest.mark.extended
def test_pods_reach_a_server_exposed_from_the_hosts_loopback(sandbox, space, minio):
    bucket = minio.bucket()
    minio.client.put_object(Bucket=bucket, Key="greeting", Body=b"hello")
    minio.stop()
    minio.start()
    remote = (
        f":s3,provider=Minio,endpoint='http://{sandbox.expose(minio.port)}',"
        f"access_key_id={minio.access_key},secret_access_key={minio.secret_key}:{bucket}/greeting"
    )
    start_pod(space, f'/usr/local/bin/rclone -q cat "{remote}"', images.RCLONE)
    assert output_of(space) == "hello"


@pytest.mark.extended
def test_a_gpu_pod_outlives_restarts_of_its_kubelet_and_the_api_server(sandbox, space):
    script = "touch /data/started; until [ -e /data/go ]; do sleep 0.1; done; echo survived"
    start_pod(space, script, limits={"nvidia.com/gpu": 1}, nodeSelector={"kubernetes.io/hostname": "gpu-2"})
    eventually((space.volume / "started").exists, what="the pod to start")
    sandbox.stop_kubelet("gpu-2")
    sandbox.restart_apiserver()
    sandbox.start_kubelet("gpu-2")
    (space.volume / "go").touch()
    assert output_of(space) == "survived\n"
    for node in json.loads(sandbox.kubectl("get", "nodes", "-o", "json"))["items"]:
        assert node["status"]["allocatable"]["nvidia.com/gpu"] == node["metadata"]["labels"]["nvidia.com/gpu.count"]


class Guest:
    """A sandbox that is started and stopped from the command line, and what it leaves on the host."""

    def __init__(self, directory):
        self.dir = directory
        self.cgroups = host_supervisor.cgroups_for(Folder(directory))
        self._processes = set()
        self._host_before = self._host()

    def command(self, *arguments):
        return subprocess.Popen([*CLI, *arguments, "--dir", self.dir], stdout=PIPE, stderr=PIPE, text=True)

    def supervisor(self):
        return psutil.Process(int(Folder(self.dir).marker.read_text()))

    def processes(self):
        """Those that live now, of all that this was ever called in time to see."""
        with contextlib.suppress(psutil.NoSuchProcess, ValueError):
            self._processes |= {self.supervisor(), *self.supervisor().children(recursive=True)}
        return [process for process in self._processes if is_alive(process)]

    def assert_gone(self):
        eventually(lambda: not self.processes(), what="the sandbox's processes to end")
        assert [group for group in self.cgroups if group.exists()] == []
        assert self._host() == self._host_before
        assert str(self.dir) not in Path("/proc/self/mountinfo").read_text()
        assert not (self.dir / "run").exists()
        assert not (self.dir / "kubeconfig").exists()

    def _host(self):
        settings = ("vm/overcommit_memory", "kernel/panic", "kernel/hostname", "net/ipv4/ip_forward")
        folders = ("/var/lib/kubelet", "/var/lib/cni", "/var/log/containers", "/run/containerd")
        return (
            socket.if_nameindex(),
            [Path("/proc/sys", name).read_text() for name in settings],
            [Path(folder).exists() for folder in folders],
        )


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def read_until(stream, text):
    said = ""
    while text not in said:
        line = stream.readline()
        assert line, f"The command ended without saying {text!r}:\n{said}"
        said += line


@pytest.fixture
def guest(tmp_path):
    skip_unless_privileged()
    yield Guest(tmp_path / "a sandbox")
    launch.down(tmp_path / "a sandbox")


@pytest.mark.parametrize("number", [signal.SIGINT, extended(signal.SIGKILL)], ids=["ctrl-c", "kill-9"])
def test_a_start_that_is_cut_short_leaves_nothing(guest, number):
    with guest.command("up") as up:
        read_until(up.stderr, "Starting the control plane")
        eventually(lambda: len(guest.processes()) > 5, what="the first programs")
        up.send_signal(number)
        assert "Traceback" not in up.communicate()[1]
    guest.assert_gone()


@pytest.mark.extended
def test_a_crash_blocks_nothing_and_down_leaves_only_the_results(guest):
    with guest.command("up") as up:
        read_until(up.stderr, "Starting the control plane")
        eventually(lambda: len(guest.processes()) > 5, what="the first programs")
        guest.supervisor().suspend()  # neither lives to clean up after the other
        up.kill()
        guest.supervisor().kill()
    eventually(lambda: not guest.processes(), what="the crashed sandbox's processes to end")
    assert (guest.dir / "run").exists()

    output, errors = guest.command("up", "--nodes", "1", "--json").communicate()
    assert output, errors
    facts = json.loads(output)
    listening = {
        f"https://{connection.laddr.ip}:{connection.laddr.port}"
        for connection in psutil.net_connections()
        if connection.status == "LISTEN" and connection.pid in {process.pid for process in guest.processes()}
    }
    assert listening == {facts["server"]}
    assert facts["server"].startswith("https://127.0.0.1:")
    with pytest.raises(Refused, match="already running"), launch.running(guest.dir):
        pass

    space = Space(Sandbox(guest.dir))
    start_pod(space, "echo kept > /data/result; exec sleep 1000")
    eventually((space.volume / "result").exists, what="the pod to start")
    (Path(facts["volume"]) / "model").write_text("kept")
    eventually(lambda: any(is_alive(p) and p.name() == "sleep" for p in guest.processes()), what="the pod's process")
    assert json.loads(guest.command("down", "--json").communicate()[0])["stopped"] is True
    assert guest.processes() == []
    guest.assert_gone()
    assert (Path(facts["volume"]) / "model").read_text() == "kept"
    guest.command("down", "--purge").communicate()
    assert not guest.dir.exists()


def test_somebody_elses_folder_is_neither_used_nor_deleted(tmp_path):
    skip_unless_privileged()
    (tmp_path / "thesis.tex").write_text("years of work")
    with pytest.raises(InvalidInput, match="not a sandbox's folder"), launch.running(tmp_path):
        pass
    with pytest.raises(InvalidInput, match="not a sandbox's folder"):
        launch.down(tmp_path, purge=True)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [("os.geteuid() or os.seteuid(65534)", "needs root"), ("sys.platform = 'darwin'", "needs Linux")],
)
def test_where_it_cannot_run_it_says_so_and_names_alternatives(change, complaint):
    program = f"""
import os, sys, tao_airflow.errors
from tao_airflow.cli.sandbox import up
{change}
try:
    up.callback(None, 2, False, False)
except tao_airflow.errors.Refused as error:
    print(error)
"""
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert complaint in said
    assert "Linux VM" in said
    assert "KUBECONFIG" in said
