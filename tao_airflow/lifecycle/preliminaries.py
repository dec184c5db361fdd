"""Runs a helper that must succeed before its job may start."""

from collections.abc import Callable

from tao_airflow.lifecycle.helpers import open_helper
from tao_airflow.lifecycle.site import Say, Site
from tao_airflow.lifecycle.stopping import failing_cleanly, stop
from tao_airflow.lifecycle.submission import submit
from tao_airflow.lifecycle.watcher import watch
from tao_airflow.model.job import TaoJob
from tao_airflow.model.run import Role, Run

_DISRUPTIONS = ("Evicted", "Preempted", "NodeLost", "PodDeleted", "PodLost", "AdmissionError")
_TRIES = 3


async def run_preliminary(
    site: Site, parent: Run, role: Role, key: str, make: Callable[[str], TaoJob], say: Say, **fields: object
) -> Run:
    """The helper, settled. It borrows its job's Secret, and is stopped when its job is."""
    for attempt in range(_TRIES):
        shared = {"secret": parent.secret, "masked": parent.masked}
        helper = await open_helper(site, parent, role, f"{key}/{attempt}", make, **shared, **fields)

        def adopt(run: Run, helper_id: str = helper.id) -> None:
            run.helpers = [*dict.fromkeys([*run.helpers, helper_id])]

        if outcome := (await site.update(parent.id, adopt)).outcome:
            return await stop(site, helper.id, outcome)
        async with failing_cleanly(site, helper.id):
            await submit(site, helper)
        helper = await watch(site, helper.id, lambda line: say(f"[{role}] {line}"))
        if helper.outcome and helper.outcome.reason not in _DISRUPTIONS:
            break
    return helper
