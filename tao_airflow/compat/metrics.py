"""Metrics through Airflow's own StatsD or OpenTelemetry client. A process without Airflow sends none."""

import logging
import sys
from datetime import timedelta
from functools import cache
from typing import Any, Literal

Kind = Literal["incr", "gauge", "timing"]


def count(name: str, amount: int = 1, **tags: str) -> None:
    _send("incr", name, amount, tags)


def gauge(name: str, value: float, **tags: str) -> None:
    _send("gauge", name, value, tags)


def timing(name: str, seconds: float, **tags: str) -> None:
    _send("timing", name, timedelta(seconds=seconds), tags)


def _send(kind: Kind, name: str, value: object, tags: dict[str, str]) -> None:
    if "airflow.sdk" not in sys.modules:
        return
    try:
        stats, has_tags = _client()
        if has_tags:
            getattr(stats, kind)(f"tao.{name}", value, tags=tags)
        else:
            getattr(stats, kind)(".".join(["tao", name, *(each.replace(".", "_") for each in tags.values())]), value)
    except Exception as error:  # No job may depend on its metrics.
        logging.getLogger(__name__).debug("The metric %s was not sent: %s", name, error)


@cache
def _client() -> tuple[Any, bool]:
    """With whether it has tags. Plain StatsD would drop them, so there their values go into the name."""
    from airflow.sdk import conf
    from airflow.sdk.observability.stats import Stats

    def is_on(option: str) -> bool:
        return bool(conf.getboolean("metrics", option, fallback=False))

    return Stats, is_on("statsd_datadog_enabled") or is_on("statsd_influxdb_enabled") or not is_on("statsd_on")
