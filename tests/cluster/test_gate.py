"""Sharing a cluster: order, packing, quotas and preemption, against the real scheduler."""

import signal

from tao_airflow.engine import launching
from tests.support.builders import priority_class, quota
from tests.support.scenarios import run_to_end
from tests.support.tao import HELD
from tests.support.waiting import eventually

WHOLE_CLUSTER = {"num_nodes": 2, "gpu_count": 8, "nccl_probe": False}


def test_the_command_line_queues_in_order_shows_each_place_and_cancels(tao, background):
    def submit(name, **fields):
        return tao.submit(f"[ $NODE_RANK = 1 ] || echo {name} >>/data/order", **fields)

    tao.configure(probe_paths=False)
    holders = [tao.submit(HELD, gpu_count=2) for _ in range(2)]
    assert len({tao.wait_for_pods(holder, "Running")[0]["spec"]["nodeName"] for holder in holders}) == 1

    file = tao.file("[ $NODE_RANK = 1 ] || echo large >>/data/order", **WHOLE_CLUSTER)
    interrupted = tao.spawn("submit", file, "--wait")
    large = interrupted.stdout.readline().strip()
    assert any("Position 1 in the queue" in line for line in interrupted.stderr)
    interrupted.send_signal(signal.SIGINT)
    assert interrupted.wait(60) == 130
    unwanted, small = submit("unwanted"), submit("small", secrets={"KEY": "env:PATH"})
    assert [(each["position"], each["id"]) for each in tao.json("queue")] == [(1, large), (2, unwanted), (3, small)]
    assert "Jobs ahead of it need the same nodes" in tao.cli("queue").stdout
    assert tao.json("cancel", unwanted)["state"] == "CANCELED"
    assert {job["id"]: job["position"] for job in tao.json("list") if job["position"]} == {large: 1, small: 2}
    assert len(tao.space.get("jobs")) == 2

    assert tao.status(submit("urgent", priority=1), "--wait")["state"] == "COMPLETE"
    tao.release()
    tao.wait_for_pods(small, "Succeeded")
    assert (tao.space.volume / "order").read_text().split() == ["urgent", "large", "small"]
    tao.cli("gc")
    tao.assert_clean()


def test_jobs_under_a_quota_wait_for_it_beyond_start_timeout(tao):
    tao.space.apply(quota({"requests.nvidia.com/gpu": 8}))
    eventually(lambda: tao.space.get("resourcequota", "team")["status"].get("used"))
    runs = [tao.start(_run, tao.open(HELD, gpu_count=4, start_timeout=20)) for _ in range(4)]
    eventually(lambda: sum("under ResourceQuota team" in run.log for run in runs) == 2)
    eventually(lambda: sum("started" in run.log for run in runs) == 2)
    assert len(tao.space.get("jobs")) == 2
    tao.release()
    assert [run.result().outcome.state for run in runs] == ["COMPLETE"] * 4
    assert not any("QuotaExceeded" in run.log for run in runs)


def test_an_urgent_job_names_its_victim_which_waits_again_and_spends_no_retry(tao):
    tao.space.apply(priority_class(tao.space.name, 1000))
    assert "PriorityClass absent does not exist" in tao.cli("submit", tao.file(priority_class="absent"), code=1).stderr
    victim = tao.launch(HELD, **WHOLE_CLUSTER, infra_retries=1, grace_period=1)
    watcher = tao.watch(victim)
    watcher.wait_for("RUNNING")

    urgent = tao.cli("submit", tao.file(HELD, gpu_count=8, priority_class=tao.space.name))
    assert f"it would evict job {victim}" in urgent.stderr
    watcher.wait_for("Position 1 in the queue")
    tao.wait_for_pods(urgent.stdout.strip(), "Running")
    jobs = {job["metadata"]["name"] for job in tao.space.get("jobs", selector="tao-airflow/role=job")}
    assert jobs - {victim} == {urgent.stdout.strip()}  # The victim's ended Job may stay, but its retry has none.
    tao.release()
    last = watcher.result()
    assert (last.outcome.state, last.number, last.earlier.retries_used) == ("COMPLETE", 2, 0)


async def _run(ctx, job_id, log):
    await launching.launch(ctx, job_id, log)
    return await run_to_end(ctx, job_id, log)
