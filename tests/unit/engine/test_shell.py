"""What a shell refuses before it reaches a pod. `tests/cluster` runs the shell itself."""

import pytest

from tao_airflow.engine.inspection.shell import run_command
from tao_airflow.errors import InvalidInput
from tests.support.fake.world import simulate


@pytest.mark.parametrize("rank", [-1, 1])
def test_a_rank_that_the_job_lacks_is_refused(rank):
    async def scenario(world):
        job_id = await world.open("sleep 1")
        with pytest.raises(InvalidInput, match=f"has no rank {rank}. Its ranks are 0 to 0"):
            await run_command(world.admin, job_id, rank, ["true"], world.log)
        await world.cancel(job_id)

    simulate(scenario)
