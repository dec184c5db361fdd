"""Scripts that know nothing of the provider, with the real Trainer and the real Lightning, in pods."""

import json
import re

import pytest

from tao_airflow import TaoClient
from tests.support import trainers
from tests.support.tiers import extended
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("real_tao")
KILL_PYTHON = 'for each in /proc/[0-9]*; do [ "$(cat $each/comm)" != python ] || kill -KILL ${each#/proc/}; done'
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


def run_folds(tao, framework, **fields):
    status = finished(tao, tao.watch(tao.submit(["python", "several_trainings.py", framework], **fields)))
    return status, re.findall(r"fold \d held out .*|weights \w+", tao.logs(status["id"], "--exact"))


@pytest.mark.parametrize(
    ("command", "nodes", "transformers", "loss"),
    [
        ("torchrun with_trainer.py --out $TAO_RESULTS_ROOT/out 2>&1 | tee -a /data/log", 2, 5, "loss"),
        ("python with_lightning.py --run_name $(cat /proc/sys/kernel/random/uuid)", 2, 5, "train_loss"),
        extended("python with_trainer.py", 1, 4, "loss"),
        extended("python with_lightning.py", 1, 5, "train_loss"),
    ],
)
def test_an_eviction_loses_no_step_and_changes_no_weight(tao, command, nodes, transformers, loss):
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


@pytest.mark.extended
@pytest.mark.parametrize("framework", ["with_lightning", "with_trainer"])
def test_each_of_a_scripts_trainings_ends_as_it_does_without_hooks_and_without_stops(tao, framework):
    _, plain = run_folds(tao, framework, **trainers.job(), framework_hooks=False)
    status, resumed = run_folds(tao, framework, **trainers.job(STOPS_IN="1 2"))
    assert (resumed, len(plain), status["attempt"], status["warnings"]) == (plain, 6, 3, [])
    assert "/fold-2" in status["checkpoint"]


@pytest.mark.extended
@pytest.mark.parametrize("framework", ["with_lightning", "with_trainer"])
def test_trainings_in_folders_with_random_names_each_resume_from_their_own(tao, framework):
    _, plain = run_folds(tao, framework, **trainers.job(), framework_hooks=False)
    status, resumed = run_folds(tao, framework, **trainers.job(STOPS_IN="1 2", DRAWS_NAMES=1))
    assert (resumed, status["attempt"], status["warnings"]) == (plain, 3, [])
    assert tao.logs(status["id"], "--exact").count("tao: resuming from") == 3


@pytest.mark.extended
@pytest.mark.parametrize("framework", ["with_lightning", "with_trainer"])
def test_a_script_that_passes_over_finished_trainings_resumes_the_right_one(tao, framework):
    _, plain = run_folds(tao, framework, **trainers.job(PASSES_OVER=1), framework_hooks=False)
    status, resumed = run_folds(tao, framework, **trainers.job(PASSES_OVER=1, STOPS_IN="1 2"))
    assert (resumed, status["attempt"], status["warnings"]) == (plain[-2:], 3, [])
    assert plain[3] in tao.logs(status["retry_of"], "--exact")
    assert tao.logs(status["id"], "--exact").count("tao: resuming from") == 1


@pytest.mark.extended
@pytest.mark.parametrize("script", ["with_trainer.py", "with_lightning.py"])
def test_a_training_with_a_random_name_resumes_and_chooses_the_same_best_checkpoint(tao, script):
    command = (
        f"name=$(cat /proc/sys/kernel/random/uuid); OUTPUT=$TAO_RESULTS_ROOT/$name python {script} --run_name $$-$name"
    )
    undisturbed = finished(tao, tao.watch(tao.submit(command, **trainers.job())))
    watcher = tao.watch(job_id := tao.submit(command, **trainers.job(**WATCHED)))
    strike_at(tao, job_id, 55, tao.evict)
    status = finished(tao, watcher)
    assert (trainers.steps_in(tao.space.volume / "steps"), status["warnings"]) == (list(range(1, 81)), [])
    assert trainers.weights_in(tao.logs(job_id)) == trainers.weights_in(tao.logs(undisturbed["id"]))
    assert status["checkpoint"].rpartition("/")[2] == undisturbed["checkpoint"].rpartition("/")[2]


