"""Brings MLflow up to date with the store. It asks what MLflow has, so it can be repeated after any outage."""

import asyncio
from contextlib import AbstractContextManager, nullcontext

from tao_airflow.concurrency import meanwhile
from tao_airflow.context import Context
from tao_airflow.errors import TaoError
from tao_airflow.job.documents.nested import Json
from tao_airflow.job.parts import Tracking
from tao_airflow.reporting.mlflow.api import Mlflow, by_key, connect, pairs, valid_name
from tao_airflow.reporting.mlflow.contents import Measurement, RunContents, contents_of, contents_of_job, dataset_of
from tao_airflow.state.attempt import Attempt, Role
from tao_airflow.state.updates import LogFn

_EVERY_SECONDS, _AT_THE_END_SECONDS = 20.0, 10.0
_BATCH_SIZES = {"params": 100, "tags": 100, "metrics": 1000}  # MLflow's limits.


async def track(ctx: Context, either_id: str) -> str | None:
    """For a job or a sweep. Returns the id of its run, if it has one."""
    if not (contents := await ctx.store.query(contents_of, either_id, ctx.now())):
        return None
    async with connect(contents.tracking.mlflow) as mlflow:
        run_id = await _run_id(ctx, mlflow, contents)
        found = await mlflow.find("runs/get", run_id=run_id)
        is_kept = found and found["run"]["info"].get("lifecycle_stage") != "deleted"
        if is_kept:
            await _update(mlflow, found["run"], contents)
    if contents.status != "RUNNING":
        await ctx.store.call(ctx.store.blocking.mark_tracked, contents.id)
    return run_id if is_kept else None


async def track_in(ctx: Context, mlflow: Mlflow, job_id: str, experiment: str) -> Json:
    """The info of an ended job's run. One that has none on that server gets one in `experiment`."""
    own = (await ctx.store.latest_attempt(job_id)).job.get("tracking")
    run_id = await track(ctx, job_id) if own and Tracking.model_construct(**own).mlflow == mlflow.conn_id else None
    if not run_id:
        tracking = Tracking.model_construct(mlflow=mlflow.conn_id, experiment=experiment)
        contents = await ctx.store.query(contents_of_job, job_id, ctx.now(), tracking)
        assert contents
        found = await _find_or_create_run(ctx, mlflow, contents._replace(parent=None))
        await _update(mlflow, (await mlflow.find("runs/get", run_id=(run_id := found[0])))["run"], contents)
    return dict((await mlflow.find("runs/get", run_id=run_id))["run"]["info"])


async def track_briefly(ctx: Context, either_id: str, log: LogFn) -> None:
    """After the end. What does not succeed at once is left to the janitor."""
    if why := await _try_tracking(ctx, either_id, _AT_THE_END_SECONDS):
        log(f"Warning: MLflow is not up to date on {either_id}. The janitor, or `tao-airflow gc`, catches up. {why}")


async def catch_up(ctx: Context, job_ids: list[str]) -> None:
    """For ended jobs. It gives up at the first fault."""
    untracked = set(await ctx.store.call(ctx.store.blocking.untracked_ids))
    for job_id in job_ids:
        if job_id in untracked and await _try_tracking(ctx, job_id, _AT_THE_END_SECONDS):
            return


def tracking_meanwhile(ctx: Context, attempt: Attempt, log: LogFn) -> AbstractContextManager[object]:
    async def keep_up() -> None:
        was_down = False
        while True:
            why = await _try_tracking(ctx, attempt.id, None)
            if why and not was_down:
                log(f"Warning: MLflow is not up to date, and is caught up later. {why}")
            was_down = bool(why)
            await asyncio.sleep(_EVERY_SECONDS)

    is_wanted = attempt.role == Role.JOB and "tracking" in attempt.job and not attempt.outcome
    return meanwhile(keep_up()) if is_wanted else nullcontext()


async def _try_tracking(ctx: Context, either_id: str, seconds: float | None) -> str:
    """What went wrong. Nothing that MLflow does, however odd, may reach the job."""
    try:
        async with asyncio.timeout(seconds):
            await track(ctx, either_id)
    except TimeoutError:
        return f"It did not answer within {seconds} s."
    except Exception as error:
        return str(error) if isinstance(error, TaoError) else repr(error)
    return ""


