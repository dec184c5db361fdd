"""Tells `accelerate launch` the job's shape, and lets torchrun's workers have all of the grace period."""

import contextlib
import functools
import os
import re
import signal
import sys
import time
from pathlib import Path

from .hook_reports import WORK

_OWN_KIND = re.compile(r"--(cpu|multi.gpu|tpu|use.deepspeed|use.fsdp|use.megatron.lm)$")
_ALONE = re.compile(r" --(standalone|(nnodes|num.machines)[= ]1(:1)?)( |$)")


def install(api):
    """In a stop, torchrun would also signal its workers' data loaders, and kill all of them after 30 s."""
    if "RANK" not in os.environ and _ALONE.search(" ".join(sys.argv)):  # It would wait for the other nodes.
        for name in ("NNODES", "NODE_RANK", "MASTER_ADDR", "MASTER_PORT"):
            os.environ.pop(f"PET_{name}", None)
    close = api.PContext.close

    @functools.wraps(close)
    def close_after_workers(self, *arguments, **options):
        if not (WORK / "running").exists():
            with contextlib.suppress(OSError, AttributeError):
                _stop(list(self.pids().values()))
        return close(self, *arguments, **options)

    api.PContext.close = close_after_workers


def _stop(workers):
    deadline = time.monotonic() + int(os.environ["TAO_RUN_GRACE"])
    for pid in filter(_is_running, workers):
        os.kill(pid, signal.SIGTERM)
    while any(map(_is_running, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)


def _is_running(pid):
    with contextlib.suppress(OSError):
        return not Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
    return False


def complete_accelerate_launch():
    """It reads its shape from no variable. Flags that the command has come later, and so prevail."""
    at = _place_of_flags()
    if at is None or "PET_NNODES" not in os.environ or ":" in os.environ["PET_NNODES"]:
        return
    nodes, given = int(os.environ["PET_NNODES"]), _flags(sys.argv[at:])
    if nodes == 1 or given.get("--num_machines") == "1":  # It finds one node's GPUs by itself.
        return
    flags = {
        "num_machines": nodes,
        "num_processes": nodes * int(os.environ["PET_NPROC_PER_NODE"]),
        "machine_rank": os.environ["NODE_RANK"],
        "main_process_ip": os.environ["MASTER_ADDR"],
        "main_process_port": os.environ["MASTER_PORT"],
        "deepspeed_multinode_launcher": "standard",
    }
    words = [f"--{name}={value}" for name, value in flags.items()]
    configured = _configured_kind(given.get("--config_file"))
    if "--cpu" in given or configured == "MULTI_CPU":  # It then starts one process, and leaves its rank to MPI.
        os.environ.update(RANK=os.environ["NODE_RANK"], LOCAL_RANK="0", WORLD_SIZE=str(nodes))
    elif configured in (None, "NO") and not any(map(_OWN_KIND.match, given)):
        words.append("--multi_gpu")
    sys.argv[at:at] = words


def _place_of_flags():
    program = Path(sys.argv[0]).name
    module = "".join(getattr(sys, "orig_argv", ())[: -len(sys.argv) + 1 or None][-1:]) if program == "-m" else ""
    if program == "accelerate-launch" or module == "accelerate.commands.launch":
        return 1
    is_command = program == "accelerate" or module == "accelerate.commands.accelerate_cli"
    return 2 if is_command and sys.argv[1:2] == ["launch"] else None


def _flags(words):
    """Those before the script, each with the word after it."""
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    end = next((at for at, word in enumerate(words) if word.endswith(".py")), len(words))
    return {words[at].replace("-", "_").replace("__", "--", 1): "".join(words[at + 1 : at + 2]) for at in range(end)}


def _configured_kind(named):
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    path = Path(named or Path(os.environ.get("HF_HOME", cache), "accelerate/default_config.yaml")).expanduser()
    found = path.is_file() and re.search(r"distributed_type\W+(\w+)", path.read_text(errors="replace"))
    return found[1] if found else None
