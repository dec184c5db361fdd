"""PostgreSQL, Redis and Compose from conda-forge, and docker-compose.yaml's Airflow as processes on loopback."""

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tao_airflow_sandbox import binaries, component_supervisor
from tao_airflow_sandbox.airflow_client import FINAL_RUN_STATES, AirflowClient
from tao_airflow_sandbox.airflow_local import answers, reserve_port
from tests.support.preload import OTHERS, preload
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
VERSIONS = {"postgresql": "17.10", "redis-server": "8.8.0", "docker-compose": "5.5.1"}
PASSWORDS = runpy.run_path(str(ROOT / "deploy/make_env.py"))["random_values"]()
_PATIENCE = 600
_PATH = os.pathsep.join([str(Path(sys.executable).parent), "/usr/sbin", os.defpath])
_ON_A_BUSY_MACHINE = {
    "AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT": "180",
    "AIRFLOW__DAG_PROCESSOR__DAG_FILE_PROCESSOR_TIMEOUT": "240",
    "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
    "AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT": "180",
    "AIRFLOW__CELERY__OPERATION_TIMEOUT": "60",
    "AIRFLOW__SCHEDULER__SCHEDULER_HEALTH_CHECK_THRESHOLD": "180",
    "AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.4",
}


def programs(name):
    return binaries.prefix(name, (f"{name} =={VERSIONS[name]}",)) / "bin"


