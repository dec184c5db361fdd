"""Many deferred jobs on one triggerer: its memory, CPU, requests and lag, and whether every verdict arrives."""

import asyncio
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks import causes
from benchmarks.figures import Figure
from benchmarks.hollow import Hollow, placement
from benchmarks.rig import OURS, STOCK, Rig, many, our_job, plain_job, rig_in, say, until
from benchmarks.triggerer import Triggerer, our_trigger, stock_trigger, triggerer_in
from tests.support.archives import texts_of

LINE_EVERY = 10.0
_REAL = f'n=0; until [ -e /data/end ]; do echo "step $n"; n=$((n + 1)); sleep {LINE_EVERY:g}; done'


@dataclass(frozen=True)
class Cost:
    jobs: int
    memory: list[float]
    cpu: list[float]
    requests_a_minute: float
    lag: float

    def a_job(self, idle: "Cost", kind: str) -> list[float]:
        return [(each - median(getattr(idle, kind))) / (self.jobs - idle.jobs) for each in getattr(self, kind)]


async def _cost(rig: Rig, triggerer: Triggerer, who: str, jobs: int, window: float) -> Cost:
    """Of three windows, each a multiple of the stock trigger's poll."""
    await asyncio.sleep(window / 2)  # For the cost of starting to pass.
    began, memory, cpu = time.time(), [], []
    for _ in range(3):
        cpu.append(await triggerer.cpu_share(window))
        memory.append(triggerer.memory())
    rate = len(rig.requests(who, began)) / (time.time() - began) * 60
    cost = Cost(jobs, memory, cpu, rate, triggerer.worst_lag(began))
    say(f"{who}, {jobs} jobs: {median(memory) / 1000:.0f} MB, {median(cpu):.1f}% of a core, {rate:.1f} requests/min")
    return cost


async def submit_hollow(rig: Rig, numbers: range) -> list[str]:
    jobs = (our_job("train", pod_overlay={"spec": placement(number)}) for number in numbers)
    return await many(rig.submit(f"hollow-{number}", job) for number, job in zip(numbers, jobs, strict=True))


def exit_codes(jobs: list[str]) -> dict[str, int]:
    return {job: 3 if number % 10 == 9 else 0 for number, job in enumerate(jobs)}


def count_wrong(rig: Rig, hollow: Hollow, codes: dict[str, int]) -> int:
    """Jobs whose verdict is missing or wrong, or whose archive is not their output."""

    def is_right(job: str) -> bool:
        store, run = rig.store, rig.store.attempt(job)
        archives = [store.archive(job, stream) for stream in run.archive.streams.values()]
        text = b"".join(part for archive in archives for part in texts_of(archive)).decode()
        verdict = "ERROR" if codes[job] else "COMPLETE"
        return run.cleanup.is_done and store.record(job).state == verdict and text == hollow.output(job)

    return sum(not is_right(job) for job in codes)


async def _stock(rig: Rig, waiting: int, window: float) -> tuple[Cost, Cost]:
    names = [f"stock-{number}" for number in range(waiting)]
    await many(rig.admin.create(plain_job(name, "train", {}, **placement(at))) for at, name in enumerate(names))
    async with triggerer_in(rig, STOCK) as triggerer:
        await triggerer.all_say(triggerer.defer([stock_trigger(names[0])]), "is incomplete")
        idle = await _cost(rig, triggerer, STOCK, 1, 10)
        tasks = []
        for name in names[1:]:  # As tasks would arrive. Begun together, they would all poll at the same moment.
            tasks += triggerer.defer([stock_trigger(name)])
            await asyncio.sleep(10 / waiting)
        await triggerer.all_say(tasks, "is incomplete")
        return idle, await _cost(rig, triggerer, STOCK, waiting, min(window, 20))


