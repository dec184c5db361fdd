"""Jobs under real Airflow and from the command line, while their watchers are killed and all else misbehaves.

TAO_CHAOS_JOBS and TAO_CHAOS_SEED choose the run. The seed fixes the jobs and the sequence of faults, not their timing.
"""

import json
import os
import random
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tao_airflow.state.lease import Host
from tao_airflow_sandbox import images
from tao_airflow_sandbox.airflow_local import LocalAirflow
from tests.support.airflow_api import add_variable, trigger
from tests.support.fault_proxy import Fault
from tests.support.lock_holder import suspended_in_update
from tests.support.preload import preload
from tests.support.small_disk import filled, small_disk
from tests.support.tao import leftovers
from tests.support.waiting import eventually

JOBS, SEED = int(os.environ.get("TAO_CHAOS_JOBS", "8")), int(os.environ.get("TAO_CHAOS_SEED", "1"))
LIMIT = 540 + 24 * JOBS
API_FAULTS = [Fault(429), Fault(500), Fault(503), Fault(lose_reply=True), Fault(cut_after=300), Fault(401)]
FAULTS = {
    "evict": 8,
    "kill worker": 8,
    "kill background": 4,
    "drop connections": 4,
    "kill triggerer": 2,
    "stop triggerer": 1,
    "cut off node": 1,
}
STORE_AND_SERVICE_FAULTS = ["suspend lock holder", "fill store", "hide secret", "refuse cleanups", "damage file"]
FAULTS |= dict.fromkeys(STORE_AND_SERVICE_FAULTS, 2)
OUTAGE_SECONDS, SILENCE_SECONDS = 5, 90
JOB_PODS = "tao-airflow/role=job"
GPUS = (4, 2, 8, 1)  # More than the cluster has, so that the kills also strike waiters and holders of reservations.
# Keeps its own account on the volume, which owes nothing to the code under test. None ends before one has had to wait.
WORKLOAD = """cd {results_dir}; echo "$TAO_JOB_ID" >>starts
until [ -e /data/release ]; do sleep 0.2; done
for n in $(seq $LINES); do
  echo "line $n"; echo $n >>"printed-$TAO_JOB_ID"; echo $TAO_JOB_ID >last.state; sleep 0.1
done
echo "$TAO_JOB_ID" >>ends
"""
TRIALS = 2 + JOBS // 5
TRIAL = """echo "$RATE $TAO_JOB_ID" >>/data/trials
for n in $(seq 8); do echo "{\\"step\\": $n, \\"loss\\": $RATE}" >>"$TAO_METRICS_FILE"; sleep 1; done
"""
# Each with whether the job is then complete.
ENDINGS = {
    "exit 0": True,
    "trap 'kill 0' EXIT; sleep 600 & yes | head -1": True,
    r"""printf '{\n "status": "SUCCESS",\n "message": "\\udce9%020000d"\n}' 0 >status.json""": True,
    "exit 3": False,
    "python3 -c 'raise KeyError(7)' 2>&1 | tee crash.log": False,
    """printf '{"status": "FAILURE"}' >status.json""": False,
}


