"""Seeded partitions, evictions and kills of watchers, on two fake clusters."""

import asyncio
import itertools
import random

import pytest

from tao_airflow.state.lease import Host
from tao_airflow.supervisor.supervising import supervise
from tests.support.fake.clusters import OUTAGE_SECONDS, on_two_clusters
from tests.support.fake.process import Faults
from tests.support.tiers import extended

QUICK_SEEDS, SEEDS = 4, 100


async def strike(world, dice):
    """Faults come early, when the job chooses and is submitted, as often as later."""
    for _ in range(dice.randint(2, 6)):
        await asyncio.sleep(dice.uniform(0, dice.choice([0.3, 6, 60])))
        cluster = dice.choice([world.on_prem, world.on_prem, world.burst])
        match dice.choice(["partition", "partition", "kill", "fill", "evict"]):
            case "partition":
                cluster.fault = dice.choice(["refuses", "hangs"])
                world.faults.at = len(world.faults.calls) + dice.randrange(400)
                await asyncio.sleep(dice.uniform(0, 3 * OUTAGE_SECONDS))
                cluster.fault = cluster.fault if dice.random() < 0.2 else None
            case "kill":
                world.faults.at = len(world.faults.calls) + dice.randrange(60)
            case "fill":
                cluster.empty()
                if not cluster.training_pods():
                    cluster.fill()
            case "evict":
                for pod in cluster.training_pods():
                    cluster.controllers.evict(pod)
    for cluster in world.clusters.values():
        cluster.fault = None
        cluster.empty()


@pytest.mark.parametrize("seed", [seed if seed < QUICK_SEEDS else extended(seed) for seed in range(SEEDS)])
def test_no_job_runs_in_two_places_or_hands_on_the_wrong_checkpoint(seed):
    async def story(world):
        dice = random.Random(seed)
        job_id = await world.request("echo started; sleep 300", infra_retries=10)
        hosts = [Host.WORKER, *dice.sample([Host.WORKER, Host.TRIGGERER], dice.randint(0, 1))]

        async def look_after(ctx):
            await supervise(ctx, job_id, world.log)

        watchers = [asyncio.create_task(world.run(look_after, host)) for host in hosts]
        await strike(world, dice)
        await asyncio.gather(*watchers[1:], return_exceptions=True)  # A triggerer may lack the credentials.
        await watchers[0]

        world.faults.at = None
        status, jobs = await world.status(job_id), [name for each in world.clusters.values() for name in each.jobs()]
        assert (status["state"], len(jobs)) == ("COMPLETE", len(set(jobs))), status["message"]
        assert status["checkpoint"] in (f"s3://lake/results/{job_id}/{status['id']}.pt", None)
        assert status["checkpoint"] or world.kills
        assert world.clusters[status["cluster"]].controllers.runs[status["id"]].ended
        runs = [run for each in world.clusters.values() for run in each.controllers.runs.items()]
        for (old_id, old), (_, new) in itertools.combinations(sorted(runs, key=lambda run: turn(run[1])), 2):
            assert turn(old) < turn(new)
            if not old.ended or old.ended > new.began:  # Only the fence in the pod can end that one.
                assert (await world.admin.store.attempt(old_id)).is_given_up
                assert new.variables["TAO_RUN_TRAINING"] == old.variables["TAO_RUN_TRAINING"]
        await world.collect_garbage()

    on_two_clusters(story, Faults("kill"))


def turn(run):
    return [int(part) for part in run.variables["TAO_RUN_TURN"].split()]
