"""Hands jobs to a process in the background. Light commands import this, so it loads no Kubernetes client.

One process serves all the jobs that have the same settings and cluster. Its folder has an empty file for each.
"""

import fcntl
import hashlib
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click

from tao_airflow.compat.connections import detached_environment
from tao_airflow.compat.webhooks import is_conn_id
from tao_airflow.configuration import read_settings
from tao_airflow.errors import TaoError, Unavailable
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.ids import is_id, is_sweep_id
from tao_airflow.state.lease import Host, is_unwatched, lease_id
from tao_airflow.state.sweep import Sweep
from tao_airflow.state.updates import LogFn
from tao_airflow.store.store import Store

_SETTINGS = ("AIRFLOW", "TAO_", "KUBE", "AWS_", "AZURE_", "GOOGLE_")
_START_SECONDS, _POLL_SECONDS = 15.0, 0.05
_MAX_LOG_BYTES = 10_000_000


def background_log() -> Path:
    return Path(click.get_app_dir("tao-airflow"), "background.log")


def find_unwatched(store: Store, now: float) -> dict[str, Attempt | Sweep]:
    """By lease id. A sweep stands for its trials. What cannot be read is left to the janitor to report."""
    holders, found = store.leases.holders(now), {}
    for either_id in (*store.active_sweep_ids(), *store.active_ids()):
        with suppress(TaoError):
            if either_id not in holders and is_unwatched(subject := read_subject(store, either_id), holders, now):
                found[str(lease_id(subject))] = subject
    trials = {trial.job_id for each in found.values() if isinstance(each, Sweep) for trial in each.running}
    return {name: subject for name, subject in found.items() if name not in trials}


def take_over_unwatched(log: LogFn) -> None:
    """What every command does as it ends. A DAG's jobs are left to its Airflow, which has their settings."""
    try:
        store = Store(read_settings().store)
        orphans = {name: each for name, each in find_unwatched(store, time.time()).items() if not each.origin}
        for subject in orphans.values():
            hand_over(store, subject)
    except TaoError as error:
        log(f"Warning: {error}")
        return
    if orphans:
        names = ", ".join([each.id for each in orphans.values()][:5]) + ", …" * (len(orphans) > 5)
        log(f"Nobody was watching {names}. A process in the background takes over, and logs to {background_log()}.")


def leave_to_background(either_id: str, log: LogFn) -> None:
    """For a command that has looked after it until now. Returns once the process has it, or else warns."""
    try:
        store = Store(read_settings().store)
        subject, deadline = read_subject(store, either_id), time.monotonic() + _START_SECONDS
        if subject.origin or not (name := lease_id(subject)):
            return
        if (holder := store.leases.holders(time.time()).get(name)) and holder.host == Host.BACKGROUND:
            return
        marker = hand_over(store, subject)
        while name not in store.leases.holders(time.time()) and lease_id(read_subject(store, name)):
            if time.monotonic() > deadline or not marker.exists():
                raise Unavailable(f"No process in the background has taken {name}. {background_log()} says why.")
            time.sleep(_POLL_SECONDS)
    except TaoError as error:
        log(f"Warning: {error} Until the janitor takes over, `tao-airflow status {either_id} --wait` looks after it.")


@contextmanager
def background_afterwards(ids: list[str], log: LogFn) -> Iterator[None]:
    """However the block ends, the jobs and sweeps that are in `ids` by then stay looked after."""
    try:
        yield
    finally:
        for either_id in ids:
            leave_to_background(either_id, log)


def hand_over(store: Store, subject: Attempt | Sweep) -> Path:
    """Returns its file, which is gone once the process has let go of it."""
    mlflow = (subject.job.get("tracking") or {}).get("mlflow")
    webhook = notify if is_conn_id(notify := read_settings().notify) else None
    clusters = [site.name for site in subject.sites] or [subject.cluster.conn_id]
    environment = detached_environment(*clusters, store.conn_id, mlflow, webhook)
    settings = sorted(item for item in environment.items() if item[0].startswith(_SETTINGS))
    digest = hashlib.sha256(repr((sys.executable, settings, subject.cluster_fingerprint)).encode()).hexdigest()
    folder = background_log().parent / "watching" / digest[:16]
    marker = folder / (subject.id if isinstance(subject, Sweep) else subject.first_id)
    try:
        folder.parents[1].mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(parents=True, exist_ok=True)
        marker.touch()
        with locked(folder, fcntl.LOCK_SH) as is_free:
            pass
        if is_free:
            _start_process(folder, environment)
    except OSError as error:
        raise Unavailable(
            f"{marker.name} cannot be looked after in the background: {error}. "
            "Set XDG_CONFIG_HOME to a folder that can be written."
        ) from None
    return marker


def ids_in(folder: Path) -> set[str]:
    return set(filter(is_id, (path.name for path in folder.glob("*"))))


@contextmanager
def locked(folder: Path, kind: int) -> Iterator[bool]:
    """Whether the lock was free. The folder's process holds it for as long as it lives."""
    with (folder / ".lock").open("a") as lock:
        try:
            fcntl.flock(lock, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True


def _start_process(folder: Path, environment: dict[str, str]) -> None:
    if (path := background_log()).exists() and path.stat().st_size > _MAX_LOG_BYTES:
        path.replace(f"{path}.1")
    command = [sys.executable, "-P", "-m", "tao_airflow.supervisor.background", str(folder)]
    with path.open("a") as log:
        subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )


def read_subject(store: Store, either_id: str) -> Attempt | Sweep:
    """From the attempt before, which alone says whether a retry that was opened also counts."""
    if is_sweep_id(either_id):
        return store.sweep(either_id)
    return store.latest_attempt(store.attempt(either_id).retry_of or either_id)
