"""Jobs whose inputs, results and store are all in one cloud."""

import pytest

from tao_airflow_sandbox import images
from tests.support.tiers import extended
from tests.support.waiting import eventually


@pytest.fixture
def cloud(request, tao, sandbox, monkeypatch):
    server = request.getfixturevalue(request.param)
    server.limits_writes = True
    monkeypatch.setenv("AIRFLOW_CONN_RECORDS", server.connection())
    monkeypatch.setenv("AIRFLOW_CONN_LAKE", server.connection(f"http://{sandbox.expose(server.port)}"))
    server.records = server.bucket()
    tao.configure(store=f"{server.scheme}://records@{server.records}/tao")
    yield server
    tao.close()


@pytest.mark.parametrize("cloud", ["gcs", extended("azurite")], indirect=True)
def test_an_evicted_job_resumes_its_results_are_deleted_and_no_key_shows(tao, cloud):
    url = f"{cloud.scheme}://{(bucket := cloud.bucket())}"
    cloud.put(bucket, "set/a.txt", b"an input\n")
    # Only the first attempt is slow. Checkpoints are rare, so the one to resume from is that saved on SIGTERM.
    command = 'cat /inputs/set/a.txt; echo "key: $GOOGLE_SERVICE_ACCOUNT_KEY$AZURE_STORAGE_ACCOUNT_KEY"; '
    command += "[ -e {results_dir}/train/dino_model_latest.pth ] && pace=0 || pace=3; "
    command += "dino train -e {config_path} stand_in.seconds_per_epoch=$pace"
    fields = {"inputs": {"/inputs/set": f"{url}/set/"}, "results_root": f"{url}/results", cloud.conn_key: "lake"}
    spec = {"train": {"num_epochs": 60, "checkpoint_interval": 60}}
    watcher = tao.watch(first := tao.launch(command, image=images.TRAINER, spec=spec, volumes=[], **fields))
    watcher.wait_for("Epoch 0")
    eventually(lambda: any(name.endswith(".log") for name in cloud.contents(bucket)), 90, "an upload during the run")
    seen = tao.space.kubectl("get", "jobs,pods,configmaps,events", "-o", "json")
    tao.evict(tao.pods(first)[0])
    status = tao.status(watcher.result().id)

    assert (status["state"], status["attempt"]) == ("COMPLETE", 2)
    assert status["checkpoint"] == f"{url}/results/{first}/train/dino_model_latest.pth"
    assert "an input\nkey: ***\n" in (log := tao.logs(first))
    assert "Epoch 0:" not in log
    stored = b"".join([*cloud.contents(bucket).values(), *cloud.contents(cloud.records).values()])
    assert cloud.secret not in seen + watcher.log + stored.decode(errors="replace")

    tao.cli("delete-results", first, "--yes")
    assert list(cloud.contents(bucket)) == ["set/a.txt"]
    tao.assert_clean()


@pytest.mark.parametrize("cloud", ["minio", extended("gcs"), extended("azurite")], indirect=True)
def test_the_log_of_a_job_that_nobody_watched_is_recovered_from_the_bucket(tao, cloud):
    job_id = tao.launch("seq 500", results_root=f"{cloud.scheme}://{cloud.bucket()}", **{cloud.conn_key: "lake"})
    (pod,) = tao.wait_for_pods(job_id, "Succeeded")
    eventually(lambda: tao.space.get("job", job_id)["status"].get("completionTime"), what="the Job to complete")
    tao.space.kubectl("delete", "pod", pod["metadata"]["name"])

    assert tao.watch(job_id).result().outcome.state == "COMPLETE"
    assert tao.logs(job_id).split() == [str(number) for number in range(1, 501)]
    tao.assert_clean()
