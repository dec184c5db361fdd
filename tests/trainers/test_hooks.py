"""Scripts that know nothing of the provider, with the real Trainer and the real Lightning, in pods."""

import pytest

from tao_airflow import TaoClient
from tests.support import trainers
from tests.support.tiers import extended
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("real_tao")
WATCHED = {"STEP_SECONDS": 0.1, "STEPS_FILE": "/data/steps"}


def strike_at(tao, job_id, step, fault, rank=-1):
    """Returns the status of the attempt that it has ended."""

    def has_reached():
        latest = tao.store.latest_attempt(job_id)
        assert not latest.outcome or latest.outcome.retriable, tao.logs(job_id)[-5000:]
        return max(trainers.steps_in(tao.space.volume / "steps"), default=0) >= step

    eventually(has_reached, 400, f"step {step}", interval=0.05)
    struck = tao.store.latest_attempt(job_id).id
    fault(sorted(tao.pods(struck), key=lambda pod: pod["metadata"]["name"])[rank])
    eventually(lambda: tao.store.attempt(struck).retried_by, 200, "a retry")
    return tao.status(struck, "--exact")


def finished(tao, watcher):
    status = tao.status(watcher.result(400).id)
    assert status["state"] == "COMPLETE", watcher.log[-5000:]
    return status


@pytest.mark.parametrize(
    ("command", "nodes", "transformers", "loss"),
    [
        ("torchrun with_trainer.py 2>&1 | tee -a /data/log", 2, 5, "loss"),
        ("python with_lightning.py", 2, 5, "train_loss"),
        extended("accelerate launch --cpu with_trainer.py", 2, 4, "loss"),
        extended("python with_trainer.py", 1, 4, "loss"),
        extended("python with_lightning.py", 1, 5, "train_loss"),
    ],
)
def test_an_eviction_loses_no_step_and_changes_no_weight(tao, command, nodes, transformers, loss):
    command = command.replace("accelerate launch", "python -m accelerate.commands.launch")
    undisturbed = finished(tao, tao.watch(tao.submit(command, num_nodes=nodes, **trainers.job(transformers))))
    watcher = tao.watch(job_id := tao.submit(command, num_nodes=nodes, **trainers.job(transformers, **WATCHED)))
    evicted = strike_at(tao, job_id, 28, tao.evict)
    status = finished(tao, watcher)

    assert (evicted["reason"], evicted["saved_on_stop"], status["attempt"]) == ("Evicted", True, 2)
    assert trainers.steps_in(tao.space.volume / "steps") == list(range(1, 81))
    (weights,) = trainers.weights_in(tao.logs(undisturbed["id"]))
    assert (trainers.weights_in(tao.logs(job_id)), weights.endswith(f"of {nodes} ranks")) == ({weights}, True)
    assert (status["warnings"], status["progress"]["step"], status["progress"]["max_step"]) == ([], 80, 80)
    curves = [TaoClient().curves(each["id"]) for each in (undisturbed, status)]
    steps = [{x for x, y in zip(each["x"], each["series"][loss], strict=True) if y is not None} for each in curves]
    assert all(each >= set(range(5, 81, 5)) for each in steps)

    def saves_of(each):
        results = tao.space.volume / each["results_dir"].removeprefix("/data/")
        found = [*results.glob("**/checkpoint-*"), *results.glob("**/*.ckpt")]
        return each["checkpoint"].removeprefix(each["results_dir"]), sorted({path.name for path in found})

    assert saves_of(status) == saves_of(undisturbed)
