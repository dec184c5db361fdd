"""Trains a small network on handwritten digits with PyTorch Lightning, from scratch or from a checkpoint's weights.

The images are scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak, from
the UCI Machine Learning Repository. The script also runs on a laptop: TAO_RESULTS_ROOT is optional.
"""

import argparse
import os

import pytorch_lightning as pl
import torch
from model import Classifier
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset, random_split

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--weights", help="a checkpoint to fine-tune")
parser.add_argument("--mirrored", action="store_true", help="learn digits that are seen in a mirror")
args = parser.parse_args()

pl.seed_everything(0)
digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
dataset = TensorDataset(images.flip(-1) if args.mirrored else images, torch.tensor(digits.target))
training, validation = random_split(dataset, [0.8, 0.2])

results = os.environ.get("TAO_RESULTS_ROOT", ".")
trainer = pl.Trainer(
    max_epochs=args.epochs,
    callbacks=[pl.callbacks.ModelCheckpoint(f"{results}/checkpoints")],
    logger=False,
    enable_progress_bar=False,
)
trainer.fit(
    Classifier.load_from_checkpoint(args.weights) if args.weights else Classifier(),
    DataLoader(training, batch_size=32, shuffle=True),
    DataLoader(validation, batch_size=512),
)
