import time


def eventually(predicate, timeout=60, what="the condition", interval=0.2):
    """The first truthy value that `predicate` returns. Fails the test when the time is up."""
    deadline = time.monotonic() + timeout
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited {timeout} s for {what}; the last value was {value!r}")
        time.sleep(interval)
    return value
