import asyncio
from collections import Counter
from unittest.mock import AsyncMock, Mock

from tao_airflow.state.sites import ClusterRef
from tao_airflow.web import cluster


def test_a_job_that_two_connections_see_holds_its_gpus_once(monkeypatch):
    job = Mock(id="half-placed", state="PENDING", num_nodes=2, gpu_count=4, helpers=(), submitted_at="", task=None)
    job.configure_mock(working_gpus=1, idle_gpu_hours=0, gpu_hours=0, **{"is_unwatched.return_value": False})
    service = AsyncMock(**{"index.entries.return_value": ([job], None), "waiting.return_value": {}})
    service.ctx.now = lambda: 0
    service.ctx.store.known_namespaces.return_value = [(ClusterRef("vision"), "a"), (ClusterRef("speech"), "b")]
    monkeypatch.setattr(cluster, "_cluster", AsyncMock(side_effect=lambda *_: {"held": Counter({job.id: 4})}))
    monkeypatch.setattr(cluster.bad_nodes, "list_blamed", AsyncMock(return_value=[]))

    shown = asyncio.run(cluster.show_cluster(service, Mock()))
    assert (shown["gpu_use"]["held"], [each["job_id"] for each in shown["waiting"]]) == (4, [job.id])
