"""Registers a model in MLflow, and moves an alias to it if it beats the version that holds the alias."""

import hashlib
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from tao_airflow.context import Context
from tao_airflow.errors import InvalidInput, Refused, Unavailable
from tao_airflow.job.documents.nested import Json
from tao_airflow.job.model import TaoJob
from tao_airflow.job.values import is_within
from tao_airflow.loading.sweeps import overrides_of
from tao_airflow.reporting.mlflow.api import Mlflow, by_key, connect, pairs, valid_name
from tao_airflow.reporting.mlflow.runs import track
from tao_airflow.reporting.status import job_status
from tao_airflow.state.ids import is_sweep_id
from tao_airflow.state.stored_job import job_of
from tao_airflow.state.updates import LogFn
from tao_airflow.store.promoted import PromotedModel, update_promoted

_METRIC_TAG = "tao.metric."


@dataclass(frozen=True)
class Candidate:
    job_id: str
    name: str
    alias: str
    metric: str
    maximizes: bool
    source: str  # Its place, as a URI.
    checkpoint: str | None  # As the job's pods see it.
    metrics: dict[str, float]
    holder_metrics: dict[str, float] | None
    has_run: bool
    overrides: dict[str, Any]  # What a sweep varied, without which the checkpoint may not load.

    def beats(self, value: float) -> bool:
        own = self.metrics[self.metric]
        return own > value if self.maximizes else own < value


async def candidate_of(
    ctx: Context, job_id: str, conn_id: str, source: str | None, metrics: Any, holder_metrics: Any, **goal: Any
) -> Candidate:
    """`source` and `metrics` default to the job's checkpoint and its metrics."""
    attempt = await ctx.store.latest_attempt(job_id)
    attempt = await ctx.store.attempt(attempt.cached_from) if attempt.cached_from else attempt
    status, job = await ctx.store.query(job_status, attempt.id, ctx.now()), job_of(attempt)
    if status["state"] != "COMPLETE":
        raise Refused(f"Job {attempt.id} is {status['state']}. Only a complete job's model is registered.")
    if not (path := source or status["checkpoint"]):
        raise Refused(f"Job {attempt.id} hands on no checkpoint. Give the job `checkpoint`, or this task `source`.")
    return Candidate(
        attempt.id,
        source=job.location_of(path),
        checkpoint=status["checkpoint"],
        metrics=_with(goal["metric"], status["metrics"] if metrics is None else metrics, "The model"),
        holder_metrics=_with(goal["metric"], holder_metrics, "holder_metrics") if holder_metrics else None,
        has_run=bool(job.tracking and job.tracking.mlflow == conn_id),
        overrides=await _varied_in(ctx, job),
        **goal,
    )


async def _varied_in(ctx: Context, job: TaoJob) -> dict[str, Any]:
    if not is_sweep_id(job.parent_job) or not (number := job.tags.get("trial", "")).isdecimal():
        return {}
    sweep = await ctx.store.sweep(str(job.parent_job))
    return overrides_of(sweep.search.space, sweep.trials[int(number)].params)


def _with(metric: str, metrics: Any, whose: str) -> dict[str, float]:
    if not isinstance(metrics, Mapping):
        raise InvalidInput(f"Metrics are a mapping, such as a job's XCom `metrics`, not a {type(metrics).__name__}.")
    finite = {name: value for name, value in metrics.items() if isinstance(value, int | float) and math.isfinite(value)}
    if metric not in finite:
        raise Refused(f"{whose} has no finite {metric}, only {', '.join(finite) or 'no metrics'}. Correct `metric`.")
    return finite


