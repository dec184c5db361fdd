"""How commands run their coroutines, and the options that several share."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import click

from tao_airflow.cli.output import log
from tao_airflow.configuration import read_settings
from tao_airflow.errors import InvalidInput, TaoError
from tao_airflow.settings import INTERACTIVE_OUTAGE_SECONDS
from tao_airflow.state.updates import StatusUpdate
from tao_airflow.store.async_store import AsyncStore
from tao_airflow.store.store import Store
from tao_airflow.supervisor import handover

T = TypeVar("T")
P = ParamSpec("P")


@contextmanager
def airflow_quieted() -> Iterator[None]:
    """Airflow, once imported, logs to stdout."""
    os.environ.setdefault("AIRFLOW__LOGGING__LOGGING_LEVEL", "CRITICAL")
    with redirect_stdout(sys.stderr):
        yield


def run_async(work: Coroutine[Any, Any, T]) -> T:
    with airflow_quieted():
        return asyncio.run(work)


def with_store(work: Callable[[AsyncStore], Coroutine[Any, Any, T]]) -> T:
    settings = read_settings()
    timeout = min(settings.outage_timeout, INTERACTIVE_OUTAGE_SECONDS)
    with closing(AsyncStore(Store(settings.store), timeout)) as store:
        return run_async(work(store))


@contextmanager
def looking_after(ids: list[str]) -> Iterator[None]:
    """Around a command that starts or watches them. Ctrl-C, `kill` and a closed terminal all leave them cared for."""
    try:
        with hangup_as_interrupt(), redirect_stdout(sys.stderr), handover.background_afterwards(ids, _log_if_possible):
            yield
    except KeyboardInterrupt:
        for each in ids:
            attach, stop = f"tao-airflow status {each} --wait", f"tao-airflow cancel {each}"
            _log_if_possible(f"\nDetached; job {each} goes on.\n  Attach again:  {attach}\n  Stop it:       {stop}")
        raise


@contextmanager
def hangup_as_interrupt() -> Iterator[None]:
    """Only the first, since a terminal and its shell each send one. A signal that `nohup` ignores stays ignored."""
    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        _silence_closed_terminal()
        if len(received) == 1:
            handler = signal.getsignal(signal.SIGINT)  # That of asyncio cancels the work in good order.
            (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, None)

    with ExitStack() as on_exit:
        for number in (signal.SIGHUP, signal.SIGTERM):
            if signal.getsignal(number) == signal.SIG_DFL and threading.current_thread() is threading.main_thread():
                on_exit.callback(signal.signal, number, signal.signal(number, interrupt))
        yield


def _silence_closed_terminal() -> None:
    """Or else the next write, such as a spinner's last, would turn the interrupt into an error."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)


def _log_if_possible(line: str | StatusUpdate) -> None:
    with suppress(OSError):  # The terminal may be gone.
        log(line)


def takes_over_unwatched(command: Callable[P, None]) -> Callable[P, None]:
    """After its own work and output."""

    @wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        code = 0
        try:
            command(*args, **kwargs)
        except click.exceptions.Exit as end:
            code = end.exit_code
        with redirect_stdout(sys.stderr):
            handover.take_over_unwatched(log)
        click.get_current_context().exit(code)

    return run


def complete_id(ctx: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    with suppress(TaoError):
        return [job_id for job_id in with_store(AsyncStore.ids) if job_id.startswith(typed)]
    return []


def changes_of(settings: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in setting[1:] for setting in settings):
        raise InvalidInput("--set takes KEY=VALUE, as in --set env_vars.LR=0.001.")
    return dict(setting.split("=", 1) for setting in settings)


set_option = click.option(
    "--set", "settings", multiple=True, metavar="KEY=VALUE", help="A key is a path, such as env_vars.LR."
)
job_id_argument = click.argument("job_id", metavar="ID", shell_complete=complete_id)
exact_option = click.option("--exact", is_flag=True, help="This very attempt, and not the job's latest.")
