"""MLflow and MinIO on loopback, for `make up`. Their data, ports and keys stay in a folder between starts."""

import contextlib
import dataclasses
import json
import os
import secrets
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import httpx

from tao_airflow.errors import InvalidInput, Unavailable
from tao_airflow_sandbox import binaries, component_supervisor, relay
from tao_airflow_sandbox.airflow_local import reserve_port
from tao_airflow_sandbox.cluster import Sandbox
from tao_airflow_sandbox.folder import log_tail
from tao_airflow_sandbox.isolation import GATEWAY

REGION = "us-east-1"
# Its server keeps runs and models in the working folder.
MLFLOW_VARIABLES = {
    "_MLFLOW_SERVER_FILE_STORE": "sqlite:///mlflow.db",
    "_MLFLOW_SERVER_REGISTRY_STORE": "sqlite:///mlflow.db",
    "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
    "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
    "_MLFLOW_SERVER_ARTIFACT_DESTINATION": "artifacts",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
}
_FILE = "servers.json"
_PORT_FOR_PODS = 9000  # In the sandbox's own network, where it is always free.


def mlflow_command(port: int) -> list[str]:
    """What `mlflow server` starts, without the two processes above it."""
    return [sys.executable, "-m", "uvicorn", "mlflow.server.fastapi_app:app", "--host=127.0.0.1", f"--port={port}"]


def minio_command(port: int) -> list[str]:
    return [str(binaries.prefix("minio") / "bin/minio"), "server", "--address", f"127.0.0.1:{port}", "data"]


def minio_variables(access_key: str, secret_key: str) -> dict[str, str]:
    # Its console would listen on every address. MINIO_CI_CD lets it keep its data on the system's disk.
    switches = {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "MINIO_CI_CD": "on"}
    return {"MINIO_ROOT_USER": access_key, "MINIO_ROOT_PASSWORD": secret_key, **switches}


@dataclasses.dataclass(frozen=True)
class Servers:
    """How to reach them."""

    mlflow_port: int = 0
    minio_port: int = 0
    access_key: str = dataclasses.field(default_factory=lambda: f"key{secrets.token_hex(8)}")
    secret_key: str = dataclasses.field(default_factory=lambda: secrets.token_hex(20))

    @classmethod
    def last_in(cls, home: Path) -> Self:
        try:
            return cls(**json.loads((home / _FILE).read_text()))
        except (OSError, ValueError, TypeError):
            raise InvalidInput(f"No MinIO or MLflow was started in {home.parent}. Run `make up` first.") from None

    @property
    def mlflow_url(self) -> str:
        return f"http://127.0.0.1:{self.mlflow_port}"

    @property
    def minio_url(self) -> str:
        return f"http://127.0.0.1:{self.minio_port}"

    @property
    def connections(self) -> dict[str, dict[str, Any]]:
        """Only pods use the bucket, so its Connection has their address for it."""
        extra = json.dumps({"endpoint_url": f"http://{GATEWAY}:{_PORT_FOR_PODS}", "region_name": REGION})
        return {
            "mlflow_default": {"conn_type": "http", "host": self.mlflow_url},
            "datasets": {"conn_type": "aws", "login": self.access_key, "password": self.secret_key, "extra": extra},
        }


@contextlib.contextmanager
def left_running(home: Path, sandbox: Sandbox) -> Iterator[tuple[Servers, Callable[[], None]]]:
    """Yields them with the wait until they answer. Unless the block fails, they run until `kill_all_of(home)`."""
    component_supervisor.kill_all_of(home)
    home.mkdir(0o700, exist_ok=True)
    servers = Servers()
    with contextlib.suppress(InvalidInput):
        servers = Servers.last_in(home)
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(reserve_port(port)) for port in (servers.mlflow_port, servers.minio_port)]
        mlflow, minio = (each.getsockname()[1] for each in held)
        servers = dataclasses.replace(servers, mlflow_port=mlflow, minio_port=minio)
        (home / _FILE).write_text(json.dumps(dataclasses.asdict(servers)))
        for_pods = [sys.executable, "-m", relay.__name__, *map(str, (sandbox.init_pid, GATEWAY, _PORT_FOR_PODS, minio))]
        programs = {
            "mlflow": (mlflow_command(mlflow), MLFLOW_VARIABLES),
            "minio": (minio_command(minio), minio_variables(servers.access_key, servers.secret_key)),
            "relay": (for_pods, {}),
        }
        started = {name: stack.enter_context(_start(home, name, *each)) for name, each in programs.items()}

        def answer() -> bool:
            for name, supervisor in started.items():
                if supervisor.poll() is not None:
                    log = home / f"{name}.log"
                    raise Unavailable(f"The demo's {name} ended. From {log}:\n{log_tail(log)}")
            # MLflow makes its tables for the first request.
            experiment = f"{servers.mlflow_url}/api/2.0/mlflow/experiments/get?experiment_id=0"
            return _answers(f"{servers.minio_url}/minio/health/cluster") and _answers(experiment)

        yield servers, lambda: sandbox.wait_until(answer, f"MLflow and MinIO, whose logs are in {home}")
        for supervisor in started.values():
            component_supervisor.detach(supervisor)
        stack.pop_all()
        for each in held:
            each.close()


def _start(home: Path, name: str, command: list[str], variables: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """Nothing of the caller's environment goes in, but where Python finds its modules."""
    modules = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
    own = {"HOME": str(home), "PYTHONPATH": modules, **variables}
    return component_supervisor.start(home, command, own, home / f"{name}.log")


def _answers(url: str) -> bool:
    try:
        return httpx.get(url, timeout=120, trust_env=False).is_success
    except httpx.TransportError:
        return False
