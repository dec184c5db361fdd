"""One training's checkpoints: the script's and the hook's own, which an index in the results lists for later attempts.

A line of the index is `KEY STEP KIND PATH`. The key tells a job's trainings apart, and the kind is `step` or `final`.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from .hook_reports import WORK

RESULTS = Path(os.environ["TAO_RESULTS_ROOT"]).resolve()
FOLDER = RESULTS / "tao-checkpoints" / os.environ.get("TAO_RUN_TRAINING", "")
IS_ELASTIC = ":" in os.environ.get("NNODES", "")
_MOMENT = re.compile(r"(?<!\d)(20\d\d[-_.]?\d\d[-_.]?\d\d(?:[-_T/ .:]*\d\d){0,3}[.\d]*|1\d{9}[.\d]*)")
_VARYING_FLAG = re.compile(r"--?[-\w.]*(resume|ckpt.path|rank|master|nodes|devices|world.size)[-\w]*(=|$)")
_CHOOSE = '. /tao/config/checkpoints.sh; cd "$TAO_RESULTS_ROOT" && tao_choose : index "$0"'


def in_results(path):
    """Its path from the results folder, or None if it is not within."""
    if path is None or "://" in str(path) or "\n" in str(path):
        return None
    path = Path(path).resolve()
    return path.relative_to(RESULTS).as_posix() if path == RESULTS or RESULTS in path.parents else None


def steady_folder(path):
    """Without a time of day in its name, which each attempt would take anew."""
    return re.sub(r"\d\d[-_:.]\d\d[-_:.]\d\d|\d{6,}", "", _MOMENT.sub("", in_results(path) or ""))


def hand_on(path):
    if in_results(path) not in (None, "."):
        (WORK / "hook/model").write_bytes(os.fsencode(in_results(path)) + b"\n")


def hand_nothing_on():
    (WORK / "hook/model").unlink(missing_ok=True)


def note_models_step(path):
    """The model that is handed on has the weights of that checkpoint, also if the script saves it once more."""
    steps = [str(step) for _, step, _, listed in read_index() if listed == in_results(path)]
    steps = steps or re.findall(r"checkpoint-(\d+)$", str(path))
    (WORK / "hook/model-step").write_text("".join(f"{step}\n" for step in steps[-1:]))


def has_model():
    return (WORK / "hook/model").exists()


def without_ids(text):
    """A retry has an id of its own, while its results folder is still named after the first attempt."""
    return text.replace(os.environ["TAO_JOB_ID"], "").replace(os.environ.get("TAO_RUN_TRAINING", ""), "")


def exact_digest(parts):
    return hashlib.sha256(without_ids(repr(parts)).encode(errors="replace")).hexdigest()[:8]


def digest(parts):
    """Without any date or time."""
    return exact_digest(_MOMENT.sub("", without_ids(repr(parts))))


def arguments():
    """Without what differs between the attempts of one job."""
    kept, drops_value = [Path(sys.argv[0]).name], False
    for word in sys.argv[1:]:
        is_varying = _VARYING_FLAG.match(word) or os.environ.get("TAO_RESUME_FROM", "\0") in word
        if not is_varying and not (drops_value and not word.startswith("-")) and not word.startswith("ckpt_path="):
            kept.append(word)
        drops_value = bool(_VARYING_FLAG.match(word)) and "=" not in word
    return kept


def places():
    return [] if IS_ELASTIC else [os.environ.get(name) for name in ("NODE_RANK", "RANK", "CUDA_VISIBLE_DEVICES")]


def this_run():
    """When torchrun starts its workers again, they go through the same trainings again."""
    turn = os.getpid() if IS_ELASTIC else os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return f"{os.environ['TAO_RUN_POD']}-{turn}"


def are_namesakes(key, other):
    """Whether only their order tells the two apart."""
    return key.rpartition("-")[0] == other.rpartition("-")[0]


def name_training(model, settings):
    """Its key, and how many trainings came before it. Alike trainings are told apart by their order."""
    name = f"{digest(model)}-{digest([settings, arguments(), places()])}"
    with (WORK / f"hook/begun-{this_run()}").open("a+") as begun:
        begun.seek(0)
        earlier = begun.read().split()
        begun.write(f"{name}\n")
    return f"{name}-{earlier.count(name)}", len(earlier)


def earlier_keys(stage, key):
    """Those under which earlier attempts trained this model at this stage, the last one first. It adds its own."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "stages").open("a+") as stages:
        stages.seek(0)
        earlier = [line.split()[1] for line in stages if line.startswith(f"{stage} {key.partition('-')[0]}-")]
        stages.write(f"{stage} {key}\n" * (key not in earlier))
    return earlier[::-1]


def read_index():
    try:
        lines = [line.split(" ", 3) for line in os.fsdecode((FOLDER / "index").read_bytes()).splitlines()]
    except FileNotFoundError:
        return []
    return [(line[0], int(line[1]), line[2], line[3]) for line in lines if len(line) == 4]


def furthest_whole(key):
    """By the wrapper's rule."""
    if not any(entry[0] == key for entry in read_index()):
        return None
    # Unlike `preexec_fn`, this leaves Python free to avoid a fork of all the training's memory.
    done = subprocess.run(["/bin/sh", "-c", _CHOOSE, key], stdout=subprocess.PIPE, timeout=600)
    return os.fsdecode(done.stdout).rstrip("\n") or None


def add_to_index(key, step, kind, path):
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "index").open("ab") as index:
        index.write(os.fsencode(f"{key} {step} {kind} {in_results(path)}\n"))


def remove(path):
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def rotate_unfetched(key, folder, limit, best):
    """Names for the upload what the Trainer's rotation would have deleted in `folder`, had the retry fetched it."""
    if not (WORK / "older-in-bucket").exists():
        return
    listed = {RESULTS / path for each, _, _, path in read_index() if each == key}
    own = {path for path in listed if path.parent == Path(folder).resolve()}
    if sum(path.exists() for path in own) >= limit:  # Until then, the rotation would keep some of the others.
        gone = [in_results(path) for path in own if not path.exists() and in_results(path) != in_results(best)]
        with (WORK / "outdated").open("ab") as outdated:
            outdated.write(os.fsencode("".join(f"{path}\n" for path in gone)))


def remove_own_saves(key, keep):
    for path in (FOLDER / key).glob("checkpoint-*"):
        if path not in keep:
            remove(path)
