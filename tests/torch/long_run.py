"""Trains with DDP until the file `finish` is in the folder that it is given, and notes each step there.

A file `<fault>-<rank>` in that folder makes the rank crash, meet a GPU error or hang. Each step is saved.
"""

import json
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as distributed

folder = Path(sys.argv[1])
checkpoint = Path(os.environ.get("TAO_RESULTS_ROOT", folder), "last.pt")


def note(name, text):
    with (folder / name).open("a") as file:
        print(time.time(), text, file=file)


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def gpu_error():
    raise RuntimeError("CUDA error: uncorrectable ECC error encountered")


def hang():
    while not (folder / "finish").exists():
        time.sleep(0.1)


distributed.init_process_group("gloo", timeout=timedelta(seconds=int(os.environ.get("COLLECTIVE_TIMEOUT", 1800))))
rank, world = distributed.get_rank(), distributed.get_world_size()
model, step = torch.nn.Linear(4, 1), 0
if checkpoint.exists():
    saved = torch.load(checkpoint)
    model.load_state_dict(saved["weights"])
    step = saved["step"]
parallel, finish = torch.nn.parallel.DistributedDataParallel(model), torch.zeros(1)

while not finish.item():
    for fault in (crash, gpu_error, hang):
        if (order := folder / f"{fault.__name__}-{rank}").exists():
            order.unlink()
            note("faults", fault.__name__)
            fault()
    inputs, step = torch.randn(64, 4), step + 1
    loss = (parallel(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    model.zero_grad()
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad
    if rank == 0:
        torch.save({"step": step, "weights": model.state_dict()}, draft := checkpoint.with_suffix(f".{os.getpid()}"))
        draft.replace(checkpoint)
        note("steps", f"{os.environ['TAO_JOB_ID']} {world} {step}")
        with Path(os.environ.get("TAO_METRICS_FILE", os.devnull)).open("a") as metrics:
            print(json.dumps({"step": step, "loss": loss.item()}), file=metrics)
        finish += (folder / "finish").exists()
    time.sleep(0.2)
    distributed.broadcast(finish, 0)

print(f"finished at step {step}")
distributed.destroy_process_group()
