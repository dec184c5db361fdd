import pytest
import yaml

from tao_airflow.engine import launching
from tao_airflow_sandbox import images
from tests.support.tao import HELD
from tests.support.tiers import extended
from tests.support.waiting import eventually

WHOLE_CLUSTER = {"num_nodes": 2, "gpu_count": 8, "nccl_probe": False}
VARIABLES = "$NODE_RANK $WORLD_SIZE $NNODES $NUM_GPU_PER_NODE $NPROC_PER_NODE $MASTER_ADDR $MASTER_PORT"


def test_ranks_get_both_conventions_and_can_reach_rank_0_at_once(tao):
    call = "until echo hello | nc $MASTER_ADDR $MASTER_PORT; do sleep 0.2; done 2>/data/errors"
    meet = f"if [ $NODE_RANK = 0 ]; then nc -l -p $MASTER_PORT; else {call}; fi"
    job_id = tao.run(f'echo "{VARIABLES}"; {meet}', **WHOLE_CLUSTER, master_port=23456)["id"]

    shape = f"2 2 8 8 {job_id}-0.{job_id} 23456"
    assert tao.logs(job_id) == f"[rank 0] 0 {shape}\n[rank 0] hello\n[rank 1] 1 {shape}\n"
    assert tao.logs(job_id, "--rank", "1") == f"1 {shape}\n"
    assert "bad address" not in (tao.space.volume / "errors").read_text()
    assert {pod.node for pod in tao.store.attempt(job_id).pods.values()} == {"gpu-1", "gpu-2"}
    tao.assert_clean()


def test_each_rank_of_a_tao_job_gets_a_writable_spec_that_agrees_with_the_job(tao):
    command = "dino train -e {config_path} && cp {config_path} /data/spec-$NODE_RANK"
    spec = {"train": {"num_epochs": 1, "num_gpus": 1}}
    assert tao.run(command, image=images.TRAINER, spec=spec, **WHOLE_CLUSTER)["state"] == "COMPLETE"
    for rank in (0, 1):
        train = yaml.safe_load((tao.space.volume / f"spec-{rank}").read_text())["train"]
        assert (train["num_nodes"], train["num_gpus"], train["gpu_ids"]) == (2, 8, list(range(8)))


@pytest.mark.extended
def test_the_command_waits_for_a_late_rank_and_the_job_is_not_running_meanwhile(tao):
    job_id = tao.open("echo ran", **WHOLE_CLUSTER)
    wrong = {"clusterIP": "None", "selector": {"job-name": "nobody"}}
    tao.space.apply({"apiVersion": "v1", "kind": "Service", "metadata": {"name": job_id}, "spec": wrong})
    tao.start(launching.launch, job_id).result()
    watcher = tao.watch(job_id)
    watcher.wait_for(f"waiting for {job_id}-0.{job_id} to resolve")
    assert "ran" not in tao.logs(job_id).split()

    tao.space.kubectl("patch", "service", job_id, "-p", f'{{"spec": {{"selector": {{"job-name": "{job_id}"}}}}}}')
    assert watcher.result().outcome.state == "COMPLETE"
    assert tao.logs(job_id).split().count("ran") == 2


@pytest.mark.extended
def test_a_rank_outwaits_start_timeout_for_a_peer_that_is_only_slow(tao):
    job_id = tao.launch("echo ran", **WHOLE_CLUSTER, queue={"kueue": "none"}, start_timeout=10)
    holder = tao.wait_for_pods(tao.submit(HELD, gpu_count=8), "Running")
    tao.space.kubectl("patch", "job", job_id, "--type=merge", "-p", '{"spec": {"suspend": false}}')
    [early] = tao.wait_for_pods(job_id, "Running")
    assert early["spec"]["nodeName"] != holder[0]["spec"]["nodeName"]
    # It says so after 15 s.
    eventually(lambda: "waiting for" in tao.space.kubectl("logs", early["metadata"]["name"]), 90, interval=1)
    tao.release()
    assert tao.watch(job_id).result().outcome.state == "COMPLETE"


@pytest.mark.extended
def test_a_rank_that_never_resolves_is_named(tao):
    no_dns = {"spec": {"dnsPolicy": "None", "dnsConfig": {"nameservers": ["127.0.0.1"]}}}
    status = tao.run(**WHOLE_CLUSTER, start_timeout=15, pod_overlay=no_dns)
    assert (status["reason"], status["err_class"]) == ("PeerNotFound", "ERR_INFRA")
    assert f"{status['id']}-0.{status['id']}" in status["message"]


