import asyncio

import pytest

from tao_airflow.engine.logs import collector
from tests.support.fake.world import simulate
from tests.support.scenarios import run_to_end


@pytest.mark.parametrize("pause", [1, 2.5, 3.5, 6])
def test_the_last_point_before_a_silence_is_saved_and_told_whenever_it_comes(monkeypatch, pause):
    save = collector.save_progress

    async def save_slowly(*arguments):
        await asyncio.sleep(1)
        await save(*arguments)

    async def scenario(world):
        lines, command = [], f"echo step 1; sleep {pause}; echo step 2; sleep 900"
        job_id = await world.submit(command, log_metrics={"step": r"step (\d+)"})
        watcher = asyncio.ensure_future(world.run(lambda ctx: run_to_end(ctx, job_id, lines.append)))
        await asyncio.sleep(60)
        assert [str(line) for line in lines if "Progress" in str(line)][-1] == "Progress: step 2"
        await watcher

    monkeypatch.setattr(collector, "save_progress", save_slowly)
    simulate(scenario)
