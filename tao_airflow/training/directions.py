"""Whether more or less of a metric is better, where its name leaves no doubt."""

import re
from typing import Literal

from tao_airflow.training.tao.networks.catalog import Network, is_better_when_lower
from tao_airflow.training.threshold import metric_matches

_LOWER = {"err", "error", "mse", "rmse", "mae", "nll", "wer", "cer", "perplexity", "ppl", "fid"}
_HIGHER = {"acc", "accuracy", "ap", "map", "iou", "miou", "f1", "auc", "precision", "recall", "dice", "bleu", "psnr"}


def direction_of(metric: str, network: Network | None = None) -> Literal["maximize", "minimize"] | None:
    if network and any(metric_matches(metric, pattern) for pattern in network.ranked_by):
        return "minimize" if is_better_when_lower(metric) else "maximize"
    words = set(re.findall(r"f1|[a-z]+", metric.lower()))
    if "loss" in words or (words & _LOWER and not words & _HIGHER):
        return "minimize"
    return "maximize" if words & _HIGHER and not words & _LOWER else None
