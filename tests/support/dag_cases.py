"""Runs the DAGs of dag_runs/dags/cases.py, and looks at what they did to the cluster, the store and the volume."""

import json
import uuid
from pathlib import Path

from tao_airflow.store.store import Store
from tao_airflow_sandbox import images
from tests.support.airflow_api import Run, add_connection, add_variable
from tests.support.archives import texts_of
from tests.support.tao import evict
from tests.support.waiting import eventually

CONNECTION_CANARY, VARIABLE_CANARY = "c4nary-of-a-connection-7Qx", "c4nary-of-a-variable-9Zk"
SECRETS = {"NGC_KEY": "connection:registry.password", "HF_TOKEN": "variable:hub"}
# Its SIGTERM handler takes longer than the five seconds that Airflow leaves a stopped worker.
TRAINER = """
note() { [ "${NODE_RANK:-0}" != 0 ] || echo "$1 $TAO_JOB_ID" >>"$CASE/events"; }
trap 'echo saving; sleep 7; echo checkpoint saved; note stop; exit 1' TERM
note start
echo training began
until [ -e "$CASE/release" ]; do sleep 1; done
echo training ended
"""
STOPPED_OUTPUT = ["training began", "saving", "checkpoint saved"]
_KINDS = ("apis/batch/v1:jobs", "api/v1:pods", "api/v1:secrets", "api/v1:services", "api/v1:configmaps")


class DagCases:
    def __init__(self, airflow, sandbox):
        self.airflow, self.sandbox = airflow, sandbox
        self.store = Store(airflow.environment["AIRFLOW__TAO__STORE"])
        self.kubeconfig = Path(airflow.environment["KUBECONFIG"]).read_text()
        add_connection(airflow, "cluster", "kubernetes", {"kube_config": self.kubeconfig})
        add_connection(airflow, "registry", "generic", password=CONNECTION_CANARY)
        add_variable(airflow, "hub", VARIABLE_CANARY)
        airflow.wait_for_dag("operator_deferred", "cases.py")

    def start(self, dag_id, command=TRAINER, *, conf=None, released=False, counts_tries=False, **fields):
        folder = self.sandbox.volume / f"case-{uuid.uuid4().hex[:8]}"
        folder.mkdir()
        if released:
            (folder / "release").touch()
        job = {
            "image": images.BUSYBOX,
            "command": command,
            "gpu_count": 0,
            "volumes": [{"claim": "tao-data", "mount_path": "/data"}],
            "results_root": "/data/results",
            "env_vars": {"CASE": f"/data/{folder.name}"},
            **fields,
        }
        run = self.airflow.client.trigger(dag_id, {"job": job, **(conf or {})})
        return Case(self, dag_id, run.run_id, folder, counts_tries)

    def objects(self, job_id):
        found = []
        for root, kind in (each.split(":") for each in _KINDS):
            path = f"/{root}/namespaces/tao/{kind}?labelSelector=tao-airflow/job-id={job_id}"
            listed = eventually(lambda path=path: self.sandbox.read(path), what="the API server to answer")
            found += [(kind, item) for item in json.loads(listed)["items"]]
        return found

    def kinds(self, job_id):
        return {kind for kind, _ in self.objects(job_id)}

    def pod(self, job_id):
        return next(item for kind, item in self.objects(job_id) if kind == "pods")

    def evict(self, job_id):
        evict(self.sandbox, self.pod(job_id))

    def output(self, job_id):
        """The archived lines of rank 0."""
        streams = self.store.attempt(job_id).archive.streams.values()
        archive = self.store.archive(job_id, next(one for one in streams if (one.rank, one.container) == (0, "tao")))
        lines = b"".join(texts_of(archive)).decode().splitlines()
        # The shell says the first of its `sleep`, and the wrapper the second if another rank is slow to start.
        return [line for line in lines if line != "Terminated" and not line.startswith("tao: waiting for")]

    def requests(self, job_id, verb):
        """How often the API server was asked to do that to the Job, dry runs aside."""
        lines = (self.sandbox.dir / "log" / "audit").read_text().split("\n")[:-1]
        events = [
            json.loads(line) for line in lines if f'"resource":"jobs","namespace":"tao","name":"{job_id}"' in line
        ]
        return sum(event["verb"] == verb and "dryRun" not in event["requestURI"] for event in events)

    def assert_gone(self, job_id, reason):
        eventually(lambda: self.store.attempt(job_id).cleanup.is_done, 600, f"{job_id} to be cleaned up", interval=0.5)
        run = self.store.attempt(job_id)
        assert (self.store.record(job_id).state, run.outcome.reason) == ("CANCELED", reason)
        eventually(lambda: not self.kinds(job_id), 90, f"the objects of {job_id} to be gone", interval=1)


