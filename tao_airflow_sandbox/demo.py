"""`make demo`, `make up` and `make down`: the checkout's DAGs under a local Airflow, on a sandbox in .demo/."""

import contextlib
import json
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import click

from tao_airflow.errors import Refused, TaoError
from tao_airflow.store.store import Store
from tao_airflow.training.metrics.latest import describe_progress, latest_values
from tao_airflow_sandbox import airflow_history, component_supervisor, digits, launch, servers
from tao_airflow_sandbox.airflow_client import FINAL_RUN_STATES, DagRun
from tao_airflow_sandbox.airflow_local import LocalAirflow
from tao_airflow_sandbox.cluster import Sandbox
from tao_airflow_sandbox.folder import Folder
from tao_airflow_sandbox.real_tao import environment as tao

_TAO_DAG, _STAND_IN_DAG = "tao_digits", "tao_train"
# The tasks that have a job, in their order.
_JOB_TASKS = {
    _TAO_DAG: ("prepare", "model.train", "model.evaluate", "model.export", "check"),
    _STAND_IN_DAG: ("train.record", "train.status"),
}
_PROGRAM = Path(sys.executable).with_name("tao-airflow")
_MOUNT = "/data"
_GPU_STATE = f"{_MOUNT}/simulated-gpus"
_WITH_SIMULATED_GPUS = {
    "env_vars": {"PATH": "/opt/simulated-gpus:/usr/local/bin:/usr/bin:/bin", "SIMULATED_GPUS": _GPU_STATE},
    "tags": {"gpus": "simulated"},
}
_UNPAUSED = [_STAND_IN_DAG, _TAO_DAG, "tao_manual", "tao_sweep", "tao_janitor"]
_OUR_CONNECTION = "Set by each `make up`, for as long as it has this description."
_RUN_TIMEOUT = 1800
_QUIET_AT_MOST = 15
_STARTED = time.monotonic()


@click.group()
@click.option("--dir", "directory", default=".demo", type=click.Path(resolve_path=True, path_type=Path))
@click.pass_context
def demo(context: click.Context, directory: Path) -> None:
    context.obj = directory


@demo.command()
@click.option("--stand-in", is_flag=True, help="Run the stand-in trainer, and do not install TAO.")
@click.pass_obj
def run(directory: Path, stand_in: bool) -> None:
    """Run an example DAG once, report, and stop everything."""
    _refuse_a_second(directory)
    if not stand_in and (reason := tao.why_unavailable(_say)):
        _say(f"{reason} The demo goes on with the stand-in.")
        stand_in = True
    dag_id, trainer = (_STAND_IN_DAG, "a small stand-in for TAO") if stand_in else (_TAO_DAG, "NVIDIA's TAO")
    with launch.running(directory, progress=_say) as sandbox, _airflow(sandbox, [dag_id], stay=False) as airflow:
        _say(f"Triggering the DAG {dag_id}. It runs {trainer}, on the CPU. The GPUs are simulated")
        dag_run = airflow.client.trigger(dag_id)
        _follow(airflow, dag_run)
        state = dag_run.state()
        _report(sandbox, airflow, dag_run)
        _say("Stopping Airflow and the sandbox")
    if state != "success":
        raise TaoError(f"The DAG run ended as {state}. Its task logs are in {airflow.home / 'logs'}.")


@demo.command()
@click.pass_obj
def up(directory: Path) -> None:
    """Start the sandbox, Airflow, MLflow and MinIO, and leave them running."""
    _refuse_a_second(directory)
    with (
        launch.running(directory, progress=_say, detach=True) as sandbox,
        servers.left_running(_servers_home(directory), sandbox) as (started, wait_for_servers),
        _airflow(sandbox, _UNPAUSED, stay=True) as airflow,
    ):
        _say("Setting up MLflow and MinIO")
        wait_for_servers()
        # Later starts leave the bucket as the user has changed it.
        if not (uploaded := _servers_home(directory) / "has-digits").exists():
            digits.upload(started)
            uploaded.touch()
        for conn_id, fields in started.connections.items():
            if not airflow.client.offer_connection(conn_id, fields, _OUR_CONNECTION):
                _say(f"The Connection {conn_id} is your own, and stays as it is")
        click.echo(f"\nAirflow UI:  {airflow.url}\nLogin:       {airflow.user} / {airflow.password}")
        click.echo(f"MLflow:      {started.mlflow_url}\nMinIO:       {started.minio_url}")
        click.echo(f"Results:     {sandbox.volume}\nkubectl:     {sandbox.kubectl_path}\nStop with:   make down")
        click.echo(f"Your DAGs:   {airflow.environment['AIRFLOW__CORE__DAGS_FOLDER']}\nAIRFLOW_HOME={airflow.home}")
        click.echo(f"The GPUs are simulated. {_on_host(sandbox, _GPU_STATE)} sets what they show.")
        if not tao.is_installed():
            click.echo(f"\nThe DAGs that train on digits need NVIDIA's TAO: {_PROGRAM} sandbox install-tao")
        script = shlex.quote(str(_write_exports(sandbox, started)))
        click.echo(f"\nFor tao-airflow, kubectl and MLflow's client in your shell:\n. {script}")


