"""Runs a DAG in a test, with no cluster, database or scheduler. Jobs are checked for real, and end as the test says.

run = run_dag(dag, {"train": Completes(metrics={"val_acc": 0.93})})
assert run.state == "success"
"""

from tao_airflow.testing.outcomes import Completes, Fails
from tao_airflow.testing.runner import DagRunResult, run_dag

__all__ = ["Completes", "DagRunResult", "Fails", "run_dag"]
