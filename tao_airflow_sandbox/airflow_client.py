"""The few calls of Airflow's REST API that the demo makes."""

import threading
from typing import Any
from urllib.parse import quote

import httpx

from tao_airflow.errors import Unavailable

FINAL_RUN_STATES = {"success", "failed"}


class AirflowClient:
    def __init__(self, url: str, user: str, password: str) -> None:
        self._turn = threading.Lock()  # On SQLite, two writes at once deadlock Airflow's API server.
        self._http = httpx.Client(base_url=url, timeout=180, trust_env=False, headers={"Connection": "close"})
        token = self._send("POST", "/auth/token", {"username": user, "password": password})["access_token"]
        self._http.headers["Authorization"] = f"Bearer {token}"

    def call(self, method: str, path: str, body: Any = None, **query: Any) -> Any:
        """The answer from a path below /api/v2. A GET of what does not exist gives None."""
        return self._send(method, f"/api/v2{path}", body, query)

    def dag(self, dag_id: str) -> Any:
        return self.call("GET", f"/dags/{dag_id}")

    def import_errors(self) -> dict[str, str]:
        return {item["filename"]: item["stack_trace"] for item in self.call("GET", "/importErrors")["import_errors"]}

    def unpause(self, dag_id: str) -> None:
        self.call("PATCH", f"/dags/{dag_id}", {"is_paused": False})

    def offer_connection(self, conn_id: str, fields: dict[str, Any], description: str) -> bool:
        """Adds or renews it, unless there is one with another description. Returns whether it did."""
        path, body = f"/connections/{conn_id}", {"connection_id": conn_id, "description": description, **fields}
        if not (found := self.call("GET", path)):
            self.call("POST", "/connections", body)
        elif found["description"] == description:
            self.call("PATCH", path, body)
        return not found or bool(found["description"] == description)

    def trigger(self, dag_id: str, conf: dict[str, Any] | None = None) -> "DagRun":
        run = self.call("POST", f"/dags/{dag_id}/dagRuns", {"logical_date": None, "conf": conf or {}})
        return DagRun(self, dag_id, run["dag_run_id"])

    def _send(self, method: str, path: str, body: Any, query: dict[str, Any] | None = None) -> Any:
        try:
            with self._turn:
                response = self._http.request(method, path, json=body, params=query)
        except httpx.TransportError as error:
            raise Unavailable(f"Airflow at {self._http.base_url} does not answer: {error!r}") from None
        if response.status_code == 404 and method == "GET":
            return None
        if response.is_error:
            raise Unavailable(f"Airflow answered {method} {path} with {response.status_code}: {response.text}")
        return response.json() if response.content else None


class DagRun:
    def __init__(self, client: AirflowClient, dag_id: str, run_id: str) -> None:
        self.client, self.dag_id, self.run_id = client, dag_id, run_id
        self.path = f"/dags/{dag_id}/dagRuns/{quote(run_id, safe='')}"

    def state(self) -> str:
        return str(self.client.call("GET", self.path)["state"])

    def task_states(self) -> dict[str, str | None]:
        """By task id; a mapped task's is `task_id[index]`."""
        tasks = self.client.call("GET", f"{self.path}/taskInstances", limit=100)["task_instances"]
        return {
            task["task_id"] + (f"[{task['map_index']}]" if task["map_index"] >= 0 else ""): task["state"]
            for task in tasks
        }

    def xcom(self, task_id: str, key: str = "return_value", map_index: int = -1) -> Any:
        path = f"{self.path}/taskInstances/{task_id}/xcomEntries/{key}"
        entry = self.client.call("GET", path, map_index=map_index, stringify=False)
        return entry and entry["value"]
