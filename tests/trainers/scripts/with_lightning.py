"""An ordinary Lightning script. It knows nothing of the provider but its results folder."""

import os
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from shared import FOLD, STEPS, note_step, show_weights
from torch.utils.data import DataLoader, TensorDataset


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(0.2), torch.nn.Linear(32, 2))

    def training_step(self, batch, _):
        self.log("train_loss", loss := torch.nn.functional.cross_entropy(self.layers(batch[0]), batch[1]))
        return loss

    def on_before_optimizer_step(self, _):
        note_step(self.global_step + 1, self.global_rank)

    def validation_step(self, batch, _):
        self.log("val_loss", torch.nn.functional.cross_entropy(self.layers(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


lightning.seed_everything(0)
x = torch.randn(240, 8).roll(40 * FOLD, 0)
training, validation = (TensorDataset(part, (part[:, 0] > 0).long()) for part in (x[:200], x[200:]))
nodes, net = int(os.environ["NNODES"]), Net()
trainer = lightning.Trainer(
    default_root_dir=os.environ.get("OUTPUT", os.environ["TAO_RESULTS_ROOT"]),
    max_steps=STEPS,
    accelerator="cpu",
    num_nodes=nodes,
    strategy="ddp" if nodes > 1 else "auto",
    log_every_n_steps=5,
    callbacks=[
        ModelCheckpoint(monitor="val_loss", save_top_k=2),
        *[ModelCheckpoint(save_last=True)] * ("RESUMES" in os.environ),
    ],
)
saved = (
    sorted(Path(trainer.default_root_dir).rglob("last*.ckpt"), key=os.path.getmtime) if "RESUMES" in os.environ else []
)
loaders = DataLoader(training, batch_size=4, shuffle=True), DataLoader(validation, batch_size=20)
trainer.fit(net, *loaders, ckpt_path=saved[-1] if saved else None)
show_weights(net, trainer.world_size)
