"""What is remembered of an attempt's pods."""

from msgspec import Struct

from tao_airflow.job.containers import MAIN_CONTAINER


class PodFacts(Struct, frozen=True, omit_defaults=True):
    """What was last seen of a pod. It is saved because Kubernetes deletes the pods of a failed Job."""

    name: str
    rank: int
    node: str | None = None
    created_at: float = 0.0
    placed_at: float | None = None
    started_at: float | None = None
    ended_at: float | None = None
    deleted_at: float | None = None
    container: str = MAIN_CONTAINER  # An init container, if one failed.
    exit_code: int | None = None
    reason: str = ""
    message: str = ""
    disruption: str = ""
    image_digest: str = ""
    gpu_fault: str = ""  # By Kubernetes, or by nvidia-smi in the pod.
    left: bool = False  # An elastic job went on without it.
    # The rest is what the wrapper in the pod reported as it exited.
    stopped: bool = False
    lines: int | None = None
    note: str = ""
    detail: str = ""  # Of a failure that the job's script passed over.
    checkpoint: str = ""  # Relative to the results folder.
    saved: bool = False  # That checkpoint is newer than the command's start.
    saved_any: bool = False  # It wrote a file that is named like a checkpoint. Told only in a shared folder.
    saved_on_stop: bool | None = None  # None for a pod whose wrapper did not tell.
    resumed: str = ""  # The checkpoint that it began from, as STAMP|PATH. The stamp tells it from a later one there.
    has_spare: bool = False  # Another attempt could do without that checkpoint.
    pins_digest: str = ""  # Of the versions that pip chose for the `requirements`.
    last_status: str = ""
    relayed: int = 0  # The number of the last status line that it sent, where that is not `last_status`.
    sent_metrics: bool = False  # Its log ends with a mark that follows its own metrics and its return value.


def ended_ranks(ranks: list[PodFacts]) -> str:
    """A sentence, if some ranks have finished while others run on."""
    done, running = ([pod.rank for pod in ranks if pod.exit_code == code] for code in (0, None))
    if not done or not running:
        return ""
    first, second = (", ".join(map(str, group[:8])) + ", …" * (len(group) > 8) for group in (done, running))
    ended = f"Ranks {first} have" if len(done) > 1 else f"Rank {first} has"
    others = f"ranks {second} still run" if len(running) > 1 else f"rank {second} still runs"
    return f"{ended} ended with exit code 0, and {others}."
