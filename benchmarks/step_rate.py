"""Runs in a pod. It trains by turns with the hook and without, and prints the steps a second of each training."""

import json
import os
import sys
import tempfile
import time
from typing import Any

import torch

STEPS, WARM_UP, PAIRS = 220, 20, int(sys.argv[2])
times: list[float] = []


def with_trainer(is_hooked: bool) -> None:
    import transformers

    class Clock(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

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
    (transformers.Trainer.train if is_hooked else transformers.Trainer.train.__wrapped__)(trainer)


def with_lightning(is_hooked: bool) -> None:
    import lightning

    class Net(lightning.LightningModule):  # type: ignore[misc]
        def training_step(self, batch: Any, _: int) -> Any:
            times.append(time.perf_counter())
            self.log("loss", loss := self.layers(batch).square().mean())
            return loss

        def configure_optimizers(self) -> Any:
            return torch.optim.Adam(self.parameters())

    net = Net()
    net.layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator="cpu", num_nodes=2, strategy="ddp", max_steps=STEPS, **quiet)
    trainer.callbacks = [each for each in trainer.callbacks if is_hooked or "tao_hooks" not in type(each).__module__]
    trainer.fit(net, torch.utils.data.DataLoader(torch.randn(64 * STEPS, 256), batch_size=32))


rates: dict[bool, list[float]] = {True: [], False: []}
for pair in range(PAIRS):
    for is_hooked in (bool(pair % 2), not pair % 2):
        times.clear()
        globals()[sys.argv[1]](is_hooked)
        rates[is_hooked].append((STEPS - WARM_UP - 1) / (times[-1] - times[WARM_UP]))
if os.environ["NODE_RANK"] == "0":
    with open("/data/rates.json", "w") as file:  # noqa: PTH123
        json.dump([rates[True], rates[False]], file)
