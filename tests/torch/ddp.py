"""Fits a line with DDP, saving a checkpoint after every step and resuming from it."""

import hashlib
import os
import time
from pathlib import Path

import torch
import torch.distributed as distributed

STEPS, PAUSE_AT = 30, 10

distributed.init_process_group("gloo")
rank = distributed.get_rank()
checkpoint = Path(os.environ["TAO_RESULTS_ROOT"], "model_latest.pth")
torch.manual_seed(rank)  # Each rank starts from other weights and sees other data.
model, first = torch.nn.Linear(4, 1), 0
if checkpoint.exists():
    saved = torch.load(checkpoint)
    model.load_state_dict(saved["weights"])
    first = saved["step"] + 1
print(f"starting at step {first}")
parallel = torch.nn.parallel.DistributedDataParallel(model)

for step in range(first, STEPS):
    inputs = torch.randn(64, 4)
    loss = (parallel(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    model.zero_grad()
    loss.backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad
    if rank == 0:
        torch.save({"step": step, "weights": model.state_dict()}, checkpoint.with_suffix(".tmp"))
        checkpoint.with_suffix(".tmp").replace(checkpoint)
    distributed.barrier()
    if step == PAUSE_AT and "PAUSE" in os.environ:
        print("paused")
        while True:
            distributed.barrier()
            time.sleep(0.2)

weights = hashlib.sha256(model.weight.detach().numpy().tobytes()).hexdigest()
print(f"finished: loss below 0.01 is {loss.item() < 0.01}, weights {weights}")
distributed.destroy_process_group()
