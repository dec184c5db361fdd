"""A real MLflow server on loopback."""

import json
import sys

import httpx

from tests.support.server_process import ServerProcess


class MlflowServer(ServerProcess):
    def _command(self):
        """What `mlflow server` starts, without the two processes above it."""
        app = ["mlflow.server.fastapi_app:app", "--host", "127.0.0.1", "--port", str(self.port)]
        return [sys.executable, "-m", "uvicorn", *app]

    def _variables(self):
        stores = dict.fromkeys(("_MLFLOW_SERVER_FILE_STORE", "_MLFLOW_SERVER_REGISTRY_STORE"), "sqlite:///mlflow.db")
        places = {"HOME": str(self._folder), "_MLFLOW_SERVER_ARTIFACT_ROOT": str(self._folder / "artifacts")}
        return stores | places | {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}

    @property
    def connection(self):
        return json.dumps({"conn_type": "http", "host": self.endpoint})

    def call(self, path, body=None, **query):
        url, method = f"{self.endpoint}/api/2.0/mlflow/{path}", "GET" if body is None else "POST"
        answer = httpx.request(method, url, json=body, params=query, timeout=240, trust_env=False)
        assert answer.is_success, answer.text
        return answer.json()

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
