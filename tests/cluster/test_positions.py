"""Progress as real programs print and report it, on real pods."""

from tao_airflow import TaoClient
from tao_airflow.store.progress import read_progress
from tao_airflow_sandbox import images
from tests.support.waiting import eventually

# It steps for longer than its progress_timeout without a newline, and then only redraws its clock.
BAR = """
import time, tqdm
for step in (bar := tqdm.tqdm(range(1, 41), mininterval=0)):
    bar.set_postfix(loss=1 / step)
    time.sleep(1)
    while step == 26:
        bar.refresh()
        time.sleep(0.5)
"""
# Each stage counts its epochs from 1, and it is killed once in each.
STAGES = """
import json, os, signal
root, resume = os.environ["TAO_RESULTS_ROOT"], os.environ.get("TAO_RESUME_FROM")
done = json.load(open(resume)) if resume else [0, 0]
for at, loss in zip([[stage, epoch] for stage in (1, 2) for epoch in (1, 2, 3, 4)], range(8, 0, -1)):
    if at > done:
        with open(os.environ["TAO_METRICS_FILE"], "a") as file:
            print(json.dumps({"epoch": at[1], "loss": loss}), file=file)
        with open("/tao/work/reports", "a") as file:
            print(json.dumps({"stage": at[0] - 1, "epoch": at[1] - 1, "step": at[1], "rate": loss}), file=file)
            print(f"!This is stage {at[0]}.", file=file)
        with open(f"{root}/last.ckpt", "w") as file:
            json.dump(at, file)
        if at in ([1, 4], [2, 2]):
            os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_real_bar_counts_as_progress_until_it_only_redraws_its_clock(tao):
    fields = {"log_metrics": {"step": r"(\d+)/40 ", "loss": r"loss=([0-9.]+)"}, "infra_retries": 0}
    watcher = tao.watch(job_id := tao.submit(["python3", "-c", BAR], image=images.TAO, progress_timeout=15, **fields))
    eventually(lambda: any("held_back" in point for point in read_progress(tao.store, job_id)), 180, "the bar's state")
    assert watcher.result().outcome.reason == "ProgressTimeout"
    status = tao.status(job_id)
    assert (status["progress"], TaoClient().curves(job_id)["x"]) == ({"step": 25}, list(range(26)))
    assert min(status["goodput_seconds"]["training"] - 20, status["goodput_seconds"]["hanging"] - 10) > 0
    assert "@tao-status" not in tao.logs(job_id)


def test_a_second_stage_is_retried_and_follows_the_first_in_the_curves(tao):
    (tao.space.volume / "stages.py").write_text(STAGES)
    last = tao.watch(tao.submit("python3 /data/stages.py", image=images.TRAINER, checkpoint="*.ckpt")).result()
    assert (last.number, last.outcome.state) == (3, "COMPLETE")
    assert tao.status(last.id)["warnings"] == ["This is stage 1.", "This is stage 2."]
    assert TaoClient().curves(last.id)["series"]["loss"][-8:] == list(range(8, 0, -1))
