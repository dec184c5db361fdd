"""`tao-airflow gc` as a task, where it can also see which tasks have ended."""

from datetime import timedelta
from typing import TYPE_CHECKING, Any

from tao_airflow.errors import Refused
from tao_airflow.operators.base import TaoTask
from tao_airflow.supervisor.gc_actions import GcOptions

if TYPE_CHECKING:
    from tao_airflow.operators.steps.steps import Steps


class TaoJanitorOperator(TaoTask):
    """Cleans up stale records, ownerless objects and Jobs whose task has ended. Returns a line for each.

    It takes over the jobs that nobody watches, and then leaves them to a process in the background. It deletes
    the jobs that are older than `[tao] keep_for`.

    :param dry_run: Only say what would be done. Templated.
    :param unsubmitted_after: How long a record may stay open without a Job.
    :param watch_for: How long the task itself looks after those jobs. Raise it where no process outlives its task.
    """

    template_fields = ("only_report",)

    def __init__(
        self,
        *,
        dry_run: Any = False,
        unsubmitted_after: timedelta = timedelta(days=1),
        watch_for: timedelta = timedelta(seconds=30),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.only_report = dry_run  # BaseOperator has a method named dry_run.
        self.unsubmitted_after, self.watch_for = unsubmitted_after, watch_for

    async def _run(self, steps: "Steps") -> list[str]:
        dry_run = str(self.only_report).strip().lower() not in ("false", "0", "no", "none", "")
        actions = await steps.collect_garbage(
            GcOptions(dry_run, self.unsubmitted_after.total_seconds(), self.watch_for.total_seconds())
        )
        actions = [action for action in actions if dry_run or action.action != "keep"]  # They would recur at each run.
        for action in actions:
            steps.log(f"{'Would: ' * dry_run}{action}")
        if skipped := [str(action) for action in actions if action.failed]:
            raise Refused("\n  ".join(["Some things could not be cleaned up.", *skipped]))
        return [str(action) for action in actions]
