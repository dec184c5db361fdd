"""The GPU time that a sweep needs to reach the best value of a random search, on a small model's real curves."""

import functools
import heapq
import math
import random
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from threadpoolctl import threadpool_limits

from benchmarks.figures import Figure
from tao_airflow.state.sweep import Dimension, Search, Trial
from tao_airflow.sweeps.search import should_prune, suggest

_EPOCHS, _RANDOM_TRIALS, _PARALLEL = 30, 32, 2
_OVERHEAD_EPOCHS = 1  # What a pod costs to start and to stop, which weighs most on short trials.
_SPACE = [
    Dimension("spec", "lr", low=1e-5, high=1.0, log=True),
    Dimension("spec", "weight_decay", low=1e-6, high=10.0, log=True),
    Dimension("spec", "width", low=8, high=128, log=True),
    Dimension("spec", "batch_size", choices=[32, 64, 128, 256]),
]


@functools.cache
def _data() -> Any:
    images, labels = load_digits(return_X_y=True)
    return train_test_split(images / 16, labels, test_size=0.3, random_state=0, stratify=labels)


class _Training:
    def __init__(self, params: dict[str, Any], seed: int) -> None:
        sizes = {"hidden_layer_sizes": (params["width"],), "batch_size": params["batch_size"]}
        rates = {"learning_rate_init": params["lr"], "alpha": params["weight_decay"]}
        self._model = MLPClassifier(**sizes, **rates, random_state=np.random.RandomState(seed))

    def epoch(self) -> float:
        """The validation loss after it."""
        images, held_out, labels, held_out_labels = _data()
        self._model.partial_fit(images, labels, classes=range(10))
        return float(log_loss(held_out_labels, self._model.predict_proba(held_out)))


def _random_search(seed: int) -> float:
    dice, best = random.Random(seed), math.inf

    def draw(each: Dimension) -> Any:
        if each.choices:
            return dice.choice(each.choices)
        value = math.exp(dice.uniform(math.log(each.low), math.log(each.high)))
        return round(value) if isinstance(each.low, int) else value

    for _ in range(_RANDOM_TRIALS):
        training = _Training({each.key: draw(each) for each in _SPACE}, seed)
        best = min(best, [training.epoch() for _ in range(_EPOCHS)][-1])
    return best


def _epochs_to_reach(target: float, seed: int, most: int) -> int:
    """Of all trials together, until one is complete with that value. The sweep's own functions make every decision."""
    search = Search(_SPACE, "val_loss", "minimize", 1000, _PARALLEL, None, True, seed)
    trials: list[Trial] = []
    slots: list[tuple[int, int, _Training]] = []  # By the time of their next report.
    now = spent = 0
    while spent < most:
        while len(slots) < _PARALLEL:
            trials.append(Trial(len(trials), suggest(search, trials), now))
            heapq.heappush(slots, (now + _OVERHEAD_EPOCHS + 1, len(trials) - 1, _Training(trials[-1].params, seed)))
        spent += _PARALLEL * (slots[0][0] - now)
        now, number, training = heapq.heappop(slots)
        trial = trials[number]
        trial.curve = [*trial.curve, (len(trial.curve), value := training.epoch())]
        if len(trial.curve) == _EPOCHS:
            trial.state, trial.value = "COMPLETE", value
            if value <= target:
                break
        elif should_prune(search, trials, trial.curve):
            trial.state = "PRUNED"
        else:
            heapq.heappush(slots, (now + 1, number, training))
    return min(spent, most)


async def measure(folder: Path, quick: bool) -> list[Figure]:
    whole = _RANDOM_TRIALS * (_EPOCHS + _OVERHEAD_EPOCHS)
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        spent = [float(_epochs_to_reach(_random_search(seed), seed, whole)) for seed in range(2 if quick else 20)]
    measure = "GPU time until a sweep matches the best of 32 random trials"
    return [Figure(measure, "epochs", spent, "those trials", [whole], limit=0.333)]
