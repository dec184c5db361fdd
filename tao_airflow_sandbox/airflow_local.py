"""A real Airflow on loopback, each component in a process of its own, with SQLite and the LocalExecutor."""

import base64
import contextlib
import dataclasses
import importlib.metadata
import json
import os
import secrets
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

import psutil

from tao_airflow.errors import Unavailable
from tao_airflow_sandbox import component_supervisor
from tao_airflow_sandbox.airflow_client import AirflowClient
from tao_airflow_sandbox.cache import cached
from tao_airflow_sandbox.folder import log_tail

_AIRFLOW = [sys.executable, "-m", "airflow"]
_COMMANDS = {
    # Two servers, since the public API writes its audit log on the event loop. In one, that write would wait for
    # SQLite's lock while a task's request, which holds the lock, waits for the loop.
    "api-server": [*_AIRFLOW, "api-server", "--apps", "core"],
    "execution-api": [*_AIRFLOW, "api-server", "--apps", "execution"],
    "scheduler": [*_AIRFLOW, "scheduler", "--skip-serve-logs"],
    "dag-processor": [*_AIRFLOW, "dag-processor"],
    "triggerer": [*_AIRFLOW, "triggerer", "--skip-serve-logs"],
}
_JOB_TYPES = {"scheduler": "SchedulerJob", "dag-processor": "DagProcessorJob", "triggerer": "TriggererJob"}
_SETTINGS = {
    "CORE__EXECUTOR": "LocalExecutor",
    "CORE__LOAD_EXAMPLES": "False",
    "CORE__DAGS_ARE_PAUSED_AT_CREATION": "False",
    "CORE__PARALLELISM": "8",
    "CORE__HOSTNAME_CALLABLE": "tao_airflow_sandbox.host.loopback",
    "CORE__MIN_SERIALIZED_DAG_UPDATE_INTERVAL": "0",
    "API__HOST": "127.0.0.1",
    "DATABASE__CHECK_MIGRATIONS": "False",
    "SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.4",
    # New and changed files are still found, at each refresh.
    "DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
    "DAG_PROCESSOR__REFRESH_INTERVAL": "5",
    "DAG_PROCESSOR__PRINT_STATS_INTERVAL": "0",
    "LOGGING__COLORED_CONSOLE_LOG": "False",
    # A small, busy machine is slow, not broken.
    "CORE__DAGBAG_IMPORT_TIMEOUT": "180",
    "DAG_PROCESSOR__DAG_FILE_PROCESSOR_TIMEOUT": "240",
    "WORKERS__EXECUTION_API_TIMEOUT": "60",
}
_USERS_OWN = ("AIRFLOW", "AWS_", "KUBE", "TAO_")
_PATIENCE = 240
_RISING_IDS = "PRIMARY KEY (id AUTOINCREMENT)"


@dataclasses.dataclass(frozen=True)
class Identity:
    """What makes it the same Airflow after a restart: jobs know it by its address, and its database by the key."""

    port: int = 0
    fernet_key: str = dataclasses.field(default_factory=lambda: base64.urlsafe_b64encode(os.urandom(32)).decode())
    version: str = importlib.metadata.version("apache-airflow-core")


