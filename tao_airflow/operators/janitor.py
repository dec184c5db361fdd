"""`tao-airflow gc` as a task, where it can also see which tasks have ended."""

from datetime import timedelta
from typing import TYPE_CHECKING, Any

from tao_airflow.model.errors import Refused
from tao_airflow.model.run import TaskRef
from tao_airflow.operators.base import TaoTask

if TYPE_CHECKING:
    from tao_airflow.operators.execution import Execution


class TaoJanitorOperator(TaoTask):
    """Settles stale records, ownerless objects and Jobs whose task has ended. Returns a line for each.

    :param dry_run: Only say what would be done. Templated.
    :param unsubmitted_after: How long a record may stay open without a Job.
    """

    template_fields = ("only_report",)

    def __init__(
        self, *, dry_run: Any = False, unsubmitted_after: timedelta = timedelta(days=1), **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.only_report = dry_run  # BaseOperator has a method named dry_run.
        self.unsubmitted_after = unsubmitted_after

    async def _run(self, execution: "Execution") -> list[str]:
        from tao_airflow.lifecycle.janitor import Janitor
        from tao_airflow.triggers.task_state import ENDED, state_of, task_ref

        this_airflow = task_ref(execution.context["ti"]).airflow

        async def task_end(task: TaskRef) -> str | None:
            state = await state_of(task) if task.airflow == this_airflow else None
            return state if state in ENDED else None

        dry_run = str(self.only_report).strip().lower() not in ("false", "0", "no", "none", "")
        limit = self.unsubmitted_after.total_seconds()
        chores = await Janitor(execution.site, dry_run=dry_run, unsubmitted_after=limit, task_end=task_end).sweep()
        for chore in chores:
            execution.say(f"{'Would: ' * dry_run}{chore}")
        if skipped := [str(chore) for chore in chores if chore.failed]:
            raise Refused("\n  ".join(["Some things could not be settled.", *skipped]))
        return [str(chore) for chore in chores]
