"""What a metric's name tells: whether more or less is better, where it leaves no doubt, and what it is measured on."""

import re
from functools import lru_cache

from tao_airflow.state.sweep import Direction

_WORD = re.compile(r"f1|abs_rel|knn_top|[23]d|[a-z]+")
_CONDITION = re.compile(r"@|[_ ]at[_ ]")  # What follows is not what is measured, as in recall_at_fpr.
_LOSSES = {"loss", "losses"}
_LOWER = {
    *("err", "error", "errors", "mse", "rmse", "mae", "nll", "wer", "cer", "perplexity", "ppl"),
    *("fid", "fpr", "mpe", "epe", "abs_rel"),
}
_HIGHER = {
    *("acc", "accuracy", "ap", "map", "iou", "miou", "f1", "auc", "precision", "recall", "dice", "bleu", "psnr"),
    *("hmean", "cmc", "knn_top", "prq", "dpq"),
}
_HELD_OUT = {"val", "valid", "validation", "eval", "evaluation", "test", "dev"}


@lru_cache(maxsize=4096)
def words_of(name: str) -> frozenset[str]:
    return frozenset(_WORD.findall(re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name).lower()))


def is_held_out(metric: str) -> bool:
    return not _HELD_OUT.isdisjoint(words_of(metric))


@lru_cache(maxsize=4096)
def direction_of(metric: str) -> Direction | None:
    name = metric.lower()
    words = set(_WORD.findall(_CONDITION.split(name)[0]))
    if _LOSSES & set(_WORD.findall(name)) or (words & _LOWER and not words & _HIGHER):
        return "minimize"
    return "maximize" if words & _HIGHER and not words & _LOWER else None
