"""How soon a job turns to its second cluster, when the first is full and when it is lost."""

import asyncio
import re
from datetime import datetime
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.rig import say
from tao_airflow_sandbox import launch
from tests.support.minio import Minio
from tests.support.two_sandboxes import TRAINING, TwoSandboxes
from tests.support.waiting import eventually

_OUTAGE_SECONDS = 15


def _until_created(both: TwoSandboxes, clusters: list[str]) -> float:
    process, job_id = both.submit("true", clusters=clusters, checkpoint=None)
    assert process.wait(180) == 0, both.log
    attempt = both.store.attempt(job_id)
    assert attempt.submitted_at
    assert attempt.cluster.conn_id == "burst"
    return attempt.submitted_at - attempt.requested_at


def _until_training_again(both: TwoSandboxes) -> float:
    process, job_id = both.submit(TRAINING)
    eventually(lambda: both.checkpoints(job_id), 120, "a checkpoint in the bucket")
    both.cut_off_on_prem()
    assert process.wait(300) == 0, both.log
    both.reconnect_on_prem()
    both.cli("gc")
    given_up = datetime.fromisoformat(both.store.record(job_id).transitions[-1].ts).timestamp()
    retry = both.store.latest_attempt(job_id)
    first_step = int(re.findall(r"on burst at (\d+)", both.cli("logs", retry.id))[0])
    return first_step - min(given_up, retry.requested_at)


def _measure(folder: Path, rounds: int) -> list[Figure]:
    (folder / "minio").mkdir()
    with (
        launch.running(folder / "on_prem") as on_prem,
        launch.running(folder / "burst") as burst,
        Minio(folder / "minio") as minio,
        TwoSandboxes(folder, on_prem, burst, minio.start(), _OUTAGE_SECONDS) as both,
    ):
        empty = both.fill_on_prem()
        pairs = [
            [_until_created(both, names) for names in (["on_prem", "burst"], ["burst"])] for _ in range(2 * rounds)
        ]
        say(f"passing over, and going there directly: {pairs}")
        empty()
        moves = [_until_training_again(both) for _ in range(rounds)]
    passing, direct = map(list, zip(*pairs, strict=True))
    return [
        Figure("The first cluster is full: request → Job created on the second", "s", passing, limit=5),
        Figure("The same, beside a job that names only the second", "s", passing, "that job", direct),
        Figure("A cluster is given up → the next training step on another", "s", moves, limit=60),
    ]


async def measure(folder: Path, quick: bool) -> list[Figure]:
    return await asyncio.to_thread(_measure, folder, 1 if quick else 2)
