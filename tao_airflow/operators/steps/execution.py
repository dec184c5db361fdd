"""One run of a task's code on a worker, from its start or resumption to its end or deferral."""

import asyncio
import contextvars
import time
import uuid
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NoReturn

from airflow.sdk import Asset, BaseOperator
from airflow.sdk import Context as TaskContext
from airflow.sdk.exceptions import AirflowException, AirflowFailException, AirflowTaskTimeout

from tao_airflow.addresses import SAVED_LINK
from tao_airflow.compat.task_runner import after_deferral
from tao_airflow.compat.users import triggering_user
from tao_airflow.context import Context, open_context
from tao_airflow.errors import PermanentError, Refused, RetryableError, TaoError, Unavailable
from tao_airflow.job.requester import Requester
from tao_airflow.operators.steps.hand_off import stop_in_subprocess, wait_for_trigger_start
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.ids import is_sweep_id
from tao_airflow.state.lease import Host
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.task_ref import TaskRef
from tao_airflow.state.updates import StatusUpdate
from tao_airflow.supervisor.notices import notify_of_end
from tao_airflow.supervisor.supervising import stop_job_or_sweep
from tao_airflow.triggers.task_state import task_ref, why_stopped
from tao_airflow.triggers.trigger import TaoTrigger
from tao_airflow.triggers.wait_for import WaitFor
from tao_airflow.triggers.waits import TIMED_OUT, wait


@dataclass(frozen=True)
class WaitPolicy:
    deferrable: bool
    cancel_on_kill: bool
    success_stops: bool  # False for a step whose success means that the job goes on.
    timeout: float | None


class _Defer(Exception):
    def __init__(self, wait_for: WaitFor) -> None:
        self.wait_for = wait_for


