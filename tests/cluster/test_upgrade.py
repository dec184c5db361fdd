"""The released code, taken from git's history, starts a job. This code finishes it."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tao_airflow.triggers.trigger import TaoTrigger
from tao_airflow_sandbox import images
from tests.support.releases import FIRST_RELEASE, LAST_RELEASE, unpack_release
from tests.support.tao import HELD
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]


@pytest.fixture
def released_cli(request, tmp_path):
    folder = unpack_release(getattr(request, "param", LAST_RELEASE), tmp_path / "release")

    def command(*arguments):
        main = f"import tao_airflow.cli as cli; assert cli.__file__.startswith({str(folder)!r}); cli.main()"
        return [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(folder)!r}); {main}", *arguments]

    return command


def submit(released_cli, job_file):
    return subprocess.run(released_cli("submit", job_file), capture_output=True, text=True, check=True).stdout.strip()


@pytest.mark.parametrize("released_cli", [FIRST_RELEASE], indirect=True)
def test_a_released_trigger_finishes_a_job_whose_released_watcher_was_killed(tao, released_cli, tmp_path):
    job_id = submit(released_cli, tao.file(HELD, num_nodes=2, nccl_probe=False, secrets={"KEY": "env:PATH"}))
    with subprocess.Popen(released_cli("status", job_id, "--wait"), stderr=subprocess.DEVNULL) as watcher:
        try:
            segments = tao.store.folder / "runs" / job_id / "logs"
            eventually(lambda: len(list(segments.glob("*/0*"))) == 2, 90, "the release to archive both ranks")
        finally:
            watcher.kill()
    tao.release()

    async def events():
        row = json.loads((ROOT / "tests/samples/triggers-1/end.json").read_text())
        return [event.payload async for event in TaoTrigger(**row["kwargs"] | {"job_id": job_id}).run()]

    assert asyncio.run(events()) == [{}]
    assert [tao.logs(job_id, "--rank", rank) for rank in "01"] == ["started\nreleased\n"] * 2
    tao.assert_clean()
    back = subprocess.run(released_cli("status", job_id, "--json"), capture_output=True, check=True)
    assert json.loads(back.stdout)["state"] == tao.status(job_id)["state"] == "COMPLETE"


@pytest.mark.parametrize(
    "released_cli", [pytest.param(FIRST_RELEASE, marks=pytest.mark.extended), LAST_RELEASE], indirect=True
)
def test_a_training_that_the_release_started_is_retried_and_resumed(tao, released_cli):
    spec = {"train": {"num_epochs": 6}, "stand_in": {"seconds_per_epoch": 2}}
    job_id = submit(released_cli, tao.file("dino train -e {config_path}", image=images.TRAINER, spec=spec))
    watcher = tao.watch(job_id)
    eventually(lambda: any(tao.space.volume.glob("results/*/train/*_latest.pth")), 90, "a checkpoint", interval=0.1)
    tao.evict(*tao.pods(job_id))
    status = tao.status(watcher.result().id)
    assert (status["state"], status["attempt"], status["checkpoint_epoch"]) == ("COMPLETE", 2, 5)
    tao.assert_clean()


def test_the_next_command_takes_over_a_sweep_whose_released_process_was_killed(tao, released_cli, background):
    job = tao.job(f'{HELD}; echo "{{\\"loss\\": $RATE}}" >>"$TAO_METRICS_FILE"')
    space = {"env_vars": {"RATE": {"choices": [3, 1, 2]}}}
    (file := tao.folder / "sweep.json").write_text(
        json.dumps({"job": job, "space": space, "metric": "loss", "trials": 3})
    )
    with subprocess.Popen(released_cli("sweep", file, "--wait"), stdout=subprocess.PIPE, text=True) as released:
        try:
            sweep_id = released.stdout.readline().strip()
            first = eventually(lambda: [each.job_id for each in tao.store.sweep(sweep_id).trials if each.job_id], 90)
            tao.wait_for_pods(first[0], "Running")
        finally:
            released.kill()
    assert f"Nobody was watching {sweep_id}." in tao.cli("list").stderr
    tao.release()
    eventually(lambda: tao.store.sweep(sweep_id).outcome, 150)
    result = tao.status(sweep_id)
    assert (result["best"]["value"], [each["state"] for each in result["trials"]]) == (1, ["COMPLETE"] * 3)
    tao.assert_clean()