class Injector:
    def __init__(self, tao, proxy, airflow, run):
        self.counts, self.evicted = Counter(), set()
        self._tao, self._proxy, self._airflow, self._run = tao, proxy, airflow, run
        self._dice = random.Random(SEED)
        self.refuses_until, self.suspended, self.hung = 0, ExitStack(), None

    def inject(self, fault):
        if getattr(self, fault.replace(" ", "_"))() is not False:
            self.counts[fault] += 1

    def evict(self):
        pods = [pod for pod in self._tao.space.get("pods") if pod["status"]["phase"] == "Running"]
        if not pods:
            return False
        pod = self._dice.choice(pods)
        self.evicted.add(pod["metadata"]["labels"]["job-name"])
        with suppress(Exception):  # It has ended and gone meanwhile.
            self._tao.evict(pod)
        return True

    def cut_off_node(self):
        """Its pods are deleted by force while their programs run on."""
        space = self._tao.space
        running = [pod for pod in space.get("pods", selector=JOB_PODS) if pod["status"]["phase"] == "Running"]
        if not running:
            return False
        space.sandbox.stop_kubelet(node := self._dice.choice(sorted({pod["spec"]["nodeName"] for pod in running})))

        def pods_there():
            pods = [
                pod["metadata"] for pod in space.get("pods", selector=JOB_PODS) if pod["spec"].get("nodeName") == node
            ]
            self.evicted.update(pod["labels"]["job-name"] for pod in pods)  # The kubelet may refuse later ones.
            return {pod["name"] for pod in pods}

        try:
            if names := pods_there() & {pod["metadata"]["name"] for pod in running}:
                space.kubectl("delete", "pod", *names, "--force", "--ignore-not-found", "--wait=false")
            # The Job's finalizer keeps each until its watcher has given it up. One may have no watcher just now.
            with suppress(AssertionError):
                eventually(lambda: not names & pods_there(), SILENCE_SECONDS, interval=2)
            time.sleep(2 * OUTAGE_SECONDS)
            pods_there()
        finally:
            space.sandbox.start_kubelet(node)
        return True

    def forgive_nodes(self):
        """As an administrator would once they are back. The rest of the run would otherwise have half the GPUs."""
        for blame in self._tao.json("nodes"):
            self._tao.cli("nodes", "--forgive", blame["node"])

    def kill_worker(self):
        tasks = self._airflow.client.call("GET", f"{self._run.path}/taskInstances", state="running")["task_instances"]
        pids = [task["pid"] for task in tasks if task["pid"] and task["task_id"] in ("deferred", "blocking", "sweep")]
        ours = [process for process in self._airflow.processes("scheduler") if process.pid in pids]
        with suppress(psutil.NoSuchProcess, IndexError):
            self._dice.choice(ours).kill()
            return True
        return False

    def kill_background(self):
        """The next command, some time later, starts another."""
        leases = self._tao.store.leases.holders(time.time()).values()
        if not (pids := {lease.pid for lease in leases if lease.host == Host.BACKGROUND}):
            return False
        with suppress(psutil.NoSuchProcess):
            psutil.Process(self._dice.choice(sorted(pids))).kill()
        time.sleep(self._dice.uniform(0, OUTAGE_SECONDS))
        self._tao.cli("list")
        return True

    def drop_connections(self):
        self._proxy.drop_connections()

    def kill_triggerer(self):
        self._airflow.kill("triggerer")
        self._airflow.start("triggerer")

    def stop_triggerer(self):
        self._airflow.stop("triggerer")
        self._airflow.start("triggerer")

    def fill_store(self):
        with filled(self._tao.store.folder):
            time.sleep(OUTAGE_SECONDS)

    def hide_secret(self):
        self._airflow.client.call("DELETE", "/variables/chaos_key")
        time.sleep(OUTAGE_SECONDS)
        add_variable(self._airflow, "chaos_key", "some-credential")

    def refuse_cleanups(self):
        self.refuses_until = time.monotonic() + 3 * OUTAGE_SECONDS

    def damage_file(self):
        folder = self._tao.store.folder / "runs" / self._dice.choice(self._tao.store.active_ids() or ["none"])
        files = list(folder.glob("logs/*/0*"))
        with suppress(FileNotFoundError, IndexError):
            self._dice.choice([*files, folder / "progress.json"]).write_bytes(b"\xff damaged")
            return True
        return False

    def suspend_lock_holder(self):
        """It goes on at the next such fault, or at the end, with a queue that is long out of date."""
        self.suspended.close()
        self.suspended.enter_context(suspended_in_update(self._tao.store.folder, "queue.json", " "))

    def fill_store_during_hang(self):
        tao, command = self._tao, "echo started; exec sleep 3000"
        self.hung = tao.submit(
            command, gpu_count=0, stall_timeout=15, grace_period=1, infra_retries=0, ttl_seconds_after_finished=0
        )
        eventually(lambda: [pod for pod in tao.pods(self.hung) if pod["status"]["phase"] == "Running"], 120)
        eventually(lambda: tao.cli("list") and tao.lease_on(self.hung), 120)
        with filled(tao.store.folder):
            eventually(lambda: all(pod["status"]["phase"] != "Running" for pod in tao.pods(self.hung)), 120)
        eventually(lambda: not command_jobs_under_way(tao), 120)

    def restart_api_server(self):
        self._tao.space.sandbox.restart_apiserver()


def lines_of(path):
    return path.read_text().split() if path.exists() else []


def gpus_asked(tao):
    pods = [pod for pod in tao.space.get("pods") if pod["status"]["phase"] in ("Pending", "Running")]
    limits = [pod["spec"]["containers"][0]["resources"].get("limits", {}) for pod in pods]
    return sum(int(each.get("nvidia.com/gpu", 0)) for each in limits)


def command_jobs_under_way(tao):
    attempts = filter(None, map(tao.store.find_attempt, tao.store.active_ids()))
    return [attempt.id for attempt in attempts if not attempt.origin and not attempt.is_over and attempt.role == "job"]


def unfinished(tao):
    """The janitor gets only the clean-ups that were refused, and the log readers whose process was killed."""
    attempts = filter(None, map(tao.store.find_attempt, tao.store.active_ids()))
    return [each.id for each in attempts if not each.cleanup.error and each.role != "log-reader"]


