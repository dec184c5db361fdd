"""One mixed workload on a busy cluster: under our gate and a whole Airflow, as plain Jobs, and in a simulation."""

import asyncio
import shutil
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.figures import Figure
from benchmarks.rig import OURS, Rig, our_job, plain_job, rig_in, say, until
from benchmarks.simulation import GPU, SIZES, Job, Simulation, share_in_use, workload
from benchmarks.triggerer import DAGS
from tao_airflow.job.documents.nested import Json
from tao_airflow.kube.informer import Informer
from tao_airflow.scheduling.admission.schedule import Admitted, Blocked
from tao_airflow_sandbox.airflow_local import LocalAirflow
from tao_airflow_sandbox.objects import GPUS_PER_NODE, NAMESPACE

_NODES, _LOAD, _SEED = ("gpu-1", "gpu-2"), 1.2, 1
_PLAIN = "plain Jobs"
# The plain Jobs have GPUs of their own on the same nodes, so that both replays run at once.
_PLAIN_GPU = "example.com/gpu"
_BINDING_SECONDS = 1.0  # The scheduler binds a job's pods one after the other.
_DEADLOCK_SECONDS = 60.0
# As in a training, no rank works before all are there.
_WORK = """cd /data/sharing; touch "$NAME.up.$HOSTNAME"
until [ "$(ls "$NAME".up.* | wc -l)" = "$RANKS" ]; do sleep 0.2; done
touch "$NAME.began"; sleep "$SECONDS_OF_WORK"; touch "$NAME.ended"
"""


class Replay:
    """What became of one contender's jobs. They note their own start and end on the volume."""

    def __init__(self, rig: Rig, who: str, jobs: list[Job]) -> None:
        self._folder, self._who, self._jobs = rig.sandbox.volume / "sharing", who, jobs
        self.began = self._until = self._worked_at = time.time()
        self.bound_at: dict[str, dict[str, float]] = defaultdict(dict)

    def variables(self, job: Job) -> dict[str, str]:
        return {"NAME": f"{self._who}-{job.id}", "RANKS": str(job.pods), "SECONDS_OF_WORK": str(job.seconds)}

    def is_over(self) -> bool:
        """Jobs that each hold a part of what they need can block each other for ever."""
        self._until = time.time()
        if any(self._file(job, "began").exists() for job in self.unfinished()):
            self._worked_at = self._until
        return not self.unfinished() or self._until - self._worked_at > _DEADLOCK_SECONDS

    def unfinished(self) -> list[Job]:
        return [job for job in self._jobs if not self._file(job, "ended").exists()]

    def share(self) -> float:
        done = [job for job in self._jobs if job not in self.unfinished()]
        return share_in_use(done, len(_NODES), max(self._time(job, "ended") for job in self._jobs))

    def worst_wait(self) -> float:
        return max(self._time(job, "began") - job.arrives for job in self._jobs if job.gpus == max(SIZES))

    def partly_placed(self) -> float:
        """GPU-seconds."""
        total = 0.0
        for job in self._jobs:
            bound = list(self.bound_at[f"{self._who}-{job.id}"].values())
            whole = max(bound) if len(bound) >= job.pods else self._until
            total += sum(job.gpus_a_pod * (whole - at) for at in bound if whole - at > _BINDING_SECONDS)
        return total

    def _file(self, job: Job, what: str) -> Path:
        return self._folder / f"{self._who}-{job.id}.{what}"

    def _time(self, job: Job, what: str) -> float:
        """What never happened counts as if it had at the replay's end."""
        file = self._file(job, what)
        return (file.stat().st_mtime if file.exists() else self._until) - self.began


def _plain(job: Job, variables: dict[str, str]) -> Json:
    manifest = plain_job(f"plain-{job.id}", _WORK, variables)
    manifest["spec"] |= {"completionMode": "Indexed", "completions": job.pods, "parallelism": job.pods}
    manifest["spec"]["template"]["spec"]["containers"][0]["resources"] = {"limits": {_PLAIN_GPU: job.gpus_a_pod}}
    return manifest


