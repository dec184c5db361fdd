import asyncio
import json
from math import inf, nan

import pytest

from tao_airflow.reporting.status import job_status
from tao_airflow.training.metrics.divergence import divergence_in
from tao_airflow.training.metrics.history import merge_history
from tao_airflow.training.metrics.tao_lines import points_of
from tests.support.fake.world import simulate

PATTERNS = {"step": r"step=(\d+)", "loss": r"loss=(\S+)", "acc": r"acc=(\S+)"}


def run(axis="step", every=10, **series):
    rows = zip(*series.values(), strict=True)
    return [{axis: every * n, **dict(zip(series, row, strict=True))} for n, row in enumerate(rows, 1)]


def epochs(**series):
    return run("epoch", 1, **series)


def verdict(lines, mark="m"):
    points = points_of(None, (f"{mark}{number} {json.dumps(line)}" for number, line in enumerate(lines, 1)))
    found = divergence_in(merge_history(None, [point | {"at": 1} for point in points]))
    return "stop" if found and found.has_lasted else "fail" if found else "fine"


HIDDEN = run(loss=[2, 1, *[0] * 6], grad_norm=[1, 1, *[nan] * 6])
CASES = {
    "stays NaN": (run(loss=[1, *[nan] * 6]), "stop"),
    "stays null": (run(loss=[3, 2, 1, *[None] * 6], lr=[1] * 9), "stop"),
    "ends on null": (run(loss=[3, 2, 1, None]), "fine"),
    "null between its reports": (run(loss=[3, *[None] * 9] * 5, lr=[1] * 50), "fine"),
    "null in another stage": (run(loss=[3, 2, 1, *[None] * 6], reward=[*[None] * 3, *range(6)]), "fine"),
    "stays infinite": (run(train_loss=[1, *[inf] * 6]), "stop"),
    "NaN from the start, without counts": ([{"loss": nan}] * 50, "stop"),
    "ends on NaN": (run(loss=[1, nan]), "fail"),
    "the Trainer's 0": (HIDDEN, "stop"),
    "the Trainer's summary": ([*HIDDEN, {"step": 83, "train_loss": 0.4, "train_runtime": 9}], "stop"),
    "a metric a line": ([{"step": row["step"], k: row[k]} for row in HIDDEN for k in ("loss", "grad_norm")], "stop"),
    "three epochs with a dead score": (epochs(loss=[1, nan, nan, nan], val_acc=[0.05, 0.08, 0.1, 0.1]), "stop"),
    "all parts": (epochs(box_loss=[1, nan], cls_loss=[1, nan], loss_scale=[8, 4]), "fail"),
    "the total, not a part": (epochs(loss=[1, nan], aux_loss=[1, 0.5]), "fail"),
    "only a validation's loss": (epochs(val_loss=[1, nan]), "fail"),
    "twenty steps so far": (run(every=1, loss=[nan] * 20), "fail"),
    "it has passed": (run(loss=[*[nan] * 9, 1]), "fine"),
    "overflows of the gradient": (run(loss=[2] * 99, grad_norm=[inf] * 99), "fine"),
    "a true 0": (run(loss=[0] * 9, grad_norm=[nan, *[0] * 8]), "fine"),
    "one more passing overflow": (run(loss=[3, nan, 2, nan, 1, nan]), "fine"),
    "a side loss": (epochs(**{"train/box_loss": [2, 1, 0.5], "val/cls_loss": [nan] * 3}), "fine"),
    "a score that wobbles at chance": (epochs(loss=[1, nan, nan, nan], val_acc=[0.7, 0.098, 0.099, 0.1]), "stop"),
    "batches' scores that vary": (run(loss=[1, *[nan] * 6], acc=[0.5, 0.4, 0.5, 0.4, 0.5, 0.4, 0.6]), "stop"),
    "the only loss is a side loss": (epochs(aux_loss=[nan] * 4, train_acc=[0.2, 0.4, 0.6, 0.8]), "fine"),
    "an empty validation": (epochs(val_loss=[nan] * 4, train_acc=[0.2, 0.4, 0.6, 0.8]), "fine"),
    "an overflow in the last step": ([*run(loss=[2, 1, nan]), {"step": 30, "val_loss": 0.01}], "fine"),
    "a part": (epochs(box_loss=[2, 1, 0.5], mask_loss=[nan] * 3), "fine"),
    "means of epochs that learn": (epochs(loss=[nan] * 4, val_acc=[0.1, 0.3, 0.5, 0.4]), "fine"),
    "a validation that has a loss": (epochs(loss=[1, nan], val_loss=[1, 1.1]), "fine"),
    "Lightning's mean": ([*run(train_loss_step=[3, nan, 1]), {"step": 30, "train_loss_epoch": nan}], "fine"),
    "a name that is replaced": ([*run(loss=[1, 1, 1, nan]), *epochs(train_loss=[1, 0.5])], "fine"),
    "thinned": (run(every=1, loss=[*[1, nan, nan] * 4000, 1, nan]), "fine"),
}


@pytest.mark.parametrize("case", CASES)
def test_which_runs_have_diverged(case):
    assert verdict(CASES[case][0]) == CASES[case][1]


@pytest.mark.parametrize(("count", "expected"), [(1, "fail"), (4, "stop")])
def test_the_lines_on_which_tao_repeats_a_value_count_once(count, expected):
    kpi = {"kpi": {"train_loss": nan, "val_loss": 0.5}}
    assert verdict([line for n in range(count) for line in (kpi, kpi | {"epoch": n}, kpi)], mark="") == expected


def status_after(losses, *, unwatched=0, last="exit 0", **fields):
    found = []

    async def scenario(world):
        steps = (f"sleep 10; echo step={20 * n} loss={loss} acc=0.5" for n, loss in enumerate(losses, 1))
        job_id = await world.submit("; ".join([*steps, last]), log_metrics=PATTERNS, infra_retries=3, **fields)
        await asyncio.sleep(unwatched)
        await world.watch(job_id)
        assert world.jobs_created() == [job_id]
        found.append(job_status(world.admin.store.blocking, job_id, world.now()))

    simulate(scenario)
    return found[0]


@pytest.mark.parametrize(
    ("count", "options", "step"),
    [(50, {}, 100), (1, {}, 40), (9, {"unwatched": 999}, 200), (9, {"unwatched": 999, "last": "exit 137"}, 200)],
)
def test_a_diverged_job_fails_early_and_is_not_retried(count, options, step):
    status = status_after([1, *[nan] * count], **options)
    assert (status["state"], status["err_class"], status["reason"]) == ("ERROR", "ERR_PROGRAM", "Diverged")
    assert (status["metrics"], status["progress"]["step"], "since step 40" in status["message"]) == ({}, step, True)


def test_a_watcher_that_comes_late_passes_over_a_stretch_that_has_ended():
    assert status_after([*[nan] * 9, *[1] * 9], unwatched=120)["state"] == "COMPLETE"


def test_it_can_be_ignored():
    status = status_after([1, *[nan] * 9], on_divergence="ignore")
    assert (status["state"], status["metrics"], len(status["warnings"])) == ("COMPLETE", {"acc": 0.5}, 1)
