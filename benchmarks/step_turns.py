"""Runs in a pod: `step_turns.py FRAMEWORK ROUNDS FILE`. A training whose hook is out for every other five steps.

Turns so short meet the same load on the machine. The file gets each round's steps a second, with the hook and without:
by the wall clock, and by the CPU time of the thread that trains.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

TURN, ROUND, ROUNDS = 5, 100, int(sys.argv[2])
STEPS = ROUND * (1 + ROUNDS) + 1  # The first round warms up.
times: list[tuple[float, float]] = []


def is_hooked(step: int) -> bool:
    """From 0. The order flips in mid-round, so that each side has one of the two steps that are logged."""
    return not ROUND <= step < STEPS - 1 or (step // TURN + 2 * step // ROUND) % 2 == 1


class Turns:
    """`owner.callbacks` has the hook."""

    def __init__(self, owner: Any) -> None:
        self._owner, self._all = owner, list(owner.callbacks)
        self._others = [each for each in self._all if "tao_hooks" not in type(each).__module__]
        if self._others == self._all:
            raise RuntimeError("The trainer has no hook.")
        # The hook is there for half of the steps, and must do only half of what it does by the clock.
        timers = vars(sys.modules["tao_hooks.hook_training"])
        for name in ("_CHECK_SECONDS", "_REPORT_SECONDS", "_PROMISE_SLACK_SECONDS"):
            timers[name] *= 2

    def begin_step(self) -> None:
        self._owner.callbacks = self._all if is_hooked(len(times)) else self._others
        times.append((time.perf_counter(), time.thread_time()))


def with_trainer() -> None:
    import transformers

    class Clock(transformers.TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self.turns = Turns(trainer.callback_handler)

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.turns.begin_step()

    rows = [{"input_ids": row, "labels": 0} for row in torch.randint(5, 50, (8 * STEPS, 8))]
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=128
    )
    options = {"per_device_train_batch_size": 4, "logging_steps": 50, "disable_tqdm": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(
        tempfile.mkdtemp(), max_steps=STEPS, use_cpu=True, ddp_backend="gloo", report_to=[], **options
    )
    model = transformers.BertForSequenceClassification(config)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Clock()])
    trainer.train()


def with_lightning() -> None:
    import lightning

    class Net(lightning.LightningModule):  # type: ignore[misc]
        def training_step(self, batch: Any, _: int) -> Any:
            turns.begin_step()
            self.log("loss", loss := self.layers(batch).square().mean())
            return loss

        def configure_optimizers(self) -> Any:
            return torch.optim.Adam(self.parameters())

    net = Net()
    net.layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator="cpu", num_nodes=2, strategy="ddp", max_steps=STEPS, **quiet)
    turns = Turns(trainer)
    trainer.fit(net, torch.utils.data.DataLoader(torch.randn(256).expand(64 * STEPS, 256), batch_size=32))


def rate(first: int, hooked: bool, clock: int) -> float:
    steps = [step for step in range(first, first + ROUND) if is_hooked(step) == hooked]
    seconds = [times[step + 1][clock] - times[step][clock] for step in steps]
    return len(seconds) / sum(seconds)


globals()[sys.argv[1]]()
if os.environ["RANK"] == "0":
    rounds = range(ROUND, STEPS - 1, ROUND)
    rates = [[[rate(first, hooked, clock) for first in rounds] for hooked in (True, False)] for clock in (0, 1)]
    Path(sys.argv[3]).write_text(json.dumps(rates))
