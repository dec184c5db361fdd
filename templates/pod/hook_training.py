"""What the hooks do alike for any framework: agree among the ranks on when to save, and on when to stop.

Every rank makes the same calls at the same steps. So an error on one rank is only noted, and all step aside together.
"""

import contextlib
import functools
import math
import os
import signal
import sys
import time

import torch
import torch.distributed as dist

from . import hook_saves as saves
from .hook_interval import best_interval, fault_seconds
from .hook_likeness import key_to_go_on_with
from .hook_reports import WORK, report, say, step_aside, warn

_CHECK_SECONDS, _MOST_STEPS_UNCHECKED = 0.5, 100
_REPORT_SECONDS = 2
_LEAST_PATIENCE_SECONDS, _PROMISE_SLACK_SECONDS = 10, 3
_FOR_EVER = 10**8


def guarded(method):
    """For what concerns only this rank."""

    @functools.wraps(method)
    def call(self, *arguments, **options):
        try:
            return method(self, *arguments, **options)
        except Exception as error:
            self.fail(error)

    return call


def handles_sigterm():
    """Whether the program has its own plan for a stop. A library's handler is none, but for the Trainer's."""
    handler = signal.getsignal(signal.SIGTERM)
    module = sys.modules.get(getattr(getattr(handler, "func", handler), "__module__", None))
    is_librarys = any(part in str(getattr(module, "__file__", "")) for part in ("-packages/", str(WORK / "packages")))
    return callable(handler) and (not is_librarys or "jit_checkpoint" in module.__name__)


