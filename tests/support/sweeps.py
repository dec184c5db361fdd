"""Sweeps on the fake cluster, and stored ones that never ran."""

import math

from tao_airflow.engine.planning import plan_job
from tao_airflow.loading.sweeps import check_fields, load_sweep
from tao_airflow.state.lease import Host
from tao_airflow.state.outcome import Outcome
from tao_airflow.state.sites import ClusterRef
from tao_airflow.state.sweep import Dimension, Search, Sweep, Trial
from tao_airflow.state.task_ref import TaskRef
from tao_airflow.supervisor.sweeps import look_after_sweep
from tao_airflow.sweeps.opening import open_sweep as open_stored_sweep

LOG_METRICS = {"step": r"step=(\d+)", "loss": r"loss=(\S+)"}


def training(loss_at, steps=10, seconds=30):
    return "; ".join(f"sleep {seconds}; echo step={step} loss={loss_at(step)}" for step in range(1, steps + 1))


def rate_of(pod):
    return next(float(each["value"]) for each in pod["spec"]["containers"][0]["env"] if each["name"] == "RATE")


async def open_sweep(world, command_of=None, job=None, **keys):
    """By default, the nearer RATE is to 0.3, the lower the loss."""
    command_of = command_of or (lambda rate: training(lambda step: abs(rate - 0.3) + 1 / step))
    world.controllers.command_of = lambda pod: command_of(rate_of(pod))
    base = world.job("train", log_metrics=LOG_METRICS, **job or {})
    space = {"env_vars": {"RATE": {"low": 0.0, "high": 1.0}}}
    loaded = load_sweep(check_fields({"job": base, "space": space, "metric": "loss", "seed": 1} | keys), base)

    async def step(ctx):
        return await open_stored_sweep(ctx, await plan_job(ctx, loaded.job, ClusterRef().conn_id), loaded.search, "k")

    return (await world.run(step)).id


def run_sweep(world, sweep_id, host=Host.WORKER):
    return world.run(lambda ctx: look_after_sweep(ctx, sweep_id, world.log), host)


def add_sweep(store, sweep_id, count, *, dag_id="nightly", choice="adam"):
    """Trial 7 is the best, and every third is complete."""
    space = [Dimension("spec", "lr", low=0.0, high=10.0), Dimension("env_vars", "OPTIMIZER", ["sgd", choice])]
    trials = []
    for number in range(count):
        steps = 30 if number % 3 == 1 else 6
        curve = [(step, abs(number - 7) / 100 + math.exp(-step / 8)) for step in range(steps)]
        params = {"lr": number / 100, "OPTIMIZER": choice if number == 7 else "sgd"}
        trial = Trial(number, params, 1.7e9, f"trial-{number}", "COMPLETE" if steps == 30 else "PRUNED")
        trial.value, trial.curve, trial.axis, trial.gpu_hours = curve[-1][1], curve, "epoch", steps / 10
        trials.append(trial)
    return store.open_sweep(
        Sweep(
            id=sweep_id,
            key=sweep_id,
            search=Search(space, "val_loss", "minimize", count, 4, None, True, 1),
            job={"command": "train"},
            namespace="tao",
            cluster=ClusterRef(),
            origin=TaskRef("", dag_id, "scheduled__1", "sweep"),
            opened_at=1.7e9,
            trials=trials,
            outcome=Outcome("COMPLETE", "Completed", "Trial 7 is the best."),
        )
    )
