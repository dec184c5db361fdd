"""NVIDIA's TAO in the sandbox, for what depends on how it really ends."""

import json
import re
import signal

import psutil
import pytest
import yaml

from tao_airflow.store.progress import read_progress
from tao_airflow.training.metrics.curves import curves
from tao_airflow_sandbox import images
from tests.support import tao_data
from tests.support.waiting import eventually

EPOCHS = 12
PATIENCE = 600


def trainer_of(job_id):
    """The process below TAO's launcher. The sandbox's processes can be seen from the host."""
    found = [
        process
        for process in psutil.process_iter(["cmdline", "environ"])
        if "--config-name" in (process.info["cmdline"] or ())
        and (process.info["environ"] or {}).get("TAO_JOB_ID") == job_id
    ]
    return min(found, key=psutil.Process.create_time)  # Its data loaders are later copies of it.


@pytest.mark.extended
@pytest.mark.parametrize("in_last_batch", [False, True])
def test_a_training_outlives_an_eviction_and_an_interruption(real_tao, tao, in_last_batch):
    """dino cannot resume from a stop in an epoch's last batch."""
    spec = tao_data.write("dino", tao.space.volume / "set", "/data/set", epochs=EPOCHS)
    first = tao.submit("dino train -e {config_path}", image=images.TAO, spec=spec, checkpoint="best")
    watcher, status_file = tao.watch(first), tao.space.volume / "results" / first / "train/status.json"

    def lines():
        return [json.loads(line) for line in status_file.read_text().split("\n")[:-1]] if status_file.exists() else []

    def await_two_epochs_after(starts):
        """Returns how often the training has started by then."""

        def trained():
            _, *runs = json.dumps(lines()).split("Starting Training Loop")
            return len(runs) > starts and runs[-1].count("Train metrics") >= 2 and len(runs)

        return eventually(trained, PATIENCE, f"two epochs after start {starts}", interval=0.1)

    starts = await_two_epochs_after(0)
    trainer, [log] = trainer_of(first), status_file.parents[1].glob("tao-logs/*/*.log")

    def shows_last_batch():
        return re.search(rb"Epoch \d+:[^\n]* 1/2 [^\n]*$", log.read_bytes().rpartition(b"\r")[2])

    cpu_at_bar = {}

    def computes_last_batch():
        """The bar shows already while the trainer waits for that batch."""
        if not (bar := shows_last_batch()):
            return False
        used = trainer.cpu_times().user
        return used > cpu_at_bar.setdefault(bar[0].partition(b":")[0], used) + 0.015  # Two clock ticks.

    def suspended():
        """So that it cannot finish before the eviction arrives. The wrapper wakes it."""
        if in_last_batch and not computes_last_batch():
            return None
        trainer.suspend()
        pods = tao.pods(first)
        # It may have got further between the look and the signal.
        return pods if not in_last_batch or shows_last_batch() else trainer.resume()

    tao.evict(eventually(suspended, PATIENCE, interval=0.01)[0])
    await_two_epochs_after(starts)
    second = tao.store.latest_attempt(first).id
    trainer_of(second).send_signal(signal.SIGTERM)

    status = tao.status(watcher.result(PATIENCE).id)
    assert [tao.status(job_id, "--exact")["reason"] for job_id in (first, second)] == ["Evicted", "Interrupted"]
    assert all("Execution status: PASS" in tao.logs(job_id, "--exact") for job_id in (first, second))
    fallbacks = watcher.log.count("so it is tried again from the checkpoint before")
    assert (status["state"], status["attempt"]) == ("COMPLETE", 3 + fallbacks)
    assert fallbacks or not in_last_batch
    assert fallbacks or "FAILURE" not in [line["status"] for line in lines()]
    assert [line["epoch"] for line in lines() if "epoch" in line].count(0) == 1

    plotted = curves(read_progress(tao.store, status["id"]))
    assert status["progress"]["step"] == status["progress"]["max_step"] > EPOCHS
    assert plotted["x"] == list(range(EPOCHS))
    assert None not in plotted["series"]["train_loss"]
    assert f"/model_epoch_{status['checkpoint_epoch']:03d}_step_" in status["checkpoint"]
    assert status["metrics"] == {name: values[status["checkpoint_epoch"]] for name, values in plotted["series"].items()}
    tao.assert_clean()


@pytest.mark.extended
def test_a_spec_mistake_is_refused_or_else_explained(real_tao, tao):
    job = {"image": images.TAO, "spec": {"train": {"optim": {"lrr": 0.1}}}}
    command = "classification_pyt train -e {config_path}"
    assert "Did you mean train.optim.lr?" in tao.cli("submit", tao.file(command, **job), code=2).stderr
    assert tao.space.get("jobs") == []

    submitted = tao.cli("submit", tao.file(command, **job, tao_version="custom"))
    assert "Did you mean train.optim.lr?" in submitted.stderr
    status = tao.status(tao.watch(submitted.stdout.strip()).result(PATIENCE).id)
    assert (status["reason"], status["attempt"]) == ("SpecError", 1)
    assert status["message"].endswith("Key 'lrr' not in 'OptimConfig' full_key: train.optim.lrr")


@pytest.mark.extended
def test_a_sweep_finds_its_metric_and_hands_on_the_best_checkpoint(real_tao, tao):
    spec = tao_data.write("classification_pyt", tao.space.volume / "set", "/data/set")
    job = tao.job("classification_pyt train -e {config_path}", image=images.TAO, spec=spec)
    space = {"spec": {"train.optim.lr": {"low": 1e-5, "high": 1e-2, "log": True}}}
    (file := tao.folder / "sweep.json").write_text(json.dumps({"job": job, "space": space, "trials": 2}))
    result = tao.json("sweep", str(file), "--wait")

    assert (result["metric"], result["direction"]) == ("val_acc_1", "maximize")
    assert result["best"]["value"] == max(trial["value"] for trial in result["trials"])
    for trial in result["trials"]:
        checkpoint = tao.space.volume / trial["checkpoint"].removeprefix("/data/")
        used = yaml.safe_load(checkpoint.with_name("experiment.yaml").read_text())
        assert (trial["state"], float(used["train"]["optim"]["lr"])) == ("COMPLETE", trial["params"]["train.optim.lr"])
        assert checkpoint.exists()
