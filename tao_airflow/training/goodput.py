"""Goodput: the share of a job's time in which it learnt something new, and where the rest went.

The time counts from the moment that a node first took one of its pods. A point of its history has `at`, the time at
which it was printed, unless it only repeats what an earlier attempt wrote.
"""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from tao_airflow.state.attempt import Attempt
from tao_airflow.state.pod_facts import PodFacts
from tao_airflow.state.reasons import HANGS, STILL_SECONDS, Reason
from tao_airflow.training.metrics.points import Point
from tao_airflow.training.metrics.positions import Position, Reached, advances, furthest, has_begun_anew

PARTS = ("training", "waiting", "starting", "hanging", "repeated", "unseen")
_RESTART_FACTOR = 3  # A pause of so many usual ones, in which a pod came or went, is a restart of the workers.


class _Run(NamedTuple):
    """A stretch in which some pod had a node. A suspension ends one."""

    placed: float
    ended: float
    pods: list[PodFacts]


def has_progressed(attempt: Attempt, reason: Reason, history: list[Point]) -> bool:
    """Whether it got further than any attempt before it.

    Without steps a new checkpoint tells, but only after a fault from outside: a job may save as it crashes or hangs.
    One of a later name also tells a second stage from a repetition, where the counts and the values do not.
    """
    if reached := furthest(attempt.earlier.reached, history):
        return reached != attempt.earlier.reached or (_has_saved_further(attempt) and has_begun_anew(history))
    is_from_outside = reason in (Reason.EVICTED, Reason.PREEMPTED, Reason.POD_DELETED, Reason.NODE_LOST)
    return is_from_outside and any(pod.saved for pod in attempt.pods.values())


def _has_saved_further(attempt: Attempt) -> bool:
    def parts(path: str) -> tuple[list[str], list[int]]:
        return re.split("[0-9]+", path), [int(number) for number in re.findall("[0-9]+", path)]

    words, numbers = parts(attempt.earlier.checkpoint)
    saved = (parts(pod.checkpoint) for pod in attempt.pods.values() if pod.saved and attempt.earlier.checkpoint)
    return any(own_words != words or own_numbers > numbers for own_words, own_numbers in saved)


def reported_goodput(attempt: Attempt, history: list[Point], now: float) -> dict[str, float]:
    """Its parts. They are empty until a step is reported, since nothing else tells training from doing nothing."""
    has_steps = attempt.earlier.reached or any(advances([each for each in history if "at" in each]))
    return goodput_seconds(attempt, history, now) if has_steps else {}


def goodput_seconds(attempt: Attempt, history: list[Point], now: float) -> dict[str, float]:
    """Of this attempt and those before it. It is empty until a pod has had a node."""
    end, seconds = attempt.ended_at or now, defaultdict(float, attempt.earlier.seconds)
    steps = list(advances(sorted((each for each in history if "at" in each), key=lambda each: each["at"])))
    runs, reached = _runs(attempt.pods.values(), end), dict(attempt.earlier.reached)
    since = attempt.requested_at if attempt.earlier.seconds else runs[0].placed if runs else end
    for run, following in zip(runs, [*runs[1:], None], strict=False):
        seconds["waiting"] += max(run.placed - since, 0)
        own = [step for step in steps if run.placed <= step[0] and not (following and step[0] >= following.placed)]
        for part, span in _parts(attempt, run, own, reached, is_last=not following, has_steps=bool(reached or steps)):
            seconds[part] += max(span, 0)
        since = run.ended
    seconds["waiting"] += max(end - since, 0)
    seconds["training"] += attempt.seen.unseen_seconds
    seconds["waiting"] = max(seconds["waiting"] - attempt.seen.unseen_seconds, 0)
    parts = [part for part in PARTS if part != "unseen" or seconds[part]]
    return {part: round(seconds[part], 1) for part in parts} if runs or attempt.earlier.seconds else {}


def goodput(seconds: dict[str, float]) -> float | None:
    return round(seconds["training"] / total, 4) if (total := sum(seconds.values())) else None


def describe_goodput(seconds: dict[str, float]) -> str:
    lost = ", ".join(f"{seconds[part]:g} s {part}" for part in PARTS[1:] if seconds.get(part))
    return f"{goodput(seconds) or 0:.1%}" + (f" ({lost})" if lost else "")


def _runs(pods: Iterable[PodFacts], end: float) -> list[_Run]:
    runs: list[_Run] = []
    for placed, pod in sorted(((pod.placed_at, pod) for pod in pods if pod.placed_at), key=lambda pair: pair[0]):
        ended = max(min(pod.ended_at or end, end), placed)
        if runs and placed <= runs[-1].ended:
            runs[-1] = _Run(runs[-1].placed, max(ended, runs[-1].ended), [*runs[-1].pods, pod])
        else:
            runs.append(_Run(placed, ended, [pod]))
    return runs


def _parts(
    attempt: Attempt,
    run: _Run,
    steps: list[tuple[float, Position]],
    reached: Reached,
    *,
    is_last: bool,
    has_steps: bool,
) -> Iterator[tuple[str, float]]:
    """They add up to the run's time. It updates `reached`."""
    outcome = attempt.outcome if is_last else None
    has_hung = bool(outcome and outcome.reason in HANGS)
    is_lost = not is_last or bool(outcome and outcome.err_class == "ERR_INFRA")
    started = min(min((pod.started_at for pod in run.pods if pod.started_at), default=run.ended), run.ended)
    if not steps:
        until = max(_hung_since(attempt, run), started) if has_hung else run.ended
        is_done = outcome and outcome.state == "COMPLETE"
        yield from (("starting", started - run.placed), ("hanging", run.ended - until))
        yield "training" if has_steps and is_done else "starting", until - started
        return
    times = [min(max(at, started), run.ended) for at, _ in steps]
    pauses = [later - earlier for earlier, later in pairwise(times) if later > earlier]
    usual = statistics.median(pauses) if pauses else times[0] - started
    began = max(times[0] - usual, started)  # A step is reported when it is done.
    yield "starting", began - run.placed
    changes = [at for pod in run.pods for at in (pod.started_at, pod.deleted_at) if at]
    last: Reached = {}
    for (earlier, later), (_, position) in zip(pairwise([began, *times]), steps, strict=True):
        is_long = later - earlier > _RESTART_FACTOR * usual and any(earlier <= at <= later for at in changes)
        work = min(later - earlier, usual) if is_long or not position.is_beyond(last) else later - earlier
        yield from (("starting", later - earlier - work), (_kind_of(position, reached), work))
        last[position.names] = position.counts
    tail = run.ended - times[-1]
    if outcome and outcome.reason == Reason.NODE_LOST and not outcome.rank:  # Rank 0 reports the steps.
        yield "unseen", tail
        return
    work = 0 if has_hung else min(tail, max(pauses, default=usual)) if is_lost else tail
    yield from (("repeated" if is_lost else "training", work), ("hanging", tail - work))


def _kind_of(position: Position, reached: Reached) -> str:
    if not position.is_beyond(reached):
        return "repeated"
    reached[position.names] = position.counts
    return "training"


def _hung_since(attempt: Attempt, run: _Run) -> float:
    assert attempt.outcome
    field = "stall_timeout" if attempt.outcome.reason == Reason.STALL_TIMEOUT else "progress_timeout"
    stopped = max((pod.deleted_at for pod in run.pods if pod.deleted_at), default=run.ended)
    return min(stopped, run.ended) - (
        limit if isinstance(limit := attempt.job.get(field), int | float) else STILL_SECONDS
    )
