"""Ended attempts get into the ledger once, with their price, whatever goes wrong."""

import pytest

from tao_airflow.engine.usage import record_usage
from tao_airflow.training.progress import own_gpu_seconds
from tests.support.fake.world import simulated


async def hours_of_team(world, team="default"):
    return sum((await world.admin.store.team_hours()).get(team, {}).values())


@simulated
async def test_an_ended_job_counts_once_for_its_team(world):
    attempt = await world.watch(await world.submit("sleep 3600", gpu_count=2))
    await record_usage(world.admin, attempt)
    assert await hours_of_team(world) == pytest.approx(own_gpu_seconds(attempt, 0) / 3600, abs=1e-5)
    assert await hours_of_team(world) == pytest.approx(2, abs=0.01)
