"""What hooks and the wrapper report from within the pod."""

import asyncio
import json

from tao_airflow.reporting.status import job_status
from tao_airflow.training.metrics.curves import curve_of, curves
from tao_airflow.training.metrics.history import MAX_WARNINGS
from tao_airflow.training.metrics.positions import has_made_step
from tests.support.fake.world import simulated

ECC = "echo RuntimeError: CUDA error: uncorrectable ECC error encountered; exit 1"


def relayed(mark, *lines, first=1, seconds=10):
    return "; ".join(
        f"sleep {seconds}; echo @tao-status:JOB@{mark}{number} {json.dumps(line)}"
        for number, line in enumerate(lines, first)
    )


def hook(first, last, stage=0, line=1, **more):
    steps = range(first, last + 1)
    lines = ({"step": step, "max_step": 9, "epoch": 0, "stage": stage, "loss": step, **more} for step in steps)
    return relayed("h", *lines, first=line)


def warn(sentence):
    return f"echo @tao-status:JOB@!{sentence}"


def in_turn(world, *commands):
    remaining = iter(commands)
    world.controllers.command_of = lambda pod: next(remaining).replace("JOB", pod["metadata"]["labels"]["job-name"])


def seen(world, job_id):
    store = world.admin.store.blocking
    return job_status(store, job_id, world.now()), store.progress(job_id)


@simulated
async def test_a_hooks_stages_make_one_curve_over_all_attempts_and_keep_the_job_alive(world):
    in_turn(
        world,
        f"{hook(1, 5)}; {hook(1, 2, 1, 6)}; {ECC}",
        f"{hook(5, 5)}; {hook(2, 3, 1, 2)}; {ECC}",
        f"sleep 5; {ECC}",
    )
    last = await world.watch(first := await world.submit("train", infra_retries=1, progress_timeout=25))
    status, history = seen(world, last.id)
    assert (last.number, status["metrics"]) == (3, {"loss": 3})
    assert status["progress"] == {"stage": 1, "epoch": 0, "step": 3, "max_step": 9}
    assert curves(history) == {"axis": "step", "x": list(range(1, 9)), "series": {"loss": [1, 2, 3, 4, 5, 1, 2, 3]}}
    assert 78 <= status["goodput_seconds"]["training"] <= 82
    assert (has_made_step(seen(world, first)[1]), has_made_step(history)) == (True, False)


@simulated
async def test_the_programs_own_values_and_counts_prevail(world):
    own = relayed("m", {"step": 1000, "loss": 0.5}, {"step": 2000, "loss": 0.25})
    in_turn(world, f"{hook(1, 2, rate=1)}; {own}; {hook(3, 4, line=3, rate=2)}")
    status, history = seen(world, (await world.watch(await world.submit("train"))).id)
    assert (status["metrics"], status["progress"]) == ({"loss": 0.25, "rate": 2}, {"step": 2000, "epoch": 0})
    assert curve_of(history, "loss") == ("step", [(1000, 0.5), (2000, 0.25)])
    assert curve_of(history, "rate") == ("step", [(1, 1), (2, 1), (3, 2), (4, 2)])
    assert "repeated" not in [part for part, seconds in status["goodput_seconds"].items() if seconds]


@simulated
async def test_steps_beside_taos_status_file_change_none_of_its_results(world):
    epochs = [{"date": "", "epoch": n, "max_epoch": 1, "step": 7, "kpi": {"val_acc": n}} for n in (0, 1)]
    steps = relayed("h", *({"step": step, "max_step": 9, "stage": 0} for step in range(1, 10)))
    in_turn(world, f"{relayed('', epochs[0])}; {steps}; {relayed('', epochs[1], first=2)}")
    status, history = seen(world, (await world.watch(await world.submit("train", progress_timeout=25))).id)
    assert (status["attempt"], status["state"], status["metrics"]) == (1, "COMPLETE", {"val_acc": 1})
    assert status["progress"] == {"epoch": 1, "max_epoch": 1, "step": 9, "max_step": 9}
    assert curves(history) == {"axis": "epoch", "x": [0, 1], "series": {"val_acc": [0, 1]}}


@simulated
async def test_warnings_of_all_ranks_and_attempts_show_once(world):
    first_attempt = f"{warn('One.')}; sleep 90; {ECC}", f"sleep 9; {warn('One.')}; {warn(' Two.')}; sleep 900"
    in_turn(world, *first_attempt, f"{warn('Two.')}; {warn('Three.')}", warn(""))
    job_id = await world.submit("train", num_nodes=2, infra_retries=1, nccl_probe=False)
    watching = asyncio.ensure_future(world.watch(job_id))
    await asyncio.sleep(60)
    assert seen(world, job_id)[0]["warnings"] == ["One.", "Two."]
    assert seen(world, (await watching).id)[0]["warnings"] == ["One.", "Two.", "Three."]


@simulated
async def test_only_the_latest_warnings_are_kept(world):
    in_turn(world, "; ".join(warn(number) for number in range(99)))
    status, _ = seen(world, (await world.watch(await world.submit("train"))).id)
    assert status["warnings"] == [str(number) for number in range(99 - MAX_WARNINGS, 99)]
