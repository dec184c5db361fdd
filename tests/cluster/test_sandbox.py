"""The sandbox is a real cluster, and a good guest on its host."""

import json

from tao_airflow.sandbox import images
from tests.support.waiting import eventually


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
