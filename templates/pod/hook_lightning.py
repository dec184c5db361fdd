"""The hook for Lightning, as `lightning` and as `pytorch_lightning`. For TAO, which saves by itself, it only counts."""

import base64
import contextlib
import functools
import math
import os
import pickle
import re
import sys
import time
from pathlib import Path

from . import hook_saves as saves
from .hook_batches import random_state, restore_random_state, resume_epoch
from .hook_likeness import describe
from .hook_reports import release_of, step_aside
from .hook_training import Training, handles_sigterm

NAME, MAJOR = "Lightning", 2
ONLY_COUNTS = os.environ.get("TAO_RUN_HOOKS") == "steps"
_OF_EACH_RANK = "tao_state_of_each_rank"
_VARYING = re.compile(r"seed|rank|time|port|world|node|device|(^|_)id$")
_NOT_NEEDED = (
    *("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad"),
    *(f"on_{loop}_batch_{edge}" for loop in ("validation", "test", "predict") for edge in ("start", "end")),
)


class Hook:
    training = trainer = resume_from = _last_step = None
    is_saving, _epoch = False, 0

    def setup(self, trainer, module, stage):
        ranks = {"rank": trainer.global_rank, "local_rank": trainer.local_rank, "world": trainer.world_size}
        if stage != "fit" and self.training:
            return
        self.trainer, self._reported, self._step, self._states, self._extra = trainer, {}, None, None, None
        self._model = None
        self.training = Training(NAME, self._write, ".ckpt", **ranks, device=trainer.strategy.root_device)
        if stage != "fit" or ONLY_COUNTS or trainer.fast_dev_run:
            self.training.end()
            return
        self.training.leaves_stop_to_program = handles_sigterm()
        # It comes before the checkpoint callbacks, which have yet to choose their folders.
        self._unplaced = [each for each in trainer.checkpoint_callbacks if not getattr(each, "dirpath", True)]
        self.resume_from = self.training.find_resume(
            type(module).__name__, self.training.attempt(self._settings, module), lambda: self._describe(module)
        )

    def _folders(self):
        trainer = self.trainer
        return [trainer.default_root_dir, *(getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks)]

    def _describe(self, module):
        trainer, data = self.trainer, self.trainer.fit_loop._data_source.instance
        limits = {"epochs": trainer.max_epochs, "steps": trainer.max_steps, "batches": trainer.accumulate_grad_batches}
        settings = [limits, module.hparams, vars(module), getattr(data, "__dict__", {})]
        return describe(module, settings, self._folders(), data)

    def _settings(self, module):
        trainer = self.trainer
        numbers = [each for each in module.hparams.items() if isinstance(each[1], (int, float))]
        steady = sorted((str(name), value) for name, value in numbers if not _VARYING.search(str(name)))
        return [list(map(saves.steady_folder, self._folders())), trainer.max_epochs or 1000, trainer.max_steps, steady]

    def on_load_checkpoint(self, trainer, module, checkpoint):
        if self.training.is_active and self.training.saved_at(checkpoint.get("global_step")):
            self.training.attempt(self._load, checkpoint)

    def _load(self, checkpoint):
        # In a new folder, such as version_1, a checkpoint callback would forget its best models.
        for each in self.trainer.checkpoint_callbacks:
            saved = checkpoint["callbacks"].get(each.state_key, {})
            if saved.get("dirpath") and each in self._unplaced:
                each.dirpath = saved["dirpath"]
            elif saved.get("dirpath"):  # The script may look in the folder that it has named.
                saved["dirpath"] = each.dirpath
        states = checkpoint.get(_OF_EACH_RANK, ())
        is_of_these_ranks = len(states) == self.trainer.world_size
        self._states = pickle.loads(base64.b64decode(states[self.trainer.global_rank])) if is_of_these_ranks else {}

    def on_fit_start(self, trainer, module):
        self._first_epoch, self._epoch_state = (
            None,
            self.training.is_active and self.training.attempt(random_state, trainer),
        )

    def on_train_start(self, trainer, module):
        self._step, self._first_epoch = trainer.global_step, trainer.current_epoch
        self._last_step = self.training.attempt(lambda: trainer.estimated_stepping_batches)
        if not self.training.is_active:
            return
        self.training.begin(self._step, getattr(trainer.checkpoint_callback, "dirpath", None))
        if self.training.was_finished:
            trainer.should_stop = True
        elif self._states is not None:
            self._epoch_state = self.training.attempt(
                resume_epoch, trainer, self._states.get("at_epochs_start"), self._states.get("now")
            )

    def on_train_epoch_start(self, trainer, module):
        if self.training.is_active and trainer.current_epoch != self._first_epoch:
            self._epoch_state = self.training.attempt(random_state, trainer)

    def on_train_batch_start(self, trainer, module, batch, index):
        if self.training.is_stopped:
            self.training.leave()

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        """Most steps only count. Each property of Lightning's that is read here shows in the rate of short steps."""
        loop, training = trainer.fit_loop.epoch_loop, self.training
        step = loop.global_step
        if step == self._step:  # It gathers gradients.
            return
        self._step = step
        ends_epoch = loop.batch_progress.is_last_batch or index + 1 >= trainer.fit_loop.max_batches
        batches, every = index if trainer.check_val_every_n_epoch else loop.total_batch_idx, trainer.val_check_batch
        validates = every and (batches + 1) % every == 0 and trainer.enable_validation
        is_logged = not ONLY_COUNTS and trainer.log_every_n_steps and step % trainer.log_every_n_steps == 0
        if ends_epoch or is_logged or training.is_report_due():
            training.attempt(self._report, outputs)
        training.after_step(step, pauses=bool(ends_epoch or validates))

    def _report(self, outputs=None, is_past_epochs=False):
        counts = {"step": self.trainer.global_step}
        if math.isfinite(self._last_step or math.inf):
            counts["max_step"] = self._last_step
        if ONLY_COUNTS:
            self.training.report(counts, {})
        else:
            self.training.report({**counts, **self._epochs(is_past_epochs)}, self._new_metrics(outputs))

    def _epochs(self, is_past_epochs):
        """After the last epoch, Lightning counts one more."""
        if self._step is None:
            return {}
        if not is_past_epochs:
            self._epoch = self.trainer.current_epoch
        most = self.trainer.max_epochs or -1
        return {"epoch": self._epoch, **({"max_epoch": most - 1} if most > 0 else {})}

    def _new_metrics(self, outputs):
        """Lightning keeps each value until the next, and a value that is kept is the same object."""
        trainer = self.trainer
        values = {name: value for name, value in trainer.callback_metrics.items() if name not in ("step", "epoch")}
        logs_loss = any("loss" in name and "val" not in name for name in values)
        if isinstance(outputs, dict) and "loss" in outputs and not logs_loss:
            divisor = trainer.accumulate_grad_batches if trainer.lightning_module.automatic_optimization else 1
            values["loss"] = outputs["loss"] * divisor
        news = {name: value for name, value in values.items() if self._reported.get(name) is not value}
        self._reported = values
        return {name: value.item() for name, value in news.items() if getattr(value, "numel", int)() == 1}

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking and not ONLY_COUNTS:
            self.training.attempt(self._report, None, trainer.state.fn != "fit")

    on_test_end = on_train_epoch_end = on_validation_end

    def on_train_end(self, trainer, module):
        if not ONLY_COUNTS:
            self.training.attempt(self._report, None, True)
        if self.training.is_active and not self.training.was_finished:
            chooser, is_averaged = trainer.checkpoint_callback, "Averaging" in repr(list(map(type, trainer.callbacks)))
            best = getattr(chooser, "monitor", None) and chooser.best_model_path
            last = None if is_averaged else self.training.saved_at(trainer.global_step)
            self._model = str(best or last or "") or None
            self.training.finish(trainer.global_step, self._model, saves_anew=True)

    def on_fit_end(self, trainer, module):
        """For a training that an earlier attempt has finished. Lightning may have skipped all the calls above."""
        if self.training.is_active and self.training.saved_at(trainer.global_step):
            self.training.was_finished = True
            self.training.attempt(self._restore_end)
            self.training.finish(trainer.global_step, (self._states or {}).get("model"))

    def _restore_end(self):
        """What the script goes on with."""
        if "now" in (self._states or ()):
            restore_random_state(self.trainer, self._states["now"])
            self.trainer.callback_metrics.update(self._states["metrics"])

    def on_exception(self, trainer, module, exception):
        if self.training:
            self.training.end()

    def teardown(self, trainer, module, stage):
        self.on_exception(trainer, module, None)

    def _own_state(self):
        metrics = {name: value.cpu() for name, value in self.trainer.callback_metrics.items() if hasattr(value, "cpu")}
        states = {"at_epochs_start": self._epoch_state, "now": random_state(self.trainer)}
        return pickle.dumps({**states, "metrics": metrics, "model": self._model})

    def _write(self, path):
        trainer = self.trainer
        own = self.training.attempt(self._own_state) or pickle.dumps({})
        self._extra = self.training.gathered(base64.b64encode(own).decode())
        self.is_saving, barrier = True, trainer.strategy.barrier
        # A rank that fails would leave the others at that last barrier. The ranks meet afterwards anyway.
        trainer.strategy.barrier = lambda name=None: None if name == "Trainer.save_checkpoint" else barrier(name)
        try:
            trainer.save_checkpoint(str(path), weights_only=False)
        finally:
            del trainer.strategy.barrier
            self.is_saving, self._extra = False, None

    def on_save_checkpoint(self, trainer, module, checkpoint):
        if getattr(self, "_extra", None):
            checkpoint[_OF_EACH_RANK] = self._extra


