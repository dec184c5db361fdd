"""The configuration and command line of each program in the cluster."""

import base64
import json
import secrets
import subprocess
from pathlib import Path
from typing import Any

import tomli_w

from tao_airflow_sandbox import host, images
from tao_airflow_sandbox.binaries import KUBERNETES_MINOR
from tao_airflow_sandbox.cache import cache_root
from tao_airflow_sandbox.folder import Folder
from tao_airflow_sandbox.host_supervisor import API_PORT
from tao_airflow_sandbox.isolation import (
    API_SERVICE,
    BRIDGE,
    DEVICE_PLUGINS,
    GATEWAY,
    INSIDE,
    POD_NETWORK,
    SERVICE_NETWORK,
)

_CONTEXT = "tao-sandbox"
_SYSTEM_USER = "sandbox-system"
_CONTAINER_DEFAULTS = "container-defaults.json"
_QPS, _BURST = 500, 1000
# No cache plugin and a TTL of a second: a rank's name that is looked up too early resolves on the next try.
_COREFILE = f"""
cluster.local in-addr.arpa ip6.arpa {{
  bind {GATEWAY}
  kubernetes {{
    kubeconfig system.kubeconfig {_CONTEXT}
    ttl 1
  }}
}}
. {{
  bind {GATEWAY}
  template ANY ANY {{
    rcode NXDOMAIN
  }}
}}
"""


def node_name(number: int) -> str:
    return f"gpu-{number}"


def configure(folder: Folder, tools: Path, server: str, nodes: int) -> None:
    from tao_airflow_sandbox.certificates import write_certificates  # needs the extra, which `down` does not

    run = folder.run
    write_certificates(run, ["127.0.0.1", GATEWAY, API_SERVICE])
    authority = (run / "ca.crt").read_bytes()
    admin_token, system_token = secrets.token_hex(16), secrets.token_hex(16)
    (run / "tokens.csv").write_text(
        f"{admin_token},admin,1,system:masters\n{system_token},{_SYSTEM_USER},2,system:masters\n"
    )
    folder.kubeconfig.touch(0o600)
    _write(folder.kubeconfig, _kubeconfig(server, authority, admin_token))
    _write(run / "system.kubeconfig", _kubeconfig(f"https://127.0.0.1:{API_PORT}", authority, system_token))
    rules = [{"level": "None", "users": [_SYSTEM_USER, "system:apiserver"]}, {"level": "Metadata"}]
    policy = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": rules}
    _write(run / "audit.json", policy)
    (run / "Corefile").write_text(_COREFILE)
    _write(run / _CONTAINER_DEFAULTS, _container_defaults())
    for number in range(1, nodes + 1):
        home, inside = run / node_name(number), INSIDE.run / node_name(number)
        (home / "cni").mkdir(parents=True)
        _write(home / "cni/10.conflist", _pod_network(number))
        _write(home / "kubelet.json", _kubelet_settings(inside, number))
        (home / "containerd.toml").write_text(tomli_w.dumps(_containerd_settings(inside, tools)))


# Programs start in the folder's run/, which is what the relative paths below refer to.
ETCD = ["etcd", "--data-dir=/run/etcd", "--listen-client-urls=http://127.0.0.1:2379"]
ETCD += ["--advertise-client-urls=http://127.0.0.1:2379", "--listen-peer-urls=http://127.0.0.1:2380"]
# With it a DeviceClass serves plain GPU requests. It is on by default from 1.36.
_FEATURES = ["--feature-gates=DRAExtendedResource=true"] if KUBERNETES_MINOR in (34, 35) else []
API_SERVER = [
    "kube-apiserver",
    *_FEATURES,
    "--etcd-servers=http://127.0.0.1:2379",
    f"--advertise-address={GATEWAY}",
    f"--secure-port={API_PORT}",
    "--tls-cert-file=server.crt",
    "--tls-private-key-file=server.key",
    "--token-auth-file=tokens.csv",
    "--authorization-mode=RBAC",
    f"--service-cluster-ip-range={SERVICE_NETWORK}",
    "--service-account-key-file=sa.key",
    "--service-account-signing-key-file=sa.key",
    "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
    "--kubelet-preferred-address-types=InternalIP",
    "--kubelet-certificate-authority=ca.crt",
    "--audit-policy-file=audit.json",
    "--audit-log-path=../log/audit",
]
_CLIENT = ["--kubeconfig=system.kubeconfig", f"--kube-api-qps={_QPS}", f"--kube-api-burst={_BURST}"]
_ONLY_COPY = ["--leader-elect=false", "--secure-port=0"]
CONTROLLERS = [
    "kube-controller-manager",
    *_FEATURES,
    *_CLIENT,
    *_ONLY_COPY,
    "--service-account-private-key-file=sa.key",
    "--root-ca-file=ca.crt",
    "--flex-volume-plugin-dir=volume-plugins",
    "--pvclaimbinder-sync-period=2s",
    # It wakes ten times a second, and has no work here.
    "--controllers=*,-persistentvolume-attach-detach-controller",
]
SCHEDULER = ["kube-scheduler", *_FEATURES, *_CLIENT, *_ONLY_COPY]
DNS = ["coredns", "-conf", "Corefile"]


def containerd(node: str) -> list[str]:
    """Each kubelet has its own: on a shared one they collect each other's pods."""
    return [*_own_pod_logs(node), "containerd", "--config", f"{node}/containerd.toml"]


