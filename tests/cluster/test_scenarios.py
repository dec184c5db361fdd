"""The scenarios that the unit tests run on a fake cluster, here on the real one."""

import asyncio

import pytest

from tao_airflow.configuration import read_settings
from tao_airflow.context import open_context
from tao_airflow.kube.api import ClusterPool
from tao_airflow.kube.client import Client
from tao_airflow.state.lease import Host
from tao_airflow.state.sites import ClusterRef
from tao_airflow_sandbox import images
from tests.support.scenarios import SCENARIOS, World


class SandboxWorld(World):
    image = images.BUSYBOX

    def __init__(self, space):
        super().__init__()
        self.namespace, self.claim = space.name, space.claim
        self.admin = open_context(Host.WORKER, read_settings())
        self.admin.clusters = ClusterPool(lambda _: Client(ClusterRef("admin"), "test", 60))

    def context(self):
        return open_context(Host.WORKER)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_the_real_cluster_tells_the_same_story(tao, monkeypatch, scenario):
    monkeypatch.setenv("AIRFLOW_CONN_ADMIN", f"kubernetes://?kube_config_path={tao.space.sandbox.kubeconfig}")

    async def main():
        world = SandboxWorld(tao.space)
        async with world.admin:
            await scenario(world)
            await world.assert_clean()
            assert len(await world.admin.store.ids()) >= SCENARIOS[scenario]

    asyncio.run(main())
