"""Runs a sweep's trials. It starts from what the store says, so any process can take over, and several can work."""

import asyncio
import dataclasses
import math
from collections.abc import Coroutine
from contextlib import aclosing, suppress
from importlib import import_module
from typing import Any

from msgspec.structs import replace

from tao_airflow.context import Context
from tao_airflow.engine.deadline import STORE_PATIENCE_SECONDS
from tao_airflow.engine.job_secret import create_sweeps_secret
from tao_airflow.engine.observer import observe_once
from tao_airflow.engine.opening import open_attempt
from tao_airflow.engine.stopping import request_stop
from tao_airflow.engine.watching import stop_job
from tao_airflow.errors import DamagedFile, InvalidInput, NeedsCredentials, Refused, StoreUnavailable, TaoError
from tao_airflow.reporting.mlflow.runs import catch_up, track_briefly
from tao_airflow.state.attempt import Attempt, Phase
from tao_airflow.state.data import Listing
from tao_airflow.state.outcome import Outcome, canceled
from tao_airflow.state.reasons import Reason
from tao_airflow.state.stored_job import resolved_fields
from tao_airflow.state.sweep import Sweep, Trial
from tao_airflow.state.updates import LogFn, StatusUpdate
from tao_airflow.supervisor.jobs import attempts_of
from tao_airflow.sweeps import rules
from tao_airflow.sweeps.opening import plan_trial
from tao_airflow.sweeps.status import most_gpu_hours, result_of
from tao_airflow.sweeps.trials import describe, trial_job
from tao_airflow.training.metrics.curves import curve_of

_STAGED_FIELDS = ("spec", "inputs", "optional_inputs")
_MAX_POLL_SECONDS = 15.0
_TRIALS_READ_PER_SECOND = 1000  # Each look reads the whole sweep.


async def optuna_search() -> Any:
    """Imported in a thread, since that takes a second, and only by those who sample or prune."""
    return await asyncio.to_thread(import_module, "tao_airflow.sweeps.search")


