"""What the cluster shows of one Job at one moment. Objects are the API's JSON."""

from dataclasses import dataclass, field

from tao_airflow.job.documents.nested import Json

# How long a Workload ran in its earlier admissions. The second spelling is that of Kueue's v1beta1.
PAST_SECONDS = ("accumulatedPastExecutionTimeSeconds", "accumulatedPastExexcutionTimeSeconds")


@dataclass
class JobSnapshot:
    job: Json | None = None
    pods: list[Json] = field(default_factory=list)
    gone_pods: list[Json] = field(default_factory=list)  # As they were when they were deleted.
    events: list[Json] = field(default_factory=list)  # Oldest first.
    queued_as: list[Json] = field(default_factory=list)  # Kueue's Workload or Volcano's PodGroup.