class LocalAirflow:
    """Use it in a `with` block. It ends with the block or with this process, unless it was detached."""

    user = "admin"

    def __init__(
        self,
        home: Path,
        dags_folder: Path,
        environment: Mapping[str, str] | None = None,
        identity: Identity | None = None,
    ) -> None:
        self.home = home.resolve()
        self.password = secrets.token_hex(8)
        identity = identity or Identity()
        self._reserved = {"api-server": reserve_port(identity.port), "execution-api": reserve_port()}
        self._ports: dict[str, int] = {name: held.getsockname()[1] for name, held in self._reserved.items()}
        self.url = f"http://127.0.0.1:{self._ports['api-server']}"
        self.identity = dataclasses.replace(identity, port=self._ports["api-server"])
        own = {
            "CORE__DAGS_FOLDER": str(dags_folder.resolve()),
            "CORE__FERNET_KEY": identity.fernet_key,
            "CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(self.home / "passwords.json"),
            "CORE__EXECUTION_API_SERVER_URL": f"http://127.0.0.1:{self._ports['execution-api']}/execution/",
            "API__BASE_URL": self.url,
            "API__SECRET_KEY": secrets.token_hex(32),
            "API_AUTH__JWT_SECRET": secrets.token_hex(64),
            "DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{self.home / 'airflow.db'}?timeout=60",
            "DAG_PROCESSOR__DAG_BUNDLE_STORAGE_PATH": str(self.home / "bundles"),
        }
        self.environment = {**_environment(self.home, own), **(environment or {})}
        self._supervisors: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        try:
            self.start_all()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for name in list(self._supervisors):
            self.kill(name)
        for held in self._reserved.values():
            held.close()

    def make_home(self) -> None:
        """Enough for Airflow's command line, with `environment`."""
        self.home.mkdir(0o700, parents=True, exist_ok=True)
        (self.home / "passwords.json").write_text(json.dumps({self.user: self.password}))
        (self.home / "airflow.cfg").touch()
        (self.home / "plugins").mkdir(exist_ok=True)
        shutil.copy(Path(__file__).with_name("one_writer.py"), self.home / "plugins")
        if not (self.home / "airflow.db").exists():
            shutil.copy(_migrated_database(), self.home / "airflow.db")

    def start_all(self) -> None:
        self.make_home()
        waits = [self._spawn(name) for name in _COMMANDS]
        for wait in waits:
            wait()
        self.client = AirflowClient(self.url, self.user, self.password)

    def start(self, name: str) -> None:
        """Start a component and wait until it works. `triggerer-2` is a second triggerer."""
        if name not in self._supervisors:
            self._spawn(name)()

    def stop(self, name: str) -> None:
        """SIGTERM to the component, as in a deployment's restart."""
        self._end(name, signal.SIGTERM)

    def kill(self, name: str) -> None:
        """SIGKILL to the component and to all it started, as when its machine is lost."""
        self._end(name, signal.SIGHUP)

    def processes(self, name: str) -> list[psutil.Process]:
        """The component's process, then its descendants."""
        return list(psutil.Process(self._supervisors[name].pid).children(recursive=True))

    def detach(self) -> None:
        """Leave it running, until `component_supervisor.kill_all_of(home)`."""
        while self._supervisors:
            component_supervisor.detach(self._supervisors.popitem()[1])

    def log(self, name: str) -> Path:
        return self.home / f"{name}.log"

    def wait_for_dag(self, dag_id: str, file_name: str = "") -> None:
        """Gives up at once when the file of that name fails to import."""

        def is_parsed() -> bool:
            if file_name and (trace := self.client.import_errors().get(file_name)):
                raise Unavailable(f"Airflow cannot import {file_name}:\n{trace}")
            return bool(self.client.dag(dag_id))

        self.wait_until(is_parsed, f"the DAG {dag_id}")

    def wait_until(self, condition: Callable[[], object], what: str, timeout: float = _PATIENCE) -> None:
        deadline = time.monotonic() + timeout
        while not condition():
            for name in list(self._supervisors):
                self.raise_if_ended(name)
            if time.monotonic() > deadline:
                raise Unavailable(f"Waited {timeout:.0f} s for {what}. Airflow's logs are in {self.home}.")
            time.sleep(0.5)

    def raise_if_ended(self, name: str) -> None:
        """Unless it was stopped or killed on purpose."""
        if (supervisor := self._supervisors.get(name)) and supervisor.poll() is not None:
            raise Unavailable(f"Airflow's {name} ended. From {self.log(name)}:\n{log_tail(self.log(name), 20)}")

    def _spawn(self, name: str) -> Callable[[], None]:
        """Returns the wait for it, so that several can start at once."""
        kind = name.rstrip("0123456789").removesuffix("-")
        before = self._starts(kind)
        port = self._ports.get(kind)
        command = [*_COMMANDS[kind], *(["--port", str(port)] if port else [])]
        self._supervisors[name] = component_supervisor.start(self.home, command, self.environment, self.log(name))
        works = (lambda: answers(port)) if port else lambda: self._starts(kind) > before
        return lambda: self.wait_until(works, f"Airflow's {name} to start")

    def _end(self, name: str, number: int) -> None:
        if not (supervisor := self._supervisors.get(name)):
            return
        supervisor.send_signal(number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            supervisor.wait(timeout=90)
        supervisor.communicate()
        del self._supervisors[name]

    def _starts(self, kind: str) -> int:
        with contextlib.closing(sqlite3.connect(self.home / "airflow.db", timeout=60)) as database:
            rows = database.execute("select count(*) from job where job_type = ?", [_JOB_TYPES.get(kind)])
            return int(rows.fetchone()[0])


def reserve_port(preferred: int = 0) -> socket.socket:
    """Bound but not listening: nobody else is given the port, and a server can still take it."""
    held = socket.socket()
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        held.bind(("127.0.0.1", preferred))
    except OSError:
        held.bind(("127.0.0.1", 0))
    return held


def answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _environment(home: Path, settings: Mapping[str, str]) -> dict[str, str]:
    """The caller's environment, without their Airflow, cluster or cloud account."""
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(_USERS_OWN)},
        **{f"AIRFLOW__{name}": value for name, value in {**_SETTINGS, **settings}.items()},
        "AIRFLOW_HOME": str(home),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
        "KUBECONFIG": str(home / "no-kubeconfig"),
        "TAO_STATE_DIR": str(home / "tao"),
        "AWS_CONFIG_FILE": str(home / "no-aws-config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(home / "no-aws-credentials"),
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "*",
        "no_proxy": "*",
    }


def _migrated_database() -> Path:
    def migrate(folder: Path) -> None:
        home = folder / "home"
        done = subprocess.run([*_AIRFLOW, "db", "migrate"], env=_environment(home, {}), capture_output=True, text=True)
        if done.returncode:
            raise Unavailable(f"`airflow db migrate` failed:\n{(done.stdout + done.stderr)[-2000:]}")
        with contextlib.closing(sqlite3.connect(home / "airflow.db")) as database:
            _never_reuse_trigger_ids(database)
            database.execute("pragma wal_checkpoint(truncate)")
        (home / "airflow.db").rename(folder / "airflow.db")
        shutil.rmtree(home)

    inputs = [importlib.metadata.version("apache-airflow-core"), _RISING_IDS]
    return cached("airflow-database", inputs, migrate) / "airflow.db"


def _never_reuse_trigger_ids(database: sqlite3.Connection) -> None:
    """SQLite gives a new row the id of a deleted one, while the triggerer knows a trigger and its log by id alone."""
    rows = database.execute("select sql from sqlite_master where tbl_name = 'trigger' and sql not null order by rowid")
    definition = ";".join(sql for (sql,) in rows).replace("PRIMARY KEY (id)", _RISING_IDS)
    database.executescript(f'drop table "trigger"; {definition}')
