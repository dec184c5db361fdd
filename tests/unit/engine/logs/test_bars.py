"""Progress bars, whose line the container runtime holds back."""

import asyncio

import pytest

from tao_airflow.reporting.status import job_status
from tao_airflow.training.metrics.curves import curves
from tests.support.fake.world import simulate

PATTERNS = {"step": r"(\d+)/40 ", "loss": r"loss=(\d+)"}


def a_bar(job_id, steps):
    """A state every ten seconds, of which the wrapper tells. The line itself comes only at its end."""
    line, statements = "", []
    for clock, step in enumerate(steps):
        line += f"\r{(state := f'{step}/40 [{clock} s, loss={step}]')}"
        statements += ["sleep 10", f"echo @tao-status:{job_id}@b{len(line)} {state}"]
    return "; ".join([*statements, f"echo {line}"])


@pytest.mark.parametrize(
    ("steps", "reason"), [(range(1, 41), "Completed"), ([*range(1, 21), *[20] * 20], "ProgressTimeout")]
)
def test_a_bar_that_moves_is_progress_and_one_that_only_redraws_its_clock_is_a_hang(steps, reason):
    async def scenario(world):
        world.controllers.command_of = lambda pod: a_bar(pod["metadata"]["labels"]["job-name"], steps)
        job_id = await world.submit("train", log_metrics=PATTERNS, progress_timeout=50, infra_retries=0)
        store, watching = world.admin.store.blocking, asyncio.ensure_future(world.watch(job_id))
        await asyncio.sleep(108)
        status = job_status(store, job_id, world.now())
        assert (status["progress"], status["metrics"]) == ({"step": 10}, {"loss": 10})
        assert (await watching).outcome.reason == reason
        if reason == "Completed":
            history = store.progress(job_id)
            assert curves(history)["x"] == list(steps)
            assert [point["at"] - history[0]["at"] for point in history] == list(range(0, 400, 10))

    simulate(scenario)
