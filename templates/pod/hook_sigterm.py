"""Keeps TensorFlow and JAX from swallowing SIGTERM in a program that never asks them about it.

Both catch it in C++ as the ranks meet, so that a program can save. One that does not would hold its GPUs for the whole
grace period. So the library's handler is set aside, and put back once the program shows that it listens.
"""

import ctypes
import functools
import os
import signal

_LIBC = ctypes.CDLL(None)
_ACTION_BYTES, _POINTER_BYTES = 512, ctypes.sizeof(ctypes.c_void_p)  # A `struct sigaction` starts with its handler.
_set_aside = []


def _action():
    """`signal` does not know of a handler that C++ has set."""
    action = ctypes.create_string_buffer(_ACTION_BYTES)
    _LIBC.sigaction(int(signal.SIGTERM), None, action)
    return action


def _handler():
    return _action()[:_POINTER_BYTES], signal.getsignal(signal.SIGTERM)


def leaving_sigterm(function):
    """After a call, SIGTERM does what it did before."""
    if not os.environ.get("TAO_RUN_HOOKS"):
        return function

    @functools.wraps(function)
    def call(*arguments, **options):
        action, before = _action(), _handler()
        result = function(*arguments, **options)
        after = _handler()
        if after[0] != before[0] and after[1] == before[1]:
            _set_aside[:] = [(_action(), before)]
            _LIBC.sigaction(int(signal.SIGTERM), action, None)
        return result

    return call


def needing_sigterm(function):
    """From the first call on, the library has the signal, unless the program has taken it meanwhile."""

    @functools.wraps(function)
    def call(*arguments, **options):
        if _set_aside:
            action, left = _set_aside.pop()
            if _handler() == left:
                _LIBC.sigaction(int(signal.SIGTERM), action, None)
        return function(*arguments, **options)

    return call