class Training:
    """`write(path)` is the framework's save, which all ranks call."""

    def __init__(self, framework, write, suffix, *, rank, local_rank, world, device):
        self.framework, self._write, self._suffix = framework, write, suffix
        self._is_first, self._is_pods_first, self._is_shared = rank == 0, local_rank == 0, world > 1
        self.is_active = not self._is_shared or (dist.is_initialized() and dist.get_world_size() == world)
        self._device = "cpu" if not self.is_active or not self._is_shared or dist.get_backend() == "gloo" else device
        self.key, self.stage, self.was_finished = "", 0, False
        self.is_stopping = self.is_stopped = self.leaves_stop_to_program = False
        self._has_failed = self._was_signalled = self._has_put_off = False
        self._saved, self._save_seconds = [], None  # The step and path of each.
        self._began = self._saved_at = self._checked_at = time.monotonic()
        self._checked_step, self._stride, self._longest_gap = None, 1, 0.0
        self._was_pause, self._longest_pause, self._reported_at = False, 0.0, -math.inf
        self._handler = self._last_sound = None
        self._is_sound, self._promised = True, 0
        if not self.is_active:
            step_aside(framework, "its ranks do not talk through torch.distributed.")

    def fail(self, error):
        if not self._has_failed:
            step_aside(self.framework, error)
        self._has_failed = True

    @guarded
    def attempt(self, work, *arguments):
        return work(*arguments)

    def _most(self, *values):
        """The largest of each over the ranks."""
        if self._is_shared:
            shared = torch.tensor([self._has_failed, *values], dtype=torch.int32, device=self._device)
            dist.all_reduce(shared, op=dist.ReduceOp.MAX)
            self._has_failed, *values = shared.tolist()
        if self._has_failed:
            self.end()
        return values

    def wait_for_ranks(self):
        """Returns whether all are well."""
        if self.is_active:
            self._most()
        return self.is_active

    def gathered(self, value):
        values = [value] * (dist.get_world_size() if self._is_shared else 1)
        if self._is_shared:
            dist.all_gather_object(values, value)
        return values

    def find_resume(self, model, settings, describe):
        """The first rank chooses for all. `describe()` gives the training's likeness."""
        if self._is_pods_first:  # Whatever becomes of this training, an earlier one's model is not the last.
            self.attempt(saves.hand_nothing_on)
        if not self.is_active:
            return None
        choice = self.gathered(self._choose(model, settings, describe) if self._is_first else None)[0]
        self.key, self.stage, found, step, is_final = choice or ("", 0, None, 0, False)
        [is_missing] = self._most(bool(found) and not (saves.RESULTS / found).exists())
        if is_missing:
            warn(f"The training starts over from nothing, as not every rank has {found}. Put the results on a volume.")
        if is_missing or not found or not self.is_active:
            return None
        self._saved, self.was_finished = [(step, saves.RESULTS / found)], is_final
        if self._is_first:
            say(f"resuming from {saves.RESULTS / found}, at step {step}")
        return str(saves.RESULTS / found)

    @guarded
    def _choose(self, model, settings, describe):
        key, stage = saves.name_training(model, settings)
        index = saves.read_index()
        kinds = {entry[0]: entry[2] for entry in index}
        # It looks at the script's own objects. Without it, the names and the order decide.
        with contextlib.suppress(Exception):
            key = key_to_go_on_with(key, stage, describe(), kinds)
        source = key
        other = next((each for each in saves.earlier_keys(stage, key) if each in kinds), None)
        if key not in kinds and other and os.environ.get("TAO_RUN_CONTINUES"):  # Its settings may have been changed.
            source = other
        if not (found := saves.furthest_whole(source)):
            if source in kinds:
                warn(f"Training {stage + 1} of the script starts over from nothing, as it has no whole checkpoint.")
            elif any(kinds[each] != "final" for each in kinds if each == other or saves.are_namesakes(each, key)):
                warn(
                    f"Training {stage + 1} of the script starts over from nothing, unless the script resumes it: its "
                    "arguments, settings, output folder, first weights or data differ from those of its checkpoints."
                )
            return key, stage, None, 0, False
        _, step, kind, _ = next(entry for entry in reversed(index) if (entry[0], entry[3]) == (source, found))
        return key, stage, found, step, kind == "final" and source == key

    @guarded
    def begin(self, step, output):
        """`output` is where the script saves, if it does."""
        self._checked_step, self._checked_at = step, time.monotonic()
        if output is not None and saves.in_results(output) is None and self._is_first:
            warn(
                f"The script saves to {output}, outside the results. Unless that is on a volume, it goes with the pod, "
                f"and only the hook's checkpoint is kept. Save within $TAO_RESULTS_ROOT."
            )
        # There torchrun stops its workers whenever a node comes or goes.
        if saves.IS_ELASTIC and self.is_active and not self.leaves_stop_to_program:
            self._handler = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_was_signalled", True))

    def end(self):
        self.is_active = False
        self._promise(None)
        if self._handler is not None:
            self._handler = signal.signal(signal.SIGTERM, self._handler) and None

    def _promise(self, seconds):
        """For how long the wrapper should hold back a stop. Without a step by then, the training is stuck."""
        until = seconds and time.time() + seconds
        if until and 0 <= self._promised - until <= _PROMISE_SLACK_SECONDS:  # Writing takes longer than all else here.
            return
        path, self._promised = WORK / f"hook/training-{os.getpid()}", until + _PROMISE_SLACK_SECONDS if until else 0
        with contextlib.suppress(OSError):
            if seconds is None:
                path.unlink()
            elif self._is_pods_first and not self.leaves_stop_to_program:
                (draft := WORK / f"hook/draft-{os.getpid()}").write_text(f"{round(self._promised)}\n")
                draft.replace(path)

    def is_report_due(self):
        return self._is_pods_first and time.monotonic() >= self._reported_at + _REPORT_SECONDS

    @guarded
    def report(self, counts, metrics):
        if self._is_pods_first:
            self._reported_at = time.monotonic()
            report({**metrics, **counts, "stage": self.stage})
            if losses := [value for name, value in metrics.items() if "loss" in name or name == "grad_norm"]:
                self._is_sound = all(map(math.isfinite, losses))

    def after_step(self, step, *, pauses, script_saves=False):
        """It `pauses` if a validation, a save or an epoch's end follows, which resuming from this step would skip."""
        if not self.is_active or not (pauses or self._was_pause or step >= self._checked_step + self._stride):
            return
        is_stop, is_due, is_pause_long, fewest = self._most(*self._wishes(step))
        self._checked_step, self._stride, self._was_pause = step, -fewest, pauses
        self.is_stopping |= bool(is_stop)
        if not self.is_active:
            return
        if pauses and not self._has_put_off:
            self._has_put_off = self.is_stopping or bool(is_due)
            if (self.is_stopping or is_pause_long) and not script_saves:  # In case the grace period ends first.
                self.save(step)
        elif self.is_stopping or is_due:
            self._has_put_off = False
            self.is_stopped = self.save(step) and self.is_stopping
        self._checked_at = time.monotonic()
        if self.is_active:
            self._promise(_FOR_EVER if pauses else max(3 * self._longest_gap, _LEAST_PATIENCE_SECONDS))

    def _wishes(self, step):
        now = time.monotonic()
        gap, unsaved = now - self._checked_at, now - self._saved_at
        if self._was_pause:
            self._longest_pause, stride = max(self._longest_pause, gap), self._stride
        else:
            self._longest_gap = max(0.99 * self._longest_gap, gap)
            stride = int(_CHECK_SECONDS * (step - self._checked_step) / max(gap, 1e-6))
        is_stop = self._was_signalled or not (self.leaves_stop_to_program or (WORK / "running").exists())
        nodes, faults, seconds = map(float, os.environ["TAO_RUN_FAULTS"].split())
        is_due = unsaved >= best_interval(self._save_seconds, fault_seconds(nodes, faults, seconds + now - self._began))
        is_long = self._longest_pause > int(os.environ["TAO_RUN_GRACE"]) / 2 and unsaved > 10 * (
            self._save_seconds or 0
        )
        return is_stop, is_due, is_long, -max(min(stride, 2 * self._stride, _MOST_STEPS_UNCHECKED), 1)

    def save(self, step):
        """Returns whether all ranks succeeded."""
        path, began = saves.FOLDER / self.key / f"checkpoint-{step}{self._suffix}", time.monotonic()
        self._promise(_FOR_EVER)
        self.attempt(self._write, path)
        if not self.wait_for_ranks():
            with contextlib.suppress(OSError):
                saves.remove(path)
            return False
        self.note_save(step, path, time.monotonic() - began)
        return True

    @guarded
    def announce_save(self, step, path, kind="step"):
        if self.is_active and self._is_first and saves.in_results(path):
            saves.add_to_index(self.key, step, kind, path)

    @guarded
    def note_save(self, step, path, seconds):
        """Of the hook's own saves, only those among the last two of all are kept, and the last from before any NaN."""
        if not self.is_active or not saves.in_results(path):
            return
        self.announce_save(step, path)
        self._saved = [*(each for each in self._saved if each[1] != path), (step, path)][-2:]
        self._saved_at, self._save_seconds = time.monotonic(), seconds or self._save_seconds
        if self._is_pods_first:
            self._last_sound = path if self._is_sound else self._last_sound
            saves.remove_own_saves(self.key, [self._last_sound, *(path for _, path in self._saved)])

    def saved_at(self, step):
        return next((path for saved, path in reversed(self._saved) if saved == step), None)

    def finish(self, step, model, *, saves_anew=False):
        """`model` is what the script has chosen, if anything. `saves_anew` is for a state that only the hook saves."""
        if not self.is_active:
            return
        is_unsaved = saves_anew or not self.saved_at(step) or (model is not None and not saves.in_results(model))
        is_unsaved = self._most(is_unsaved and not self.was_finished)[0]
        if self.is_active and (not is_unsaved or self.save(step)):
            self._hand_on(step, model)
        self.end()

    @guarded
    def _hand_on(self, step, model):
        last = self._saved[-1][1]
        self.announce_save(step, last, "final")
        if self._is_pods_first:
            saves.hand_on(model if saves.in_results(model) and os.path.lexists(model) else last)
            saves.note_models_step(model or last)

    def leave(self):
        """The wrapper is told first, or the job's shell would go on to its next command."""
        if self._is_first:
            say(f"saved step {self._saved[-1][0]} before the stop, in {self._saved[-1][1]}")
        self.end()
        if not saves.IS_ELASTIC:
            if self._is_pods_first and (WORK / "running").exists():
                os.kill(int(os.environ["TAO_RUN_WRAPPER"]), signal.SIGTERM)
            deadline = time.monotonic() + _LEAST_PATIENCE_SECONDS
            while not (WORK / "signalled").exists() and time.monotonic() < deadline:
                time.sleep(0.05)
        raise SystemExit(128 + signal.SIGTERM)
