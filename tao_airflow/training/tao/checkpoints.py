"""Which of a job's files is handed on as its checkpoint, and the metrics that belong to that very file."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from tao_airflow.job.checkpoint_patterns import as_regex, is_pattern
from tao_airflow.job.command import find_tao_call
from tao_airflow.job.documents.pointers import get_at, steps
from tao_airflow.job.patterns import BoundedPattern
from tao_airflow.training.metric_names import direction_of, metric_matches
from tao_airflow.training.tao.networks.catalog import LATEST, TRAINING_ACTIONS, Network, find_network

# What the actions that make a model without training call it.
_MADE_BY = {"prune": "pruned_*", "quantize": "quantized_model*"}
_NUMBERED = re.compile(r"(?:epoch|best)_(\d{1,9})(?:_step_(\d{1,15}))?(?:-EMA)?\.\w+$")
_PERIODIC = ("model_epoch_*", "model_best_*")


class SavedFiles(NamedTuple):
    """What the pod found when the command had ended. Paths are relative to the results folder."""

    modified: Mapping[str, int]
    link_target: str  # The name to which *_latest.pth points. In a bucket it is a copy, and this is empty.


class Checkpoint(NamedTuple):
    path: str | None
    epoch: int | None = None
    metrics: dict[str, float] | None = None  # None where they cannot be told apart by checkpoint.
    note: str = ""


def listed_names(network: Network, action: str) -> list[str]:
    """The patterns in the action's folder that the pod is to list."""
    if action in _MADE_BY:
        return [_MADE_BY[action]]
    names = [network.checkpoint, *_PERIODIC, *filter(None, [network.best_file])]
    return names if action in TRAINING_ACTIONS else []


def choose(
    job: Mapping[str, Any], link: str | None, files: SavedFiles | None, epochs: Sequence[Mapping[str, Any]]
) -> Checkpoint:
    """`job` holds the job's fields, `link` is its *_latest.pth, and `epochs` has a point for each that it trained."""
    choice, call = job.get("checkpoint", "latest"), find_tao_call(job["command"])
    if files is None and not call:  # The pod has chosen.
        return _unmatched(choice) if is_pattern(choice) and not link else Checkpoint(link)
    if files is None:
        lost = "No checkpoint is handed on: the pod's list of files was lost with its log. Look in the results."
        is_told = choice == "latest" or (link and is_pattern(choice) and fnmatchcase(link, choice))
        return Checkpoint(link) if is_told else Checkpoint(None, note=lost)
    network = find_network(call.network) if call else None
    chooser = _Chooser(job, network, files, {point["epoch"]: point for point in epochs})
    if is_pattern(choice):
        return chooser.newest_at(choice)
    if not call or not network:
        return Checkpoint(link)
    if call.action in _MADE_BY:
        return Checkpoint(next(reversed(chooser.named(_MADE_BY[call.action])), None))
    if choice == "best":
        return chooser.best(network)
    if isinstance(choice, int):
        return chooser.of_epoch(network, choice)
    return chooser.latest(network) or Checkpoint(link)


def _unmatched(pattern: str) -> Checkpoint:
    return Checkpoint(None, note=f"No checkpoint is handed on: nothing whole in the results matches {pattern}.")


