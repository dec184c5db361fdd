"""A real MLflow server on loopback."""

import json
import os
import subprocess
import sys

import httpx

from tao_airflow_sandbox import servers
from tests.support.server_process import ServerProcess

_LOAD = """
import json, os, sys, mlflow, numpy
found = {"files": sorted(os.listdir(mlflow.artifacts.download_artifacts(sys.argv[1])))}
if inputs := json.loads(sys.argv[2]):
    model = mlflow.pyfunc.load_model(sys.argv[1])
    found["outputs"] = {name: each.tolist() for name, each in model.predict(numpy.float32(inputs)).items()}
    found["signature"] = [model.metadata.get_input_schema().to_dict(), model.metadata.get_output_schema().to_dict()]
    run = mlflow.get_run(model.metadata.run_id)
    found["data"] = [mlflow.data.get_source(each).to_dict() for each in run.inputs.dataset_inputs]
print(json.dumps(found))
"""


class MlflowServer(ServerProcess):
    def _command(self):
        return servers.mlflow_command(self.port)

    def _variables(self):
        return servers.MLFLOW_VARIABLES | {"HOME": str(self._folder)}

    @property
    def connection(self):
        return json.dumps({"conn_type": "http", "host": self.endpoint})

    def call(self, path, body=None, **query):
        url, method = f"{self.endpoint}/api/2.0/mlflow/{path}", "GET" if body is None else "POST"
        answer = httpx.request(method, url, json=body, params=query, timeout=240, trust_env=False)
        assert answer.is_success, answer.text
        return answer.json()

    def load(self, uri, inputs=None, **variables):
        """What MLflow's own client, in a process of its own, downloads and predicts."""
        environment = os.environ | {"MLFLOW_TRACKING_URI": self.endpoint, "MLFLOW_DISABLE_TELEMETRY": "true"}
        command = [sys.executable, "-c", _LOAD, uri, json.dumps(inputs)]
        environment |= {"TMPDIR": str(self._folder)} | variables
        done = subprocess.run(command, env=environment, cwd=self._folder, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    def artifacts(self, name, version):
        """The files of a version whose artifacts it proxies."""
        source = self.call("model-versions/get", name=name, version=version)["model_version"]["source"]
        folder = self._folder / "artifacts" / source.removeprefix("mlflow-artifacts:/")
        return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    def runs(self, experiment):
        """By name, each with its info, params, tags and latest metrics."""
        found = self.call("experiments/get-by-name", experiment_name=experiment)["experiment"]["experiment_id"]
        runs = self.call("runs/search", {"experiment_ids": [found]}).get("runs", [])
        assert len({run["info"]["run_name"] for run in runs}) == len(runs)
        return {
            run["info"]["run_name"]: run["info"]
            | {
                kind: {each["key"]: each["value"] for each in run["data"].get(kind, [])}
                for kind in ("params", "tags", "metrics")
            }
            for run in runs
        }

    def history(self, run, metric):
        found = self.call("metrics/get-history", run_id=run["run_id"], metric_key=metric, max_results=25000)
        return sorted((each["step"], each["value"]) for each in found["metrics"])

    def _answers(self):
        try:
            return self.call("experiments/get", experiment_id="0")
        except httpx.TransportError:
            return False
