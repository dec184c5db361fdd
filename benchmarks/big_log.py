"""A triggerer archives a large log from a real kubelet, while small jobs end beside it."""

import asyncio
import hashlib
import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.rig import HELD, KUBECTL, OURS, Rig, our_job, rig_in, say, timed, until
from benchmarks.triggerer import Triggerer, logged_at, our_trigger, triggerer_in
from tests.support.archives import texts_of

_LINE = 1000
_BESIDE = 3


def _keep_whole_logs(rig: Rig, node: str) -> None:
    """So that every reader is served the same bytes, however slow it is."""
    settings = rig.sandbox.folder.run / node / "kubelet.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"containerLogMaxSize": "4Gi"}))
    rig.sandbox.stop_kubelet(node)
    rig.sandbox.start_kubelet(node)


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


async def _small_jobs(rig: Rig, triggerer: Triggerer, count: int) -> list[tuple[str, str, int]]:
    holds = [rig.hold(f"small-{number}") for number in range(count)]
    jobs = [await rig.submit(hold, our_job(HELD, gpu_count=0, env_vars={"HOLD": hold})) for hold in holds]
    tasks = triggerer.defer([our_trigger(job) for job in jobs])
    await triggerer.all_say(tasks, "RUNNING:")
    return list(zip(holds, jobs, tasks, strict=True))


async def _verdict_delay(rig: Rig, triggerer: Triggerer, hold: str, job: str, task: int) -> float:
    await rig.release(hold)
    await triggerer.all_resumed([task])
    return triggerer.fired_at(task) - rig.ended_at[job]


async def _archive(triggerer: Triggerer, job: str) -> tuple[int, float]:
    """Returns the task, and the triggerer's largest size meanwhile."""
    [task], peak = triggerer.defer([our_trigger(job)]), triggerer.memory()
    resumed = asyncio.create_task(triggerer.all_resumed([task]))
    while not (await asyncio.wait([resumed], timeout=0.5))[0]:
        peak = max(peak, triggerer.memory())
    resumed.result()
    return task, peak


async def measure(folder: Path, quick: bool) -> list[Figure]:
    size, repeats = (300 * 10**6, 1) if quick else (10**9, 3)
    ours, kubectl, growth, quiet = [], [], [], []
    beside: list[float] = []
    async with rig_in(folder) as rig:
        rig.watch_pods()
        _keep_whole_logs(rig, "gpu-1")
        say(f"printing {size // 10**6} MB")
        command = f"yes $(head -c {_LINE - 1} /dev/zero | tr '\\0' x) | head -c {size}"
        job = await rig.submit(
            "large", our_job(command, gpu_count=0, node_selector={"kubernetes.io/hostname": "gpu-1"})
        )
        await until(lambda: job in rig.ended_at, "the log to be printed")
        store, stored, unwatched, copy = rig.store, folder / "store", folder / "unwatched", folder / "kubectl.log"
        shutil.copytree(stored, unwatched)
        async with triggerer_in(rig, OURS) as triggerer:
            small = await _small_jobs(rig, triggerer, repeats * (_BESIDE + 1) + 1)
            before = triggerer.memory()
            for _ in range(repeats):
                with copy.open("wb") as file:
                    kubectl.append(size / 10**6 / await timed(rig.kubectl("logs", "-f", f"job/{job}"), stdout=file))
                quiet.append(await _verdict_delay(rig, triggerer, *small.pop()))
                archiving = asyncio.create_task(_archive(triggerer, job))
                await until(lambda: (stored / f"runs/{job}/logs").exists(), "the archiving to begin")
                for _ in range(_BESIDE):
                    delay = await _verdict_delay(rig, triggerer, *small.pop())
                    beside += [] if archiving.done() and beside else [delay]
                task, peak = await archiving
                began = logged_at(triggerer.files(task), "starting")
                ours.append(size / 10**6 / (triggerer.fired_at(task) - began))
                growth.append((peak - before) / 1000)
                [stream] = store.attempt(job).archive.streams.values()
                archive = store.archive(job, stream)
                with copy.open("rb") as file:
                    if _digest(texts_of(archive)) != _digest(file) or copy.stat().st_size != size:
                        raise RuntimeError("The archive differs from what kubectl read.")
                copy.unlink()
                shutil.rmtree(stored / f"runs/{job}")
                shutil.copytree(unwatched, stored, dirs_exist_ok=True)
    return [
        Figure(
            f"Archiving {size // 10**6:,} MB", "MB/s", ours, f"`{KUBECTL} logs -f > file`", kubectl, 0.5, at_least=True
        ),
        Figure("The triggerer's largest growth, over all repeats", "MB", [max(growth)]),
        Figure("Another job ends → its trigger fires, meanwhile", "s", beside, "with nothing to archive", quiet),
    ]