def _own_pod_logs(node: str) -> list[str]:
    """Before 1.30 a kubelet ignores podLogsDir, and would delete the other nodes' logs from /var/log/pods."""
    if KUBERNETES_MINOR >= 30:
        return []
    script = 'mkdir -p "$0" /var/log/pods; mount --make-private /var/log; mount --bind "$0" /var/log/pods; exec "$@"'
    return ["unshare", "--mount", "--propagation=unchanged", "sh", "-ec", script, f"{node}/pod-logs"]


def _own_device_plugins() -> list[str]:
    """Kubelets would race for one socket there. One that finds the folder empty zeroes its node's GPUs."""
    script = 'mount --make-private "$0"; mount -t tmpfs tmpfs "$0"; touch "$0/sandbox"; exec "$@"'
    return ["unshare", "--mount", "--propagation=unchanged", "sh", "-ec", script, str(DEVICE_PLUGINS)]


def runtime_socket(node: str) -> str:
    return f"/run/{node}.sock"


def import_images(node: str, archives: list[Path]) -> list[str]:
    # ctr waits for a socket to appear, but gives up on one that is not listened on yet.
    script = 'for _ in $(seq 50); do ctr --address "$0" version >/dev/null && break; sleep 0.2; done; '
    script += 'for archive; do ctr --address "$0" --connect-timeout 2m -n k8s.io images import "$archive" || exit; done'
    return ["sh", "-c", script, runtime_socket(node), *map(str, archives)]


def kubelet(node: str) -> list[str]:
    return [
        *_own_pod_logs(node),
        *_own_device_plugins(),
        "kubelet",
        f"--config={node}/kubelet.json",
        "--kubeconfig=system.kubeconfig",
        f"--root-dir={INSIDE.run / node / 'kubelet'}",
        f"--hostname-override={node}",
        f"--node-ip={GATEWAY}",
        "--housekeeping-interval=1m",  # Of cAdvisor, which would walk all cgroups every ten seconds.
    ]


def _write(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2))


def _kubeconfig(server: str, authority: bytes, token: str) -> dict[str, Any]:
    cluster = {"server": server, "certificate-authority-data": base64.b64encode(authority).decode()}
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": _CONTEXT, "cluster": cluster}],
        "users": [{"name": _CONTEXT, "user": {"token": token}}],
        "contexts": [{"name": _CONTEXT, "context": {"cluster": _CONTEXT, "user": _CONTEXT}}],
        "current-context": _CONTEXT,
    }


def _pod_network(number: int) -> dict[str, Any]:
    addresses = {"subnet": POD_NETWORK, "rangeStart": f"10.88.{number}.1", "rangeEnd": f"10.88.{number}.254"}
    ipam = {"type": "host-local", "ranges": [[addresses]], "routes": [{"dst": SERVICE_NETWORK, "gw": GATEWAY}]}
    plugin = {"type": "bridge", "bridge": BRIDGE, "ipam": ipam}
    return {"cniVersion": "0.4.0", "name": node_name(number), "plugins": [plugin]}


def _container_defaults() -> dict[str, Any]:
    """containerd's own, and the cache as a read-only mount."""
    printed = subprocess.run([host.program("ctr") or "ctr", "oci", "spec"], capture_output=True, check=True).stdout
    spec: dict[str, Any] = json.loads(printed)
    spec["process"].pop("rlimits", None)  # 1024 open files. containerd drops that itself only from its built-in spec.
    mount = {"destination": images.CACHE_MOUNT, "type": "bind", "source": str(cache_root()), "options": ["bind", "ro"]}
    spec["mounts"].append(mount)
    return spec


def _containerd_settings(home: Path, tools: Path) -> dict[str, Any]:
    runc = {"runtime_type": "io.containerd.runc.v2", "base_runtime_spec": str(home.parent / _CONTAINER_DEFAULTS)}
    cri = {
        "sandbox_image": images.PAUSE,
        "restrict_oom_score_adj": True,  # runs without CAP_SYS_RESOURCE
        "disable_apparmor": True,
        "disable_hugetlb_controller": True,
        "cni": {"bin_dir": str(tools / "lib/cni"), "conf_dir": str(home / "cni")},
        "containerd": {"runtimes": {"runc": runc}},
    }
    return {
        "version": 2,
        "root": str(home / "containerd"),
        "state": f"/run/{home.name}",
        "grpc": {"address": runtime_socket(home.name)},
        "plugins": {"io.containerd.internal.v1.opt": {"path": str(home / "opt")}, "io.containerd.grpc.v1.cri": cri},
    }


def _kubelet_settings(home: Path, number: int) -> dict[str, Any]:
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{runtime_socket(home.name)}",
        "port": 10250 + number,
        "healthzPort": 0,
        "tlsCertFile": str(home.parent / "server.crt"),
        "tlsPrivateKeyFile": str(home.parent / "server.key"),
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "kubeAPIQPS": _QPS,
        "kubeAPIBurst": _BURST,
        "eventRecordQPS": _QPS,
        "eventBurst": _BURST,
        "registryPullQPS": 0,
        "maxPods": 250,
        "cgroupDriver": "cgroupfs",
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "makeIPTablesUtilChains": False,
        "clusterDNS": [GATEWAY],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "podLogsDir": str(home / "pod-logs"),
        "volumePluginDir": str(home / "volume-plugins"),
        # Nothing could pull an image back.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"nodefs.available": "100Mi", "imagefs.available": "100Mi"},
        "featureGates": {"KubeletInUserNamespace": True},
    }
