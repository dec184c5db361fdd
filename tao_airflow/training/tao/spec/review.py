"""What TAO would make of a job, told from its network's facts before any GPU is taken."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from tao_airflow.job.documents.nested import holds_unresolved, pointer_of
from tao_airflow.job.documents.pointers import get_at, steps
from tao_airflow.job.model import TaoJob
from tao_airflow.training.tao.invocation import Invocation, hydra_arguments
from tao_airflow.training.tao.spec.merging import Merge
from tao_airflow.training.tao.spec.overrides import read_override
from tao_airflow.training.tao.spec.prepare import aligned, call_with_spec, substitute

_SAMPLE = {"config_path": "/spec.yaml", "job_id": "sample", "results_dir": "/results"}
# Hydra's own options, after which the arguments may mean something else.
_SHORT_OPTIONS = ("-h", "-c", "-p", "-r", "-m", "-sc", "-cp", "-cn", "-cd", "-i")
_LONG_OPTIONS = (
    *("--help", "--hydra-help", "--version", "--cfg", "--resolve", "--package", "--run", "--multirun", "--info"),
    *("--shell-completion", "--config-path", "--config-name", "--config-dir", "--experimental-rerun"),
)


class Review(NamedTuple):
    mistakes: list[str]  # TAO would fail, or not do what the job says.
    warnings: list[str]


def review(job: TaoJob, invocation: Invocation, *, draft: bool = False) -> Review:
    mistakes = [*_missing_action(invocation), *_too_many_nodes(job, invocation)]
    if not invocation.schema:
        return Review(mistakes, [])
    spec = None  # So it stays where only the pod can read it.
    if call_with_spec(job) and isinstance(job.spec, dict):
        # Only keys that TAO takes are added for a job's shape, which a draft may not know yet.
        spec = aligned(job, job.spec, _SAMPLE["results_dir"], gpus=1, nodes=1)
    if spec is not None and job.config_format != "yaml" and not holds_unresolved(job.config_format):
        mistakes.append(f"config_format is {job.config_format}, but TAO reads only YAML. Remove that key.")
    merge = Merge(invocation.schema, spec)
    unreadable = list(_apply_arguments(merge, job.command, invocation))
    mistakes += [*merge.mistakes, *unreadable]
    # A draft's epochs may yet come from the site's defaults.
    schedule = _Schedule.of(merge.config) if not draft or get_at(spec, ("train", "num_epochs")) else None
    if spec is None or not schedule or not invocation.trains:
        return Review(mistakes, [])
    mistakes += [*schedule.impossible(invocation), *schedule.lacks(job.checkpoint)]
    return Review(mistakes, [] if mistakes else list(schedule.wasteful(invocation)))


def _missing_action(invocation: Invocation) -> Iterator[str]:
    network, release, action = invocation.network, invocation.release, invocation.call.action
    if invocation.action or action == "default_specs":
        return
    other = release._replace(image="pyt" if release.image == "deploy" else "deploy")
    if action in network.actions(other):
        yield f"{network.name} {action} is in TAO's -{other.image} image, not in -{release.image}. Change `image`."
    elif actions := [*network.actions(release), *network.actions(other)]:
        yield f"{network.name} has no action {pointer_of([action])}. It has {', '.join(sorted(set(actions)))}."
    else:
        yield f"{network.name} is not in TAO {release.version}. It is in {', '.join(network.versions)}."


def _too_many_nodes(job: TaoJob, invocation: Invocation) -> Iterator[str]:
    action, nodes = invocation.action, job.num_nodes
    if invocation.trains and action and not action.multi_node and isinstance(nodes, int) and nodes > 1:
        yield (
            f"num_nodes is {nodes}, but {invocation.network.name} {invocation.call.action} does not tell its trainer "
            "of other nodes, so they would not train together. Set num_nodes to 1, and raise gpu_count instead."
        )


def _apply_arguments(merge: Merge, command: str | list[str], invocation: Invocation) -> Iterator[str]:
    command = substitute(command, _SAMPLE) if isinstance(command, str) else [substitute(w, _SAMPLE) for w in command]
    try:
        arguments = hydra_arguments(command, invocation.call)
    except ValueError:
        yield "an argument holds a lone quote or backslash, which TAO's launcher cannot pass on. Put it in the spec."
        return
    for argument in arguments:
        name = argument.partition("=")[0]
        if name in _SHORT_OPTIONS or (name.startswith("--") and any(each.startswith(name) for each in _LONG_OPTIONS)):
            return
        if name.startswith("-"):
            yield f"the option {pointer_of([name])} is none of TAO's. Set its value in the spec, or as key=value."
            return
        try:
            if not name.lstrip("+~").startswith("hydra/"):
                merge.override(read_override(argument))
        except ValueError as error:
            yield f"the argument {pointer_of([name[:80]])} {error}"


class _Schedule(NamedTuple):
    """When a training saves and validates, in epochs. `saves_every` is None where it does not save by the epoch."""

    epochs: int
    saves_every: int | None
    validates_every: int | None
    saves_best: bool

    @classmethod
    def of(cls, config: dict[Any, Any]) -> "_Schedule | None":
        def count(key: str) -> int | None:
            value = get_at(config, ("train", key))
            return value if isinstance(value, int) and value > 0 else None

        by_epoch = get_at(config, ("train", "checkpoint_interval_unit")) in (None, "epoch")
        saves_best = bool(get_at(config, steps("train.checkpointer.enable_topk")))
        saves_every = count("checkpoint_interval") if by_epoch else None
        epochs = count("num_epochs")
        return cls(epochs, saves_every, count("validation_interval"), saves_best) if epochs else None

    def impossible(self, invocation: Invocation) -> Iterator[str]:
        if invocation.action and invocation.action.asserts_intervals:
            saves_every = None if invocation.network.saves_last_epoch else self.saves_every
            for key, interval in (("checkpoint_interval", saves_every), ("validation_interval", self.validates_every)):
                if interval and interval > self.epochs:
                    yield f"train.{key} is {interval}, above the {self.epochs} of train.num_epochs. Lower it."

    def lacks(self, choice: int | str | None) -> Iterator[str]:
        if isinstance(choice, int) and choice >= self.epochs:
            yield f"checkpoint is epoch {choice}, but TAO counts from 0, so the last is {self.epochs - 1}."
        elif self.saves_best or not self.saves_every:
            return
        elif isinstance(choice, int) and (choice + 1) % self.saves_every and choice + 1 < self.epochs:
            saved = ", ".join(map(str, range(self.saves_every - 1, self.epochs, self.saves_every)[:3]))
            yield f"checkpoint is epoch {choice}, but train.checkpoint_interval saves only epochs such as {saved}."
        elif choice == "best" and math.lcm(self.saves_every, self.validates_every or 1) > self.epochs:
            yield (
                "checkpoint is best, but no epoch is both saved and validated. "
                "Give train.checkpoint_interval and train.validation_interval the same value."
            )

    def wasteful(self, invocation: Invocation) -> Iterator[str]:
        last_saved = self.epochs
        if self.saves_every and not invocation.network.saves_last_epoch:
            last_saved -= self.epochs % self.saves_every
        if last_saved < self.epochs:
            yield (
                f"train.checkpoint_interval is {self.saves_every}, so TAO does not save the last "
                f"{self.epochs - last_saved} of the {self.epochs} epochs. Make it divide train.num_epochs."
            )
        if self.validates_every and last_saved % self.validates_every:
            yield (
                f"train.validation_interval is {self.validates_every}, so the last checkpoint is not validated, and "
                f"comes without validation metrics. Make it divide {last_saved}."
            )