def waits_at_gate(tao):
    records = map(tao.store.record, tao.store.ids())
    return sum(any(each.message.startswith("CapacityGate") for each in record.transitions) for record in records)


def account(tao, jobs, task_states, evicted):
    """What went wrong, by kind."""
    runs = [tao.store.attempt(job_id) for job_id in tao.store.ids()]
    faults = {
        "duplicate Jobs": [],
        "leaked objects": leftovers(tao.space),
        "wrong outcomes": [],
        "wrong checkpoints": [],
        "unmarked lost lines": [],
    }
    for (task, index), job in jobs.items():
        folder = tao.space.volume / job["results_dir"].removeprefix("/data/")
        attempts = sorted((run for run in runs if run.results_dir == job["results_dir"]), key=lambda run: run.number)
        starts, ends = lines_of(folder / "starts"), lines_of(folder / "ends")
        in_one_chain = [run.number for run in attempts] == list(range(1, len(attempts) + 1))
        if not in_one_chain or len(starts) != len(set(starts)) or not set(starts) <= {run.id for run in attempts}:
            faults["duplicate Jobs"].append((task, index, starts))
        if not attempts:
            faults["wrong outcomes"].append((task, index, "never submitted", task_states[task, index]))
            continue
        *earlier, last = attempts
        expected = (
            ("COMPLETE", "success", None)
            if ENDINGS[job["command"].removeprefix(WORKLOAD)]
            else ("ERROR", "failed", "ERR_PROGRAM")
        )
        record = tao.store.record(last.id)
        found = (
            record.terminal_state,
            expected[1] if task == "command" else task_states[task, index],
            record.err_class,
        )
        if found != expected or last.id not in ends or not {run.id for run in earlier} <= evicted:
            faults["wrong outcomes"].append((task, index, found, [run.outcome for run in attempts]))
        handed_on = tao.status(last.id)["checkpoint"], lines_of(folder / "last.state")
        if expected[0] == "COMPLETE" and handed_on != (f"{job['results_dir']}/last.state", [last.id]):
            faults["wrong checkpoints"].append((last.id, handed_on))
        for run in attempts:
            archived, printed = tao.logs(run.id, "--exact"), len(lines_of(folder / f"printed-{run.id}"))
            numbers = [int(line.split()[1]) for line in archived.splitlines() if line.startswith("line ")]
            whole = numbers == list(range(1, len(numbers) + 1)) and len(numbers) >= printed
            is_marked = "[tao-airflow:" in archived and ("is damaged" in archived or numbers == sorted(set(numbers)))
            if not whole and not is_marked:
                faults["unmarked lost lines"].append((run.id, printed, numbers))
    marked = sum(
        run.archive.unseen_pods or any(not stream.whole for stream in run.archive.streams.values()) for run in runs
    )
    return faults, {
        "attempts": len(runs),
        "waits at the gate": waits_at_gate(tao),
        "archives with a marked gap": marked,
    }


def lost_or_repeated_trials(tao, task_state):
    [sweep] = map(tao.store.sweep, tao.store.sweep_ids())
    starts = [tuple(line.split()) for line in (tao.space.volume / "trials").read_text().splitlines()]
    attempts = [run for run in map(tao.store.attempt, tao.store.ids()) if run.job.get("parent_job") == sweep.id]
    firsts = sorted(int(run.job["tags"]["trial"]) for run in attempts if run.number == 1)
    # A trial whose metrics were damaged on purpose has none.
    failed = [
        trial for trial in sweep.trials if trial.state not in ("COMPLETE", "PRUNED") and trial.reason != "NoMetric"
    ]
    unrun = [trial for trial in sweep.trials if (json.dumps(trial.params["RATE"]), trial.job_id) not in starts]
    is_sound = task_state == "success" and firsts == list(range(TRIALS)) and len(starts) == len(set(starts))
    return [*failed, *(trial for trial in unrun if trial.state == "COMPLETE"), *[(task_state, starts)] * (not is_sound)]


@pytest.fixture
def store(tao, tmp_path):
    with small_disk(tmp_path / "store") as folder:
        tao.configure(store=folder)
        yield