class TrialRunner:
    def __init__(self, ctx: Context, sweep: Sweep, log: LogFn) -> None:
        self.sweep, self._ctx, self._log = sweep, ctx, log
        self._tasks: set[asyncio.Task[None]] = set()
        self._followed: set[int] = set()
        self._stopped: set[int] = set()
        # The next trial is asked for only once these have their Jobs: so they keep their order, and learn the most.
        self._unsubmitted: set[int] = set()
        self._judged: dict[int, object] = {}
        self._paces: dict[int, float] = {}  # The seconds between each trial's reports of the metric.
        self._changed = asyncio.Event()

    async def run(self) -> Sweep:
        if "tracking" in self.sweep.job:  # The runner before this one may have ended as it was telling MLflow.
            ended = [trial.job_id for trial in self.sweep.trials if trial.job_id and trial.state != "RUNNING"]
            self._start(catch_up(self._ctx, ended))
        try:
            while not self.sweep.outcome:
                self._changed.clear()
                pause = await self._look()
                with suppress(TimeoutError):
                    async with asyncio.timeout(0 if self.sweep.outcome else pause):
                        await self._changed.wait()
                for task in [task for task in self._tasks if task.done()]:
                    self._tasks.remove(task)
                    task.result()
            await asyncio.gather(*self._tasks)
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
        return self.sweep

    async def _look(self) -> float:
        """Returns the seconds until the next look."""
        self.sweep = await self._ctx.store.sweep(self.sweep.id)
        if (seconds := await self._seconds_within_budget()) <= 0 and not self.sweep.stop:
            spent = (
                f"The sweep has used its max_gpu_hours of {self.sweep.search.max_gpu_hours:g}, "
                "counting what it keeps back for stopping its trials."
            )
            await self._stop_all(canceled(Reason.BUDGET_SPENT, spent))
        for trial in self.sweep.running:
            if trial.number not in self._followed:
                self._followed.add(trial.number)
                self._unsubmitted.add(trial.number)
                self._start(self._follow(trial))
            with suppress(DamagedFile):  # Whoever follows it reports that.
                if trial.job_id and trial.number not in self._stopped and (why := await self._why_stop(trial)):
                    self._stopped.add(trial.number)
                    self._start(self._stop(trial.job_id, why))
        if self._has_free_slot() and not self._unsubmitted and await self._has_secret() and await self._ask():
            return 0
        if not self.sweep.running and not rules.wants_more(self.sweep):
            await self._save(Sweep.end, rules.outcome_of(self.sweep), len(self.sweep.trials), self._ctx.now())
        # Often while a trial is young, since it may be short.
        age = self._ctx.now() - max((trial.asked_at for trial in self.sweep.running), default=self._ctx.now())
        pace = min((self._paces.get(trial.number, math.inf) for trial in self.sweep.running), default=math.inf)
        least = max(0.5, len(self.sweep.trials) / _TRIALS_READ_PER_SECOND)
        return min(
            least + age / 100, max(pace / 2, least, 2), _MAX_POLL_SECONDS, math.inf if self.sweep.stop else seconds
        )

    async def _stop_all(self, why: Outcome) -> None:
        if not await self._try_to_save(Sweep.request_stop, why):
            place = self.sweep.cluster, self.sweep.namespace
            stops = [request_stop(self._ctx, trial.job_id, why, place) for trial in self.sweep.running if trial.job_id]
            await asyncio.gather(*stops, return_exceptions=True)
            await self._save(Sweep.request_stop, why)

    def _has_free_slot(self) -> bool:
        return rules.wants_more(self.sweep) and len(self.sweep.running) < self.sweep.search.parallel

    async def _seconds_within_budget(self) -> float:
        if (seconds := await self._seconds_as_stored()) > 0 or self.sweep.stop:
            return seconds
        # A pod that ended while nobody watched is counted up to now, until it is seen again.
        ctx = dataclasses.replace(self._ctx, store=self._ctx.store.within(STORE_PATIENCE_SECONDS))
        with suppress(StoreUnavailable):
            for job_id in filter(None, (trial.job_id for trial in self.sweep.running)):
                with suppress(DamagedFile):
                    await observe_once(ctx, await ctx.store.latest_attempt(job_id))
        return await self._seconds_as_stored()

    async def _seconds_as_stored(self) -> float:
        sweep, store = self.sweep, self._ctx.store
        if not sweep.search.max_gpu_hours or not (sweep.running or rules.wants_more(sweep)):
            return math.inf
        hours = await store.query(most_gpu_hours, sweep, self._ctx.now())
        gpus = sweep.job["gpu_count"] * sweep.job["num_nodes"] * max(len(sweep.running), 1)
        return rules.seconds_within_budget(sweep, hours, gpus)

    async def _why_stop(self, trial: Trial) -> Outcome | None:
        search, store = self.sweep.search, self._ctx.store
        if self.sweep.stop or not rules.prunes(search):
            return self.sweep.stop
        history = await store.progress((await store.latest_attempt(str(trial.job_id))).id)
        if times := [point["at"] for point in history if "at" in point and search.metric in point.get("kpi", ())][-2:]:
            self._paces[trial.number] = max(times[-1] - times[0], self._ctx.now() - times[-1])
        axis, curve = curve_of(history, search.metric)
        if not curve or self._judged.get(trial.number) == curve[-1]:
            return None
        self._judged[trial.number] = x, value = curve[-1]
        if not await asyncio.to_thread((await optuna_search()).should_prune, search, self.sweep.trials, curve):
            return None
        return canceled(
            Reason.PRUNED, f"Its {search.metric} of {value:.4g} at {axis} {x} is behind the better trials'."
        )

    async def _stop(self, job_id: str, why: Outcome) -> None:
        with suppress(DamagedFile):
            await stop_job(self._ctx, job_id, why)

    async def _has_secret(self) -> bool:
        """A host that cannot make it, and has no task to turn to, still looks after the trials that run."""
        try:
            self.sweep = await create_sweeps_secret(self._ctx, self.sweep)
        except NeedsCredentials:
            if self._ctx.host.serves_tasks or not self.sweep.running:
                raise
            return False
        return True

    async def _ask(self) -> bool:
        trials = self.sweep.trials
        params = await asyncio.to_thread((await optuna_search()).suggest, self.sweep.search, trials)
        return await self._try_to_save(Sweep.add_trial, Trial(len(trials), params, self._ctx.now()))

    async def _follow(self, trial: Trial) -> None:
        if job_id := await self._open(trial):
            trial = await self._run_to_its_end(replace(trial, job_id=job_id))
            await self._save(Sweep.end_trial, trial)
            value = "" if trial.value is None else f", with {self.sweep.search.metric} {trial.value:.6g}"
            self._log(f"{describe(trial)} is {trial.state}{value}. {trial.message}".strip())
            self._start(track_briefly(self._ctx, job_id, self._log))
        self._unsubmitted.discard(trial.number)
        self._followed.discard(trial.number)

    async def _run_to_its_end(self, trial: Trial) -> Trial:
        ctx = self._ctx
        try:
            async with aclosing(attempts_of(ctx, str(trial.job_id), self._log_of(trial))) as attempts:
                async for attempt in attempts:
                    await (self._before_launch if attempt.phase == Phase.OPEN else self._after_launch)(trial, attempt)
            return await ctx.store.query(result_of, self.sweep, trial, ctx.now())
        except DamagedFile as error:
            with suppress(TaoError):  # That frees its GPUs even so.
                outcome = canceled(Reason.ABANDONED, "Its file in the store is damaged.")
                await request_stop(ctx, str(trial.job_id), outcome, (self.sweep.cluster, self.sweep.namespace))
            return replace(trial, state="ERROR", reason="Unreadable", message=str(error))

    async def _open(self, trial: Trial) -> str | None:
        """Its job's id. A trial that is stopped before it has one ends here."""
        sweep = self.sweep
        if trial.job_id:
            return trial.job_id
        if sweep.stop:
            ended = replace(trial, state="PRUNED", reason=str(sweep.stop.reason), message=sweep.stop.message)
            await self._save(Sweep.end_trial, ended)
            return None
        plan = plan_trial(sweep, trial)
        whose: dict[str, Any] = {"origin": sweep.origin, "owner": sweep.origin, "requested_at": trial.asked_at}
        try:
            attempt = await open_attempt(self._ctx, plan, f"{sweep.key}/{trial.number}", **whose, after_preflight=True)
        except (Refused, InvalidInput) as error:
            ended = replace(trial, state="ERROR", reason=str(Reason.NOT_SUBMITTED), message=str(error))
            await self._save(Sweep.end_trial, ended)
            return None
        await self._save(Sweep.set_job_id, trial.number, attempt.id)
        self._log(f"{describe(trial)} is job {attempt.id}.")
        return attempt.id

    async def _before_launch(self, trial: Trial, attempt: Attempt) -> None:
        """Gives it what the trials share."""
        ctx, sweep = self._ctx, self.sweep
        self._unsubmitted.add(trial.number)
        if sweep.stop:
            await stop_job(ctx, attempt.id, sweep.stop)
            return
        if sweep.inputs_ready and not attempt.preparation.inputs_ready and (attempt.is_unplaced or not attempt.sites):
            changes = _staged_fields(resolved_fields(trial_job(sweep, trial)))
            if changes.get("inputs") == sweep.job.get("inputs"):  # The search may vary them.
                await ctx.store.update_attempt(attempt.id, Attempt.set_input_data, sweep.input_data)
                await ctx.store.update_attempt(attempt.id, Attempt.mark_staged, changes, ctx.now())
        if not attempt.secret.is_looked_up and not attempt.sites:
            await ctx.store.update_attempt(attempt.id, Attempt.borrow_secret, sweep.secret)
        await ctx.store.update_attempt(attempt.id, Attempt.request_submit)

    async def _after_launch(self, trial: Trial, attempt: Attempt) -> None:
        if attempt.preparation.inputs_ready and not self.sweep.inputs_ready:
            found = attempt.preparation
            inputs = Listing([each for each in found.data if not each.is_path], input_states=found.input_states)
            await self._save(Sweep.mark_staged, _staged_fields(attempt.job), inputs)
        self._unsubmitted.discard(trial.number)
        self._changed.set()

    def _log_of(self, trial: Trial) -> LogFn:
        """A trial's output and progress stay in its own log."""

        def log(line: str | StatusUpdate) -> None:
            if not isinstance(line, StatusUpdate) or (line.reason and line.reason != Reason.STARTING):
                self._log(f"Trial {trial.number}: {line}")
            elif line.kind == "progress" and trial.number not in self._paces and rules.prunes(self.sweep.search):
                asyncio.get_running_loop().call_later(1, self._changed.set)  # By then it is saved.

        return log

    async def _save(self, change: Any, *arguments: Any) -> None:
        self.sweep = await self._ctx.store.update_sweep(self.sweep.id, change, *arguments)

    async def _try_to_save(self, change: Any, *arguments: Any) -> bool:
        """While trials run, their budget must be watched also if the store fails."""
        store = self._ctx.store.within(STORE_PATIENCE_SECONDS if self.sweep.running else math.inf)
        try:
            self.sweep = await store.update_sweep(self.sweep.id, change, *arguments)
        except StoreUnavailable:
            if not self.sweep.running:
                raise
            return False
        return True

    def _start(self, work: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._changed.set())
        self._tasks.add(task)


def _staged_fields(job: dict[str, Any]) -> dict[str, Any]:
    return {name: job[name] for name in _STAGED_FIELDS if name in job}
