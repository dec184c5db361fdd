"""One process's way to the fake cluster and store. Faults are injected here, below the provider's own client."""

import asyncio
import json
from contextlib import contextmanager
from types import SimpleNamespace

import aiohttp
from yarl import URL

from tao_airflow.errors import StoreUnavailable


class Killed(BaseException):
    """What any I/O of a dead process raises."""


class Faults:
    """Numbers every request and every call of the store. `kind` strikes the one numbered `at`, after its effect."""

    def __init__(self, kind=None, at=None):
        self.kind, self.at, self.calls, self.is_paused = kind, at, [], False
        self.store_refuses = ()  # Kinds of call, such as "update".


class Process:
    def __init__(self, faults):
        self.faults, self.task, self.is_dead = faults, asyncio.current_task(), False

    @contextmanager
    def io(self, what, lost_reply):
        if self.is_dead:
            raise Killed
        if self.faults.is_paused:
            yield
            return
        strikes = self.faults.kind if len(self.faults.calls) == self.faults.at else None
        self.faults.calls.append(what)
        yield
        if strikes == "lost reply":
            raise lost_reply
        if strikes == "kill":
            self.is_dead = True
            self.task.cancel()
            raise Killed


class MemoryBackend:
    def __init__(self, files, process, clock=None):
        self._files, self._process, self._clock = files, process, clock

    def shared_time(self, now):
        return self._clock() if self._clock else now

    def _io(self, what):
        if what.split()[0] in self._process.faults.store_refuses:
            raise StoreUnavailable("The store is full, or down.")
        return self._process.io(what, StoreUnavailable("The store's reply was lost."))

    def read(self, key):
        with self._io(f"read {key}"):
            return self._files.get(key)

    def create(self, key, data):
        with self._io(f"create {key}"):
            is_new = key not in self._files
            self._files.setdefault(key, data)
            return is_new

    def update(self, key, change):
        with self._io(f"update {key}"):
            self._files[key] = change(self._files.get(key))
            return self._files[key]

    def names(self, folder):
        with self._io(f"list {folder}"):
            return sorted(key.rpartition("/")[2] for key in self._files if key.rpartition("/")[0] == folder)

    def sizes(self, folder):
        with self._io(f"list {folder}"):
            top = f"{folder}/"
            return {key.removeprefix(top): len(data) for key, data in self._files.items() if key.startswith(top)}

    def delete(self, key):
        with self._io(f"delete {key}"):
            self._files.pop(key, None)

    def delete_folder(self, folder):
        with self._io(f"delete {folder}"):
            for key in [key for key in self._files if key.startswith(f"{folder}/")]:
                del self._files[key]


class Session:
    """The part of aiohttp's that the client uses."""

    def __init__(self, handle, process):
        self._handle, self._process = handle, process

    async def request(self, method, url, *, params, data, timeout, **_):  # noqa: ASYNC109
        await asyncio.sleep(0.001)
        try:
            with self._process.io(f"{method} {URL(url).path}", aiohttp.ServerDisconnectedError()):
                reply = self._handle(method, URL(url).path, dict(params or {}), data and json.loads(data))
        except Killed:
            raise asyncio.CancelledError from None
        return _Response(URL(url), reply, timeout.sock_read)

    async def close(self):
        pass


class _Response:
    connection = None

    def __init__(self, url, reply, idle_timeout):
        self.url, self.status, self.headers, self.content = url, reply.status, {}, self
        self._body, self._idle_timeout = reply.body, idle_timeout
        self._json = json.dumps(reply.body).encode() if isinstance(reply.body, dict) else None

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        if self._json is None:
            await self._body.aclose()

    def release(self):
        pass

    async def read(self):
        return self._json

    async def iter_any(self):
        while True:
            async with asyncio.timeout(self._idle_timeout):
                chunk = await anext(self._body, None)
            if chunk is None:
                return
            yield chunk


def credentials(*_, **__):
    place = {"server": "https://fake.invalid", "server_name": None, "proxy": None, "tls": None}
    place |= {"authority": "", "job_defaults": None, "prices": None}
    return SimpleNamespace(**place, namespace=None, context_namespace=None, from_connection=False, headers=list)
