"""From a trained model to a version in MLflow's registry."""

from typing import TYPE_CHECKING, Any

from tao_airflow.errors import InvalidInput
from tao_airflow.job.documents.formats import parse_literal
from tao_airflow.job.documents.nested import is_unresolved
from tao_airflow.operators.base import JobIdOperator
from tao_airflow.state.ids import check_id
from tao_airflow.training.directions import direction_of

if TYPE_CHECKING:
    from tao_airflow.operators.steps.steps import Steps


class TaoPromoteOperator(JobIdOperator):
    """Registers a job's model in MLflow, and moves `alias` to it if it beats the version that holds the alias.

    Returns `name`, `version`, `promoted`, `value` and `holder_value`. All arguments are templated.

    :param job_id: The job that trained the model.
    :param name: The registered model. It is made if there is none.
    :param metric: What the two are compared by. A tie leaves the alias where it is.
    :param direction: `maximize` or `minimize`. It is known for usual names, such as a loss or an accuracy.
    :param source: The model's file, such as a pipeline's `onnx_file`. By default the job's checkpoint.
    :param metrics: The model's metrics, such as a pipeline's. By default the job's.
    :param holder_metrics: The holder's metrics on the same data. By default those with which it was registered.
    :param mlflow_conn_id: An HTTP Connection with MLflow's address.
    """

    template_fields = (  # type: ignore[assignment]
        *("job_id", "name", "alias", "metric", "direction"),
        *("source", "metrics", "holder_metrics", "mlflow_conn_id"),
    )

    def __init__(
        self,
        *,
        name: Any,
        metric: Any,
        alias: Any = "champion",
        direction: Any = None,
        source: Any = None,
        metrics: Any = None,
        holder_metrics: Any = None,
        mlflow_conn_id: Any = "mlflow_default",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.name, self.metric, self.alias, self.direction = name, metric, alias, direction
        self.source, self.metrics, self.holder_metrics = source, metrics, holder_metrics
        self.mlflow_conn_id = mlflow_conn_id
        # An XCom can turn out to be None, and the job's own must not then take its place.
        self._given = [key for key in ("source", "metrics") if getattr(self, key) is not None]
        if metric and isinstance(metric, str) and not any(map(is_unresolved, (metric, direction))):
            self._maximizes()

    def _maximizes(self) -> bool:
        direction = str(self.direction or "").strip().lower() or direction_of(str(self.metric))
        if direction not in ("maximize", "minimize"):
            raise InvalidInput(
                f"Task {self.task_id}: direction must say whether to maximize or minimize {self.metric}."
            )
        return direction == "maximize"

    async def _run(self, steps: "Steps") -> dict[str, Any]:
        if absent := [
            key for key in ("name", "metric", "alias", *self._given) if getattr(self, key) in (None, "", "None")
        ]:
            raise InvalidInput(f"{absent[0]} has no value. Check the task or the template that gives it.")
        await steps.push(job_id=check_id(self.job_id))
        metrics = {key: _mapping(getattr(self, key), key) for key in ("metrics", "holder_metrics")}
        goal = {"name": str(self.name), "alias": str(self.alias), "metric": self.metric, "maximizes": self._maximizes()}
        return await steps.promote(self.job_id, self.mlflow_conn_id, source=self.source, **metrics, **goal)


def _mapping(value: Any, name: str) -> Any:
    """Jinja renders a mapping as text."""
    return parse_literal(value or "None", name) if isinstance(value, str) else value
