"""`make demo`, `make up` and `make down`: the checkout's DAGs under a local Airflow, on a sandbox in .demo/."""

import contextlib
import json
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import click

from tao_airflow.model.errors import Refused, TaoError
from tao_airflow.sandbox import airflow_warden, launch
from tao_airflow.sandbox.airflow_client import FINAL_RUN_STATES, DagRun
from tao_airflow.sandbox.airflow_local import LocalAirflow
from tao_airflow.sandbox.cluster import Sandbox
from tao_airflow.sandbox.folder import Folder

_DAG = "tao_train"
_MOUNT = "/data"
_RUN_TIMEOUT = 900
_QUIET_AT_MOST = 15
_STARTED = time.monotonic()


@click.group()
@click.option("--dir", "directory", default=".demo", type=click.Path(resolve_path=True, path_type=Path))
@click.pass_context
def demo(context: click.Context, directory: Path) -> None:
    context.obj = directory


@demo.command()
@click.pass_obj
def run(directory: Path) -> None:
    """Run the training DAG once, report, and stop everything."""
    with _stack(directory, stay=False) as (sandbox, airflow):
        _say(f"Triggering the DAG {_DAG}. It runs a small stand-in for TAO, on the CPU")
        dag_run = airflow.client.trigger(_DAG)
        _follow(airflow, dag_run)
        state = dag_run.state()
        _report(sandbox, airflow, dag_run)
        _say("Stopping Airflow and the sandbox")
    if state != "success":
        raise TaoError(f"The DAG run ended as {state}. Its task logs are in {airflow.home / 'logs'}.")


@demo.command()
@click.pass_obj
def up(directory: Path) -> None:
    """Start the sandbox and Airflow, and leave them running."""
    with _stack(directory, stay=True) as (sandbox, airflow):
        exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in _settings(sandbox).items())
        click.echo(f"\nAirflow UI:  {airflow.url}\nLogin:       {airflow.user} / {airflow.password}")
        click.echo(f"Results:     {sandbox.volume}\nkubectl:     {sandbox.kubectl_path}\nStop with:   make down")
        click.echo(f"\nFor tao-airflow and kubectl in your shell:\nexport {exports}")


@demo.command()
@click.pass_obj
def down(directory: Path) -> None:
    """Stop what `up` started."""
    stopped = [airflow_warden.kill_all_of(_home(directory)), launch.down(directory)]
    click.echo("Stopped Airflow and the sandbox." if any(stopped) else "Nothing was running.")


@contextlib.contextmanager
def _stack(directory: Path, stay: bool) -> Iterator[tuple[Sandbox, LocalAirflow]]:
    if Folder(directory).in_use():
        raise Refused(f"The demo is already running in {directory}. Stop it with `make down`, then try again.")
    with launch.running(directory, progress=_say, detach=stay) as sandbox:
        _say("Starting Airflow")
        # An earlier Airflow's tasks would wait for jobs on a cluster that is gone.
        airflow_warden.kill_all_of(_home(directory))
        shutil.rmtree(_home(directory), ignore_errors=True)
        environment = {
            **_settings(sandbox),
            "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "True",
            "AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": str(stay),
        }
        with LocalAirflow(_home(directory), Path("dags"), environment) as airflow:
            airflow.wait_for_dag(_DAG, f"{_DAG}.py")
            airflow.client.unpause(_DAG)
            yield sandbox, airflow
            if stay:
                airflow.detach()


def _home(directory: Path) -> Path:
    return directory / "airflow"


def _settings(sandbox: Sandbox) -> dict[str, str]:
    return {**sandbox.environment(), "AIRFLOW__TAO__STORE": str(sandbox.dir / "store")}


def _follow(airflow: LocalAirflow, dag_run: DagRun) -> None:
    seen: dict[str, str | None] = {}
    last_word = time.monotonic()

    def has_ended() -> bool:
        nonlocal last_word
        ended = dag_run.state() in FINAL_RUN_STATES
        states = dag_run.task_states()
        begun = {task: state for task, state in states.items() if state not in {None, "scheduled", "queued"}}
        news = [f"{task}: {state}" for task, state in begun.items() if seen.get(task) != state]
        if not news and time.monotonic() - last_word > _QUIET_AT_MOST:
            busy = [task for task, state in states.items() if state not in {None, "success"}]
            news = [f"waiting for {', '.join(busy) or 'the scheduler'}"]
        for line in news:
            _say(f"  {line}")
            last_word = time.monotonic()
        seen.update(begun)
        return ended

    airflow.wait_until(has_ended, "the DAG run to end", _RUN_TIMEOUT)


def _report(sandbox: Sandbox, airflow: LocalAirflow, dag_run: DagRun) -> None:
    def ask(*arguments: str) -> str:
        program = Path(sys.executable).with_name("tao-airflow")
        done = subprocess.run([program, *arguments], env=airflow.environment, capture_output=True, text=True)
        if done.returncode and not done.stdout:
            raise TaoError(f"`tao-airflow {' '.join(arguments)}` failed: {done.stderr.strip()}")
        return done.stdout

    if not (job_id := dag_run.xcom("train.status") or dag_run.xcom("train.record")):
        return
    status = json.loads(ask("status", job_id, "--json"))
    results = sandbox.volume / status["results_dir"].removeprefix(_MOUNT).lstrip("/")
    click.echo(f"\nJob:      {job_id}\nState:    {status['state']}\nResults:  {results}")
    if status["state"] != "COMPLETE":
        click.echo(f"Why:      {status.get('message')}")
    click.echo("Last log lines:")
    for line in ask("logs", job_id, "--tail", "10").splitlines():
        click.echo(f"  {line}")
    click.echo()


def _say(message: str) -> None:
    click.echo(f"[{time.monotonic() - _STARTED:4.0f} s] {message}", err=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        demo()
    except TaoError as error:
        sys.exit(str(error))
