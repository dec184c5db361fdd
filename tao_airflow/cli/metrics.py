"""A job's curves in a terminal."""

import time
from collections import defaultdict
from statistics import mean
from typing import Any

import click

from tao_airflow.cli.output import answer, json_option, stdout
from tao_airflow.cli.running import job_id_argument, with_store
from tao_airflow.errors import InvalidInput
from tao_airflow.job.documents.nested import pointer_of
from tao_airflow.reporting.status import latest_status
from tao_airflow.state.ids import is_sweep_id
from tao_airflow.store.store import Store
from tao_airflow.training.metrics.curves import curves

_BLOCKS, _PLAIN_BLOCKS = "▁▂▃▄▅▆▇█", "_.-~=+*#"
_WIDTH = 24


@click.command(epilog="Example: tao-airflow metrics dino-train-3fa9c2 val_mAP")
@job_id_argument
@click.argument("names", metavar="[NAME]...", nargs=-1)
@json_option
def metrics(job_id: str, names: tuple[str, ...]) -> None:
    """Show a line for each of a job's curves, over all its attempts. With NAMEs, show all the values of those."""
    if is_sweep_id(job_id):
        raise InvalidInput(f"{job_id} is a sweep. Give one of the jobs that `tao-airflow status {job_id}` lists.")
    found = with_store(lambda store: store.query(_curves_of, job_id))
    if not found["series"]:
        none = (
            f"Job {job_id} has reported no metrics. They come from TAO's status file, from lines in TAO_METRICS_FILE, "
            "or from the output by `log_metrics`."
        )
        answer(found, if_none=none)
    elif names:
        found = _only(found, names)
        rows = [list(map(_number, row)) for row in zip(found["x"], *found["series"].values(), strict=True)]
        answer(found, rows, [found["axis"].upper(), *map(_printable, found["series"])])
    else:
        header = ["METRIC", "LAST", "MIN", "MAX", f"{found['axis'].upper()}S", "CURVE"]
        answer(found, [_summary(name, found["x"], values) for name, values in found["series"].items()], header)


def _curves_of(store: Store, job_id: str) -> dict[str, Any]:
    return curves(store.progress(latest_status(store, job_id, time.time())["id"]))


def _only(found: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    series = found["series"]
    if unknown := [name for name in names if name not in series]:
        raise InvalidInput(f"The job has no metric {unknown[0]!r}. Use one of: {', '.join(map(_printable, series))}.")
    kept = [at for at in range(len(found["x"])) if any(series[name][at] is not None for name in names)]
    chosen = {name: [series[name][at] for at in kept] for name in names}
    return found | {"x": [found["x"][at] for at in kept], "series": chosen}


def _summary(name: str, x: list[float], values: list[float | None]) -> list[str]:
    points = [(at, value) for at, value in zip(x, values, strict=True) if value is not None]
    if not points:
        return [_printable(name), *"-----"]
    numbers, span = [value for _, value in points], dict.fromkeys((points[0][0], points[-1][0]))
    figures = map(_number, (numbers[-1], min(numbers), max(numbers)))
    blocks = _BLOCKS if "utf" in (stdout().encoding or "utf").lower() else _PLAIN_BLOCKS
    return [_printable(name), *figures, " to ".join(map(_number, span)), _sparkline(points, blocks)]


def _sparkline(points: list[tuple[float, float]], blocks: str) -> str:
    """Each sign is the mean of an equal stretch of the axis. One without a point repeats the sign before it."""
    first, span, width = points[0][0], points[-1][0] - points[0][0], min(len(points), _WIDTH)
    stretches = defaultdict(list)
    for at, value in points:
        stretches[min(int((at - first) / (span or 1) * width), width - 1)].append(value / 2)  # A range stays finite.
    means = [mean(stretches[0])]
    for column in range(1, width):
        means.append(mean(stretches[column]) if stretches[column] else means[-1])
    low, high = min(means), max(means)
    return "".join(blocks[round((value - low) / ((high - low) or 1) * (len(blocks) - 1))] for value in means)


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return str(int(value)) if abs(value) < 1e12 and value == int(value) else f"{value:.6g}"


def _printable(name: str) -> str:
    """The job has chosen it, and must not steer the terminal."""
    return pointer_of([name])
