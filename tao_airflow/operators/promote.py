"""From a trained model to a version in MLflow's registry."""

import math
import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from airflow.sdk import XComArg

from tao_airflow.configuration import default_deferrable
from tao_airflow.errors import InvalidInput
from tao_airflow.job.documents.formats import parse_literal
from tao_airflow.job.documents.nested import is_unresolved
from tao_airflow.operators.base import JobIdOperator, TaoTask
from tao_airflow.state.ids import check_id
from tao_airflow.training.metric_names import direction_of

if TYPE_CHECKING:
    from tao_airflow.operators.steps.steps import Steps

_ALIAS = re.compile(r"(?!(?i:latest|v\d+)$)[\w-]{1,255}")  # MLflow's rule.


class TaoPromoteOperator(JobIdOperator):
    """Registers a job's model in MLflow, and moves `alias` to it if it beats the version that holds the alias.

    Returns `name`, `version`, `promoted`, `value` and `holder_value`. All arguments but the two switches are templated.

    :param job_id: The job that trained the model.
    :param name: The registered model. It is made if there is none.
    :param metric: What the two are compared by. A tie leaves the alias where it is.
    :param direction: `maximize` or `minimize`. It is known for usual names, such as a loss or an accuracy.
    :param evaluation: The job that measured `metric`, such as a pipeline's. It is run again for a holder that has no
        score from the same data. By default the job whose XCom `metrics` is, or else the one that trained.
    :param minimum: The worst value with which a model takes an alias that nobody holds.
    :param source: The model's file or folder, such as a pipeline's `onnx_file`. By default the job's checkpoint.
    :param metrics: The model's metrics. By default the evaluation's.
    :param holder_metrics: The holder's metrics on the same data, if you evaluate it yourself.
    :param upload: Copy the model to MLflow's artifacts. Without that MLflow has only its address, and cannot serve it.
    :param mlflow_conn_id: An HTTP Connection with MLflow's address.
    :param deferrable: Wait for the holder's evaluation in the triggerer, and hold no worker slot.
    """

    template_fields = (  # type: ignore[assignment]
        *("job_id", "name", "alias", "metric", "direction", "evaluation", "minimum"),
        *("source", "metrics", "holder_metrics", "mlflow_conn_id"),
    )
    promotes = True
    cancel_on_kill = True

    def __init__(
        self,
        *,
        name: Any,
        metric: Any,
        alias: Any = "champion",
        direction: Any = None,
        evaluation: Any = None,
        minimum: Any = None,
        source: Any = None,
        metrics: Any = None,
        holder_metrics: Any = None,
        upload: bool = True,
        mlflow_conn_id: Any = "mlflow_default",
        deferrable: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.name, self.metric, self.alias, self.direction = name, metric, alias, direction
        self.source, self.metrics, self.holder_metrics = source, metrics, holder_metrics
        self.evaluation, self.minimum = _job_behind(metrics) if evaluation is None else evaluation, minimum
        self.upload, self.mlflow_conn_id = upload, mlflow_conn_id
        self.deferrable = default_deferrable() if deferrable is None else deferrable
        if not is_unresolved(minimum):
            self._minimum()
        # An XCom can turn out to be None, and the job's own must not then take its place.
        self._given = [key for key in ("source", "metrics", "evaluation", "minimum") if getattr(self, key) is not None]
        if metric and isinstance(metric, str) and not any(map(is_unresolved, (metric, direction))):
            self._maximizes()
        self._check_names()

    def _check_names(self) -> None:
        """MLflow would refuse them only after the training."""
        name, alias = (None if is_unresolved(each) else str(each) for each in (self.name, self.alias))
        if name and re.search("[/:]", name):
            raise InvalidInput(f"Task {self.task_id}: name is {name!r}, but MLflow allows no / or : in it. Use a dash.")
        if alias and not _ALIAS.fullmatch(alias):
            raise InvalidInput(
                f"Task {self.task_id}: alias is {alias!r}. MLflow allows letters, digits, _ and -, and keeps `latest` "
                "and names like `v1` for itself. Use one such as champion."
            )

    def _maximizes(self) -> bool:
        direction = str(self.direction or "").strip().lower() or direction_of(str(self.metric))
        if direction not in ("maximize", "minimize"):
            raise InvalidInput(
                f"Task {self.task_id}: direction must say whether to maximize or minimize {self.metric}."
            )
        return direction == "maximize"

    def _minimum(self) -> float | None:
        with suppress(TypeError, ValueError):
            if self.minimum is None or math.isfinite(float(self.minimum)):
                return None if self.minimum is None else float(self.minimum)
        raise InvalidInput(f"Task {self.task_id}: minimum is {self.minimum!r}, and must be a number.")

    async def _run(self, steps: "Steps") -> dict[str, Any]:
        from tao_airflow.engine.promotion.candidates import Goal, candidate_of  # noqa: PLC0415

        if absent := [
            key for key in ("name", "metric", "alias", *self._given) if getattr(self, key) in (None, "", "None")
        ]:
            raise InvalidInput(f"{absent[0]} has no value. Check the task or the template that gives it.")
        self._check_names()
        await steps.push(job_id=check_id(self.job_id))
        metrics = {key: _mapping(getattr(self, key), key) for key in ("metrics", "holder_metrics")}
        named = self.mlflow_conn_id, str(self.name), str(self.alias), self.metric
        goal = Goal(*named, self._maximizes(), self._minimum(), self.upload)
        given = {"source": self.source, "evaluation": self.evaluation, **metrics}
        return await steps.promote(await candidate_of(steps.ctx, self.job_id, goal, **given))


def _job_behind(metrics: Any) -> XComArg | None:
    is_ours = isinstance(getattr(metrics, "operator", None), TaoTask) and getattr(metrics, "key", None) == "metrics"
    if not is_ours:
        return None
    # A pipeline's threshold hands on the metrics too, and its `job_id` is the training.
    return XComArg(
        metrics.operator, "evaluation" if "evaluation" in getattr(metrics.operator, "handed_on", ()) else "job_id"
    )


def _mapping(value: Any, name: str) -> Any:
    """Jinja renders a mapping as text."""
    return parse_literal(value or "None", name) if isinstance(value, str) else value