@pytest.mark.extended
@pytest.mark.parametrize("script", ["with_trainer.py", "with_lightning.py"])
def test_a_fold_is_not_resumed_from_the_one_that_the_retry_passed_over(tao, script):
    """Only their data tell them apart."""
    fold = f"FOLD=$fold OUTPUT=$TAO_RESULTS_ROOT/$(cat /proc/sys/kernel/random/uuid) python {script}"
    stop = "touch /data/done-$fold; [ $fold = 2 ] || { kill $TAO_RUN_WRAPPER; sleep 300; }"
    command = f"for fold in 1 2; do [ ! -e /data/done-$fold ] || continue; {fold}; {stop}; done"
    status = finished(tao, tao.watch(tao.submit(command, **trainers.job(STEPS=20, STEPS_FILE="/data/steps"))))
    assert (status["attempt"], trainers.steps_in(tao.space.volume / "steps")) == (2, [*range(1, 21)] * 2)


@pytest.mark.extended
@pytest.mark.parametrize("script", ["with_trainer.py", "with_lightning.py"])
def test_a_crash_goes_back_only_to_the_hooks_timed_save(tao, script):
    def crash(pod):
        tao.space.kubectl("exec", pod["metadata"]["name"], "--", "sh", "-c", KILL_PYTHON)

    # So many faults make the interval a second. The script itself would first save at step 20, and waits before that.
    command = f"TAO_RUN_FAULTS='1 1000 0' exec python {script}"
    undisturbed = finished(tao, tao.watch(tao.submit(command, **trainers.job(), framework_hooks=False)))
    watcher = tao.watch(job_id := tao.submit(command, **trainers.job(**WATCHED, HOLDS_AT=19)))
    assert not strike_at(tao, job_id, 19, crash)["saved_on_stop"]
    finished(tao, watcher)
    step = int(re.findall(r"resuming from \S+/tao-checkpoints/\S+, at step (\d+)", tao.logs(job_id))[0])
    assert trainers.steps_in(tao.space.volume / "steps") == [*range(1, 20), *range(step + 1, 81)]
    assert trainers.weights_in(tao.logs(job_id)) == trainers.weights_in(tao.logs(undisturbed["id"]))


@pytest.mark.extended
def test_a_diverged_trainer_is_stopped_and_goes_on_from_before_with_the_best_checkpoints_metrics(tao):
    job = trainers.job(STEPS=2000, NAN_AT=47, STEP_SECONDS=0.05)
    status = tao.status(tao.watch(job_id := tao.submit("python with_trainer.py", **job)).result(400).id)
    assert (status["state"], status["reason"], status["attempt"], status["metrics"]) == ("ERROR", "Diverged", 1, {})
    assert status["progress"]["step"] < 1000
    step = int(status["checkpoint"].rpartition("-")[2])
    assert step in (20, 40)

    again = tao.json("rerun", job_id, "--resume", "--set=env_vars.NAN_AT=0", "--set=env_vars.STEPS=100", "--wait")
    assert f"{status['checkpoint']}, at step {step}" in tao.logs(again["id"])
    best = tao.space.volume / again["checkpoint"].removeprefix("/data/")
    saved = json.loads((best / "trainer_state.json").read_text())
    assert (again["state"], again["metrics"]["eval_loss"]) == ("COMPLETE", saved["log_history"][-1]["eval_loss"])


@pytest.mark.extended
def test_weights_that_became_nan_after_the_trainers_last_log_fail_the_job(tao):
    job = trainers.job(STEPS=23, NAN_AT=21, KEEPS_LAST=1)
    status = tao.status(tao.watch(tao.submit("python with_trainer.py", **job)).result(400).id)
    assert (status["reason"], status["checkpoint"]) == ("Diverged", f"{status['results_dir']}/out/checkpoint-20")


@pytest.mark.extended
def test_accelerate_launch_trains_as_one_job_and_resumes_through_a_bucket(tao, bucket):
    command = "python -m accelerate.commands.accelerate_cli launch --cpu with_trainer.py"
    watcher = tao.watch(job_id := tao.launch(command, num_nodes=2, **trainers.job(4, **WATCHED), **bucket.results))
    strike_at(tao, job_id, 45, tao.evict, rank=0)
    status = finished(tao, watcher)

    assert trainers.steps_in(tao.space.volume / "steps") == list(range(1, 81))
    assert [each[-10:] for each in trainers.weights_in(tao.logs(job_id, "--rank", "0"))] == ["of 2 ranks"]
    assert json.loads(bucket.get(f"{status['checkpoint']}/trainer_state.json"))["max_steps"] == 80
    stored = bucket.names(f"results/{job_id}/")
    assert {"out/checkpoint-80/rng_state_0.pth", "out/checkpoint-80/rng_state_1.pth"} <= set(stored)
    assert not [name for name in stored if name.startswith("tao-checkpoints/") and "/checkpoint-" in name]


