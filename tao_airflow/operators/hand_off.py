"""Keeps a stop from being lost when a worker leaves a job: to a trigger, or because Airflow kills the worker."""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import suppress

import msgspec
from airflow.sdk import BaseHook, conf
from airflow.sdk.exceptions import AirflowException, AirflowRuntimeError

from tao_airflow.lifecycle.site import Say, Site
from tao_airflow.lifecycle.stopping import request_stop, stop
from tao_airflow.model.run import Outcome, Run, TaskRef
from tao_airflow.store.store import Store
from tao_airflow.triggers.task_state import state_of, stop_for
from tao_airflow.triggers.wait_for import WaitFor

_LOOK_EVERY = 0.3


async def stop_elsewhere(site: Site, job_id: str, outcome: Outcome, say: Say) -> None:
    """Airflow kills a stopped task five seconds after its signal, and a trainer may take minutes to save a checkpoint.

    So a process in a session of its own makes the same stop. If that dies too, the janitor finishes it.
    """
    say(f"{outcome.message} Stopping job {job_id}.")
    if not (run := await site.latest(job_id)).settled:
        await asyncio.to_thread(_spawn, run, outcome, site.store)
    await request_stop(site, job_id, outcome)


def stay_for_trigger(wait_for: WaitFor, task: TaskRef, say: Say) -> None:
    """Airflow tells nobody of a stop between a deferral and the start of its trigger, so the worker looks out."""
    from airflow.listeners import hookimpl
    from airflow.sdk.execution_time import comms, task_runner
    from airflow.sdk.listener import get_listener_manager

    class Lookout:
        @hookimpl
        def before_stopping(self, component: object) -> None:
            """The one call that a task's process gets after its deferral is saved."""
            try:
                asyncio.run(_look_out(wait_for, task, say))
            except Exception as error:
                say(f"If this task is stopped before its trigger starts, its job is left to the janitor: {error}")

    # `airflow dags test` has no supervisor, and starts the trigger only when the task has returned.
    if isinstance(getattr(task_runner, "SUPERVISOR_COMMS", None), comms.CommsDecoder):
        get_listener_manager().add_listener(Lookout())


async def _look_out(wait_for: WaitFor, task: TaskRef, say: Say) -> None:
    patience = conf.getfloat("core", "task_success_overtime") / 2  # At the full time Airflow kills the process.
    deadline = time.monotonic() + patience
    async with Site("worker", patience=patience) as site:
        while await site.stored(site.store.note, wait_for.receipt_note) != wait_for.receipt:
            state = await state_of(task)
            if outcome := stop_for(task, state, success_stops=wait_for.success_stops):
                await stop_elsewhere(site, wait_for.job_id, outcome, say)
            if state != "deferred" or time.monotonic() > deadline:
                return
            await asyncio.sleep(_LOOK_EVERY)


def _spawn(run: Run, outcome: Outcome, store: Store) -> None:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("_AIRFLOW")}
    # A task is given a database URL with which Airflow cannot be imported. This one is never opened.
    environment.pop("AIRFLOW__CORE__SQL_ALCHEMY_CONN", None)
    environment["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"] = f"sqlite:///{os.devnull}"
    for conn_id in filter(None, (run.cluster.conn_id, store.conn_id)):
        with suppress(AirflowException, AirflowRuntimeError):  # The default Connection need not exist.
            environment[f"AIRFLOW_CONN_{conn_id.upper()}"] = BaseHook.get_connection(conn_id).as_json()
    quiet = subprocess.DEVNULL
    command = [sys.executable, "-P", "-m", __name__, run.id, msgspec.json.encode(outcome).decode()]
    subprocess.Popen(command, env=environment, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)


async def _finish_stop(job_id: str, outcome: str) -> None:
    async with Site("worker") as site:
        await stop(site, job_id, msgspec.json.decode(outcome, type=Outcome))


if __name__ == "__main__":
    asyncio.run(_finish_stop(*sys.argv[1:]))
