"""An Airflow whose tasks and triggerer run in the sandbox's pods, with no credentials but their service accounts'."""

import json
import os
import sys
import sysconfig
from pathlib import Path
from urllib.parse import urlsplit

import tao_airflow
from tao_airflow_sandbox import images
from tao_airflow_sandbox.airflow_local import LocalAirflow

WORKER, TRIGGERER = "airflow-worker", "airflow-triggerer"
_EXECUTION_API = "AIRFLOW__CORE__EXECUTION_API_SERVER_URL"
_DATABASE = "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"


class AirflowInPods(LocalAirflow):
    """The KubernetesExecutor starts the tasks in `space`. The scheduler and the API servers stay on the host."""

    def __init__(self, home, dags_folder, space, environment):
        executor = {"IN_CLUSTER": "False", "CONFIG_FILE": str(space.sandbox.kubeconfig), "NAMESPACE": space.name}
        executor |= {"POD_TEMPLATE_FILE": str(home / "pod-template.json"), "DELETE_WORKER_PODS": "True"}
        settings = {f"AIRFLOW__KUBERNETES_EXECUTOR__{name}": value for name, value in executor.items()}
        super().__init__(home, dags_folder, environment | settings | {"AIRFLOW__CORE__EXECUTOR": "KubernetesExecutor"})
        self.space = space

    def make_home(self):
        super().make_home()
        for account in (WORKER, TRIGGERER):
            self.space.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": account}})
        (self.home / "pod-template.json").write_text(json.dumps(self._pod(WORKER, without=_DATABASE)))

    def _spawn(self, name):
        if name != "triggerer":
            return super()._spawn(name)
        self.space.apply(self._pod(TRIGGERER, "python", "-m", "airflow", "triggerer", "--skip-serve-logs"))

        def works():
            phase = self.space.get("pod", TRIGGERER)["status"]["phase"]
            assert phase in ("Pending", "Running"), self.space.kubectl("logs", TRIGGERER)
            return self._starts(name)

        return lambda: self.wait_until(works, "the triggerer's pod to start")

    def _pod(self, account, *command, without=""):
        """In place of an image with Airflow, it sees this Python's folders where the host has them."""
        address = self.space.sandbox.expose(urlsplit(self.environment[_EXECUTION_API]).port)
        variables = {name: value for name, value in self.environment.items() if name.startswith("AIRFLOW")}
        variables |= {
            _EXECUTION_API: f"http://{address}/execution/",
            "AIRFLOW__CORE__HOSTNAME_CALLABLE": "socket.gethostname",
        }
        variables["PATH"] = f"{Path(sys.executable).parent}:{os.defpath}"
        folders = {f"folder-{number}": str(path) for number, path in enumerate([*_python_folders(), self.home])}
        container = {
            "name": "base",
            "image": images.BUSYBOX,
            "args": command,
            "env": [{"name": name, "value": value} for name, value in variables.items() if name != without],
            "volumeMounts": [
                {"name": name, "mountPath": path, "readOnly": path != str(self.home)} for name, path in folders.items()
            ],
        }
        spec = {
            "serviceAccountName": account,
            "restartPolicy": "Never",
            "containers": [container],
            "volumes": [{"name": name, "hostPath": {"path": path}} for name, path in folders.items()],
        }
        return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": account}, "spec": spec}


def _python_folders():
    packages = Path(sysconfig.get_path("purelib"))
    linked = {path.resolve().parent for path in packages.iterdir()}
    project = Path(tao_airflow.__file__).parents[1]
    folders = {
        Path("/lib"),
        Path("/usr/lib"),
        Path("/usr/share"),
        Path(sys.base_prefix),
        Path(sys.prefix),
        project,
        *linked,
    }
    return sorted(folder for folder in folders if not folders & set(folder.parents))
