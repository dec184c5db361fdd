"""Airflow's machinery behind `@task`."""

from collections.abc import Callable, Mapping
from typing import Any

from airflow.sdk.bases.decorator import _TaskDecorator


def task_decorator(
    function: Callable[..., Any],
    operator_class: type,
    arguments: dict[str, Any],
    *,
    merge: Callable[[Mapping[str, Any], Mapping[str, Any]], dict[str, Any]],
    mapped_defaults: Mapping[str, Any],
) -> Any:
    """`merge` lays the arguments of `.override()` over the earlier ones. A mapped task gets no class's defaults."""

    class Decorator(_TaskDecorator[Any, Any, Any]):
        def override(self, **kwargs: Any) -> Any:
            return super().override(**merge(self.kwargs, kwargs))

        def _expand(self, *args: Any, **kwargs: Any) -> Any:
            output: Any = super()._expand(*args, **kwargs)
            for name, value in mapped_defaults.items():
                output.operator.partial_kwargs.setdefault(name, value)
            return output

    own = merge({}, arguments)
    unrolls = {"multiple_outputs": given} if (given := own.pop("multiple_outputs", None)) is not None else {}
    return Decorator(function=function, operator_class=operator_class, kwargs=own, **unrolls)