async def measure(folder: Path, quick: bool) -> list[Figure]:
    waiting, total, real, window = (20, 50, 5, 4) if quick else (200, 1000, 50, 20)
    async with rig_in(folder) as rig:
        rig.watch_pods()
        hollow = Hollow(rig)
        await hollow.start(total)
        stock_idle, stock = await _stock(rig, waiting, window)
        async with triggerer_in(rig, OURS) as triggerer:

            async def watch(more: list[str], until_it_says: str) -> list[int]:
                tasks = triggerer.defer([our_trigger(job) for job in more])
                await triggerer.all_say(tasks, until_it_says)
                return tasks

            tasks = await watch(jobs := await submit_hollow(rig, range(1)), "PENDING")
            idle = await _cost(rig, triggerer, OURS, 1, window / 2)
            began = time.time()
            jobs += await submit_hollow(rig, range(1, waiting))
            tasks += await watch(jobs[1:], "PENDING")
            few = await _cost(rig, triggerer, OURS, waiting, 2 * window)  # Long enough for every watch to be renewed.
            jobs += await submit_hollow(rig, range(waiting, total - real))
            tasks += await watch(jobs[waiting:], "PENDING")
            reals = await many(rig.submit(f"real-{number}", our_job(_REAL, gpu_count=0)) for number in range(real))
            tasks += await watch(reals, "RUNNING")
            await until(lambda: rig.running >= set(reals), "the real pods to run")
            mixed = await _cost(rig, triggerer, OURS, total, window)
            await hollow.run(jobs)
            await triggerer.all_say(tasks, "RUNNING")
            starting_lag = triggerer.worst_lag(began)
            chatter = asyncio.create_task(hollow.chatter(jobs, LINE_EVERY))
            busy = await _cost(
                rig, triggerer, OURS, total, 1.5 * window
            )  # Long enough for every log to be saved twice.
            told = await causes.delays(rig, triggerer)
            chatter.cancel()

            say("ending all jobs")
            began, codes = time.time(), exit_codes(jobs)
            (rig.sandbox.volume / "end").touch()
            await hollow.end(codes)
            await triggerer.all_resumed(tasks)
            last = triggerer.last_resumed_at() - began
            ending_lag = triggerer.worst_lag(began)
        await hollow.close()
        runs = [rig.store.attempt(job) for job in reals]
        whole = [
            run.cleanup.is_done
            and run.outcome
            and run.outcome.state == "COMPLETE"
            and next(iter(run.archive.streams.values())).whole
            for run in runs
        ]
        wrong = count_wrong(rig, hollow, codes) + real - sum(map(bool, whole))

    def a_job(measure: str, cost: Cost, kind: str, limit: float) -> Figure:
        unit = "kB" if kind == "memory" else "% of a core"
        return Figure(
            measure,
            unit,
            cost.a_job(idle, kind),
            f"{STOCK} at {waiting}",
            stock.a_job(stock_idle, kind),
            limit,
            by_mean=True,
        )

    mix, all_print = f"{total - real:,} waiting and {real} printing", f"all {total:,} printing"
    return [
        Figure(
            f"Requests while {waiting} jobs wait",
            "a minute",
            [few.requests_a_minute],
            STOCK,
            [stock.requests_a_minute],
            0.02,
        ),
        a_job(f"Memory a job, {mix}", mixed, "memory", 0.25),
        a_job(f"CPU a job, {mix}", mixed, "cpu", 0.1),
        a_job(f"Memory a job, {all_print}", busy, "memory", 0.25),
        a_job(f"CPU a job, {all_print}", busy, "cpu", 0.1),
        Figure(
            "The triggerer's memory with one job",
            "MB",
            [each / 1000 for each in idle.memory],
            STOCK,
            [each / 1000 for each in stock_idle.memory],
        ),
        Figure(
            f"A stuck job's task defers → its cause is told, slowest of {len(told)} causes", "s", [max(told)], limit=10
        ),
        Figure("Worst event-loop lag while they wait or print", "s", [max(few.lag, mixed.lag, busy.lag)], limit=0.2),
        Figure("The same, while they all start", "s", [starting_lag], limit=0.2),
        Figure("The same, while they all end", "s", [ending_lag], limit=0.2),
        Figure(f"{total:,} jobs end at once → the last task is due to resume", "s", [last]),
        Figure("Wrong or missing verdicts and archives among them", "", [wrong], limit=0),
    ]