@pytest.mark.extended
@pytest.mark.xdist_group("own_airflow")
@pytest.mark.timeout(LIMIT + 300)
def test_no_duplicate_leak_wrong_outcome_or_unmarked_lost_line(tao, proxy, store, background, tmp_path, request):
    dice, api_dice, injected = random.Random(SEED), random.Random(SEED), Counter()
    conf, jobs = {"deferred": [], "blocking": [], "command": []}, {}
    for number in range(JOBS):
        task = "command" if (number + number // 6) % 3 == 1 else "blocking" if number % 4 == 0 else "deferred"
        env = {"LINES": str(dice.randint(40, 140))}
        fields = {"results_dir": f"/data/{number}", "secrets": {"HF_TOKEN": "variable:chaos_key"}, "infra_retries": 10}
        fields |= {"image": images.TRAINER, "status_file": "status.json", "gpu_count": GPUS[number % len(GPUS)]}
        fields["checkpoint"] = "*.state"
        fields |= {"secrets": {"HF_TOKEN": "env:PATH"}} if task == "command" else {}
        command = WORKLOAD + list(ENDINGS)[number % len(ENDINGS)]
        jobs[task, len(conf[task])] = job = tao.job(command, env_vars=env, ttl_seconds_after_finished=0, **fields)
        conf[task].append(job)

    conf |= {
        "trials": TRIALS,
        "sweep": tao.job(
            TRIAL, secrets={"HF_TOKEN": "variable:chaos_key"}, infra_retries=10, ttl_seconds_after_finished=0
        ),
    }

    def misbehave(request):
        if time.monotonic() < injector.refuses_until and request.method == "DELETE" and "/secrets/" in request.path:
            return Fault(403)
        fault = api_dice.choice(API_FAULTS) if api_dice.random() < 0.05 else None
        injected["API faults"] += bool(fault)
        return fault

    ours = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("AIRFLOW__TAO__", "KUBECONFIG", "TAO_STATE"))
    }
    environment = ours | {"AIRFLOW__TRIGGERER__TRIGGERER_HEALTH_CHECK_THRESHOLD": "12"}
    preload(tmp_path / "airflow")
    with LocalAirflow(tmp_path / "airflow", Path(__file__).with_name("dags"), environment) as airflow:
        add_variable(airflow, "chaos_key", "some-credential")
        for job in conf.pop("command"):
            tao.submit(**job)
        run = trigger(airflow, "chaos", conf)
        airflow.kill("dag-processor")  # It would only use the CPU.
        injector, deadline = Injector(tao, proxy, airflow, run), time.monotonic() + LIMIT
        proxy.decide, most_gpus = misbehave, 0
        plan = dice.choices(list(FAULTS), list(FAULTS.values()), k=int(1.5 * JOBS))
        plan[:0] = [
            "kill background",
            "evict",
            "kill worker",
            "kill triggerer",
            "cut off node",
            *STORE_AND_SERVICE_FAULTS,
        ]
        plan.insert(3 + JOBS // 5, "restart api server")  # Early, since the jobs may end before the plan does.
        request.addfinalizer(injector.suspended.close)
        while run.state() not in ("success", "failed") or command_jobs_under_way(tao):
            assert time.monotonic() < deadline, f"Not done in {LIMIT} s: {run.task_states()}"
            if (
                plan
                and tao.store.active_ids()
                and any(pod["status"]["phase"] == "Running" for pod in tao.space.get("pods"))
            ):
                injector.inject(plan.pop(0))
            injector.forgive_nodes()
            if not (tao.space.volume / "release").exists() and waits_at_gate(tao):
                tao.release()
            most_gpus = max(most_gpus, gpus_asked(tao))
            time.sleep(dice.uniform(1, 4))  # The pace of the injector.
        task_states = {key: None if key[0] == "command" else run.task(*key)["state"] for key in jobs}
        sweeps_state = run.task("sweep")["state"]
    injector.inject("fill store during hang")  # Last, since the other jobs would end while it holds up the plan.

    injector.suspended.close()
    proxy.decide = lambda request: None
    left_to_janitor = unfinished(tao)
    tao.cli("gc")
    with suppress(AssertionError):  # Deleted objects take a moment to go. What stays is counted below.
        tao.assert_clean()
    faults, totals = account(tao, jobs, task_states, injector.evicted)
    faults["lost or repeated trials"] = lost_or_repeated_trials(tao, sweeps_state)
    faults["unfinished"] = left_to_janitor
    counts = {kind: len(found) for kind, found in faults.items()}
    print(
        json.dumps(
            {"seed": SEED, "jobs": JOBS, "trials": TRIALS, **totals, **injector.counts, **injected, **counts}, indent=2
        )
    )
    assert not any(faults.values()), "\n".join(f"{kind}: {found}" for kind, found in faults.items())
    assert most_gpus <= 16, "Two jobs were admitted for the same GPUs."
    assert totals["waits at the gate"]
    assert injector.counts["kill triggerer"]
    assert injector.counts["kill background"]
    assert injector.counts["cut off node"]
    assert injector.counts["suspend lock holder"]
    assert tao.store.attempt(injector.hung).outcome.reason == "StallTimeout"
    assert injected["API faults"]