def compose_config(*files, **variables):
    """What Compose makes of docker-compose.yaml and of more files over it, whatever the user's .env holds."""
    named = [f"--file={ROOT / name}" for name in ("docker-compose.yaml", *files)]
    command = [programs("docker-compose") / "docker-compose", "--env-file=/dev/null", *named, "config", "--format=json"]
    done = subprocess.run(command, env=PASSWORDS | variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return json.loads(done.stdout.replace("$$", "$"))


class Deployment:
    """Runs the services with the file's commands and settings. Only addresses and paths are changed.

    Each of Airflow's components has a home, a temporary folder and a copy of the DAGs of its own.
    """

    def __init__(self, folder, sandbox, minio, namespace):
        self.folder, self._sandbox, self._minio = folder, sandbox, minio
        self.services = compose_config(TAO_K8S_NAMESPACE=namespace, MINIO_PASSWORD=minio.secret_key)["services"]
        self.volume = folder / "volume"
        self.bucket = f"store-{namespace}"
        self._processes = {}
        self._reserved = {name: reserve_port() for name in ("postgres", "redis", "api-server")}
        self.ports = {name: reserved.getsockname()[1] for name, reserved in self._reserved.items()}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in reversed(list(self._processes)):
            self.stop(name)
        for reserved in self._reserved.values():
            reserved.close()

    def up(self):
        self.volume.mkdir(0o777)
        self._start_postgres()
        redis = [programs("redis-server") / "redis-server", "--bind", "127.0.0.1", "--port", str(self.ports["redis"])]
        self._spawn("redis", [*redis, *self.services["redis"]["command"][1:], "--save", ""], {})
        self.initialize()
        for name in ("api-server", "scheduler", "dag-processor", "triggerer", "worker"):
            self.start(name)
        self.wait_until(lambda: answers(self.ports["api-server"]), "the API server")
        password = json.loads(self.services["api-server"]["environment"]["PASSWORDS"])["admin"]
        self.client = AirflowClient(f"http://127.0.0.1:{self.ports['api-server']}", "admin", password)

    def initialize(self):
        self.run("init", self.services["init"]["command"])

    def start(self, name, *, through=(), **variables):
        command = [*through, *(self._here(name, word) for word in self.services[name]["command"])]
        self._spawn(name, command, self._environment(name) | variables)

    def stop(self, name):
        process = self._processes.pop(name)
        process.send_signal(signal.SIGHUP)
        process.communicate()

    @contextmanager
    def changed(self, *names, **options):
        """The services run with these options of `start`, and afterwards as the file says again."""
        self._restart(names, options)
        try:
            yield
        finally:
            self._restart(names, {})

    def run(self, name, command, *, check=True, **variables):
        """As `docker compose exec` would."""
        words, environment = [self._here(name, word) for word in command], self._environment(name) | variables
        done = subprocess.run(words, env=environment, cwd=self.folder / name, capture_output=True, text=True)
        assert not (check and done.returncode), (done.stdout + done.stderr)[-4000:]
        return done

    def is_healthy(self, name):
        return self.run(name, self.services[name]["healthcheck"]["test"][1:], check=False).returncode == 0

    def run_dag(self, dag_id, expected):
        run = self.client.trigger(dag_id)
        self.wait_until(lambda: run.state() in FINAL_RUN_STATES, f"{dag_id} to end")
        assert run.state() == expected, f"{run.task_states()}\n{self.task_logs('worker', run)[-6000:]}"
        return run

    def task_logs(self, name, run):
        """What one component wrote to its own disk."""
        folder = self.folder / name / "logs" / f"dag_id={run.dag_id}" / f"run_id={run.run_id}"
        return "".join(path.read_text() for path in sorted(folder.glob("**/*.log")))

    def wait_until(self, condition, what):
        def holds():
            for name, process in self._processes.items():
                assert process.poll() is None, f"{name} ended:\n{(self.folder / f'{name}.log').read_text()[-4000:]}"
            return condition()

        return eventually(holds, _PATIENCE, what, interval=1)

    def _restart(self, names, options):
        for name in names:
            self.stop(name)
            self.start(name, **options)

    def _start_postgres(self):
        tools, data = programs("postgresql"), self.folder / "postgres"
        login = self.services["postgres"]["environment"]
        (self.folder / "password").write_text(login["POSTGRES_PASSWORD"])
        # PostgreSQL refuses root. This user still owns root's files, and so can read the cache.
        not_root = ["unshare", "--user", "--map-user=65534", "--map-group=65534"]
        user = f"--username={login['POSTGRES_USER']}"
        creation = [user, "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--no-sync", data]
        subprocess.run([*not_root, tools / "initdb", *creation], cwd=self.folder, env={"PATH": _PATH}, check=True)
        port = str(self.ports["postgres"])
        server = [tools / "postgres", "-D", data, "-h", "127.0.0.1", "-p", port, "-k", "", "-F"]
        # A killed server would leave shared memory behind.
        own_memory = ["unshare", "--ipc", *not_root, *server, "-c", "dynamic_shared_memory_type=sysv"]
        self._spawn("postgres", own_memory, {"PATH": _PATH})
        client = {"PGHOST": "127.0.0.1", "PGPORT": port, "PGPASSWORD": login["POSTGRES_PASSWORD"]}
        self.wait_until(lambda: not subprocess.call([tools / "pg_isready", "-q", user], env=client), "PostgreSQL")
        subprocess.run([tools / "createdb", user, login["POSTGRES_USER"]], env=client, check=True)

    def _spawn(self, name, command, environment):
        with (self.folder / f"{name}.log").open("ab") as log:
            self._processes[name] = subprocess.Popen(
                [sys.executable, "-m", component_supervisor.MODULE, self.folder, *command],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env=environment,
                start_new_session=True,
            )

    def _environment(self, name):
        home = self.folder / name
        if not home.exists():
            shutil.copytree(ROOT / "dags", home / "dags")
            (home / "tmp").mkdir()
            preload(home, [*OTHERS, "airflow.providers.amazon.aws.hooks.base_aws"] if name == "worker" else [])
        return {
            **{key: self._here(name, value) for key, value in self.services[name]["environment"].items()},
            **dict.fromkeys(("HOME", "AIRFLOW_HOME"), str(home)),
            **_ON_A_BUSY_MACHINE,
            "TMPDIR": str(home / "tmp"),
            "PATH": _PATH,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AIRFLOW__API__HOST": "127.0.0.1",
            "AIRFLOW__API__PORT": str(self.ports["api-server"]),
            "AIRFLOW__CORE__HOSTNAME_CALLABLE": "tao_airflow_sandbox.host.loopback",
            "AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "False",
        }

    def _here(self, name, text):
        places = {
            "postgres:5432": f"127.0.0.1:{self.ports['postgres']}",
            "redis:6379": f"127.0.0.1:{self.ports['redis']}",
            "api-server:8080": f"127.0.0.1:{self.ports['api-server']}",
            "localhost:8080": f"127.0.0.1:{self.ports['api-server']}",
            "http://minio:9000": self._minio.endpoint,
            '"login": "tao"': f'"login": "{self._minio.access_key}"',
            "@tao/": f"@{self.bucket}/",
            "https://k3s:6443": self._sandbox.server,
            "/tao-data": self.volume,
            "/cluster/k3s/k3s.yaml": self._sandbox.kubeconfig,
            "/opt/airflow": self.folder / name,
            "/opt/deploy": ROOT / "deploy",
        }
        for there, here in places.items():
            text = text.replace(there, str(here))
        return text