async def _replay(rig: Rig, airflow: LocalAirflow, jobs: list[Job]) -> tuple[Replay, Replay]:
    (rig.sandbox.volume / "sharing").mkdir()
    offer = {"status": {key: {_PLAIN_GPU: str(GPUS_PER_NODE)} for key in ("capacity", "allocatable")}}
    for node in _NODES:
        await rig.admin.client.call("PATCH", f"/api/v1/nodes/{node}/status", offer)
    ours, plain = Replay(rig, "ours", jobs), Replay(rig, "plain", jobs)
    plain.bound_at = ours.bound_at

    def notice(pod: Json) -> None:
        name = next(each["value"] for each in pod["spec"]["containers"][0]["env"] if each["name"] == "NAME")
        if pod["spec"].get("nodeName"):
            ours.bound_at[name].setdefault(pod["metadata"]["uid"], time.time())

    pods = Informer(rig.admin, "Pod", NAMESPACE, lambda *_: None, transform=notice)
    for job in jobs:
        await asyncio.sleep(ours.began + job.arrives - time.time())
        shape = {"num_nodes": job.pods, "gpu_count": job.gpus_a_pod, "gpu_resource": GPU, "nccl_probe": False}
        fields = our_job(_WORK, env_vars=ours.variables(job), run_timeout=job.limit, grace_period=1, **shape)
        await asyncio.to_thread(airflow.client.trigger, OURS, {"job": fields})
        await rig.admin.create(_plain(job, plain.variables(job)))
    await until(lambda: all([ours.is_over(), plain.is_over()]), "all jobs to end", within=3 * jobs[-1].arrives, every=1)
    pods.close()
    for name, replay in (("Ours", ours), (_PLAIN, plain)):
        say(f"{name} left unfinished: {[(job.id, job.gpus) for job in replay.unfinished()]}")
    return ours, plain


def _large_simulation(nodes: int, count: int) -> list[Figure]:
    jobs, simulation = workload(_SEED, count, nodes, (1800, 4 * 3600), _LOAD), Simulation(nodes, tick=60)
    busy: list[int] = []

    def note(decisions: dict[str, Admitted | Blocked]) -> None:
        if sum(isinstance(each, Blocked) for each in decisions.values()) > 50:
            starting = [job for job in simulation.waiting if isinstance(decisions[job.id], Admitted)]
            busy.append(sum(job.gpus for job in (*starting, *(job for job, _ in simulation.running.values()))))

    share = share_in_use(jobs, nodes, simulation.run(jobs, note))
    waits = [simulation.started[job.id] - job.arrives for job in jobs]
    largest = [wait for wait, job in zip(waits, jobs, strict=True) if job.gpus == max(SIZES)]
    size = f"{count:,} jobs on {nodes:,} simulated nodes"
    return [
        Figure(f"GPU time in use, {size}", "%", [share]),
        Figure("The same, while over 50 jobs wait", "%", [100 * median(busy) / (nodes * GPUS_PER_NODE)]),
        Figure("The worst wait of its 16-GPU jobs", "s", [max(largest)], "of all the jobs", [max(waits)]),
        Figure("One round of that queue", "s", simulation.round_seconds),
    ]


async def measure(folder: Path, quick: bool) -> list[Figure]:
    jobs = workload(_SEED, 20, len(_NODES), (8, 16) if quick else (50, 110), _LOAD)
    ideal = share_in_use(jobs, len(_NODES), Simulation(len(_NODES)).run(jobs))
    async with rig_in(folder) as rig:
        shutil.copytree(DAGS, folder / "airflow/dags", ignore=shutil.ignore_patterns("slots.py", "stock.py"))
        with LocalAirflow(folder / "airflow", folder / "airflow/dags", rig.environment) as airflow:
            airflow.wait_for_dag(OURS, f"{OURS}.py")
            say(f"replaying {len(jobs)} jobs that arrive over {jobs[-1].arrives:.0f} s")
            ours, plain = await _replay(rig, airflow, jobs)
        figures = _compared(ours, plain, ideal)  # Before the volume is removed.
    say("simulating a large cluster")
    return [*figures, *_large_simulation(*((100, 1000) if quick else (1000, 10_000)))]


def _compared(ours: Replay, plain: Replay, ideal: float) -> list[Figure]:
    return [
        Figure("GPU time in use, 20 mixed jobs", "%", [ours.share()], "without delays", [ideal], 0.9, at_least=True),
        Figure("The same, beside plain Jobs", "%", [ours.share()], _PLAIN, [plain.share()]),
        Figure("The worst wait of their 16-GPU jobs", "s", [ours.worst_wait()], _PLAIN, [plain.worst_wait()], 0.5),
        Figure("GPU-seconds held by partly placed jobs", "", [ours.partly_placed()], limit=0),
        Figure("Those GPU-seconds, as plain Jobs", "", [plain.partly_placed()]),
        Figure("Jobs that a deadlock kept from starting", "", [len(ours.unfinished())], limit=0),
        Figure("The same, as plain Jobs", "", [len(plain.unfinished())]),
    ]
