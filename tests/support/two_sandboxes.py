"""Two real clusters, `on_prem` and `burst`, and one MinIO. The way to `on_prem` can be cut while its pods run on."""

import json
import os
import subprocess
import sys
import uuid
from contextlib import ExitStack

from tao_airflow.store.store import Store
from tao_airflow_sandbox import images
from tests.support.bucket import Bucket
from tests.support.fault_proxy import Fault, FaultProxy
from tests.support.sandbox import Space
from tests.support.tao import least_privileged_kubeconfig
from tests.support.waiting import eventually

# Each checkpoint holds its step and the cluster that wrote it. On `on_prem` it never ends.
TRAINING = """
read -r step _ <"${TAO_RESUME_FROM:-/dev/null}"; first=${step:=0}; cd "$TAO_RESULTS_ROOT"
while [ "$WHERE" = on_prem ] || [ $step -lt $((first + 3)) ]; do
  step=$((step + 1)); echo "$step $WHERE" >draft; mv draft $step.pt; echo "step $step on $WHERE at $(date +%s)"; sleep 2
done
"""


class TwoSandboxes(ExitStack):
    def __init__(self, folder, on_prem, burst, minio, outage_timeout):
        super().__init__()
        self.folder, self.bucket, self.store = folder, Bucket(minio), Store(str(folder / "store"))
        self.spaces = {"on_prem": Space(on_prem), "burst": Space(burst)}
        self.environment = os.environ | {
            "AIRFLOW__TAO__STORE": self.store.location,
            "AIRFLOW__TAO__TRANSFER_IMAGE": images.RCLONE,
            "AIRFLOW__TAO__OUTAGE_TIMEOUT": str(outage_timeout),
            "XDG_CONFIG_HOME": str(folder / "config"),
        }
        for name, space in self.spaces.items():
            self.callback(space.release)
            kubeconfig = least_privileged_kubeconfig(space.sandbox, space.name, folder / f"{name}.kubeconfig")
            if name == "on_prem":
                self._proxy = FaultProxy(kubeconfig, folder)
                self.callback(self._proxy.close)
                kubeconfig = self._proxy.kubeconfig
            defaults = {"s3_conn_id": f"lake_{name}", "env_vars": {"WHERE": name}}
            extra = {"kube_config_path": str(kubeconfig), "namespace": space.name, "job_defaults": defaults}
            self.environment |= {
                f"AIRFLOW_CONN_{name.upper()}": json.dumps({"conn_type": "kubernetes", "extra": extra}),
                f"AIRFLOW_CONN_LAKE_{name.upper()}": minio.connection(f"http://{space.sandbox.expose(minio.port)}"),
            }

    def submit(self, command, **fields):
        """`submit --wait` as it runs, and its job's id."""
        job = {"image": images.BUSYBOX, "command": command, "results_root": self.bucket.results["results_root"]}
        path, before = self.folder / f"{uuid.uuid4().hex[:8]}.json", set(self.store.ids())
        path.write_text(json.dumps(job | {"clusters": list(self.spaces), "checkpoint": "*.pt"} | fields))
        log = self.enter_context((self.folder / "submit.log").open("a"))
        command = [sys.executable, "-m", "tao_airflow.cli", "submit", str(path), "--wait"]
        process = subprocess.Popen(command, env=self.environment, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)

        def opened():
            assert process.poll() in (None, 0), self.log
            return set(self.store.ids()) - before

        return process, eventually(opened, 90, "the job's record", interval=0.05).pop()

    @property
    def log(self):
        return (self.folder / "submit.log").read_text()

    def cli(self, *arguments):
        command = [sys.executable, "-m", "tao_airflow.cli", *arguments]
        return subprocess.run(command, env=self.environment, capture_output=True, text=True, check=True).stdout

    def fill_on_prem(self):
        """Its namespace's quota, so that others can go on using the cluster. Returns how to undo that."""
        space, hard = self.spaces["on_prem"], {"requests.nvidia.com/gpu": "1"}
        space.apply({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "full"}, "spec": {"hard": hard}})
        eventually(lambda: space.get("resourcequota", "full")["status"], 60, "the quota")
        main = {"name": "main", "image": images.BUSYBOX, "command": ["sleep", "3600"]}
        spec = {"containers": [main | {"resources": {"limits": {"nvidia.com/gpu": "1"}}}]}
        space.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "other"}, "spec": spec})
        return lambda: space.kubectl("delete", "pod/other", "resourcequota/full", "--force", "--grace-period=0")

    def cut_off_on_prem(self):
        self._proxy.decide = lambda request: Fault(status=503)
        self._proxy.drop_connections()

    def reconnect_on_prem(self):
        self._proxy.decide = lambda request: None

    def checkpoints(self, job_id):
        return [name for name in self.bucket.names(f"results/{job_id}/") if name.endswith(".pt")]
