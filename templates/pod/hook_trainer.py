"""The hook for Hugging Face's Trainer."""

import contextlib
import functools
import math
import time
from pathlib import Path

import torch
from transformers.trainer_callback import TrainerCallback

from . import hook_saves as saves
from .hook_likeness import describe
from .hook_reports import release_of, report, step_aside, warn
from .hook_training import Training, handles_sigterm

NAME, OLDEST, NEWEST = "transformers", (4, 46), 5
_OF_THE_WHOLE_RUN = ("train_loss", "train_runtime", "train_samples_per_second", "train_steps_per_second")


@contextlib.contextmanager
def changed(owner, **values):
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


def counts_of(state):
    counts = {"step": state.global_step}
    if state.max_steps:
        counts["max_step"] = state.max_steps
    if state.epoch and state.num_train_epochs < 10**6:  # A data set without a length has endless ones.
        counts.update(epoch=math.ceil(state.epoch - 1e-9) - 1, max_epoch=state.num_train_epochs - 1)
    return counts


def has_nan_weights(trainer):
    """Among those that were trained, and that this rank can read by itself."""
    with contextlib.suppress(Exception):
        return any(each.isnan().any() for each in trainer.optimizer.state if type(each) is torch.nn.Parameter)
    return False


class Hook(TrainerCallback):
    training = trainer = resumed_from = _save_began = None

    def start(self, trainer):
        """Returns the checkpoint to resume from, if any."""
        args = trainer.args
        ranks = {"rank": args.process_index, "local_rank": args.local_process_index, "world": args.world_size}
        self.trainer = trainer
        self.training = Training(NAME, self._write, "", **ranks, device=args.device)
        settings = [saves.steady_folder(args.output_dir), args.learning_rate, args.max_steps, args.num_train_epochs]
        classes = [type(trainer).__name__, type(trainer.model).__name__]
        self.resumed_from = self.training.find_resume(classes, settings, self._describe)
        return self.resumed_from

    def _describe(self):
        model, args = self.trainer.model, self.trainer.args
        settings = [vars(args), vars(model), getattr(getattr(model, "config", None), "__dict__", {})]
        return describe(model, settings, [args.output_dir], [self.trainer.train_dataset, self.trainer.eval_dataset])

    def stop(self):
        if self.trainer is not None:
            self.training.end()
            if self.training.was_finished:
                vars(self.trainer).pop("get_batch_samples", None)
        self.trainer = None

    def _write(self, path):
        args = self.trainer.args
        # With no strategy, it neither looks for the best checkpoint here nor waits for other ranks.
        apart = {"output_dir": str(path.parent), "save_strategy": type(args.save_strategy)("no")}
        with changed(args, **apart, save_total_limit=None, save_only_model=False, push_to_hub=False):
            self.trainer._save_checkpoint(self.trainer.model_wrapped, None)

    def _own_folder(self, args, state):
        """Where the script saves this step, if a retry can resume from there."""
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        return folder if saves.in_results(folder) and not args.save_only_model else None

    def on_train_begin(self, args, state, control, **_):
        if self.trainer is not None:
            self.training.leaves_stop_to_program = handles_sigterm()
            self.training.attempt(self._restore_callbacks, state)
            self.training.begin(state.global_step, args.output_dir if args.save_strategy != "no" else None)
            self.training.was_finished |= (
                bool(self.training.saved_at(state.global_step)) and 0 < state.max_steps <= state.global_step
            )

    def _restore_callbacks(self, state):
        """Such as the patience that early stopping has left. The Trainer saves that, but loads it only if asked."""
        for callback in self.trainer.callback_handler.callbacks if self.resumed_from else ():
            if isinstance(saved := state.stateful_callbacks.get(type(callback).__name__), dict):
                vars(callback).update(saved.get("attributes", {}))

    def on_epoch_begin(self, args, state, control, **_):
        if self.trainer is not None and self.training.was_finished:  # It would make one step more.
            self.trainer.get_batch_samples = lambda *_, **__: ([], None)
            control.should_training_stop = True

    def on_step_begin(self, args, state, control, **_):
        if self.trainer is not None and self.training.is_stopped:
            self.training.leave()

    def on_step_end(self, args, state, control, **_):
        if self.trainer is None:
            return
        training = self.training
        if not control.should_log and training.is_report_due():
            training.report(counts_of(state), {})
        ends_epoch = abs(state.epoch - round(state.epoch)) < 1e-9 or control.should_epoch_stop
        pauses = control.should_evaluate or control.should_save or control.should_training_stop or ends_epoch
        script_saves = control.should_save and not control.should_evaluate and self._own_folder(args, state)
        training.after_step(state.global_step, pauses=bool(pauses), script_saves=bool(script_saves))
        self._expect_save(args, state, control)

    def on_epoch_end(self, args, state, control, **_):
        if self.trainer is not None and self.training.was_finished:
            control.should_log = control.should_evaluate = control.should_save = False
        self._expect_save(args, state, control)

    def on_evaluate(self, args, state, control, **_):
        self._save_began = time.monotonic()

    def _expect_save(self, args, state, control):
        """It is listed beforehand, since the Trainer deletes the older ones before it says that it has saved."""
        if self.trainer is not None and control.should_save and (folder := self._own_folder(args, state)):
            self._save_began = time.monotonic()
            if not folder.exists():  # Until it is written over, it is an earlier job's.
                self.training.announce_save(state.global_step, folder)

    def on_save(self, args, state, control, **_):
        if self.trainer is not None and (folder := self._own_folder(args, state)):
            self.training.note_save(state.global_step, folder, self._save_began and time.monotonic() - self._save_began)
            if self.resumed_from and args.should_save and (limit := args.save_total_limit or 0) > 0:
                best = state.best_model_checkpoint
                self.training.attempt(saves.rotate_unfetched, self.training.key, args.output_dir, limit, best)
            if self.training.is_stopping and self.training.wait_for_ranks():
                self.training.leave()

    def on_log(self, args, state, control, logs=None, **_):
        metrics = {name: value for name, value in (logs or {}).items() if isinstance(value, (int, float))}
        # After a resume, the Trainer divides this attempt's sums by all the steps.
        for name in ("epoch", *_OF_THE_WHOLE_RUN * bool(self.resumed_from and "train_runtime" in metrics)):
            metrics.pop(name, None)
        if self.training:
            self.training.report(counts_of(state), metrics)
        elif state.is_local_process_zero:
            report({**metrics, "step": state.global_step})

    def on_train_end(self, args, state, control, **_):
        if self.trainer is not None:
            if self.training.was_finished:  # What the script draws next must not depend on the retry.
                self.training.attempt(self.trainer._load_rng_state, self.resumed_from)
            if has_nan_weights(self.trainer):  # The Trainer leaves NaN out of the loss that it logs.
                self.training.report(counts_of(state), {"loss": math.nan})
            self.training.finish(
                state.global_step, state.best_model_checkpoint if args.load_best_model_at_end else None
            )


