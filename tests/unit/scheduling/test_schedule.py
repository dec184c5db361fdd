"""The pure queue: its rules one by one, and its promises on seeded workloads."""

import math
import random
from collections import Counter

import pytest

from benchmarks.simulation import GPU, GPUS_PER_NODE, Job, Simulation
from tao_airflow.scheduling.admission.schedule import Admitted, Holder, Need, Pool, Shape, Waiter, schedule

NOW = 1000.0


def ours(gpus, ends_in=None, priority=math.inf):
    return Holder("ours", {GPU: gpus}, True, ends_in and NOW + ends_in, priority)


def foreign(gpus, name="foreign", priority=math.inf):
    return Holder(name, {GPU: gpus}, False, None, priority)


def pools(**holders):
    """Each has eight GPUs."""
    made = {name: Pool(name, {GPU: 8}) for name in holders}
    for name, held in holders.items():
        for holder in held:
            made[name].give(holder)
    return made


def job(name, gpus, *, pods=1, on="ab", seconds=math.inf, quota=None, **need):
    quotas = [Need([quota], {GPU: gpus * pods})] if quota else []
    return Waiter(name, Shape(Need(list(on), {GPU: gpus}, pods, **need), quotas, GPU), seconds)


def admitted(cluster, *waiters):
    decisions = schedule(waiters, cluster, NOW)
    return {name: "".join(each.nodes) for name, each in decisions.items() if isinstance(each, Admitted)}


def test_of_four_waiters_for_two_nodes_the_first_two_pass():
    assert admitted(pools(a=[], b=[]), *(job(name, 8) for name in "1234")) == {"1": "a", "2": "b"}


def test_small_jobs_fill_one_node_before_they_touch_another():
    assert admitted(pools(a=[], b=[ours(2)]), job("1", 2), job("2", 4), job("3", 8)) == {"1": "b", "2": "b", "3": "a"}


def test_a_small_job_goes_ahead_only_if_it_ends_before_the_first_could_start():
    waiters = job("large", 8, pods=2), job("endless", 1), job("long", 1, seconds=601), job("short", 1, seconds=600)
    assert admitted(pools(a=[ours(2, ends_in=600)], b=[]), *waiters) == {"short": "a"}
    assert admitted(pools(a=[ours(2)], b=[]), *waiters) == {}  # That one may end at any moment.


def test_gpus_that_the_first_cannot_use_are_not_kept_for_it():
    cluster = pools(a=[ours(8)], b=[], c=[foreign(1)])
    waiters = job("large", 8, pods=2, on="abc"), job("small", 4, on="abc"), job("another", 4, on="abc")
    assert admitted(cluster, *waiters) == {"small": "c"}
    assert admitted(pools(a=[ours(8)], b=[]), job("first", 8, on="a"), job("elsewhere", 8, on="b")) == {
        "elsewhere": "b"
    }


@pytest.mark.parametrize("cluster", [pools(a=[foreign(1)], b=[]), pools(b=[])], ids=["foreign pod", "dead node"])
def test_nothing_idles_for_a_job_that_our_own_jobs_do_not_hold_up(cluster):
    decisions = schedule([job("large", 8, pods=2), job("small", 8)], cluster, NOW)
    assert (decisions["large"].by_others, decisions["small"].nodes) == (True, ["b"])


def test_a_spent_quota_holds_up_its_own_namespace_in_order_and_no_other():
    cluster = pools(a=[ours(4)], b=[], team=[ours(4)])
    waiters = job("large", 8, quota="team"), job("small", 1, quota="team"), job("other team", 8)
    assert admitted(cluster, *waiters) == {"other team": "b"}


def test_a_job_of_a_higher_class_names_the_fewest_and_lowest_victims():
    cluster = pools(a=[foreign(8, "high", 50)], b=[foreign(2, "spared", 20), foreign(4, "low", 10), foreign(2, "top")])
    assert schedule([job("urgent", 4, evicts_below=100)], cluster, NOW)["urgent"] == Admitted(["b"], ["low"])


def random_jobs(seed, *, priorities=(0,)):
    """A job with a run_timeout runs up to it, so that the earliest start of the first in line is known."""
    dice, arrives, jobs = random.Random(seed), 0, []
    nodes, timed_share = dice.randint(2, 5), dice.choice([0, 0.7, 1])
    for number in range(60):
        arrives, seconds = arrives + dice.randint(1, 12), dice.randint(5, 100)
        limit = seconds if dice.random() < timed_share else math.inf
        gpus = dice.choice([1, 1, 2, 3, 4, 6, 8, 12, 16, 8 * nodes])
        jobs.append(Job(str(number), arrives, gpus, seconds, limit, dice.choice(priorities)))
    return nodes, jobs


def earliest_start(job, nodes, now, holders):
    """By brute force, if nothing else is admitted. A holder is a node, its GPUs and their release."""
    for moment in sorted({now, *(end for _, _, end in holders)}):
        used = Counter()
        for node, gpus, end in holders:
            used[node] += gpus * (end > moment)
        if sum((GPUS_PER_NODE - used[f"node-{n}"]) // job.gpus_a_pod for n in range(nodes)) >= job.pods:
            return moment
    raise AssertionError(f"{job} never fits.")


@pytest.mark.parametrize("seed", range(40))
def test_no_gpu_is_given_twice_and_no_job_that_goes_ahead_delays_the_first_in_line(seed):
    nodes, jobs = random_jobs(seed, priorities=(0, 0, 0, 1, 2))
    simulation = Simulation(nodes)

    def check(decisions):
        now, line = simulation.now, simulation.waiting
        holders = [
            (node, job.gpus_a_pod, simulation.started[job.id] + job.seconds)
            for job, placed in simulation.running.values()
            for node in placed
        ]
        first = promised = None
        for job in line:
            if isinstance(decision := decisions[job.id], Admitted):
                assert len(decision.nodes) == job.pods
                holders += [(node, job.gpus_a_pod, now + job.seconds) for node in decision.nodes]
            elif first is None:
                first, promised = job, earliest_start(job, nodes, now, holders)
                assert promised > now, "The first in line fits, and was not admitted."
        assert first is None or earliest_start(first, nodes, now, holders) == promised
        for name in {node for node, _, _ in holders}:
            assert sum(gpus for node, gpus, _ in holders if node == name) <= GPUS_PER_NODE

    simulation.run(jobs, check)
    assert simulation.started.keys() == {job.id for job in jobs}


@pytest.mark.parametrize("seed", range(40))
def test_nothing_starves_since_the_first_in_line_waits_for_one_jobs_length_at_most(seed):
    nodes, jobs = random_jobs(seed)
    (simulation := Simulation(nodes)).run(jobs)
    is_first_from = 0
    for job in jobs:
        assert simulation.started[job.id] <= max(is_first_from, job.arrives) + 100
        is_first_from = max(is_first_from, simulation.started[job.id])


def test_the_seeded_workloads_do_let_jobs_go_ahead():
    nodes, jobs = random_jobs(0)
    (simulation := Simulation(nodes)).run(jobs)
    starts = [simulation.started[job.id] for job in jobs]
    assert starts != sorted(starts)
