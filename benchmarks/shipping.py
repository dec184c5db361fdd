"""What shipped code adds to the time from `tao-airflow submit` to the start of the job's command."""

import asyncio
import json
import os
import shutil
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks.figures import Figure
from benchmarks.rig import OURS, Rig, our_job, rig_in, timed, until

_FILE_BYTES = 50_000


def _fill(code: Path, megabytes: int) -> None:
    """With bytes that cannot be compressed, and that the store has not seen."""
    shutil.rmtree(code, ignore_errors=True)
    code.mkdir()
    for number in range(megabytes * 10**6 // _FILE_BYTES):
        (code / f"{number}.bin").write_bytes(os.urandom(_FILE_BYTES))


async def _time_to_start(rig: Rig, name: str, megabytes: int) -> float:
    await asyncio.to_thread(_fill, rig.folder / "code", megabytes)
    job_file, started = rig.folder / "job.json", rig.sandbox.volume / name
    job_file.write_text(json.dumps(our_job(f"touch /data/{name}", **({"code": "code"} if megabytes else {}))))
    began = time.time()
    submit = [sys.executable, "-m", "tao_airflow.cli", "submit", str(job_file), f"--kubernetes-conn-id={OURS}"]
    await timed([*submit, "--wait"], stderr=asyncio.subprocess.DEVNULL)
    await until(started.exists, "the command to start")
    return started.stat().st_mtime - began


async def measure(folder: Path, quick: bool) -> list[Figure]:
    times: dict[int, list[float]] = {megabytes: [] for megabytes in (0, 1, 10, 100)}
    async with rig_in(folder) as rig:
        await _time_to_start(rig, "warm-up", 1)
        for repeat in range(1 if quick else 5):
            for megabytes, samples in times.items():
                samples.append(await _time_to_start(rig, f"{megabytes}-{repeat}", megabytes))
    added = {megabytes: [each - median(times[0]) for each in samples] for megabytes, samples in times.items()}
    return [
        Figure("`tao-airflow submit` → the command starts, with 1 MB of code", "s", times[1], "without", times[0]),
        Figure("What that 1 MB adds", "s", added[1], limit=1),
        Figure("What 10 MB add", "s", added[10]),
        Figure("What 100 MB add", "s", added[100], "10 MB", added[10], 10),
    ]