@pytest.mark.extended
def test_checkpoints_that_a_retry_left_in_the_bucket_go_as_the_trainers_limit_says(tao, bucket):
    def evict_once_stored(pod):
        wanted = {f"out/checkpoint-{step}/trainer_state.json" for step in (20, 40)}
        eventually(lambda: wanted <= set(bucket.names(f"results/{job_id}/")), 200, "two checkpoints")
        (tao.space.volume / "go-on").touch()
        tao.evict(pod)

    fields = trainers.job(**WATCHED, KEEPS_LAST=1, HOLDS_AT=41, STEPS=100) | bucket.results
    watcher = tao.watch(job_id := tao.launch("python with_trainer.py", **fields))
    strike_at(tao, job_id, 41, evict_once_stored)
    finished(tao, watcher)
    folders = {name.rpartition("/")[0] for name in bucket.names(f"results/{job_id}/") if "/checkpoint-" in name}
    assert folders == {"out/checkpoint-80", "out/checkpoint-100"}


@pytest.mark.extended
@pytest.mark.parametrize("save_seconds", [1, 35])
def test_a_loop_of_its_own_saves_with_dcp_under_torchrun_for_as_long_as_it_needs(tao, save_seconds):
    fields = trainers.job(4, **WATCHED, SAVE_SECONDS=save_seconds) | {"num_nodes": 2, "checkpoint": "step-*"}
    watcher = tao.watch(job_id := tao.submit("torchrun with_dcp.py | tee /data/log", **fields))
    assert strike_at(tao, job_id, 5, tao.evict)["saved_on_stop"]
    status = finished(tao, watcher)
    assert trainers.steps_in(tao.space.volume / "steps") == list(range(1, 81))
    assert (status["metrics"], status["checkpoint"]) == ({"sum": sum(range(81))}, f"{status['results_dir']}/step-80")


@pytest.mark.extended
def test_a_checkpoint_that_looks_whole_and_does_not_load_gives_way_to_the_one_before(tao):
    def spoil_and_kill(pod):
        (folder,) = tao.space.volume.glob("results/*/out/checkpoint-40")
        (folder / "optimizer.pt").write_text("neither a zip file nor a pickle")
        tao.space.kubectl("exec", pod["metadata"]["name"], "--", "sh", "-c", KILL_PYTHON)

    watcher = tao.watch(job_id := tao.submit(["python", "with_trainer.py"], **trainers.job(**WATCHED)))
    strike_at(tao, job_id, 42, spoil_and_kill)
    status = finished(tao, watcher)
    assert "It had resumed from out/checkpoint-40 and made no step" in watcher.log
    assert (status["attempt"], trainers.steps_in(tao.space.volume / "steps")[-60:]) == (3, list(range(21, 81)))


@pytest.mark.extended
@pytest.mark.parametrize("script", ["with_trainer.py", "with_lightning.py"])
def test_a_model_outside_the_results_is_told_of_and_kept_whatever_sets_pythonpath(tao, script):
    fields = trainers.job(OUTPUT="/tmp/out", STEPS=30)
    status = finished(
        tao, tao.watch(tao.submit(f"PYTHONPATH={fields['env_vars']['PYTHONPATH']} python {script}", **fields))
    )
    assert [each.startswith("The script saves to /tmp/out") for each in status["warnings"]] == [True]
    assert (tao.space.volume / status["checkpoint"].removeprefix("/data/")).exists()


@pytest.mark.extended
@pytest.mark.parametrize(
    ("before", "fields", "said"),
    [
        ("import tao_hooks.hook_trainer as hook; hook.NEWEST = 4", {}, "it knows versions 4.46 to 5, and this is 5.27"),
        ("open(__import__('os').environ['TAO_RESULTS_ROOT'] + '/tao-checkpoints', 'w')", {}, "NotADirectoryError"),
        ("", {"framework_hooks": False}, ""),
    ],
)
def test_a_hook_that_cannot_work_steps_aside_with_one_line(tao, before, fields, said):
    command = ["python", "-c", f"{before}\nimport with_trainer"]
    status = finished(tao, tao.watch(tao.submit(command, **trainers.job(STEPS=20), **fields)))
    told = [line for line in tao.logs(status["id"]).splitlines() if "tao:" in line]
    assert [said in line for line in told] == [True] * bool(said)
    assert (status["checkpoint"], len(trainers.weights_in(tao.logs(status["id"])))) == (None, 1)