def hook_of(trainer):
    """It comes last, to see what the other callbacks have decided."""
    callbacks = trainer.callback_handler.callbacks
    hook = next((each for each in callbacks if isinstance(each, Hook)), None) or Hook()
    callbacks[:] = [*(each for each in callbacks if each is not hook), hook]
    return hook


def install(module):
    if release_of(NAME) < OLDEST or release_of(NAME)[0] > NEWEST:
        step_aside(NAME, "it knows versions 4.46 to 5, and this is {}.{}.".format(*release_of(NAME)))
        return
    # With several ranks on CPUs it loads to "cpu:0", which PyTorch does not know.
    torch.serialization.register_package(997, lambda _: None, lambda storage, to: storage if to[:4] == "cpu:" else None)
    trainer_class = module.Trainer
    train, evaluate, save_model = trainer_class.train, trainer_class.evaluate, trainer_class.save_model

    @functools.wraps(train)
    def train_and_resume(self, resume_from_checkpoint=None, trial=None, *arguments, **options):
        hook, found = Hook(), None
        try:
            if trial is None:  # A search in the script draws other values in each attempt.
                hook = hook_of(self)
                found = hook.start(self)
        except Exception as error:
            hook.trainer = None
            step_aside(NAME, error)
        try:
            return train(self, found or resume_from_checkpoint, trial, *arguments, **options)
        finally:
            hook.stop()

    @functools.wraps(evaluate)
    def evaluate_and_report(self, *arguments, **options):
        with contextlib.suppress(Exception):
            if not self.is_in_train:
                hook_of(self)
        return evaluate(self, *arguments, **options)

    @functools.wraps(save_model)
    def save_and_hand_on(self, output_dir=None, _internal_call=False, **options):
        result = save_model(self, output_dir, _internal_call, **options)
        with contextlib.suppress(Exception):
            folder = output_dir or self.args.output_dir
            if not _internal_call and not self.is_in_train and self.args.should_save:
                saves.hand_on(folder)
                if saves.in_results(folder) is None:
                    warn(f"The script saved its model to {folder}, outside the results. Save within $TAO_RESULTS_ROOT.")
        return result

    trainer_class.train, trainer_class.evaluate = train_and_resume, evaluate_and_report
    trainer_class.save_model = save_and_hand_on
