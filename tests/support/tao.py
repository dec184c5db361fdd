"""Drives the product on the sandbox, under the account that `tao-airflow rbac` prints and never as admin."""

import asyncio
import json
import shutil
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import Future
from contextlib import suppress

from click.testing import CliRunner

from tao_airflow.cli import main
from tao_airflow.configuration import read_settings
from tao_airflow.context import open_context
from tao_airflow.engine import launching
from tao_airflow.engine.opening import open_attempt
from tao_airflow.engine.planning import plan_job
from tao_airflow.job.model import parse_job
from tao_airflow.kube.permissions import rbac_manifests
from tao_airflow.state.lease import Host
from tao_airflow.store.store import Store
from tao_airflow_sandbox import images, objects
from tests.support.scenarios import run_to_end
from tests.support.waiting import eventually

# Runs until the test calls `release`.
HELD = "echo started; until [ -e /data/release ]; do sleep 0.2; done; echo released"


def least_privileged_kubeconfig(sandbox, namespace, path, *, namespace_only=False, account="tao-airflow", shell=False):
    for manifest in rbac_manifests(namespace, [account], namespace, namespace_only=namespace_only, shell=shell):
        place = f"{objects.collection_of(manifest)}/{manifest['metadata']['name']}"
        sandbox.call("PATCH", f"{place}?fieldManager=tests&force=true", manifest)
    config = json.loads(sandbox.kubeconfig.read_text())
    tokens = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
    granted = json.loads(sandbox.call("POST", tokens, {"spec": {"expirationSeconds": 4 * 3600}}))
    config["users"][0]["user"] = {"token": granted["status"]["token"]}
    path.write_text(json.dumps(config))
    return path


def evict(sandbox, pod):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod["metadata"]["name"]}}
    sandbox.call("POST", "/api/v1/namespaces/{namespace}/pods/{name}/eviction".format(**pod["metadata"]), eviction)


def leftovers(space):
    """All that holds GPUs or credentials, or would stay for ever. A finished Job with a TTL is none of these."""
    kinds = ("jobs", "pods", "secrets", "services", "configmaps")
    return [
        f"{item['kind']}/{item['metadata']['name']}"
        for kind in kinds
        for item in space.get(kind, selector="tao-airflow/store")
        if not (item["kind"] == "Job" and "ttlSecondsAfterFinished" in item["spec"])
        and not (item["kind"] == "Pod" and item["status"]["phase"] in ("Succeeded", "Failed"))
    ]


class Background:
    """A step on its own event loop, as a trigger would run it. `said` is its task log."""

    def __init__(self, step, *arguments, **options):
        self.said, self._future = [], Future()
        self._loop = asyncio.new_event_loop()

        async def work():
            async with open_context(Host.WORKER, **options) as own:
                return await step(own, *arguments, lambda line: self.said.append(str(line)))

        self._task = self._loop.create_task(work())
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self):
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(asyncio.wait([self._task]))
        if not self._task.cancelled():
            error = self._task.exception()
            self._future.set_exception(error) if error else self._future.set_result(self._task.result())

    @property
    def log(self):
        return "\n".join(self.said)

    def wait_for(self, text, timeout=90):
        def seen():
            if self._future.done() and text not in self.log:
                raise AssertionError(f"It ended without saying {text!r}: {self._future.result()}\n{self.log[-3000:]}")
            return text in self.log

        try:
            eventually(seen, timeout, f"{text!r} in the log", interval=0.05)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.log[-3000:]}") from None

    def result(self, timeout=150):
        try:
            return self._future.result(timeout)
        except TimeoutError:
            raise AssertionError(f"It did not end.\n{self.log[-3000:]}") from None

    def is_alive(self):
        return self._thread.is_alive()

    def kill(self):
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(30)


