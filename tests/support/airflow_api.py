"""What tests do to a running LocalAirflow, beyond what the demo needs."""

import json
import sqlite3
from contextlib import closing
from importlib.metadata import version

from tao_airflow_sandbox.airflow_client import FINAL_RUN_STATES, DagRun
from tao_airflow_sandbox.airflow_local import LocalAirflow
from tests.support.waiting import eventually

IS_AIRFLOW_3_2 = version("apache-airflow").startswith("3.2.")
HAS_LOOPS = not version("apache-airflow").startswith(("3.2.", "3.3."))
# Airflow 3.4 renamed the column, and keeps earlier tries in the same table.
INDEX_COLUMN = "region_index" if HAS_LOOPS else "map_index"
CURRENT_INDEX = f"working_set and {INDEX_COLUMN}" if HAS_LOOPS else INDEX_COLUMN
RENDERED_FIELDS = (
    "rtif_v2 join task_instance on task_instance.id = task_instance_id"
    if HAS_LOOPS
    else "rendered_task_instance_fields"
)


def trigger(airflow, dag_id, conf=None):
    airflow.wait_for_dag(dag_id)
    return Run(airflow, dag_id, airflow.client.trigger(dag_id, conf).run_id)


def add_connection(airflow, conn_id, conn_type, extra=None, **fields):
    body = {"connection_id": conn_id, "conn_type": conn_type, "extra": json.dumps(extra or {}), **fields}
    airflow.client.call("POST", "/connections", body)


def add_variable(airflow, key, value):
    airflow.client.call("POST", "/variables", {"key": key, "value": value})


def query(airflow, statement, *values):
    """Polling the database costs a hundredth of what polling the REST API does."""
    with closing(sqlite3.connect(airflow.home / "airflow.db", timeout=60)) as database, database:
        return database.execute(statement, values).fetchall()


class Run(DagRun):
    def __init__(self, airflow, dag_id, run_id):
        super().__init__(airflow.client, dag_id, run_id)
        self._airflow = airflow
        self._logs = airflow.home / "logs" / f"dag_id={dag_id}" / f"run_id={run_id}"

    def state(self):
        return self.query("select state from dag_run")[0][0]

    def query(self, statement, condition="true", *values):
        """Runs the statement on this run's rows."""
        statement += f" where dag_id = ? and run_id = ? and {condition}"
        return query(self._airflow, statement, self.dag_id, self.run_id, *values)

    def task(self, task_id, map_index=-1):
        """The task instance, with `state`, `pid`, `try_number`, `rendered_fields` and `trigger` among its keys."""
        return self.client.call("GET", self._task_path(task_id, map_index))

    def tries(self, task_id):
        """Less those that an overloaded scheduler took for lost, which no task can prevent."""
        lost = self.query("select id from log", "task_id = ? and event = 'state mismatch'", task_id)
        return self.task(task_id)["try_number"] - len(lost)

    def wait(self, timeout=720):
        """The run's final state."""
        return self._eventually(lambda: {self.state()} & FINAL_RUN_STATES, timeout, "the run to end").pop()

    def wait_for_task(self, task_id, *states, try_number=None, map_index=-1, timeout=720):
        """The task instance, once it is in one of the states."""

        def reached():
            this = f"task_id = ? and {CURRENT_INDEX} = ?", task_id, map_index
            rows = self.query("select state, try_number from task_instance", *this)
            found = any(state in states and try_number in (None, number) for state, number in rows)
            return found and self.task(task_id, map_index)

        return self._eventually(reached, timeout, f"{task_id} to be {' or '.join(states)}")

    def wait_for_log(self, text, task_id="*", count=1, *, after_end=False, timeout=720):
        def said():
            ended = not after_end and self.state() in FINAL_RUN_STATES
            found = self.log(task_id).count(text) >= count
            assert found or not ended, f"The run ended without {text!r} in its log."
            return found

        self._eventually(said, timeout, f"{text!r} in the log")

    def clear(self, *task_ids, downstream=False, only_failed=False):
        """Without task ids, the whole run."""
        # Airflow 3.2 clears a task's setups only with its downstream tasks.
        downstream |= IS_AIRFLOW_3_2 and not only_failed and any(name.endswith(".status") for name in task_ids)
        body = {"dry_run": False, "dag_run_id": self.run_id}
        body |= {"only_failed": only_failed, "include_downstream": downstream}
        self.client.call("POST", f"/dags/{self.dag_id}/clearTaskInstances", body | {"task_ids": task_ids or None})

    def mark(self, state):
        self.client.call("PATCH", self.path, {"state": state})

    def mark_task(self, task_id, state, map_index=-1):
        self.client.call("PATCH", self._task_path(task_id, map_index), {"new_state": state})

    def log(self, task_id="*"):
        """The messages of every try, each followed by those of its triggers. Without a task id, of all tasks."""
        return "\n".join(_message(line) for line in self.raw_log(task_id).splitlines())

    def raw_log(self, task_id="*"):
        """The log files as they are, for looking for what must not be in any field."""
        return "".join(path.read_text() for path in self.log_files(task_id))

    def log_files(self, task_id="*"):
        return sorted(self._logs.glob(f"task_id={task_id}/**/*.log"))

    def _task_path(self, task_id, map_index):
        return f"{self.path}/taskInstances/{task_id}" + (f"/{map_index}" if map_index >= 0 else "")

    def _eventually(self, predicate, timeout, what):
        def checked():
            if isinstance(self._airflow, LocalAirflow):
                self._airflow.raise_if_ended("scheduler")  # Or else every test would wait out its time.
            return predicate()

        try:
            return eventually(checked, timeout, what, interval=0.5)
        except AssertionError as error:
            raise AssertionError(f"{error}\nTasks: {self.task_states()}\n{self.log()[-4000:]}") from None


def _message(line):
    try:
        entry = json.loads(line)
    except ValueError:  # a line that is still being written
        return line
    errors = [f"{error['exc_type']}: {error['exc_value']}" for error in entry.get("error_detail") or []]
    return "\n".join([str(entry.get("event", "")), *errors])
