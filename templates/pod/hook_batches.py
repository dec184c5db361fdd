"""Lets Lightning go on with the batch that it had come to. By itself it would read the epoch's first batches again."""

import functools
import itertools
import sys

import torch
from torch.utils.data import DataLoader, IterableDataset


def _module(trainer, name):
    package = type(trainer.fit_loop).__module__.partition(".loops")[0]
    return sys.modules[
        f"{package.replace('pytorch_lightning', 'lightning_fabric').replace('.pytorch', '.fabric')}.{name}"
    ]


def _generators(trainer):
    """Those that the script has given its loaders, once Lightning has these."""
    loaders = getattr(trainer.fit_loop._combined_loader, "flattened", ())
    owners = [owner for loader in loaders for owner in (loader, getattr(loader, "sampler", None))]
    return [owner.generator for owner in owners if isinstance(getattr(owner, "generator", None), torch.Generator)]


def random_state(trainer):
    is_on_gpu = trainer.strategy.root_device.type == "cuda"
    shared = _module(trainer, "utilities.seed")._collect_rng_states(include_cuda=is_on_gpu)
    return shared, [generator.get_state() for generator in _generators(trainer)]


def restore_random_state(trainer, state):
    shared, own = state
    _module(trainer, "utilities.seed")._set_rng_states(shared)
    for at, generator in enumerate(_generators(trainer)):
        generator.set_state(own[at]) if own[at:] else generator.manual_seed(generator.initial_seed())


class _Skipping:
    """A batch sampler whose first pass leaves out some batches, so that they are not loaded."""

    def __init__(self, sampler, count):
        self._sampler, self._count, self._rest = sampler, count, None

    def __len__(self):
        return len(self._sampler)

    def __getattr__(self, name):
        return getattr(vars(self).get("_sampler"), name)

    def skip(self):
        if self._count:
            self._rest = iter(self._sampler)
            next(itertools.islice(self._rest, self._count - 1, None), None)
            self._count = 0

    def __iter__(self):
        self.skip()
        rest, self._rest = self._rest, None
        yield from rest or self._sampler


def resume_epoch(trainer, at_epochs_start=None, at_save=None):
    """Both are states of the random generators. Returns the state from which this epoch's order was drawn."""
    loop, restore = trainer.fit_loop, functools.partial(restore_random_state, trainer)
    fetcher, loaders, progress = loop._data_fetcher, loop._combined_loader.flattened, loop.epoch_loop.batch_progress
    done = progress.current.processed
    done *= loop.restarting and not progress.is_last_batch and done < trainer.num_training_batches
    if type(fetcher).__name__ != "_PrefetchDataFetcher" or any(hasattr(each, "state_dict") for each in loaders):
        if at_save:
            restore(at_save)
        return at_epochs_start
    if at_save:
        restore(at_epochs_start if done and at_epochs_start else at_save)
    drawn_from = random_state(trainer)
    for loader in loaders:
        _module(trainer, "utilities.data")._set_sampler_epoch(loader, loop.epoch_progress.current.processed)
    _start_at(done, fetcher, loaders)
    if at_save and done:
        # The loaders' own generators have come to the same place again.
        _module(trainer, "utilities.seed")._set_rng_states(at_save[0])
    return drawn_from


def _start_at(done, fetcher, loaders):
    loader = loaders[0]
    is_indexed = (
        type(loader) is DataLoader
        and not isinstance(loader.dataset, IterableDataset)
        and loader.batch_sampler is not None
    )
    if len(loaders) > 1 or not is_indexed:
        iter(fetcher)
        for _ in range(done):
            next(fetcher, None)
        fetcher.fetched -= done  # Lightning adds them.
        return
    sampler, skipping = loader.batch_sampler, _Skipping(loader.batch_sampler, done)
    vars(loader).update(batch_sampler=skipping, _iterator=None)
    try:
        iter(fetcher)
        skipping.skip()
    finally:
        vars(loader)["batch_sampler"] = sampler
