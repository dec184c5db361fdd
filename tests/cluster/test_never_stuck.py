"""A full store, a refused clean-up and a lost cluster. The many cases are in `tests/unit/engine`."""

import json

import pytest

from tests.support.fault_proxy import Fault
from tests.support.small_disk import filled, small_disk
from tests.support.tao import HELD
from tests.support.waiting import eventually


def test_cancel_frees_the_gpus_while_the_store_is_full_or_down_and_that_is_recorded_later(tao, tmp_path):
    with small_disk(tmp_path / "store") as store:
        tao.configure(store=store)
        jobs = [tao.launch(HELD, infra_retries=1, secrets={"KEY": "env:PATH"}) for _ in range(2)]
        for job_id in jobs:
            tao.wait_for_pods(job_id, "Running")
        with filled(store):
            assert "not recorded yet" in tao.cli("cancel", jobs[0]).stdout
            tao.configure(store=store / ".ballast")
            assert "not recorded yet" in tao.cli("cancel", jobs[1]).stdout
            eventually(lambda: not tao.space.get("pods"), 90, "the pods to be gone")

        tao.configure(store=store)
        tao.cli("gc")
        for job_id in jobs:
            assert [tao.status(job_id)[key] for key in ("id", "state", "reason")] == [job_id, "CANCELED", "Canceled"]
            assert tao.logs(job_id).startswith("started\n")
        tao.assert_clean()


@pytest.mark.extended
def test_a_refused_clean_up_leaves_the_job_complete(tao, proxy):
    job_id = tao.launch(secrets={"KEY": "env:PATH"})
    proxy.decide = lambda request: request.method in ("PATCH", "DELETE") and Fault(403, "See the guidelines.")
    status = tao.json("status", job_id, "--wait")
    assert (status["state"], "See the guidelines" in status["warnings"][0]) == ("COMPLETE", True)
    tao.cli("gc", code=1)

    proxy.decide = lambda request: None
    tao.cli("gc")
    tao.assert_clean()


def test_a_patch_for_a_job_with_another_uid_does_nothing(tao):
    job_id = tao.launch(HELD)

    async def patch(ctx, log):
        api = ctx.clusters[tao.store.attempt(job_id).cluster]
        await api.patch("Job", tao.space.name, job_id, {"spec": {"suspend": True}}, uid="another")

    tao.start(patch).result()
    assert not tao.space.get("job", job_id)["spec"]["suspend"]


@pytest.mark.extended
def test_a_job_whose_cluster_is_gone_reads_unknown_until_it_is_closed_by_force(tao, proxy):
    job_id = tao.launch(HELD)
    eventually(lambda: tao.status(job_id)["state"] == "RUNNING", interval=0.5)
    tao.configure(outage_timeout=1)
    proxy.decide = lambda request: Fault(503)
    assert tao.status(job_id)["state"] == tao.json("list")[0]["state"] == "UNKNOWN"
    assert f"cancel {job_id} --force" in tao.cli("cancel", job_id, code=1).stderr
    assert [tao.json("cancel", job_id, "--force")[key] for key in ("state", "reason")] == ["CANCELED", "ClusterGone"]
    assert json.loads(tao.cli("gc", "--json").stdout)["chores"][0]["failed"] is False

    tao.configure(outage_timeout=60)
    proxy.decide = lambda request: None
    tao.cli("gc")
    tao.assert_clean()


def test_force_stops_a_job_as_usual_where_its_cluster_answers(tao):
    assert tao.json("cancel", tao.launch(HELD), "--force")["reason"] == "Canceled"
    tao.assert_clean()


@pytest.mark.extended
def test_results_that_another_job_reached_through_a_link_are_not_deleted(tao):
    first = tao.run(results_dir="/data/a")["id"]
    (tao.space.volume / "link").symlink_to("a")
    second = tao.run(results_dir="/data/link/b")["id"]
    assert f"results of job {second}" in tao.cli("delete-results", first, "--yes", code=1).stderr
    assert "/data/link is a link" in tao.cli("delete-results", second, "--yes", code=1).stderr
    assert (tao.space.volume / "a/b/tao-logs" / second).exists()
