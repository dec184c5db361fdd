"""How often to save."""

import math

_NODE_FAULT_SECONDS = 30 * 86400  # What is assumed of a node that has shown no fault yet.
_LEAST_RECORD_SECONDS = 3600  # One early fault says little about their rate.
_FIRST_SAVE_SECONDS = 600  # That save tells what one costs.


def fault_seconds(nodes, faults, seconds):
    """The mean time between faults that leave no time to save, of which the job has had `faults` in `seconds`."""
    return 1 / (nodes / _NODE_FAULT_SECONDS + faults / (seconds + _LEAST_RECORD_SECONDS))


def best_interval(save_seconds, fault_seconds):
    """Young's rule, which weighs the time spent on saves against the work that a fault undoes."""
    if save_seconds is None:
        return min(_FIRST_SAVE_SECONDS, fault_seconds / 10)
    return max(math.sqrt(2 * save_seconds * fault_seconds), 10 * save_seconds)
