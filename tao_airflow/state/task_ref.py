"""How an attempt names a task instance of Airflow's."""

import hashlib

import msgspec
from msgspec import Struct


class TaskRef(Struct, frozen=True):
    airflow: str  # The deployment's base URL, since two of them can have the same DAG and run ids.
    dag_id: str
    run_id: str
    task_id: str
    map_index: int = -1
    iteration: int = -1  # Of the looped task group that it is in.
    region: str = ""  # In a loop, Airflow's id for the task instances that it made together.

    @property
    def digest(self) -> str:
        """Names the task instance's file in the store."""
        names = [self.dag_id, self.run_id, self.task_id, self.map_index]
        names += [self.iteration] if self.iteration >= 0 else []
        return hashlib.sha256(msgspec.json.encode(names)).hexdigest()[:32]
