"""An all-reduce across the job's first two ranks. Runs on the image's own Python: `nccl_probe.py SECONDS`."""

import importlib.util
import os
import subprocess
import sys


def launch(seconds):
    if importlib.util.find_spec("torch") is None:
        print("NCCL_PROBE_SKIPPED the image has no PyTorch")
        return 0
    env = os.environ
    # torchrun replaces WORLD_SIZE, so the expected sum travels as an argument.
    expected = int(env["NNODES"]) * int(env["NPROC_PER_NODE"])
    command = [
        *(sys.executable, "-m", "torch.distributed.run"),
        *("--nnodes", env["NNODES"], "--nproc_per_node", env["NPROC_PER_NODE"], "--node_rank", env["NODE_RANK"]),
        *("--master_addr", env["MASTER_ADDR"], "--master_port", env["MASTER_PORT"]),
        *(__file__, "reduce", str(expected)),
    ]
    try:
        return subprocess.run(command, timeout=seconds).returncode
    except subprocess.TimeoutExpired:
        print(f"NCCL_PROBE_HUNG no all-reduce within {seconds:g} s")
        return 1


def reduce(expected):
    import torch
    import torch.distributed as distributed

    backend = "nccl" if torch.cuda.is_available() else "gloo"
    if backend == "nccl":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group(backend)
    total = torch.ones(1, device="cuda" if backend == "nccl" else "cpu")
    distributed.all_reduce(total)
    right = total.item() == expected
    print(f"NCCL_PROBE_OK {backend}" if right else f"NCCL_PROBE_BAD the sum is {total.item():g}, not {expected}")
    distributed.destroy_process_group()
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(reduce(int(sys.argv[2])) if sys.argv[1] == "reduce" else launch(float(sys.argv[1])))
