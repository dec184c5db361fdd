"""The client for notebooks and tasks."""

import builtins
import os
import sys
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from tao_airflow.client.types import (
    BlamedNode,
    CommandResult,
    Curves,
    Differences,
    JobStacks,
    JobStatus,
    ModelVersion,
    QueuePlace,
    SweepResult,
)
from tao_airflow.concurrency import run_blocking
from tao_airflow.configuration import read_settings
from tao_airflow.context import Context
from tao_airflow.engine.inspection.copying import fetch_results
from tao_airflow.engine.inspection.log_reading import read_logs
from tao_airflow.engine.inspection.shell import run_command
from tao_airflow.engine.planning import Plan, plan_job
from tao_airflow.engine.queueing.prioritizing import prioritize
from tao_airflow.engine.rerunning import plan_rerun
from tao_airflow.engine.stacks import stacks_of
from tao_airflow.errors import TaoError
from tao_airflow.job.ages import parse_age
from tao_airflow.job.kubeflow import FindRuntime
from tao_airflow.job.model import TaoJob
from tao_airflow.kube.training_runtimes import runtimes_at
from tao_airflow.loading.prices import load_prices
from tao_airflow.loading.sweeps import load_sweep_from
from tao_airflow.reporting import bad_nodes
from tao_airflow.reporting.differences import differences
from tao_airflow.reporting.listing import list_queue, list_statuses
from tao_airflow.reporting.mlflow.registry import holder_of
from tao_airflow.reporting.status import latest_status
from tao_airflow.reporting.usage import Moment, UsageQuery, report_usage
from tao_airflow.scheduling.capacity.feed import capacity_feed
from tao_airflow.scheduling.capacity.fit import CapacityVerdict
from tao_airflow.state.checks import Check
from tao_airflow.state.lease import Host
from tao_airflow.state.record import State
from tao_airflow.state.sites import ClusterRef
from tao_airflow.state.updates import StatusUpdate
from tao_airflow.supervisor import handover, submitting
from tao_airflow.supervisor.gc_actions import GcAction, GcOptions
from tao_airflow.supervisor.housekeeping.results import delete_results
from tao_airflow.supervisor.janitor import Janitor
from tao_airflow.supervisor.selecting import cancel_each, select
from tao_airflow.sweeps.status import sweep_status
from tao_airflow.training.metrics.curves import curves

T = TypeVar("T")
JobSource = TaoJob | Mapping[str, Any] | str | os.PathLike[str]


def _to_stderr(line: str) -> None:
    print(line, file=sys.stderr)


