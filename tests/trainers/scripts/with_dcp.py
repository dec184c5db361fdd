"""A training loop of its own, which does what the hooks do: the lines of docs/checkpoints.md, with DCP."""

import json
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from shared import STEPS, note_step

dist.init_process_group("gloo")
stop = torch.zeros(1)
signal.signal(signal.SIGTERM, lambda *_: stop.fill_(1))
state = {"step": 0, "weights": torch.zeros(1000)}
if "TAO_RESUME_FROM" in os.environ:
    dcp.load(state, checkpoint_id=os.environ["TAO_RESUME_FROM"])
batches = torch.utils.data.DataLoader(range(state["step"] + 1, STEPS + 1), num_workers=1)
for step in map(int, batches):
    state["step"] = step
    state["weights"] += step
    note_step(step, dist.get_rank())
    with Path(os.environ["TAO_METRICS_FILE"]).open("a") as file:
        print(json.dumps({"step": step, "sum": state["weights"][0].item()}), file=file)
    dist.all_reduce(agreed := stop.clone())
    if agreed:
        time.sleep(float(os.environ.get("SAVE_SECONDS", "0")))
    if agreed or step % 40 == 0:
        dcp.save(state, checkpoint_id=f"{os.environ['TAO_RESULTS_ROOT']}/step-{step}")
    if agreed:
        break