async def promote(ctx: Context, conn_id: str, model: Candidate, log: LogFn) -> dict[str, Any]:
    async with connect(conn_id) as mlflow:
        await mlflow.create_if_absent("registered-models/create", name=model.name)
        version = await _register(ctx, mlflow, model)
        holder, value = await _holder(mlflow, model.name, model.alias), model.metrics[model.metric]
        rival = holder if holder and holder["version"] != version else None
        to_beat = _value_of(rival, model) if rival else None
        mark = partial(PromotedModel, conn_id, mlflow.url, model.name)
        if rival and rival["job_id"]:  # It may have been promoted before there were marks.
            await ctx.store.query(update_promoted, [mark(rival["version"], rival["job_id"], rival["source"] or "")])
        if promoted := to_beat is None or model.beats(to_beat):
            await _protect(ctx, mark(version, model.job_id, model.source))
            await mlflow.post("registered-models/alias", name=model.name, alias=model.alias, version=version)
    against = f", and version {rival['version']} has {to_beat:.6g}" if rival else ""
    verdict = "is now" if promoted else "does not become"
    log(f"Version {version} of {model.name} has {model.metric} {value:.6g}{against}. It {verdict} @{model.alias}.")
    return {"name": model.name, "version": version, "promoted": promoted, "value": value, "holder_value": to_beat}


async def _protect(ctx: Context, model: PromotedModel) -> None:
    """A deletion leaves its note and then looks for this mark, so one of the two sees the other."""
    await ctx.store.query(update_promoted, [model])
    if await ctx.store.call(ctx.store.blocking.removals.is_under_way, model.job_id):
        raise Unavailable(f"Job {model.job_id} is being deleted for its age. The next try shows whether it stays.")
    attempt = await ctx.store.attempt(model.job_id)
    if attempt.results_deleted and is_within(model.source, job_of(attempt).location_of(attempt.results_dir)):
        raise Refused(f"The results of job {attempt.id} were deleted, and with them {model.source}. Run the job again.")


async def holder_of(conn_id: str, name: str, alias: str) -> dict[str, Any] | None:
    async with connect(conn_id) as mlflow:
        return await _holder(mlflow, name, alias)


async def _holder(mlflow: Mlflow, name: str, alias: str) -> dict[str, Any] | None:
    found = await mlflow.find("registered-models/get", name=name)
    aliases = found["registered_model"].get("aliases", ()) if found else ()
    if not (version := next((each["version"] for each in aliases if each["alias"] == alias), None)):
        return None
    described: Json = (await mlflow.find("model-versions/get", name=name, version=version))["model_version"]
    tags = by_key(described.get("tags"))
    metrics: dict[str, float] = {}
    for key, text in tags.items():
        with suppress(ValueError):
            metrics |= {key.removeprefix(_METRIC_TAG): float(text)} if key.startswith(_METRIC_TAG) else {}
    own = {"job_id": tags.get("tao.job_id"), "checkpoint": tags.get("tao.checkpoint"), "metrics": metrics}
    own["overrides"] = {}
    with suppress(ValueError):
        own["overrides"] = json.loads(tags.get("tao.overrides", "{}"))
    return {"name": name, "version": str(version), "source": described.get("source"), **own}


async def _register(ctx: Context, mlflow: Mlflow, model: Candidate) -> str:
    """The same file of the same job is the same version."""
    key = hashlib.sha256(repr((model.name, model.job_id, model.source)).encode()).hexdigest()[:32]
    found = await mlflow.find("model-versions/search", filter=f"tags.`tao.key` = '{key}'")
    if versions := [int(each["version"]) for each in found.get("model_versions", ())]:
        return str(min(versions))
    tags = {"tao.key": key, "tao.job_id": model.job_id, "tao.checkpoint": model.checkpoint}
    tags["tao.overrides"] = json.dumps(model.overrides)
    tags |= {f"{_METRIC_TAG}{name}": repr(value) for name, value in model.metrics.items()}
    run = {"run_id": run_id} if model.has_run and (run_id := await track(ctx, model.job_id)) else {}
    made = await mlflow.post("model-versions/create", name=model.name, source=model.source, tags=pairs(tags), **run)
    return str(made["model_version"]["version"])


def _value_of(holder: dict[str, Any], model: Candidate) -> float:
    if model.holder_metrics:
        return model.holder_metrics[model.metric]
    tag = valid_name(f"{_METRIC_TAG}{model.metric}")
    if (value := holder["metrics"].get(tag.removeprefix(_METRIC_TAG))) is None:
        raise Refused(
            f"Version {holder['version']} of {model.name} holds @{model.alias}, and its {model.metric} is not known, "
            f"so the alias stays. Give this task `holder_metrics`, or that version the tag {tag}."
        )
    return float(value)