@demo.command("digits")
@click.option("--inverted", is_flag=True, help="Dark on light, on which a model of the usual ones does badly.")
@click.pass_obj
def put_digits(directory: Path, inverted: bool) -> None:
    """Replace the nightly example's data in the bucket."""
    if not Folder(directory).in_use():
        raise Refused(f"Nothing is running in {directory}. Run `make up` first.")
    digits.upload(servers.Servers.last_in(_servers_home(directory)), inverted=inverted)
    click.echo(f"s3://{digits.PLACE} now has the {'inverted' if inverted else 'usual'} digits.")


@demo.command()
@click.pass_obj
def down(directory: Path) -> None:
    """Stop what `up` started."""
    stopped = [*map(component_supervisor.kill_all_of, (_home(directory), _servers_home(directory)))]
    stopped.append(launch.down(directory))
    click.echo("Stopped all that `make up` started." if any(stopped) else "Nothing was running.")


def _refuse_a_second(directory: Path) -> None:
    if Folder(directory).in_use():
        raise Refused(f"The demo is already running in {directory}. Stop it with `make down`, then try again.")


@contextlib.contextmanager
def _airflow(sandbox: Sandbox, dag_ids: list[str], stay: bool) -> Iterator[LocalAirflow]:
    _on_host(sandbox, _GPU_STATE).write_text("name=Simulated H100\n")
    _say("Starting Airflow")
    component_supervisor.kill_all_of(home := _home(sandbox.dir))
    identity = airflow_history.take_up(home)
    environment = {
        **_settings(sandbox),
        "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "True",
        "AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": str(stay),
    }
    with LocalAirflow(home, Path("dags"), environment, identity) as airflow:
        airflow_history.keep(airflow.home, airflow.identity)
        for dag_id in dag_ids:
            airflow.wait_for_dag(dag_id, f"{dag_id}.py")
            airflow.client.unpause(dag_id)
        yield airflow
        if stay:
            airflow.detach()


def _home(directory: Path) -> Path:
    return directory / "airflow"


def _servers_home(directory: Path) -> Path:
    return directory / "servers"


def _write_exports(sandbox: Sandbox, started: servers.Servers) -> Path:
    """In a folder that only its owner can enter, since they hold MinIO's keys."""
    variables = {**_settings(sandbox), "MLFLOW_TRACKING_URI": started.mlflow_url}
    variables |= {f"AIRFLOW_CONN_{name.upper()}": json.dumps(each) for name, each in started.connections.items()}
    path = _servers_home(sandbox.dir) / "exports.sh"
    path.write_text("".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items()))
    return path


def _settings(sandbox: Sandbox) -> dict[str, str]:
    return {
        **sandbox.environment(),
        "AIRFLOW__TAO__STORE": str(sandbox.dir / "store"),
        "AIRFLOW__TAO__JOB_DEFAULTS": json.dumps(_WITH_SIMULATED_GPUS),
    }


def _follow(airflow: LocalAirflow, dag_run: DagRun) -> None:
    seen: dict[str, str | None] = {}
    last_word = time.monotonic()
    store = Store(airflow.environment["AIRFLOW__TAO__STORE"])

    def has_ended() -> bool:
        nonlocal last_word
        ended = dag_run.state() in FINAL_RUN_STATES
        states = dag_run.task_states()
        begun = {task: state for task, state in states.items() if state not in {None, "scheduled", "queued"}}
        begun |= {
            job: text for job in store.active_ids() if (text := describe_progress(latest_values(store.progress(job))))
        }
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
        done = subprocess.run([_PROGRAM, *arguments], env=airflow.environment, capture_output=True, text=True)
        if done.returncode and not done.stdout:
            raise TaoError(f"`tao-airflow {' '.join(arguments)}` failed: {done.stderr.strip()}")
        return done.stdout

    job_ids = (dag_run.xcom(task, "job_id") for task in reversed(_JOB_TASKS[dag_run.dag_id]))
    if not (job_id := next(filter(None, job_ids), None)):
        return
    status = json.loads(ask("status", job_id, "--json"))
    results = _on_host(sandbox, status["results_dir"])
    click.echo(f"\nJob:      {job_id}\nState:    {status['state']}\nResults:  {results}")
    if status["state"] != "COMPLETE":
        click.echo(f"Why:      {status.get('message')}")
    click.echo("Last log lines:")
    for line in ask("logs", job_id, "--tail", "10").splitlines():
        click.echo(f"  {line}")
    if dag_run.dag_id == _TAO_DAG and "accuracy" in (metrics := status["metrics"]):
        click.echo(f"\nModel:    {_on_host(sandbox, dag_run.xcom('model.export', 'onnx_file'))}")
        click.echo(f"Accuracy: {metrics['accuracy']:.1%} on {metrics['images']:.0f} held-out images, in ONNX Runtime")
        click.echo("Images:   handwritten digits by E. Alpaydin and C. Kaynak, UCI Machine Learning Repository")
    click.echo()


def _on_host(sandbox: Sandbox, path: str) -> Path:
    return sandbox.volume / Path(path).relative_to(_MOUNT)


def _say(message: str) -> None:
    click.echo(f"[{time.monotonic() - _STARTED:4.0f} s] {message}", err=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        demo()
    except TaoError as error:
        sys.exit(str(error))
