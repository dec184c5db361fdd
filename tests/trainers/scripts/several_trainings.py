"""Cross-validation as people write it, in either framework. It is stopped once in each fold that STOPS_IN names."""

import os
import signal
import sys
import time
import uuid
from pathlib import Path

import torch
from shared import show_weights
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, random_split

RESULTS = Path(os.environ["TAO_RESULTS_ROOT"])


def folder_of(fold):
    if "PASSES_OVER" in os.environ:
        return RESULTS / time.strftime("%Y%m%d-%H%M%S")
    return RESULTS / (uuid.uuid4().hex if "DRAWS_NAMES" in os.environ else f"fold-{fold}")


def stop_once(fold, step):
    time.sleep(0.06)  # The ranks look for a stop about twice a second.
    if step == 13 and str(fold) in os.environ.get("STOPS_IN", "") and not (RESULTS / f"stopped-{fold}").exists():
        (RESULTS / f"stopped-{fold}").touch()
        os.kill(int(os.environ["TAO_RUN_WRAPPER"]), signal.SIGTERM)


def with_lightning(fold, training, validation):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(training)

    class Net(lightning.LightningModule):
        def training_step(self, batch, _):
            stop_once(fold, self.global_step)
            return (self.layers(batch[0]) - batch[1]).square().mean()

        def validation_step(self, batch, _):
            self.log("val_loss", (self.layers(batch[0]) - batch[1]).square().mean())

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.05)

    net = Net()
    net.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
    options = [{"shuffle": True}, {"shuffle": True, "generator": torch.Generator().manual_seed(3)}, {}][fold]
    callbacks = [StochasticWeightAveraging(0.01, 2)] if not fold else []
    callbacks.append(ModelCheckpoint(f"{folder_of(fold)}-at-{time.strftime('%H%M%S')}"))
    trainer = lightning.Trainer(max_epochs=4, callbacks=callbacks, logger=False, enable_progress_bar=False)
    trainer.fit(net, DataLoader(Stream() if fold == 2 else training, 8, **options), DataLoader(validation, 8))
    return net, trainer.callback_metrics["val_loss"].item()


def with_trainer(fold, training, validation):
    import transformers

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            stop_once(fold, state.global_step)

    def rows(part):
        return [{"input_ids": (x.abs() * 3).long().clamp(max=9), "labels": int(y > 0)} for x, y in part]

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=10, **sizes)
    model = transformers.BertForSequenceClassification(config)
    each_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 20}
    arguments = transformers.TrainingArguments(
        str(folder_of(fold)), use_cpu=True, report_to=[], metric_for_best_model="loss", **each_epoch
    )
    callbacks = [Stop(), transformers.EarlyStoppingCallback(3, 0.5)]
    data = {"train_dataset": rows(training), "eval_dataset": rows(validation)}
    return model, transformers.Trainer(model, arguments, callbacks=callbacks, **data).train().global_step


torch.manual_seed(1)
inputs = torch.randn(80, 4)
for number in range(3):
    if "PASSES_OVER" in os.environ:
        if (RESULTS / f"done-{number}").exists():
            continue
        torch.manual_seed(number)
    parts = random_split(TensorDataset(inputs, inputs.sum(1, keepdim=True)), [64, 16])
    trained, figure = globals()[sys.argv[1]](number, *parts)
    print(f"\nfold {number} held out {parts[1].indices} and ended with {figure}")
    show_weights(trained, 1)
    (RESULTS / f"done-{number}").touch()
