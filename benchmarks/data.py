"""What a fingerprint costs beside a bare listing, and how much of a changed source is fetched again."""

import asyncio
import os
import re
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.figures import Figure
from tao_airflow.job.model import parse_job
from tao_airflow.transfers.instructions import staging_command
from tests.support.fetcher import Fetcher
from tests.support.minio import Minio

_FILES_PER_FOLDER, _OBJECT_BYTES = 1000, 100_000


def _seconds(pod: Fetcher, *words: str) -> float:
    began = time.monotonic()
    assert pod.sh(*words) == 0, pod.output
    return time.monotonic() - began


def _name(number: int) -> str:
    return f"{number // _FILES_PER_FOLDER:04}/image-{number * 7919 % 1_000_003:07}.jpg"


def _on_a_volume(pod: Fetcher, count: int, repeats: int) -> list[Figure]:
    whole = pod.root / "set"
    for number in range(count):
        if number % _FILES_PER_FOLDER == 0:
            (whole / "0" / _name(number)).parent.mkdir(parents=True)
        os.mknod(whole / "0" / _name(number))
    for part in range(1, 10):
        _seconds(pod, "cp", "-al", str(whole / "0"), str(whole / str(part)))
    fingerprint = ("sh", "/tao/config/list-data.sh", "job")
    listing = ("sh", "-c", 'cd "$0/0" && find -L . -type f -exec stat -L -c "%s %y %n" {} + >"$0.list"', str(whole))
    ours, bare, large = [], [], []
    for _ in range(repeats):
        bare.append(_seconds(pod, *listing))
        ours.append(_seconds(pod, *fingerprint, str(whole / "0")))
        large.append(_seconds(pod, *fingerprint, str(whole)) / 10)
        assert f" {10 * count} 0 " in pod.output, pod.output
    _seconds(pod, "rm", "-r", str(whole))
    return [
        Figure(f"Fingerprint of {count:,} files on a volume", "s", ours, "listing them", bare, 2),
        Figure(f"A tenth of that of {10 * count:,} files", "s", large, f"{count:,} files", ours, 1.5),
    ]


def _stage(pod: Fetcher, address: str, path: str) -> float:
    fields = {"volumes": [{"claim": "data", "mount_path": str(pod.root)}], "results_root": "s3://bucket/results"}
    job = parse_job({"image": "trainer:1", "command": "true", "inputs": {path: address}, **fields})
    return _seconds(pod, *staging_command(job, "/results", ended=[]))


def _put(minio: Minio, bucket: str, numbers: range, body: Callable[[int], bytes]) -> None:
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda number: minio.put(bucket, _name(number), body(number)), numbers))


def _bytes_sent(minio: Minio) -> int:
    """By MinIO's own count, which includes listings. It renews that every ten seconds."""
    time.sleep(11)
    with urllib.request.urlopen(f"{minio.endpoint}/minio/v2/metrics/node") as reply:
        found = re.search(r"^minio_s3_traffic_sent_bytes\S* (\S+)", reply.read().decode(), re.M)
    assert found
    return int(float(found[1]))


def _in_a_bucket(pod: Fetcher, minio: Minio, count: int, repeats: int) -> list[Figure]:
    pod.env |= {"AWS_ACCESS_KEY_ID": minio.access_key, "AWS_SECRET_ACCESS_KEY": minio.secret_key}
    pod.env["AWS_ENDPOINT_URL"] = minio.endpoint
    bucket, fetched = minio.bucket(), count // 5
    address, path = f"s3://{bucket}/", str(pod.root / "kept")
    _put(minio, bucket, range(fetched), lambda _: b"a" * _OBJECT_BYTES)
    _stage(pod, address, path)
    _put(minio, bucket, range(0, fetched, 100), lambda _: b"b" * _OBJECT_BYTES)
    before = _bytes_sent(minio)
    _stage(pod, address, path)
    share = 100 * (_bytes_sent(minio) - before) / (fetched * _OBJECT_BYTES)
    assert Path(path, _name(100)).read_bytes() == b"b" * _OBJECT_BYTES

    _put(minio, bucket, range(fetched, count), lambda _: b"")
    listing = ("sh", "/tao/config/rclone.sh", "lsf", "-R", "--files-only", "--use-server-modtime", "--format", "stp")
    pairs = [(_stage(pod, address, "/in"), _seconds(pod, *listing, address)) for _ in range(repeats)]
    ours, bare = ([pair[side] for pair in pairs] for side in (0, 1))
    return [
        Figure(f"Fingerprint of {count:,} objects in a bucket", "s", ours, "listing them", bare, 2),
        Figure(f"Bytes fetched after 1% of {fetched:,} files changed, with the listings", "%", [share], limit=2),
    ]


def _measure(folder: Path, quick: bool) -> list[Figure]:
    pod, repeats = Fetcher(folder), 1 if quick else 3
    (folder / "work").mkdir()
    figures = _on_a_volume(pod, 2000 if quick else 100_000, repeats)
    (folder / "minio").mkdir()
    minio = Minio(folder / "minio")
    minio.start()
    try:
        return figures + _in_a_bucket(pod, minio, 1000 if quick else 10_000, 3 * repeats)
    finally:
        minio.stop()


async def measure(folder: Path, quick: bool) -> list[Figure]:
    return await asyncio.to_thread(_measure, folder, quick)
