"""This process's input and output as those of a command in a pod."""

import asyncio
import os
import shutil
import signal
import sys
import termios
import threading
import tty
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from tao_airflow.cli.output import stdout
from tao_airflow.kube.exec import Size, Streams


@contextmanager
def local_streams() -> Iterator[Streams]:
    out, errors = partial(_write, stdout().buffer), partial(_write, sys.stderr.buffer)
    if not (sys.stdin.isatty() and stdout().isatty()):
        yield Streams(out, errors, _input())
        return
    before = termios.tcgetattr(sys.stdin)
    tty.setraw(sys.stdin)
    try:
        yield Streams(out, errors, _input(), _sizes())
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)


def _write(file: Any, data: bytes) -> None:
    file.write(data)
    file.flush()


async def _input() -> AsyncIterator[bytes]:
    """From a thread that is left behind, since a read cannot be interrupted."""
    loop, chunks = asyncio.get_running_loop(), asyncio.Queue[bytes](4)

    def read() -> None:
        with suppress(RuntimeError, asyncio.CancelledError):  # The command has ended.
            while True:
                chunk = b""
                with suppress(OSError):
                    chunk = os.read(sys.stdin.fileno(), 1 << 16)
                asyncio.run_coroutine_threadsafe(chunks.put(chunk), loop).result()
                if not chunk:
                    return

    threading.Thread(target=read, daemon=True).start()
    while chunk := await chunks.get():
        yield chunk


async def _sizes() -> AsyncIterator[Size]:
    resized = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, resized.set)
    while True:
        yield shutil.get_terminal_size()
        await resized.wait()
        resized.clear()
