import asyncio
import base64

import pytest

from tao_airflow.engine import launching
from tao_airflow.state.task_ref import TaskRef
from tests.support.fake.api_server import failure
from tests.support.fake.world import simulate


@pytest.mark.parametrize(("may_delete", "value"), [(True, b"rotated"), (False, b"first")])
def test_after_a_long_wait_a_job_starts_with_new_credentials_or_else_with_its_old(monkeypatch, may_delete, value):
    async def scenario(world):
        monkeypatch.setenv("ROTATING_KEY", "first")
        job_id = await world.open("sleep 1", secrets={"KEY": "env:ROTATING_KEY"})
        task = TaskRef("", "dag", "run", "train")
        await world.admin.store.update_attempt(job_id, lambda attempt: setattr(attempt, "origin", task))
        await world.run(lambda ctx: launching.ensure_secret(ctx, job_id))
        monkeypatch.setenv("ROTATING_KEY", "rotated")
        await asyncio.sleep(700)
        world.intercept = lambda method, path: method == "DELETE" and not may_delete and failure(403)
        await world.launch(job_id)
        world.intercept = lambda method, path: None
        (secret,) = world.api.objects["secrets"].values()
        assert base64.b64decode(secret["data"]["KEY"]) == value
        assert (await world.watch(job_id)).outcome.state == "COMPLETE"

    simulate(scenario)
