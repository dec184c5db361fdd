"""Lets SIGTERM end a program that has none of TensorFlow's preemption handlers."""

from .hook_sigterm import leaving_sigterm, needing_sigterm

_CLASSES = {
    "CollectiveAllReduceExtended": leaving_sigterm,
    "PreemptionCheckpointHandler": needing_sigterm,
    "PreemptionWatcher": needing_sigterm,
}


def install(module):
    for name in _CLASSES.keys() & vars(module).keys():
        found = getattr(module, name)
        found.__init__ = _CLASSES[name](found.__init__)
