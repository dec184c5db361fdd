"""A search over a job, in one task."""

from typing import TYPE_CHECKING, Any

from tao_airflow.compat.operators import is_being_unmapped
from tao_airflow.configuration import default_deferrable
from tao_airflow.errors import about
from tao_airflow.loading.sweeps import LoadedSweep, SweepFields, check_fields, load_sweep
from tao_airflow.operators.base import JobSpecOperator

if TYPE_CHECKING:
    from tao_airflow.operators.steps.steps import Steps

_SEARCH_KEYS = ("space", "metric", "direction", "trials", "parallel", "max_gpu_hours", "early_stop", "seed")


class TaoSweepOperator(JobSpecOperator):
    """Runs a job many times with other values, stops the bad trials early, and returns the sweep's result.

    The XComs `job_id`, `checkpoint`, `metrics` and `overrides` are the best trial's. The sweep's keys are templated.

    :param job: A TaoJob, a dict, a job file's path or an XCom.
    :param space: What is varied, as in `{"spec": {"train.optim.lr": {"low": 1e-5, "high": 1e-2, "log": True}}}`.
    :param metric: What trials are compared by. By default the TAO network's main metric.
    :param direction: `maximize` or `minimize`. It is known for a loss, and for a TAO network's metrics.
    :param trials: How many to start at most.
    :param parallel: How many run at once.
    :param max_gpu_hours: The most that all trials together may use.
    :param early_stop: Stop a trial whose metric is behind the better trials'.
    :param seed: For the sampler. By default a random one.
    :param deferrable: Wait in the triggerer, and hold no worker slot.
    """

    template_fields = (*JobSpecOperator.template_fields, *_SEARCH_KEYS)  # type: ignore[assignment]
    cancel_on_kill = True
    _job_runs = False

    def __init__(
        self,
        *,
        space: Any,
        trials: Any,
        metric: Any = None,
        direction: Any = None,
        parallel: Any = 1,
        max_gpu_hours: Any = None,
        early_stop: Any = True,
        seed: Any = None,
        deferrable: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.space, self.trials, self.metric, self.direction = space, trials, metric, direction
        self.parallel, self.max_gpu_hours, self.early_stop, self.seed = parallel, max_gpu_hours, early_stop, seed
        self.deferrable = default_deferrable() if deferrable is None else deferrable
        self._resolve_absent_results_to_none()
        if not is_being_unmapped(self):
            with about(f"Task {self.task_id}"):
                self._fields(draft=True)

    def _fields(self, *, draft: bool) -> SweepFields:
        given = {key: self._unredacted.get(key, getattr(self, key)) for key in _SEARCH_KEYS}
        return check_fields({"job": self.job, **given}, draft=draft)

    async def _run(self, steps: "Steps") -> dict[str, Any]:
        def load() -> LoadedSweep:
            return load_sweep(self._fields(draft=False), self._load(steps.context))

        sweep = await steps.sweep.watch(await steps.sweep.find_or_open(load, self._conn_id))
        return await steps.sweep.hand_on(sweep, self._overrides_in(steps.context))
