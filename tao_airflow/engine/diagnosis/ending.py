"""How the pods of an attempt come to their end, once its outcome is decided."""

from typing import NamedTuple

from tao_airflow.job.model import TaoJob
from tao_airflow.pod.launchers import has_mpi_peers
from tao_airflow.state.attempt import Attempt, Role
from tao_airflow.state.reasons import Reason

_DISRUPTIONS = (Reason.EVICTED, Reason.PREEMPTED, Reason.POD_DELETED)


class Ending(NamedTuple):
    comes_by_itself: bool  # Otherwise the Job has to be deleted.
    may_be_retried: bool = False
    may_stop_peers_early: bool = False  # If a rank turns out to have failed of a fault of its own.
    # A pod counts for the scheduler until a second after its container's end, which matters only if another follows.
    nothing_follows: bool = False


def plan_ending(attempt: Attempt, job: TaoJob) -> Ending:
    assert attempt.outcome
    outcome, has_peers = attempt.outcome, job.num_nodes > 1
    if outcome.state == "COMPLETE":
        return Ending(comes_by_itself=True, nothing_follows=attempt.role != Role.NCCL_PROBE)
    may_be_retried = outcome.state == "ERROR" and not attempt.runs_once
    if not outcome.provisional or job.is_elastic or (has_peers and outcome.reason in _DISRUPTIONS):
        return Ending(False, may_be_retried)
    return Ending(True, may_be_retried, has_peers and may_be_retried and not job.queue and not has_mpi_peers(job))