def hook_of(trainer):
    return next((each for each in trainer.callbacks if isinstance(each, Hook)), None)


def __getattr__(name):
    """A process that Lightning spawns unpickles the callback, and may not have imported Lightning yet."""
    package = {"HookOfLightning": "lightning.pytorch", "HookOfPytorchLightning": "pytorch_lightning"}.get(name)
    if not package:
        raise AttributeError(name)
    __import__(package)
    return globals()[name]


def install(module):
    package = module.__name__.rpartition(".trainer.")[0]
    top = package.partition(".")[0]
    if release_of(top)[0] != MAJOR:
        step_aside(NAME, "it knows version 2, and this is {}.{}.".format(*release_of(top)))
        return
    name = "HookOf" + top.title().replace("_", "")
    # Lightning spends time on each method that a callback has, for every batch.
    members = dict.fromkeys(_NOT_NEEDED) | {"__module__": __name__}
    globals()[name] = type(name, (Hook, sys.modules[f"{package}.callbacks"].Callback), members)
    _add_to_trainers(module.Trainer, globals()[name])
    _resume_trainers(module._CheckpointConnector)


def _add_to_trainers(trainer_class, hook_class):
    create, save_checkpoint = trainer_class.__init__, trainer_class.save_checkpoint

    @functools.wraps(create)
    def create_with_hook(self, *arguments, **options):
        create(self, *arguments, **options)
        if not hook_of(self):
            self.callbacks.insert(len(self.callbacks) - len(self.checkpoint_callbacks), hook_class())

    @functools.wraps(save_checkpoint)
    def save_and_list(self, filepath, weights_only=None, *arguments, **options):
        began = time.monotonic()
        # Before 2.6 the default was False.
        result = save_checkpoint(self, filepath, weights_only, *arguments, **options)
        with contextlib.suppress(Exception):
            hook = hook_of(self)
            if hook.is_saving or ONLY_COUNTS:
                pass
            elif not (hook.training and hook.training.is_active):
                if saves.has_model() and self.state.finished:
                    saves.hand_on(filepath)
                    saves.note_models_step(self.ckpt_path if self.state.fn != "fit" else None)
            elif not weights_only and hook._step is not None:
                hook.training.note_save(self.global_step, Path(filepath), time.monotonic() - began)
        return result

    trainer_class.__init__, trainer_class.save_checkpoint = create_with_hook, save_and_list


def _resume_trainers(connector_class):
    """Only here, and not yet in `fit`, can the ranks talk to each other."""
    resume_start = connector_class.resume_start
    takes_weights_only = "weights_only" in resume_start.__code__.co_varnames

    @functools.wraps(resume_start)
    def resume_from_the_furthest(self, *arguments, **options):
        hook = hook_of(self.trainer)
        if not hook or not hook.resume_from:
            return resume_start(self, *arguments, **options)
        path, hook.resume_from = hook.resume_from, None
        # The job has written it itself, with whatever objects its hyperparameters hold.
        return resume_start(self, path, **({"weights_only": False} if takes_weights_only else {}))

    connector_class.resume_start = resume_from_the_furthest
