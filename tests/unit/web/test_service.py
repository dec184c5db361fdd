import asyncio
from types import SimpleNamespace

import pytest

from tao_airflow.kube import client
from tao_airflow.state.sites import ClusterRef
from tao_airflow.web.service import Service


@pytest.mark.parametrize(("error", "is_lost"), [(client.TransientApiError, True), (client.CredentialsFailed, False)])
def test_only_a_cluster_that_was_asked_counts_as_lost(error, is_lost):
    async def ping():
        raise error("No answer.")

    service = Service()
    service.ctx = SimpleNamespace(clusters={ClusterRef(): SimpleNamespace(ping=ping)})
    assert bool(asyncio.run(service.lost_contact(ClusterRef(), within=60))) == is_lost