async def _run_id(ctx: Context, mlflow: Mlflow, contents: RunContents) -> str:
    """Of two processes that make a run at once, the one whose run is not saved deletes it."""
    if known := await ctx.store.read_json(file := f"tracking/{contents.id}"):
        return str(known)
    own, is_new = await _find_or_create_run(ctx, mlflow, contents)
    if (saved := await ctx.store.update_json(file, lambda saved: saved or own)) != own and is_new:
        await mlflow.post("runs/delete", run_id=own)
    return str(saved)


async def _find_or_create_run(ctx: Context, mlflow: Mlflow, contents: RunContents) -> tuple[str, bool]:
    """Its id, and whether it is new."""
    name = contents.tracking.experiment
    if not (found := await mlflow.find("experiments/get-by-name", experiment_name=name)):
        await mlflow.create_if_absent("experiments/create", name=name)
        found = await mlflow.find("experiments/get-by-name", experiment_name=name)
    experiment, key = found["experiment"]["experiment_id"], f"{await ctx.store.identity()}/{contents.id}"
    earlier = await mlflow.post("runs/search", experiment_ids=[experiment], filter=f"tags.`tao.key` = '{key}'")
    if runs := earlier.get("runs"):
        return runs[0]["info"]["run_id"], False
    tags = pairs({"tao.key": key, "mlflow.parentRunId": contents.parent and await track(ctx, contents.parent)})
    began = round(contents.began * 1000)
    made = await mlflow.post("runs/create", experiment_id=experiment, run_name=contents.id, start_time=began, tags=tags)
    return made["run"]["info"]["run_id"], True


def new_metrics(measurements: list[Measurement], latest: list[Json], *, is_over: bool) -> list[Json]:
    """`latest` has what MLflow shows of each metric: the value at its highest step, and of several there the newest."""
    shown, news = {each["key"]: each for each in latest}, []
    last: dict[str, Json] = {}
    for each in measurements:
        key = valid_name(each.name)
        last[key] = {"key": key, "step": each.step, "value": each.value, "timestamp": round(each.at * 1000)}
        if key not in shown or each.step > int(shown[key].get("step", 0)):
            news.append(last[key])
    # MLflow takes nothing back, so a last value that was measured at a step which it has passed is put on top.
    for key in last.keys() & shown.keys() if is_over else ():
        step, timestamp = int(shown[key].get("step", 0)), int(shown[key].get("timestamp", 0))
        if last[key]["step"] <= step and last[key]["value"] != shown[key].get("value", 0):
            news.append(last[key] | {"step": step, "timestamp": max(last[key]["timestamp"], timestamp + 1)})
    return news


async def _update(mlflow: Mlflow, run: Json, contents: RunContents) -> None:
    data, info = run.get("data", {}), run["info"]
    params, tags = by_key(data.get("params")), by_key(data.get("tags"))
    news = {
        "params": [pair for pair in pairs(contents.params) if pair["key"] not in params],
        "tags": [pair for pair in pairs(contents.tags) if tags.get(pair["key"]) != pair["value"]],
        "metrics": new_metrics(contents.measurements, data.get("metrics", []), is_over=bool(contents.ended)),
    }
    for kind, size in _BATCH_SIZES.items():
        for start in range(0, len(news[kind]), size):
            batch = {"run_id": info["run_id"], kind: news[kind][start : start + size]}
            await mlflow.add_keys("runs/log-batch", **batch)
    logged = {
        (each["dataset"]["name"], each["dataset"]["digest"]) for each in run.get("inputs", {}).get("dataset_inputs", ())
    }
    if datasets := [each for each in map(dataset_of, contents.data) if (each["name"], each["digest"]) not in logged]:
        await mlflow.post("runs/log-inputs", run_id=info["run_id"], datasets=[{"dataset": each} for each in datasets])
    if contents.ended and info["status"] != contents.status:
        ended = round(contents.ended * 1000)
        await mlflow.post("runs/update", run_id=info["run_id"], status=contents.status, end_time=ended)
