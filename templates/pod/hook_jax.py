"""Lets `jax.distributed.initialize()` do without arguments. JAX reads only its coordinator from a variable."""

import functools
import inspect
import os


def install(distributed):
    initialize = distributed.initialize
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
        return initialize(**given)

    distributed.initialize = initialize_in_this_job