class Execution:
    ctx: Context

    def __init__(self, task: BaseOperator, policy: WaitPolicy, context: TaskContext, began: float | None) -> None:
        self.task, self.policy, self.context = task, policy, context
        self.resumed, self.began = began is not None, began or time.time()
        self.job_id = ""  # Set once the task has a job, which a stop then takes along if the task owns it.
        self.ended: Attempt | None = None  # The attempt whose end the task has handed on.
        self.linked_id = ""  # The job to which a subclass's link leads.
        self.finding_job = asyncio.Lock()  # Held while job_id is looked up or opened. A stop waits for that.
        self.deadline = None if policy.timeout is None else self.began + policy.timeout
        self._asset_extra: dict[str, Any] = {}
        self._loop = asyncio.new_event_loop()
        self._interrupts: asyncio.Queue[str] = asyncio.Queue()

    @property
    def ref(self) -> TaskRef:
        return task_ref(self.context["ti"])

    @property
    def requester(self) -> Requester:
        """Who triggered the run, else the task's owner, which is the DAG's unless it has its own."""
        return Requester(triggering_user(self.context["dag_run"]) or self.task.owner, self.task.dag_id)

    def log(self, line: str | StatusUpdate) -> None:
        self.task.log.info("%s", line)

    async def push(self, **values: Any) -> None:
        if (linked_id := values.get("id") or values.get("job_id")) and SAVED_LINK in self.task.operator_extra_links:
            self.linked_id = self.linked_id if is_sweep_id(self.linked_id) else linked_id
            values[SAVED_LINK.xcom_key] = SAVED_LINK.get_link(self.task, ti_key=self.context["ti"])
        for key, value in values.items() if self.task.do_xcom_push else ():
            await asyncio.to_thread(self.context["ti"].xcom_push, key, value)

    async def pull(self, task_id: str, key: str) -> Any:
        """From a task of the same group, and so of the same map index."""
        instance = self.context["ti"]
        return await asyncio.to_thread(instance.xcom_pull, task_id, key=key, map_indexes=instance.map_index)

    def describe_asset_events(self, extra: dict[str, Any]) -> None:
        """Adds to what an earlier step has said."""
        self._asset_extra |= extra
        for outlet in self.task.outlets:
            if isinstance(outlet, Asset):
                self.context["outlet_events"][outlet].extra = dict(self._asset_extra)

    async def wait(self, wait_for: WaitFor) -> None:
        """May return without the thing having happened, so the caller looks again."""
        if self.deadline and self.ctx.now() >= self.deadline:
            await self._time_out()
        deadline = min(filter(None, (self.deadline, wait_for.deadline)), default=None)
        owns_job = self.policy.cancel_on_kill and bool(wait_for.job_id)
        wait_for = replace(wait_for, deadline=deadline, owns_job=owns_job, success_stops=self.policy.success_stops)
        if not self.policy.deferrable:
            await wait(self.ctx, wait_for, self.log)
            return
        await self.stop_if_task_stopped()
        raise _Defer(replace(wait_for, receipt=uuid.uuid4().hex) if owns_job else wait_for)

    async def stop_if_task_stopped(self) -> None:
        """Airflow signals a stop only at the next heartbeat, and this execution may be over by then."""
        if self._owns_job and (outcome := await self._why_stopped()):
            await self._stop(outcome)

    def signalled(self) -> None:
        self._interrupt("signal")

    def run(self, step: Callable[[], Coroutine[Any, Any, Any]], event: dict[str, Any] | None) -> Any:
        try:
            if event and "error" in event:
                raise (Unavailable if event["may_pass"] else Refused)(event["error"])
            return self._run_in_thread(step)
        except _Defer as deferral:
            if deferral.wait_for.receipt:
                after_deferral(partial(wait_for_trigger_start, deferral.wait_for, self.ref, self.log))
            trigger = TaoTrigger(**asdict(deferral.wait_for))
            self.task.defer(trigger=trigger, method_name="execute_complete", kwargs={"began": self.began})
        except RetryableError as error:
            raise AirflowException(str(error)) from None
        except TaoError as error:
            raise AirflowFailException(str(error)) from None
        finally:
            self._loop.close()

    def _run_in_thread(self, step: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        """Airflow's timeout is an exception thrown into the main thread, which an event loop would not survive."""

        def work() -> Any:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                return runner.run(self._run_until_interrupted(step))

        with ThreadPoolExecutor(1) as thread:
            future = thread.submit(contextvars.copy_context().run, work)
            while True:
                try:
                    return future.result()
                except AirflowTaskTimeout:
                    self._interrupt("timeout")
                except (KeyboardInterrupt, SystemExit):
                    self._interrupt("exit")
                    raise

    def _interrupt(self, kind: str) -> None:
        with suppress(RuntimeError):  # The work has ended already.
            self._loop.call_soon_threadsafe(self._interrupts.put_nowait, kind)

    async def _run_until_interrupted(self, step: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        async with open_context(Host.WORKER) as self.ctx:
            work = asyncio.create_task(step())
            work.add_done_callback(lambda _: self._interrupts.put_nowait("done"))
            while (interrupt := await self._interrupts.get()) != "done":
                outcome = await self._why_stopped() if interrupt == "signal" else None
                if interrupt == "signal" and not outcome:
                    self.log("Got SIGTERM, but the task was not stopped in Airflow. The job is left running.")
                    continue
                async with self.finding_job:
                    work.cancel()
                await asyncio.gather(work, return_exceptions=True)
                if outcome:
                    await self._stop(outcome)
                if interrupt == "timeout":
                    await self._time_out()
                return None
            if self.job_id and isinstance(work.exception(), PermanentError):
                notify_of_end(self.ctx, self.job_id, self.log)
            return work.result()

    @property
    def _owns_job(self) -> bool:
        return bool(self.job_id) and self.policy.cancel_on_kill

    async def _why_stopped(self) -> Outcome | None:
        try:
            return await why_stopped(self.ref, success_stops=self.policy.success_stops)
        except Exception as error:  # Training is never killed on a guess.
            self.log(f"Airflow could not be asked for this task's state: {error}")
            return None

    async def _stop(self, outcome: Outcome) -> NoReturn:
        if self._owns_job:
            await stop_in_subprocess(self.ctx, self.job_id, outcome, self.log)
            await stop_job_or_sweep(self.ctx, self.job_id, outcome, self.log, self.log)
        raise Refused(outcome.message)

    async def _time_out(self) -> NoReturn:
        message = f"The task ran for longer than its timeout of {self.policy.timeout:g} s."
        if self._owns_job:
            await stop_job_or_sweep(self.ctx, self.job_id, TIMED_OUT, self.log, self.log)
            raise Refused(f"{message} Job {self.job_id} was stopped, and its logs were saved.")
        raise Refused(message)
