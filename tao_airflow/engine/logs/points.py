"""Reads the points of a job's history from one container's log: from its output, and from what its wrapper relays."""

import re
from typing import NamedTuple

from tao_airflow.engine.logs.bars import OutputWithBars
from tao_airflow.job.containers import MAIN_CONTAINER
from tao_airflow.state.attempt import Attempt
from tao_airflow.state.attempt_parts import LogStream
from tao_airflow.state.log_cursor import Cursor
from tao_airflow.training.checkpoints.saves import point_of_saves
from tao_airflow.training.metrics.own_lines import OutputMetrics, point_of_report
from tao_airflow.training.metrics.points import Point
from tao_airflow.training.metrics.positions import StepClock
from tao_airflow.training.metrics.tao_lines import points_of
from tao_airflow.training.tao.invocation import network_of

_NUMBERED, _RESENT = re.compile(rb"(m?)(\d{1,15}) "), re.compile(rb"resent (m?)(\d{1,15})")


class Found(NamedTuple):
    of_status_file: list[Point]
    others: list[Point]
    has_advanced: bool


def output_metrics(attempt: Attempt, stream: LogStream) -> OutputMetrics | None:
    """For rank 0 of a job with `log_metrics`."""
    if not (patterns := attempt.job.get("log_metrics")) or stream.rank or stream.container != MAIN_CONTAINER:
        return None
    return OutputMetrics(patterns, _run_of(attempt, stream))


def _run_of(attempt: Attempt, stream: LogStream) -> int:
    """A suspension gives rank 0 another pod, whose points come later."""
    began = attempt.pods[stream.pod].created_at if stream.pod in attempt.pods else 0
    return sum(not pod.rank and pod.created_at <= began for pod in attempt.pods.values())


class PointReader:
    def __init__(self, attempt: Attempt, stream: LogStream) -> None:
        self._network, self._run = network_of(attempt.job), _run_of(attempt, stream)
        in_output = output_metrics(attempt, stream)
        self._in_output, self._clock = in_output and OutputWithBars(in_output), StepClock()
        self._resent = {b"": 0, b"m": 0}  # Up to these numbers, the status and metrics files are earlier pods'.
        self._restarted: set[bytes] = set()  # Those of the two to which this pod has yet to add a position.

    @property
    def reads_output(self) -> bool:
        return self._in_output is not None

    def read(self, text: bytes, relayed: list[bytes], cursor: Cursor, printed_at: int | None) -> Found:
        """`text` ends at the cursor."""
        when = {"at": printed_at} if printed_at else {}
        of_status_file: list[Point] = []
        others = self._in_output.read(text, relayed, cursor, printed_at) if self._in_output and printed_at else []
        for line in relayed:
            if resent := _RESENT.fullmatch(line):
                self._resent[resent[1]] = int(resent[2])
                self._restarted.add(resent[1])
            elif numbered := _NUMBERED.match(line):
                (others if numbered[1] else of_status_file).extend(self._of_file(line, numbered, when))
            elif line.startswith(b"c "):
                others.append(point_of_saves(line[2:].decode(errors="replace"), self._run))
            elif point := point_of_report(line.decode(errors="replace"), self._run):
                others.append(point | when)
        new = (point for point in (*of_status_file, *others) if "at" in point)
        return Found(of_status_file, others, self._clock.has_moved(new))

    def _of_file(self, line: bytes, numbered: re.Match[bytes], when: Point) -> list[Point]:
        """A line of the status file, or with `m` of the metrics file."""
        file, points = numbered[1], points_of(None if numbered[1] else self._network, [line])
        if not points or int(numbered[2]) <= self._resent[file]:
            return points
        if file in self._restarted and "own" in points[0] and "unusable" not in points[0]:
            self._restarted.remove(file)
            when = when | {"restarted": True}
        return [points[0] | when]
