"""The condition that a model must meet to go on in a pipeline, such as `test_mAP >= 0.4`."""

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tao_airflow.errors import InvalidInput, Refused
from tao_airflow.training.metric_names import metric_matches

_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_CONDITION = re.compile(r"([^<>=]{1,200})([<>]=?)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)\s*", re.ASCII)


def told(metrics: Mapping[str, float]) -> str:
    """What there is in place of a missing metric."""
    return f"only {', '.join(metrics)}" if metrics else "nor any other metric (a job reports them in $TAO_METRICS_FILE)"


class Threshold(NamedTuple):
    metric: str
    comparison: str
    limit: float

    def __str__(self) -> str:
        return f"{self.metric} {self.comparison} {self.limit}"

    def check_known(self, patterns: Sequence[str]) -> None:
        """`patterns` are the metrics that the stages before it report; none means that they are not known."""
        if patterns and not any(metric_matches(self.metric, pattern) for pattern in patterns):
            raise InvalidInput(
                f"The threshold is on {self.metric}, but the stages before it report {', '.join(patterns)}. "
                "Use one of these, or list yours in network={'metrics': ...}."
            )

    def is_met(self, metrics: Mapping[str, float]) -> bool:
        if self.metric not in metrics:
            raise Refused(
                f"The threshold {self} cannot be judged: the model has no finite {self.metric}, {told(metrics)}. "
                "Correct the threshold and clear this task; training is kept."
            )
        return bool(_COMPARISONS[self.comparison](metrics[self.metric], self.limit))


def read_threshold(text: Any) -> Threshold:
    found = _CONDITION.fullmatch(text) if isinstance(text, str) else None
    if not found or not found[1].strip():
        raise InvalidInput(
            "threshold must be a metric, one of >=, >, <= and <, and a number with a decimal point, not a comma. "
            f"Write it like 'test_mAP >= 0.4', not {repr(text)[:80]}."
        )
    return Threshold(found[1].strip(), found[2], float(found[3]))
