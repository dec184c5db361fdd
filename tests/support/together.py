"""Runs the tests marked `together` side by side in threads, since a DAG run mostly waits.

Each still reports its own result, time and output, and has its own timeout. They may use only their parameters and
fixtures that outlive a test.
"""

import io
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

_MAX_THREADS = 8  # With more, a stopped worker may not get the CPU within the five seconds that Airflow leaves it.
_RESULT = pytest.StashKey[object]()


class _Result:
    def __init__(self):
        self.error, self.output, self.seconds = None, io.StringIO(), 0.0


class _ByThread:
    """Stands in for stdout or stderr."""

    local = threading.local()

    def __init__(self, shared):
        self._shared = shared

    def __getattr__(self, name):
        return getattr(getattr(self.local, "output", self._shared), name)


def pytest_configure(config):
    config.addinivalue_line("markers", "together: runs in a thread, beside the other tests with this mark")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("together"):
        return None
    if _RESULT not in pyfuncitem.stash:
        _run_all([item for item in pyfuncitem.session.items if item.get_closest_marker("together")], pyfuncitem)
    result = pyfuncitem.stash[_RESULT]
    sys.stdout.write(result.output.getvalue())
    if result.error:
        raise result.error
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.when == "call" and _RESULT in item.stash:
        report.duration = item.stash[_RESULT].seconds
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_timeout_set_timer(item):
    """The first of them lasts as long as all, so `_run` keeps the time instead."""
    return True if item.get_closest_marker("together") else None


def _run_all(items, first):
    with _output_by_thread(), ThreadPoolExecutor(_MAX_THREADS) as slots:
        for item, result in zip(items, slots.map(lambda item: _run(item, first.funcargs), items), strict=True):
            item.stash[_RESULT] = result


def _run(item, fixtures):
    result, began = _Result(), time.monotonic()
    given = fixtures | (item.callspec.params if hasattr(item, "callspec") else {})

    def call():
        _ByThread.local.output = result.output
        try:
            item.obj(**{name: given[name] for name in item._fixtureinfo.argnames})
        except BaseException as error:
            result.error = result.error or error

    marker = item.get_closest_marker("timeout")
    limit = float(marker.args[0] if marker else item.config.getini("timeout"))
    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(limit)
    if thread.is_alive():
        result.error = TimeoutError(f"The test did not end within {limit:g} s.")
    result.seconds = time.monotonic() - began
    return result


@contextmanager
def _output_by_thread():
    before = sys.stdout, sys.stderr
    sys.stdout, sys.stderr = map(_ByThread, before)
    try:
        yield
    finally:
        sys.stdout, sys.stderr = before
