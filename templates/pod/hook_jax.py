"""Lets `jax.distributed.initialize()` do without arguments. JAX reads only its coordinator from a variable.

It also lets SIGTERM end a program that never asks whether it is being preempted.
"""

import functools
import inspect
import os
import sys

from .hook_sigterm import leaving_sigterm, needing_sigterm


class _SyncManager:
    """All that ask come by here: `reached_preemption_sync_point`, and Orbax through it."""

    def __init__(self, manager):
        self._manager = manager
        self.reached_sync_point = needing_sigterm(lambda *step, **named: manager.reached_sync_point(*step, **named))

    def __getattr__(self, name):
        return getattr(self._manager, name)


def install(distributed):
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    can_tell = hasattr(state, "preemption_sync_manager")
    initialize = leaving_sigterm(distributed.initialize) if can_tell else distributed.initialize
    signature = inspect.signature(initialize)

    @functools.wraps(initialize)
    def initialize_in_this_job(*arguments, **options):
        given = signature.bind(*arguments, **options).arguments
        if given.get("cluster_detection_method") is None:
            for name in ("num_processes", "process_id"):
                if given.get(name) is None and f"JAX_{name.upper()}" in os.environ:
                    given[name] = int(os.environ[f"JAX_{name.upper()}"])
            # Its own search would ask the API server, for which the pod has no token.
            if "deactivate" in (initialize.__doc__ or ""):
                given["cluster_detection_method"] = "deactivate"
        initialize(**given)
        if can_tell and state.preemption_sync_manager is not None:
            state.preemption_sync_manager = _SyncManager(state.preemption_sync_manager)

    distributed.initialize = initialize_in_this_job