@pytest.mark.parametrize("end", ["crash", extended("deadline")])
def test_all_four_logs_survive_the_deletion_of_siblings(tao, end):
    crash = "until [ $(ls /data/up-* | wc -l) = 4 ]; do sleep 0.1; done; echo 'ValueError: bad batch'; exit 9"
    start = "trap 'echo bye; exit 0' TERM; echo hi $NODE_RANK; touch /data/up-$NODE_RANK"
    command = f"{start}; if [ $NODE_RANK-{end} = 2-crash ]; then {crash}; fi; sleep 600 & wait"
    limit = {"run_timeout": 25} if end == "deadline" else {}
    status = tao.run(command, num_nodes=4, nccl_probe=False, infra_retries=3, **limit)

    expected = ("RunTimeout", status["rank"]) if end == "deadline" else ("Traceback", 2)
    assert (status["state"], status["reason"], status["rank"], status["attempt"]) == ("ERROR", *expected, 1)
    for rank in range(4):
        last = "ValueError: bad batch" if (end, rank) == ("crash", 2) else "bye"
        assert tao.logs(status["id"], "--rank", str(rank)) == f"hi {rank}\n{last}\n"
    tao.assert_clean()


@pytest.mark.extended
def test_evicting_one_rank_restarts_the_whole_group_after_the_old_pods_are_gone(tao):
    slow_exit = "trap 'sleep 2; rm /data/alive-$HOSTNAME; exit 1' TERM"
    alone = "if ls /data/alive-* 2>/dev/null | grep -v $TAO_JOB_ID; then exit 9; fi"
    command = f"{slow_exit}; {alone}; touch /data/alive-$HOSTNAME; {HELD}"
    job_id = tao.submit(command, num_nodes=2, nccl_probe=False, infra_retries=1)
    watcher = tao.watch(job_id)
    for rank in (0, 1):
        watcher.wait_for(f"[rank {rank}] started")
    tao.evict(tao.pods(job_id)[1])
    watcher.wait_for("Starting attempt 2")
    tao.release()

    assert (watcher.result().outcome.state, watcher.result().number) == ("COMPLETE", 2)
    first = tao.status(job_id, "--exact")
    assert (first["reason"], first["rank"], first["results_dir"]) == ("Evicted", 1, watcher.result().results_dir)
    tao.assert_clean()


def test_a_partly_placed_job_gives_its_gpus_back_and_spends_no_retry(tao):
    tao.configure(gang_timeout=3)
    holder = tao.submit(HELD, gpu_count=8)
    tao.wait_for_pods(holder, "Running")
    job_id = tao.submit_past_gate("echo ran >>/data/runs", **WHOLE_CLUSTER, infra_retries=0)
    watcher = tao.watch(job_id)
    watcher.wait_for("PENDING PartlyPlaced: 1 of 2 ranks")
    watcher.wait_for("Capacity: later")
    eventually(lambda: not tao.pods(job_id), what="the placed rank to give its GPUs back")
    assert tao.status(job_id)["reason"] == "Yielded"
    assert "RUNNING" not in [each.state for each in tao.store.record(job_id).transitions]

    tao.release()
    assert (watcher.result().id, watcher.result().outcome.state) == (job_id, "COMPLETE")
    assert (tao.space.volume / "runs").read_text() == "ran\nran\n"


@pytest.mark.extended
def test_four_whole_cluster_jobs_submitted_together_all_finish(tao):
    tao.configure(gang_timeout=4)
    job_ids = [tao.open("echo $TAO_JOB_ID >>/data/runs", **WHOLE_CLUSTER) for _ in range(4)]
    for launch in [tao.start(launching.submit, job_id) for job_id in job_ids]:  # As from stores of their own.
        launch.result()
    watchers = [tao.watch(job_id) for job_id in job_ids]

    assert [(run.id, run.outcome.state) for run in (each.result(300) for each in watchers)] == [
        (job_id, "COMPLETE") for job_id in job_ids
    ]
    assert sorted((tao.space.volume / "runs").read_text().split()) == sorted(job_ids * 2)


def test_the_probe_is_unchecked_and_not_passed_in_an_image_without_pytorch(tao):
    result = tao.cli("submit", tao.file(num_nodes=2), "--wait")
    assert "NCCL probe: unchecked" in result.stderr
    eventually(lambda: len(tao.space.get("jobs")) == 1, what="the probe's Job to expire")