class TaoClient:
    """Runs and inspects jobs with the settings, the store and the steps of the operators. Every call blocks.

    A job is a TaoJob, a dict or a job file's path. A failed job is a status, and not an exception.

    :param kubernetes_conn_id: A Connection for new jobs; without one, the kubeconfig.
    :param log: Gets each line of progress, and the job's output while it is watched.
    """

    def __init__(
        self, kubernetes_conn_id: str = ClusterRef().conn_id, log: Callable[[str], object] = _to_stderr
    ) -> None:
        self._conn_id, self._write = kubernetes_conn_id, log

    def render(self, job: JobSource) -> builtins.list[dict[str, Any]]:
        """The manifests under a sample id, without a cluster."""
        return submitting.render(submitting.load(job))

    def preflight(self, job: JobSource | None = None) -> builtins.list[Check]:
        return _call(lambda ctx: submitting.check(ctx, self._load(job) if job else None, self._conn_id))

    def capacity(self, job: JobSource) -> CapacityVerdict:
        return _call(lambda ctx: submitting.forecast(ctx, self._load(job), self._conn_id))

    def submit(
        self,
        job: JobSource,
        *,
        overrides: Mapping[str, Any] | None = None,
        changes: Mapping[str, Any] | None = None,
        wait: bool = False,
    ) -> JobStatus:
        """`overrides` are merged into the job's keys. `changes` are by path, as `rerun` takes them."""
        loaded = self._load(job, overrides=overrides or {}, changes=changes or {})
        return self._submit(lambda ctx: plan_job(ctx, loaded, self._conn_id), wait)

    def rerun(
        self, job_id: str, changes: Mapping[str, Any] | None = None, *, resume: bool = False, wait: bool = False
    ) -> JobStatus:
        """`changes` maps paths, such as `env_vars.LR` or `spec.train.num_epochs`, to values."""
        return self._submit(lambda ctx: plan_rerun(ctx, job_id, changes or {}, resume=resume), wait)

    def status(self, job_id: str, *, wait: bool = False) -> JobStatus:
        """Of the job's latest attempt. With `wait`, once the job has ended."""
        # Another tool's job has only a record.
        if _call(lambda ctx: ctx.store.find_attempt(job_id)):
            if wait:
                self._follow(job_id)
            else:
                attempt = _call(lambda ctx: ctx.store.latest_attempt(job_id))
                _call(lambda ctx: submitting.refresh(ctx, attempt, self._log))
        return self._status(job_id)

    def logs(self, job_id: str, *, rank: int | None = None, tail: int | None = None) -> str:
        async def read(ctx: Context) -> str:
            text, attempt = bytearray(), await ctx.store.latest_attempt(job_id)
            await read_logs(ctx, attempt, text.extend, self._log, rank=rank, tail=tail, follow=False)
            return text.decode(errors="replace")

        return _call(read)

    def curves(self, job_id: str) -> Curves:
        """The metrics by step or epoch, over all attempts."""
        latest = self.status(job_id)["id"]
        return cast(Curves, curves(_call(lambda ctx: ctx.store.progress(latest))))

    def cancel(self, job_id: str, *, force: bool = False) -> JobStatus:
        stop = partial(submitting.cancel, job_id=job_id, who="TaoClient", log=self._log, conn_id=self._conn_id)
        _call(lambda ctx: stop(ctx, force=force), patient=True)
        return self._status(job_id)

    def cancel_many(
        self, ids: Sequence[str] = (), *, tags: Mapping[str, str | None] | None = None, force: bool = False
    ) -> builtins.list[JobStatus | SweepResult]:
        """Jobs and sweeps by id, or the unfinished ones with all the tags. An error is raised after the others' end."""
        chosen = _call(lambda ctx: select(ctx, _as_list(ids), _as_typed(tags), live=True))
        stop = partial(cancel_each, ids=chosen, who="TaoClient", log=self._log, force=force, conn_id=self._conn_id)
        ends = builtins.list(_call(stop, patient=True).values())
        _raise_any(ends)
        return self._taking_over(cast(builtins.list[JobStatus | SweepResult], ends))

    def list(
        self,
        *,
        state: State | None = None,
        name: str | None = None,
        tags: Mapping[str, str | None] | None = None,
        owner: str | None = None,
        team: str | None = None,
    ) -> builtins.list[JobStatus]:
        """Newest first, as their records last saw them. A tag whose value is None may have any."""
        found = _call(
            lambda ctx: list_statuses(
                ctx.store, ctx.now(), self._log, state=state, name=name, tags=tags or {}, owner=owner, team=team
            )
        )
        return self._taking_over(cast(builtins.list[JobStatus], found))

    def queue(self, *, team: str | None = None, owner: str | None = None) -> builtins.list[QueuePlace]:
        found = _call(lambda ctx: list_queue(ctx.store, ctx.now(), team=team, owner=owner))
        return cast(builtins.list[QueuePlace], found)

    def prioritize(self, job_id: str, priority: int) -> JobStatus:
        """Of a job that waits at the gate."""
        return self._status(_call(lambda ctx: prioritize(ctx, job_id, priority)).id)

    def usage(self, by: str = "team", *, since: Moment = None, until: Moment = None) -> builtins.list[dict[str, Any]]:
        """By `team`, `owner`, `dag` or `tag:KEY`. A date means the start of its day in UTC, also for `until`."""
        query, prices = UsageQuery.parse(by, since, until), load_prices(read_settings().teams, self._log)
        return _call(lambda ctx: report_usage(ctx.store, query, prices, ctx.now(), self._log))

    def cp(self, job_id: str, path: str, destination: str | os.PathLike[str]) -> Path:
        """`path` is within the job's results, or is the word `checkpoint`. Returns where it now is."""
        return _call(lambda ctx: fetch_results(ctx, job_id, path, os.fspath(destination), self._log))

    def shell(self, job_id: str, command: str | Sequence[str], *, rank: int = 0) -> CommandResult:
        """Runs a command in the job's running pod, or else in a copy of it."""
        words = ["sh", "-c", command] if isinstance(command, str) else command
        return cast(CommandResult, _call(lambda ctx: run_command(ctx, job_id, rank, words, self._log)))

    def stacks(self, job_id: str) -> JobStacks:
        """Where each rank is now, or was when a timeout ended the job."""
        return cast(JobStacks, _call(lambda ctx: stacks_of(ctx, job_id)))

    def nodes(self, *, forgive: str | None = None) -> builtins.list[BlamedNode]:
        """The nodes that were blamed, after forgiving one if it is named."""
        if forgive:
            _call(lambda ctx: bad_nodes.forgive(ctx.store, forgive, ctx.now()))
        return cast(builtins.list[BlamedNode], _call(lambda ctx: bad_nodes.list_blamed(ctx.store, ctx.now())))

    def diff(self, first_id: str, second_id: str) -> Differences:
        found = _call(lambda ctx: ctx.store.query(differences, first_id, second_id, time.time()))
        return cast(Differences, found)

    def sweep(self, sweep: Mapping[str, Any] | str | os.PathLike[str], *, wait: bool = False) -> SweepResult:
        """From a sweep's keys or file. Without `wait` it is left to a process in the background."""
        source = sweep if isinstance(sweep, Mapping) else Path(sweep)
        loaded = load_sweep_from(source, read_settings().job_defaults, self._runtimes)
        sweep_id = _call(lambda ctx: submitting.open_checked_sweep(ctx, loaded, self._conn_id, self._log)).id
        self._log(f"Opened sweep {sweep_id}.")
        if not wait:
            handover.leave_to_background(sweep_id, self._log)
        return self.sweep_status(sweep_id, wait=wait)

    def sweep_status(self, sweep_id: str, *, wait: bool = False) -> SweepResult:
        if wait:
            self._follow(sweep_id)
        result = _call(lambda ctx: ctx.store.query(sweep_status, sweep_id, ctx.now()))
        return self._taking_over(cast(SweepResult, result))

    def cancel_sweep(self, sweep_id: str, *, force: bool = False) -> SweepResult:
        _call(lambda ctx: submitting.cancel_sweep(ctx, sweep_id, "TaoClient", self._log, force=force), patient=True)
        return self.sweep_status(sweep_id)

    def model_version(
        self, name: str, alias: str = "champion", *, mlflow_conn_id: str = "mlflow_default"
    ) -> ModelVersion | None:
        """The version of a model in MLflow's registry that holds the alias, if any does."""
        return cast(ModelVersion | None, _call(lambda _: holder_of(mlflow_conn_id, name, alias)))

    def delete_results(
        self,
        job_id: str | Sequence[str] = (),
        *,
        tags: Mapping[str, str | None] | None = None,
        dry_run: bool = False,
        force: bool = False,
    ) -> builtins.list[str]:
        """Of jobs and sweeps by id, or of the jobs with all the tags. For good, and without asking.

        Returns the folders. A refusal is raised after the others are deleted. `force` gives up a promoted model.
        """
        chosen = _call(lambda ctx: select(ctx, _as_list(job_id), _as_typed(tags), live=False))
        folders = _call(lambda ctx: delete_results(ctx, chosen, self._log, dry_run=dry_run, force=force))
        _raise_any([each.error for each in folders])
        return [each.last.results_dir for each in folders]

    def gc(
        self,
        *,
        dry_run: bool = False,
        unsubmitted_after: float = 86400,
        older_than: str | timedelta | None = None,
        results: bool = False,
    ) -> builtins.list[GcAction]:
        """`older_than`, such as "30d", deletes the jobs that ended so long ago. By default it is `[tao] keep_for`."""
        age = None if older_than is None else parse_age(older_than, "older_than")
        options = GcOptions(dry_run, unsubmitted_after, older_than=age, results=results)
        return _call(lambda ctx: Janitor(ctx, options).collect())

    def _log(self, line: str | StatusUpdate) -> None:
        self._write(str(line))

    def _taking_over(self, result: T) -> T:
        handover.take_over_unwatched(self._log)
        return result

    def _status(self, job_id: str) -> JobStatus:
        return self._taking_over(cast(JobStatus, _call(lambda ctx: ctx.store.query(latest_status, job_id, ctx.now()))))

    def _follow(self, either_id: str) -> None:
        with handover.background_afterwards([either_id], self._log):
            _call(lambda ctx: submitting.follow(ctx, either_id, self._log), patient=True)

    @property
    def _runtimes(self) -> FindRuntime:
        return runtimes_at(self._conn_id, read_settings(), Host.CLIENT)

    def _load(self, job: JobSource, **options: Any) -> TaoJob:
        return submitting.load(job, find_runtime=self._runtimes, **options)

    def _submit(self, make_plan: Callable[[Context], Awaitable[Plan]], wait: bool) -> JobStatus:
        opened: builtins.list[str] = []

        async def run(ctx: Context) -> None:
            plan = await submitting.planned(ctx, make_plan(ctx), self._log)
            with capacity_feed(ctx, plan.cluster):
                opened.append((attempt := await submitting.open_checked(ctx, plan, self._log)).id)
                self._log(f"Opened the record of job {attempt.id}.")
                await submitting.start(ctx, attempt, self._log)
            if wait:
                await submitting.follow(ctx, attempt.id, self._log)

        with handover.background_afterwards(opened, self._log):
            _call(run, patient=wait)
        return self._status(opened[0])


def _as_list(ids: str | Sequence[str]) -> list[str]:
    return [ids] if isinstance(ids, str) else list(ids)


def _as_typed(tags: Mapping[str, str | None] | None) -> list[str]:
    return [key if value is None else f"{key}={value}" for key, value in (tags or {}).items()]


def _raise_any(ends: Sequence[object]) -> None:
    if errors := [each for each in ends if isinstance(each, TaoError)]:
        raise errors[0] if len(errors) == 1 else type(errors[0])("\n".join(map(str, errors)))


def _call(work: Callable[[Context], Awaitable[T]], *, patient: bool = False) -> T:
    return run_blocking(submitting.with_context(Host.CLIENT, work, patient=patient))
