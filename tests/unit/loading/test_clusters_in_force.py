"""Which Connections are asked before a job is planned."""

import json

import pytest
from click.testing import CliRunner

from tao_airflow.cli import main
from tao_airflow.errors import Unavailable
from tao_airflow.kube import training_runtimes
from tao_airflow.settings import Settings
from tao_airflow.state.lease import Host


@pytest.fixture
def find(monkeypatch):
    class Cluster:
        def __init__(self, ref, *_):
            self.name = ref.conn_id

        async def get(self, *_):
            if self.name == "down":
                raise Unavailable("It is down.")
            return None if self.name == "bare" else {"on": self.name}

        async def close(self):
            pass

    monkeypatch.setattr(training_runtimes, "Client", Cluster)
    monkeypatch.setattr(training_runtimes, "Api", lambda client: client)
    runtimes = training_runtimes.runtimes_at("kubernetes_default", Settings(), Host.COMMAND)
    return lambda *clusters: runtimes("ClusterTrainingRuntime", "tao", "torch", list(clusters))


def test_a_runtime_comes_from_the_first_cluster_that_has_it(find):
    assert find() == {"on": "kubernetes_default"}
    assert find("down", "bare", "burst", "last") == {"on": "burst"}
    assert find("bare") == "not in the cluster either"
    with pytest.raises(Unavailable):
        find("down", "bare")


def test_an_option_that_contradicts_the_jobs_clusters_is_refused(tmp_path):
    job = {"image": "a:1", "command": "true", "results_root": "s3://lake/results", "clusters": ["on_prem", "burst"]}
    (path := tmp_path / "job.json").write_text(json.dumps(job))
    result = CliRunner().invoke(main, ["capacity", str(path), "--kubernetes-conn-id", "burst"])
    assert result.exit_code == 2
    assert "--set clusters=burst" in result.output