class Tao:
    def __init__(self, space, folder, monkeypatch):
        self.space, self.folder, self._monkeypatch = space, folder, monkeypatch
        self._background, self._processes = [], []
        self.kubeconfig = least_privileged_kubeconfig(space.sandbox, space.name, folder / "kubeconfig")
        monkeypatch.setenv("KUBECONFIG", str(self.kubeconfig))
        monkeypatch.setenv("XDG_CONFIG_HOME", str(folder / "config"))
        self.configure(namespace=space.name, transfer_image=images.RCLONE)

    def configure(self, **settings):
        for name, value in settings.items():
            self._monkeypatch.setenv(f"AIRFLOW__TAO__{name.upper()}", str(value))

    @property
    def store(self):
        return Store(read_settings().store)

    def job(self, command="true", **fields):
        place = {} if "results_dir" in fields else {"results_root": "/data/results"}
        volumes = [{"claim": self.space.claim, "mount_path": "/data"}]
        return {"image": images.BUSYBOX, "command": command, "volumes": volumes, **place, **fields}

    def file(self, command="true", **fields):
        path = self.folder / f"{uuid.uuid4().hex[:8]}.json"
        path.write_text(json.dumps(self.job(command, **fields)))
        return str(path)

    def cli(self, *arguments, code=0):
        result = CliRunner().invoke(main, list(arguments), catch_exceptions=False)
        assert code is None or result.exit_code == code, result.output
        return result

    def json(self, *arguments, code=0, after=()):
        return json.loads(self.cli(*arguments, "--json", *(["--", *after] if after else []), code=code).stdout)

    def spawn(self, *arguments, output=subprocess.PIPE):
        """The real program, in a process of its own."""
        # A test run that was started in the background ignores SIGINT, and its children would too.
        command = ["env", "--default-signal=INT,HUP", sys.executable, "-m", "tao_airflow.cli", *arguments]
        self._processes.append(subprocess.Popen(command, stdout=output, stderr=output, text=True))
        return self._processes[-1]

    def submit(self, command="true", **fields):
        return self.cli("submit", self.file(command, **fields)).stdout.strip()

    def open(self, command="true", **fields):
        """Only the record, without preflight."""

        async def step(ctx, log):
            planned = await plan_job(ctx, parse_job(self.job(command, **fields)), "kubernetes_default")
            return await open_attempt(ctx, planned, uuid.uuid4().hex)

        return self.start(step).result().id

    def launch(self, command="true", **fields):
        """Submits without preflight."""
        return self.start(launching.launch, self.open(command, **fields)).result().id

    def submit_past_gate(self, command="true", **fields):
        """As if others had taken its GPUs just after its admission."""
        return self.start(launching.submit, self.open(command, **fields)).result().id

    def start(self, step, *arguments, **options):
        self._background.append(Background(step, *arguments, **options))
        return self._background[-1]

    def watch(self, job_id):
        return self.start(run_to_end, job_id, long_lived=True)

    def run(self, command="true", **fields):
        """The status of a job that was watched to its end."""
        return self.status(self.watch(self.submit(command, **fields)).result().id)

    def status(self, job_id, *flags):
        return self.json("status", job_id, *flags)

    def lease_on(self, job_id):
        return self.store.leases.holders(time.time()).get(job_id)

    def logs(self, job_id, *flags):
        return self.cli("logs", job_id, *flags).stdout_bytes.decode(errors="replace")

    def pods(self, job_id):
        return self.space.get("pods", selector=f"job-name={job_id}")

    def wait_for_pods(self, job_id, phase, count=1):
        def reached():
            pods = [pod for pod in self.pods(job_id) if pod["status"]["phase"] == phase]
            return len(pods) == count and pods

        return eventually(reached, 90, f"{count} pods of {job_id} to be {phase}", interval=0.4)

    def evict(self, pod):
        evict(self.space.sandbox, pod)

    def release(self):
        (self.space.volume / "release").touch()

    def assert_clean(self):
        try:
            eventually(lambda: not leftovers(self.space), 30, "the namespace to be clean", interval=0.5)
        except AssertionError:
            raise AssertionError(f"Left behind: {leftovers(self.space)}") from None

    def close(self):
        shutil.rmtree(self.folder / "config", ignore_errors=True)  # What waits in the background then ends.
        for background in self._background:
            background.kill()
        for process in self._processes:
            process.kill()
            process.wait()
        self._background, self._processes = [], []
