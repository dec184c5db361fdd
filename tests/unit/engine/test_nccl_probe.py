"""The order of the probe's trials. `tests/torch` runs the probe itself."""

import asyncio
from types import SimpleNamespace

import pytest

from tao_airflow.engine.helper_jobs import nccl_probe
from tao_airflow.state.attempt_parts import ArchiveState
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.pod_facts import PodFacts
from tests.support.fake.world import simulate

WORKAROUND = {"NCCL_SOCKET_IFNAME": "eth0"}


@pytest.mark.parametrize(("plain_hangs", "settings", "trials_later"), [(1, {}, 0), (99, WORKAROUND, 3)])
def test_a_workaround_needs_a_second_hang_and_is_remembered_briefly(monkeypatch, plain_hangs, settings, trials_later):
    trials = []

    async def run(*_, preparation):
        trials.append(nccl_env := preparation.nccl_env)
        hangs = not nccl_env and trials.count({}) <= plain_hangs
        outcome = Outcome("ERROR", "NcclTransport", "") if hangs else Outcome("COMPLETE", "Completed", "")
        return SimpleNamespace(
            outcome=outcome, archive=ArchiveState(), pods={node: PodFacts(node, 0, node) for node in "ab"}
        )

    async def scenario(world):
        attempt, job = await world.admin.store.attempt(await world.open("sleep 1")), world.job("sleep 1")
        for _ in range(2):
            assert await nccl_probe.probe_nccl(world.admin, attempt, job, world.log) == settings
            assert (trials, "much slower" in world.lines[-1]) == ([{}, WORKAROUND, {}], bool(settings))
        await asyncio.sleep(3601)
        await nccl_probe.probe_nccl(world.admin, attempt, job, world.log)
        assert len(trials) == 3 + trials_later
        await world.cancel(attempt.id)

    monkeypatch.setattr(nccl_probe, "run_prerequisite", run)
    simulate(scenario)
