"""What a metric's name tells: whether more or less is better, what it is measured on, and how much it matters."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache

from tao_airflow.state.sweep import Direction

_WORD = re.compile(r"f1|abs_rel|knn_top|[23]d|[a-z]+")
_CONDITION = re.compile(r"@|[_ ]at[_ ]")  # What follows is not what is measured, as in recall_at_fpr.
LOSSES = {"loss", "losses"}
_LOWER = {
    *("err", "error", "errors", "mse", "rmse", "mae", "nll", "wer", "cer", "perplexity", "ppl"),
    *("fid", "fpr", "mpe", "epe", "abs_rel"),
}
_HIGHER = {
    *("acc", "accuracy", "ap", "map", "iou", "miou", "f1", "auc", "precision", "recall", "dice", "bleu", "psnr"),
    *("hmean", "cmc", "knn_top", "prq", "dpq"),
}
_HELD_OUT = {"val", "valid", "validation", "eval", "evaluation", "test", "dev"}
_TELLING_NAMES = [
    re.compile(pattern, re.I)
    for pattern in ("^(val|eval|test)", "acc|map|iou|f1|auc|score|dice|bleu|psnr|reward", "loss|err")
]


@lru_cache(maxsize=4096)
def words_of(name: str) -> frozenset[str]:
    return frozenset(_WORD.findall(re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name).lower()))


def is_held_out(metric: str) -> bool:
    return not _HELD_OUT.isdisjoint(words_of(metric))


@lru_cache(maxsize=4096)
def direction_of(metric: str) -> Direction | None:
    name = metric.lower()
    words = set(_WORD.findall(_CONDITION.split(name)[0]))
    if LOSSES & set(_WORD.findall(name)) or (words & _LOWER and not words & _HIGHER):
        return "minimize"
    return "maximize" if words & _HIGHER and not words & _LOWER else None


def sign_of(metric: str) -> int:
    """For a metric that has a direction: times this, more is better."""
    return 1 if direction_of(metric) == "maximize" else -1


def metric_matches(metric: str, pattern: str) -> bool:
    """Only `*` is special: a metric's name can hold brackets, as `[bbox] val_mAP@50` does."""
    return re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), metric) is not None


def main_metric(ranked_by: Sequence[str], names: Collection[str]) -> str | None:
    """The one to show where there is room for one: one of `ranked_by`, or else a score on held-out data, or a loss."""
    for pattern in ranked_by:
        if found := next((name for name in names if metric_matches(name, pattern)), None):
            return found
    return min(names, key=lambda name: [not pattern.search(name) for pattern in _TELLING_NAMES], default=None)
