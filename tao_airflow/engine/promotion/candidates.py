"""The model that a task wants to promote, and where its score comes from."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tao_airflow.context import Context
from tao_airflow.engine.promotion.evaluations import Model, basis_of, data_of, digest_of, trains
from tao_airflow.errors import InvalidInput, Refused
from tao_airflow.job.documents.nested import Json
from tao_airflow.job.model import TaoJob
from tao_airflow.job.values import normal_path
from tao_airflow.loading.sweeps import overrides_of
from tao_airflow.reporting.status import job_status
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.ids import check_id, is_sweep_id
from tao_airflow.state.stored_job import job_of
from tao_airflow.training.pipeline.threshold import told

_MAX_DATA_SETS = 8  # Of a score's, so that it fits in a tag.


@dataclass(frozen=True)
class Goal:
    conn_id: str
    name: str
    alias: str
    metric: str
    maximizes: bool
    minimum: float | None = None
    upload: bool = True

    def is_better(self, value: float, other: float) -> bool:
        return value > other if self.maximizes else value < other


@dataclass(frozen=True)
class Candidate:
    goal: Goal
    training: Attempt
    model: Model
    metrics: dict[str, float]
    scorer: Attempt | None  # The job that measured its score, if that is known.
    holder_metrics: dict[str, float] | None

    @property
    def value(self) -> float:
        return self.metrics[self.goal.metric]

    @property
    def source(self) -> str:
        """Its place, as a URI."""
        return job_of(self.training).location_of(self.model.paths["source"])

    @property
    def key(self) -> str:
        """The same file of the same job is the same version."""
        return hashlib.sha256(repr((self.goal.name, self.training.id, self.source)).encode()).hexdigest()[:32]

    @property
    def evaluation(self) -> Attempt | None:
        """The job that can be run again for another model."""
        scorer = self.scorer
        is_apart = scorer and scorer.id != self.training.id and not trains(job_of(scorer))
        return scorer if is_apart else None

    @property
    def bases(self) -> list[str]:
        """Two tasks that were given the same `holder_metrics` have measured alike."""
        metric, is_training = self.goal.metric, not self.evaluation
        own = [basis_of(self.scorer, self.model, metric, is_training=is_training)] if self.scorer else []
        return own + ([digest_of(metric, self.holder_metrics)] if self.holder_metrics else [])

    def score(self, value: float, scorer: Attempt | None) -> Json:
        """As a version keeps it, for its own value or for that of its rival on the same data."""
        data = data_of(self.scorer, self.model)[:_MAX_DATA_SETS] if self.scorer else []
        about = {"job_id": scorer and scorer.id, "data": {each.source[-300:]: each.fingerprint for each in data}}
        return {"metric": self.goal.metric, "value": value, **about}

    def wins_against(self, value: float | None) -> bool:
        """None stands for no holder."""
        if value is not None:
            return self.goal.is_better(self.value, value)
        return self.goal.minimum is None or not self.goal.is_better(self.goal.minimum, self.value)


async def candidate_of(
    ctx: Context,
    job_id: str,
    goal: Goal,
    *,
    source: str | None = None,
    evaluation: str | None = None,
    metrics: Any = None,
    holder_metrics: Any = None,
) -> Candidate:
    """`source` defaults to the job's checkpoint, and `metrics` to those of the evaluation, or else of the job."""
    training, status = await _maker_of(ctx, job_id)
    if not (path := source or status["checkpoint"]):
        raise Refused(f"Job {training.id} hands on no checkpoint. Give the job `checkpoint`, or this task `source`.")
    if not isinstance(path, str) or not (path.startswith("/") or "://" in path):
        raise InvalidInput(f"source is {path!r}. Give a path on one of the job's volumes, or an address in a bucket.")
    path = path.rstrip("/") if "://" in path else normal_path(path)
    paths = {"checkpoint": status["checkpoint"], "source": path, "results": training.results_dir}
    measured = [*([await _maker_of(ctx, check_id(evaluation))] if evaluation else []), (training, status)]
    whose = f"Job {measured[0][0].id}" if metrics is None else "The model"
    metrics = finite_metrics(goal.metric, measured[0][1]["metrics"] if metrics is None else metrics, whose)
    job = job_of(training)
    return Candidate(
        goal,
        training,
        Model({role: each for role, each in paths.items() if each}, await _varied_in(ctx, job), job),
        metrics,
        next((each for each, said in measured if said["metrics"].get(goal.metric) == metrics[goal.metric]), None),
        finite_metrics(goal.metric, holder_metrics, "holder_metrics") if holder_metrics else None,
    )


async def complete_job(ctx: Context, job_id: str) -> tuple[Attempt, Json]:
    attempt = await ctx.store.latest_attempt(job_id)
    status = await ctx.store.query(job_status, attempt.id, ctx.now())
    if status["state"] != "COMPLETE":
        raise Refused(f"Job {attempt.id} is {status['state']}. Only a complete job's model and score are registered.")
    return attempt, status


async def _maker_of(ctx: Context, job_id: str) -> tuple[Attempt, Json]:
    """For a cached job, the one that did the work."""
    attempt, status = await complete_job(ctx, job_id)
    return await complete_job(ctx, attempt.cached_from) if attempt.cached_from else (attempt, status)


async def _varied_in(ctx: Context, job: TaoJob) -> dict[str, Any]:
    if not is_sweep_id(job.parent_job) or not (number := job.tags.get("trial", "")).isdecimal():
        return {}
    sweep = await ctx.store.sweep(str(job.parent_job))
    return overrides_of(sweep.search.space, sweep.trials[int(number)].params)


def finite_metrics(metric: str, metrics: Any, whose: str) -> dict[str, float]:
    if not isinstance(metrics, Mapping):
        raise InvalidInput(f"Metrics are a mapping, such as a job's XCom `metrics`, not a {type(metrics).__name__}.")
    finite = {name: value for name, value in metrics.items() if isinstance(value, int | float) and math.isfinite(value)}
    if metric not in finite:
        raise Refused(f"{whose} has no finite {metric}, {told(finite)}. Correct `metric`.")
    return finite
