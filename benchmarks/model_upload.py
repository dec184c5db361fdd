"""The memory with which a worker copies an ONNX model from a volume to MLflow."""

import asyncio
import json
import os
import shutil
import sys
import time
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.rig import OURS, our_job, rig_in
from tests.support.mlflow_server import MlflowServer
from tests.support.promotion import scaling_model

_TRAIN = """echo '{"acc": 1}' >>"$TAO_METRICS_FILE" """
_TASK = """
import sys
from tests.support.promotion import promote
promote(sys.argv[1], sys.argv[2], source=f"/data/{sys.argv[2]}.onnx")
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def _field(number: int, size: int) -> bytes:
    """The head of a protobuf field of that many bytes."""
    digits = [size >> shift & 0x7F for shift in range(0, size.bit_length(), 7)]
    return bytes([number << 3 | 2, *(digit | 0x80 for digit in digits[:-1]), digits[-1]])


def _write_model(path: Path, megabytes: int) -> None:
    """Its graph goes on with one more tensor, which has the bytes."""
    size, head = megabytes * 10**6, b""
    for number in (9, 5, 7):  # raw_data, initializer, graph
        head = _field(number, size + len(head)) + head
    model = scaling_model(2).SerializeToString()
    with path.open("wb") as file:
        file.write(model[:2] + head)
        for _ in range(megabytes):
            file.write(os.urandom(10**6))
        file.write(model[2:])


async def _output(*command: str, **variables: str) -> str:
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE, env=os.environ | variables)
    output, _ = await process.communicate()
    if process.returncode:
        raise RuntimeError(f"{' '.join(command)} exited with code {process.returncode}.")
    return output.decode()


async def copy_models(folder: Path, volume: Path, job_id: str, large: int) -> list[Figure]:
    peaks, seconds = {}, {}
    with MlflowServer(folder) as server:
        await asyncio.to_thread(server.start)
        for megabytes in (1, large):
            await asyncio.to_thread(_write_model, file := volume / f"{megabytes}.onnx", megabytes)
            began, task = time.monotonic(), [sys.executable, "-c", _TASK, job_id, str(megabytes)]
            output = await _output(*task, AIRFLOW_CONN_MLFLOW_DEFAULT=server.connection)
            peaks[megabytes], seconds[megabytes] = [int(output.split()[-1]) * 1024 / 10**6], [time.monotonic() - began]
            [copy] = (folder / "artifacts").rglob(file.name)
            await _output("cmp", str(file), str(copy))
    await asyncio.to_thread(shutil.rmtree, folder / "artifacts")
    return [
        Figure(f"A worker's peak memory while it promotes a model of {large:,} MB", "MB", peaks[large], limit=200),
        Figure("The same, beside a small model", "MB", peaks[large], "1 MB", peaks[1]),
        Figure("The time of that task", "s", seconds[large], "1 MB", seconds[1]),
    ]


async def measure(folder: Path, quick: bool) -> list[Figure]:
    async with rig_in(folder) as rig:
        (job_file := folder / "job.json").write_text(json.dumps(our_job(_TRAIN)))
        submit = ["submit", str(job_file), f"--kubernetes-conn-id={OURS}", "--wait", "--json"]
        job_id = json.loads(await _output(sys.executable, "-m", "tao_airflow.cli", *submit))["id"]
        return await copy_models(folder, rig.sandbox.volume, job_id, 100 if quick else 2000)
