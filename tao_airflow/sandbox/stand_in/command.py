"""`<network> <action> -e spec.yaml [key=value...]`, with the exit codes of TAO's launcher."""

import argparse
import io
import os
import socket
import sys
import traceback
from pathlib import Path

import yaml

from .actions import ACTIONS, Experiment
from .spec import Spec, read
from .status import Status


def main(network: str) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    parser = argparse.ArgumentParser(network, description="A stand-in for NVIDIA TAO.")
    parser.add_argument("action", choices=ACTIONS)
    parser.add_argument("-e", "--experiment_spec_file", type=Path, required=True)
    arguments, overrides = parser.parse_known_args()
    print(f"STAND-IN for TAO's `{network} {arguments.action}`: a small model on the CPU, not NVIDIA's software.")
    try:
        _launch(network, arguments.action, arguments.experiment_spec_file, overrides)
    except Exception:
        traceback.print_exc(file=sys.stdout)
        print("Execution status: FAIL")
        return 1
    print("Execution status: PASS")
    return 0


def _launch(network: str, action: str, spec_file: Path, overrides: list[str]) -> None:
    if job := os.environ.get("JOB_ID"):
        raise FileNotFoundError(f"No such file or directory: '/results/{job}/microservices_log.txt'")
    rank = _join_nodes(spec_file) if "WORLD_SIZE" in os.environ else 0
    spec = Spec(read(spec_file))
    for assignment in overrides:
        spec.override(assignment)
    folder = Path(spec.get(f"{action}.results_dir") or Path(spec.require("results_dir"), action))
    folder.mkdir(parents=True, exist_ok=True)
    status = Status(folder / "status.json" if rank == 0 else None)
    if rank == 0:
        (folder / "experiment.yaml").write_text(yaml.safe_dump(spec.tree))
    status.write("STARTED", f"Starting {network} {action}")
    try:
        ACTIONS[action](Experiment(network, spec, folder, status, is_leader=rank == 0))
    except (Exception, KeyboardInterrupt) as error:
        status.write("FAILURE", str(error) or f"{action.capitalize()} was interrupted")
        if not isinstance(error, KeyboardInterrupt) and not spec.get("stand_in.exit_zero_on_failure"):
            raise
    else:
        # Only the deploy image's actions ever write SUCCESS.
        last = "SUCCESS" if action == "gen_trt_engine" else "RUNNING"
        status.write(last, f"{action.capitalize()} finished successfully.")


def _join_nodes(spec_file: Path) -> int:
    """Rewrite the spec for the topology, and return this node's rank. As in TAO, a failure only warns."""
    try:
        nodes, rank = int(os.environ["WORLD_SIZE"]), int(os.environ.get("NODE_RANK", "0"))
        gpus = int(os.environ.get("NUM_GPU_PER_NODE", "1"))
        if nodes > 1:
            socket.gethostbyname(os.environ["MASTER_ADDR"])
            if not 1024 <= int(os.environ["MASTER_PORT"]) <= 65535:
                raise ValueError("MASTER_PORT must be from 1024 to 65535")
        tree = read(spec_file)
        section = tree.get("train", {})
        topology = {"num_nodes": nodes, "num_gpus": gpus, "gpu_ids": list(range(gpus))}
        section.update({key: value for key, value in topology.items() if key in section})
        spec_file.write_text(yaml.safe_dump(tree))
    except (OSError, KeyError, ValueError) as error:
        print(f"WARNING: the multi-node setup failed ({error!r}); continuing on this node alone")
        return 0
    print(f"Node {rank} of {nodes}, with {gpus} GPUs")
    return rank
