"""`@task.tao`: a Python function as a job."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context
from airflow.sdk.bases.decorator import DecoratedOperator

from tao_airflow.compat.decorators import task_decorator
from tao_airflow.errors import InvalidInput
from tao_airflow.job.documents.nested import deep_merge
from tao_airflow.job.model import TaoJob
from tao_airflow.operators.base import RETRY_DEFAULTS
from tao_airflow.operators.job import TaoJobOperator

if TYPE_CHECKING:
    from tao_airflow.operators.steps.steps import Steps


class TaoFunctionOperator(DecoratedOperator, TaoJobOperator):
    """Returns what the function returned on rank 0. The job's id is in the XCom `job_id`."""

    custom_operator_name = "@task.tao"
    template_fields = (*DecoratedOperator.template_fields, *TaoJobOperator.template_fields)  # type: ignore[assignment]
    template_fields_renderers = DecoratedOperator.template_fields_renderers | TaoJobOperator.template_fields_renderers

    def __init__(self, *, job: Any = None, python: str = "python3", **kwargs: Any) -> None:
        super().__init__(job={} if job is None else job, **kwargs)
        self.python = python

    async def _run(self, steps: "Steps") -> Any:
        from tao_airflow.operators.steps.handing_on import returned_by  # noqa: PLC0415

        return await returned_by(steps, await super()._run(steps))

    def _overrides_in(self, context: Context) -> Any:
        # Loaded here, so that parsing a DAG stays cheap.
        from tao_airflow.loading.shipping.function import job_fields  # noqa: PLC0415
        from tao_airflow.pod.templates import script  # noqa: PLC0415

        overrides = super()._overrides_in(context)
        args, kwargs = (self._unredacted.get(name, getattr(self, name)) for name in ("op_args", "op_kwargs"))
        unfilled = list(inspect.signature(self.python_callable).parameters)[len(args) :]
        from_context = {name: value for name, value in context.items() if name in unfilled}
        arguments, allowed = {"args": list(args), "kwargs": from_context | kwargs}, overrides.get("allow_literals", ())
        own = job_fields(self.python_callable, arguments, script("function.py"), self.python, allowed)
        return deep_merge({"name": self.python_callable.__name__} | overrides, own)


def tao_task(python_callable: Callable[..., Any] | None = None, **arguments: Any) -> Any:
    """Runs a function as a job, once on each node. Its source is shipped, and its arguments and result are JSON.

    It takes a job's keys, such as `image` and `gpu_count`, and the arguments of TaoJobOperator.

    :param job: A TaoJob, a dict or a job file's path, over which the keys are laid.
    :param python: The interpreter in the image.
    """
    if python_callable is None:
        return partial(tao_task, **arguments)
    if not callable(python_callable):
        raise InvalidInput("@task.tao takes only named arguments, as in @task.tao(image=...).")
    return task_decorator(
        python_callable, TaoFunctionOperator, arguments, merge=_merged, mapped_defaults=RETRY_DEFAULTS
    )


def _merged(earlier: Mapping[str, Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """With the job's keys gathered in `overrides`. A `queue` that is plain text is Airflow's own, for its workers."""
    if "command" in arguments:
        raise InvalidInput(
            "@task.tao runs its function, and takes no `command`. Use `pre_commands`, or TaoJobOperator."
        )
    keys = {
        name: value
        for name, value in arguments.items()
        if name in TaoJob.model_fields and not (name == "queue" and isinstance(value, str))
    }
    overrides = {**earlier.get("overrides", {}), **arguments.get("overrides", {}), **keys}
    return {name: value for name, value in arguments.items() if name not in keys} | {"overrides": overrides}
