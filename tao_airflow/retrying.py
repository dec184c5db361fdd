"""Repeats a call through an outage."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")
_FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.2, 5.0


def monotonic() -> float:
    """The event loop's clock, which also times its sleeps."""
    return asyncio.get_running_loop().time()


def log_retry(what: str, error: BaseException) -> None:
    """Once for each request, however often it is then repeated."""
    logging.getLogger(__name__).warning("%s is being tried again. %s", what, error)


async def retry_for(
    seconds: float, call: Callable[[], Awaitable[T]], when: Callable[[Exception], bool], what: str
) -> T:
    deadline = monotonic() + seconds
    backoff = 0.0  # The first repeat follows at once.
    while True:
        try:
            return await call()
        except Exception as error:
            if not when(error) or monotonic() >= deadline:
                raise
            if not backoff:
                log_retry(what, error)
            await asyncio.sleep(max(random.uniform(0, backoff), getattr(error, "retry_after", 0.0)))
            backoff = min(2 * backoff or _FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
