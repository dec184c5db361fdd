"""Repeats a call through an outage."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, wait_random_exponential

T = TypeVar("T")
_backoff = wait_random_exponential(multiplier=0.2, max=5)


def monotonic() -> float:
    """The event loop's clock, which also times its sleeps."""
    return asyncio.get_running_loop().time()


def log_retry(what: str, error: BaseException) -> None:
    """Once for each request, however often it is then repeated."""
    logging.getLogger(__name__).warning("%s is being tried again. %s", what, error)


async def retry_for(
    seconds: float, call: Callable[[], Awaitable[T]], when: Callable[[BaseException], bool], what: str
) -> T:
    deadline = monotonic() + seconds
    try:
        return await call()  # Nearly every call succeeds at once, and tenacity would double its cost.
    except Exception as error:
        if not when(error) or monotonic() >= deadline:
            raise
        log_retry(what, error)
        await asyncio.sleep(getattr(error, "retry_after", 0.0))
    retry = retry_if_exception(when)
    return await AsyncRetrying(retry=retry, wait=_delay, stop=lambda _: monotonic() >= deadline, reraise=True)(call)


def _delay(state: RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    return max(_backoff(state), getattr(error, "retry_after", 0.0))
