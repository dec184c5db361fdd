"""A job on two real clusters. `tests/unit/engine/test_clusters.py` has the many cases."""

import json
import re

import pytest

from tao_airflow_sandbox import launch
from tests.support.tao import leftovers
from tests.support.two_sandboxes import TRAINING, TwoSandboxes
from tests.support.waiting import eventually


@pytest.mark.extended
def test_a_job_passes_over_a_full_cluster_and_another_outlives_a_lost_one(sandbox, minio, tmp_path):
    with launch.running(tmp_path / "burst") as burst, TwoSandboxes(tmp_path, sandbox, burst, minio, 15) as both:
        on_prem, empty = both.spaces["on_prem"], both.fill_on_prem()
        process, job_id = both.submit(TRAINING)
        assert process.wait(180) == 0, both.log
        status = json.loads(both.cli("status", job_id, "--json"))
        assert (status["cluster"], on_prem.get("jobs")) == ("burst", [])
        assert "quota" in status["passed_over"]["on_prem"].lower()

        empty()
        process, job_id = both.submit(TRAINING)
        eventually(lambda: both.checkpoints(job_id), 120, "a checkpoint in the bucket")
        both.cut_off_on_prem()
        assert process.wait(300) == 0, both.log
        status = json.loads(both.cli("status", job_id, "--json"))
        assert (status["cluster"], status["attempt"]) == ("burst", 2)
        steps = [int(step) for step in re.findall(r"step (\d+) on burst", both.cli("logs", status["id"]))]
        assert steps[0] > 1
        assert both.bucket.get(status["checkpoint"]) == f"{steps[-1]} burst\n".encode()

        def old_pods_end():
            [pod] = on_prem.get("pods", selector=f"job-name={job_id}")
            return pod["status"]["containerStatuses"][0]["state"].get("terminated")

        assert "note=Replaced" in eventually(old_pods_end, 60, "the old pod to give way")["message"]
        assert max(both.checkpoints(job_id), key=lambda name: int(name[:-3])) == f"{steps[-1]}.pt"
        both.reconnect_on_prem()
        both.cli("gc")
        for space in both.spaces.values():
            eventually(lambda space=space: not leftovers(space), 60, "the clean-up")
        assert on_prem.get("job", job_id) is None
        assert both.cli("list").splitlines()[0].endswith("CLUSTER")
        assert {row["cluster"] for row in json.loads(both.cli("usage", "--by", "cluster", "--json"))} == set(
            both.spaces
        )