class _Chooser:
    def __init__(
        self, job: Mapping[str, Any], network: Network | None, files: SavedFiles, points: dict[int, Mapping[str, Any]]
    ) -> None:
        self._network, self._link_target, self._points = network, files.link_target, points
        self._checkpointer = get_at(job.get("spec"), steps("train.checkpointer"))
        # Validation runs on the averaged weights, so of an epoch's two files the -EMA one is last.
        order = {path: (at, self._numbers_in(path), "-EMA" in path) for path, at in files.modified.items()}
        self._oldest_first = sorted(order, key=lambda path: (order[path], path))

    def named(self, *patterns: str) -> list[str]:
        return [
            path for path in self._oldest_first if any(fnmatchcase(posixpath.basename(path), each) for each in patterns)
        ]

    def newest_at(self, pattern: str) -> Checkpoint:
        found = list(filter(BoundedPattern(as_regex(pattern)).search, self._oldest_first))
        return self._described(found[-1]) if found else _unmatched(pattern)

    def latest(self, network: Network) -> Checkpoint | None:
        if not (found := self.named(network.checkpoint)):
            return None
        chosen, last = self._described(found[-1]), max(self._points, default=-1)
        if chosen.epoch is None or chosen.epoch >= last or self._setting("replace_periodic"):
            return chosen
        return chosen._replace(
            note=f"The checkpoint and the metrics are those of epoch {chosen.epoch}: TAO trained up to epoch {last}, "
            "but saved none after it. Make train.checkpoint_interval divide train.num_epochs."
        )

    def of_epoch(self, network: Network, epoch: int) -> Checkpoint:
        saved = self._by_epoch(network)
        if epoch in saved:
            return saved[epoch]
        last = ", ".join(map(str, sorted(saved)[-5:])) or "none"
        return Checkpoint(None, note=f"No checkpoint is handed on: epoch {epoch} was not saved. The last are: {last}.")

    def best(self, network: Network) -> Checkpoint:
        saved = self._by_epoch(network)
        metric, epoch = self._best_among(network, {epoch: each.metrics or {} for epoch, each in saved.items()})
        if epoch is None:
            return Checkpoint(None, note=f"No checkpoint is handed on: no saved epoch has a finite {metric}.")
        return saved[epoch]._replace(
            note=f"The checkpoint is that of epoch {epoch}, the saved one with the best {metric}."
        )

    def _best_among(self, network: Network, scores: Mapping[int, Mapping[str, float]]) -> tuple[str, int | None]:
        """Of equally good epochs the later wins, as the one that was trained for longer."""
        monitor = self._setting("monitor")
        reported = dict.fromkeys(name for point in self._points.values() for name in point["kpi"])
        wanted = [*([str(monitor)] if monitor else ()), *network.ranked_by, "val_loss"]
        metric = next((name for each in wanted for name in reported if metric_matches(name, each)), wanted[0])
        mode = self._setting("mode") if metric == monitor else None
        sign = -1 if mode == "min" or (mode != "max" and direction_of(metric) == "minimize") else 1
        ranked = [(sign * values[metric], epoch) for epoch, values in scores.items() if metric in values]
        return metric, max(ranked)[1] if ranked else None

    def _setting(self, key: str) -> Any:
        return get_at(self._checkpointer, (key,))

    def _by_epoch(self, network: Network) -> dict[int, Checkpoint]:
        """Only this job's epochs, since its folder may hold an earlier job's too. A file of an epoch's end wins."""
        paths = self.named(*_PERIODIC) if network.checkpoint == LATEST else self.named(network.checkpoint)
        paths.sort(key=lambda path: "-EMA" in path)
        described = sorted(map(self._described, paths), key=lambda each: bool(each.metrics))
        return {each.epoch: each for each in described if each.epoch is not None and each.epoch in self._points}

    def _described(self, path: str) -> Checkpoint:
        if not self._network or not self._points:
            return Checkpoint(path)
        name = posixpath.basename(path)
        if name == self._network.best_file:
            best = self._best_among(self._network, {epoch: point["kpi"] for epoch, point in self._points.items()})[1]
            return Checkpoint(path, best, {} if best is None else self._points[best]["kpi"])
        if fnmatchcase(name, LATEST):
            periodic = self.named(_PERIODIC[0]) or self.named(_PERIODIC[1])
            if not (name := self._link_target or next(reversed(periodic), "")):
                return Checkpoint(path)
        if not (numbers := self._numbers_in(name)):
            return Checkpoint(path, None, {})
        point = self._points.get(numbers[0], {})
        # A file that was saved within an epoch has weights that no metric was taken of.
        is_of_its_end = all(point.get("step", step) == step for step in numbers[1:])
        return Checkpoint(path, numbers[0], point.get("kpi", {}) if is_of_its_end else {})

    def _numbers_in(self, path: str) -> tuple[int, ...]:
        """The epoch and perhaps the step that a file's name tells."""
        found = _NUMBERED.search(path)
        first = self._network.first_in_file_names if self._network else 0
        return (int(found[1]) - first, *([int(found[2])] if found[2] else ())) if found else ()
