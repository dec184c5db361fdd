"""Airflow's real triggerer, with deferred tasks that are written straight into its database.

On two cores, workers would need half an hour to defer and resume a thousand tasks.
"""

import asyncio
import json
import re
import sqlite3
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Any

from benchmarks.rig import STOCK, Rig, seconds, timed, until
from tao_airflow_sandbox.airflow_local import LocalAirflow
from tao_airflow_sandbox.objects import NAMESPACE
from tests.support.airflow_api import CURRENT_INDEX, INDEX_COLUMN, query

Trigger = tuple[str, dict[str, Any]]
DAGS = Path(__file__).with_name("dags")
# Airflow's watchdog sleeps for this long, and logs the whole time that its sleep took.
_WATCHDOG_SLEEP = 0.1
_SETTINGS = {
    "AIRFLOW__CORE__MAX_MAP_LENGTH": "2000",
    "AIRFLOW__TRIGGERER__CAPACITY": "2000",
    "AIRFLOW__TRIGGERER__BLOCKED_MAIN_THREAD_WARNING_THRESHOLD": "0.15",
}


def our_trigger(job_id: str, what: str = "end") -> Trigger:
    return "tao_airflow.triggers.trigger.TaoTrigger", {
        "what": what,
        "job_id": job_id,
        "owns_job": True,
        "receipt": "r",
    }


def stock_trigger(job: str) -> Trigger:
    place = {"job_name": job, "job_namespace": NAMESPACE, "pod_names": [job], "pod_namespace": NAMESPACE}
    arguments = {**place, "base_container_name": "base", "kubernetes_conn_id": STOCK}
    return "airflow.providers.cncf.kubernetes.triggers.job.KubernetesJobTrigger", arguments


def logged_at(files: list[Path], text: str) -> float:
    """When a task's or a trigger's log first said that."""
    lines = [line for path in files for line in path.read_text().split("\n")[:-1] if text in line]
    if not lines:
        raise RuntimeError(f"{text!r} is in none of {[str(path) for path in files]}.")
    return min(seconds(json.loads(line)["timestamp"]) for line in lines)


class Triggerer:
    def __init__(self, airflow: LocalAirflow) -> None:
        self.airflow = airflow
        self._deferred = 0

    async def start(self, name: str = "triggerer") -> None:
        await asyncio.to_thread(self.airflow.start, name)

    def defer(self, triggers: list[Trigger]) -> list[int]:
        """Returns the tasks' map indexes."""
        tasks = list(range(self._deferred, self._deferred + len(triggers)))
        self._deferred += len(triggers)
        with closing(sqlite3.connect(self.airflow.home / "airflow.db", timeout=60)) as database, database:
            for task, (path, arguments) in zip(tasks, triggers, strict=True):
                database.execute(
                    "insert into trigger (id, classpath, kwargs, created_date) values (?, ?, ?, datetime('now'))",
                    [task + 1, path, json.dumps(arguments)],
                )
                database.execute(
                    "update task_instance set state = 'deferred', trigger_id = ?, try_number = 1, "
                    f"next_method = 'execute_complete' where {CURRENT_INDEX} = ?",
                    [task + 1, task],
                )
        return tasks

    def files(self, task: int) -> list[Path]:
        return sorted(self.airflow.home.glob(f"logs/dag_id=slots/run_id=slots/task_id=slot/map_index={task}/*.log"))

    async def all_say(self, tasks: list[int], text: str, count: int = 1) -> None:
        silent = set(tasks)

        def done() -> bool:
            silent.difference_update([task for task in silent if self.log(task).count(text) >= count])
            return not silent

        await until(done, f"{text!r} from {len(tasks)} triggers; see {self.airflow.home}", every=1)

    def log(self, task: int) -> str:
        return "".join(path.read_text() for path in self.files(task))

    async def all_resumed(self, tasks: list[int]) -> None:
        def done() -> bool:
            rows = query(self.airflow, f"select {INDEX_COLUMN} from task_instance where state = 'deferred'")
            return not {index for (index,) in rows} & set(tasks)

        await until(done, f"{len(tasks)} triggers to fire; see {self.airflow.home}", every=0.5)

    def fired_at(self, task: int) -> float:
        return logged_at(self.files(task), "Trigger fired event")

    def last_resumed_at(self) -> float:
        return seconds(query(self.airflow, "select max(scheduled_dttm) from task_instance")[0][0])

    def shares(self) -> list[int]:
        """How many triggers each triggerer has, in the order in which they started."""
        owners = Counter(owner for (owner,) in query(self.airflow, "select triggerer_id from trigger") if owner)
        return [owners[owner] for owner in sorted(owners)]

    def newest_watches(self, tasks: list[int]) -> bool:
        """Whether the triggerer that started last has found all these jobs running. Each writes files of its own."""
        [(newest,)] = query(self.airflow, "select max(id) from job where job_type = 'TriggererJob'")
        own = ([path for path in self.files(task) if path.name.endswith(f".trigger.{newest}.log")] for task in tasks)
        return all(any("RUNNING:" in path.read_text() for path in files) for files in own)

    def memory(self) -> float:
        """Resident kB of the triggerer's two processes."""
        return sum(process.memory_info().rss for process in self.airflow.processes("triggerer")) / 1000

    def cpu(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.airflow.processes("triggerer"))

    def worst_lag(self, since: float) -> float:
        """By Airflow's own watchdog, which does not report less than 0.05 s."""
        pattern = r"(\d{4}-\S+T[\d:.]+Z).*blocked for ([\d.]+) seconds"
        reports = re.findall(pattern, self.airflow.log("triggerer").read_text())
        return max((float(took) - _WATCHDOG_SLEEP for at, took in reports if seconds(at) >= since), default=0.05)

    async def cpu_share(self, window: float) -> float:
        """Percent of one core."""
        began, used = time.monotonic(), self.cpu()
        await asyncio.sleep(window)
        return 100 * (self.cpu() - used) / (time.monotonic() - began)


@asynccontextmanager
async def triggerer_in(rig: Rig, name: str) -> AsyncIterator[Triggerer]:
    airflow = LocalAirflow(rig.folder / name, DAGS / "slots.py", rig.environment | _SETTINGS)
    try:
        airflow.make_home()
        for command in (["reserialize"], ["trigger", "slots", "--run-id", "slots"]):
            await timed([sys.executable, "-m", "airflow", "dags", *command], env=airflow.environment)
        triggerer = Triggerer(airflow)
        await triggerer.start()
        yield triggerer
    finally:
        airflow.__exit__()
