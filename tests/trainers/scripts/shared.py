"""What lets a test see a training: each step that was made, and the weights at its end."""

import hashlib
import os
import time
from pathlib import Path

STEPS = int(os.environ.get("STEPS", "80"))
FOLD = int(os.environ.get("FOLD", "0"))


def note_step(step, rank):
    time.sleep(float(os.environ.get("STEP_SECONDS", "0")))
    holds = str(step) == os.environ.get("HOLDS_AT") and not Path("/data/held").exists()
    if holds:
        Path("/data/held").touch()
    if not rank and "STEPS_FILE" in os.environ:
        with Path(os.environ["STEPS_FILE"]).open("a") as file:
            print(step, file=file)
    while holds and not Path("/data/go-on").exists():
        time.sleep(0.1)


def show_weights(model, world):
    weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
    print(line := f"\nweights {hashlib.sha256(weights).hexdigest()[:16]} of {world} ranks")
    if "WEIGHTS_FILE" in os.environ:
        Path(os.environ["WEIGHTS_FILE"]).write_text(line)