class Case(Run):
    """A DAG run whose job notes its starts and stops in a folder of its own."""

    def __init__(self, dag_cases, dag_id, run_id, folder, counts_tries):
        super().__init__(dag_cases.airflow, dag_id, run_id)
        self.counts_tries = counts_tries
        self._cases, self.folder = dag_cases, folder
        self.watcher = "train.status" if dag_id.startswith("group") else "train"

    def pause_dag(self, paused=True):
        """The scheduler then starts none of its tasks, while triggers go on."""
        self.client.call("PATCH", f"/dags/{self.dag_id}", {"is_paused": paused})

    def release(self):
        (self.folder / "release").touch()

    def events(self):
        path = self.folder / "events"
        return path.read_text().splitlines() if path.exists() else []

    def job_ids(self):
        """Of all the records that this run opened, oldest first."""
        store = self._cases.store
        runs = [run for run in map(store.attempt, store.ids()) if run.origin]
        own = [run for run in runs if (run.origin.dag_id, run.origin.run_id) == (self.dag_id, self.run_id)]
        return [run.id for run in sorted(own, key=lambda run: run.requested_at)]

    def training(self, count=1):
        """The id of the job, once its output has shown in the task log."""

        def starts():
            return [event.split()[1] for event in self.events() if event.startswith("start")]

        self.wait_for_log("training began", count=count)
        self._eventually(lambda: len(starts()) >= count, 720, "the trainer to start")
        if self.counts_tries:
            self._wait_for_workers_exit()
        return starts()[-1]

    def _wait_for_workers_exit(self):
        """A job that ends before a slow scheduler has seen its task defer costs that task one of Airflow's tries."""

        def has_left():
            ((queued,),) = self.query("select max(queued_dttm) from task_instance", "task_id = ?", self.watcher)
            marks = f"task_id={self.watcher}, run_id={self.run_id},", " state=deferred,", f"queued_dttm={queued}"
            lines = self._airflow.log("scheduler").read_text().splitlines()
            return any(all(mark in line for mark in marks) for line in lines)

        if any(".trigger." in path.name for path in self.log_files(self.watcher)):
            self._eventually(lambda: has_left() or self.state() != "running", 600, "the worker to leave")

    def finish(self, count=1):
        job_id = self.training(count)
        self.release()
        return job_id

    def assert_stopped(self, job_id, reason):
        self._cases.assert_gone(job_id, reason)
        assert self._cases.output(job_id) == STOPPED_OUTPUT

    def assert_stopped_early(self, reason):
        """For a stop that may come before the trainer can handle a signal."""
        (job_id,) = self.job_ids()
        self._cases.assert_gone(job_id, reason)
        assert f"stop {job_id}" not in self.events() or self._cases.output(job_id) == STOPPED_OUTPUT

    def assert_trained_once(self):
        assert self.wait() == "success", self.log()[-3000:]
        (job_id,) = self.job_ids()
        assert self.events() == [f"start {job_id}"]
        assert self.xcom(self.watcher) == job_id
        assert self._cases.store.record(job_id).state == "COMPLETE"
        assert self._cases.output(job_id) == ["training began", "training ended"]
        assert self._cases.requests(job_id, "delete") == 0
        return job_id
