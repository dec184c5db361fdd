"""An informer, as in client-go: a live copy of a list of objects, kept by one watch for all its readers."""

import asyncio
import contextvars
import random
from collections.abc import Callable

import msgspec

from tao_airflow.errors import Unavailable
from tao_airflow.job.documents.nested import Json
from tao_airflow.kube.api import Api, plural
from tao_airflow.kube.client import ApiError
from tao_airflow.retrying import log_retry, monotonic

# Called with the object, and whether it is gone. With None when the informer's health changes.
Listener = Callable[[Json | None, bool], None]


class Informer:
    def __init__(
        self,
        api: Api,
        kind: str,
        namespace: str | None,
        listener: Listener,
        *,
        transform: Callable[[Json], Json | None],
        **selectors: str,
    ) -> None:
        """`transform` keeps what the readers need of an object, or drops it by returning None."""
        self.kind = kind
        self.items: dict[str, Json] = {}
        self.ready = asyncio.Event()
        self.denied: ApiError | None = None
        self.error: Exception | None = None  # Set once the API server has been out of reach for outage_timeout.
        self._api, self._namespace, self._selectors = api, namespace, selectors
        self._listener, self._transform = listener, transform
        self._server = self._version = ""
        self._healthy_at, self._has_worked = monotonic(), False
        # A fresh context: the informer outlives the trigger that started it, and must not log into that task's log.
        self._task = asyncio.create_task(self._run(), context=contextvars.Context())

    def close(self) -> None:
        self._task.cancel()

    async def _run(self) -> None:
        failures = 0
        while True:
            try:
                server = (await self._api.client.credentials()).server
                if server != self._server:  # A version means nothing to another cluster.
                    self._server, self._version = server, ""
                if not self._version:
                    await self._list()
                await self._watch()
                failures = 0
                continue
            except ApiError as error:
                self._version = ""
                # A right that we had is more likely being restored than withdrawn.
                is_outage = self._has_worked and monotonic() - self._healthy_at < self._api.client.outage_timeout
                if error.status != 410 and not is_outage:
                    self._report(denied=error)
                    failures = 99
            except Unavailable as error:
                if not failures:
                    log_retry(f"The watch of {plural(self.kind)}", error)
                if not self.ready.is_set() or monotonic() - self._healthy_at > self._api.client.outage_timeout:
                    self._report(error=error)
            except Exception as error:
                self._version = ""
                self._report(error=error)
            failures += 1
            await asyncio.sleep(30 if failures > 99 and self.denied else random.uniform(0, min(0.2 * failures, 3)))

    async def _list(self) -> None:
        unseen = set(self.items)
        version = ""
        async for page in self._api.pages(self.kind, self._namespace, **self._selectors):
            version = page["metadata"]["resourceVersion"]
            for item in page["items"] or ():
                unseen.discard(item["metadata"]["uid"])
                self._apply(item, gone=False)
        for uid in unseen:
            self._listener(self.items.pop(uid), True)
        self._version, self._has_worked = version, True
        self._report()

    async def _watch(self) -> None:
        # The server ends each watch, so one that stays silent for longer was dropped on the way.
        client = self._api.client
        seconds = round(client.timeout * random.uniform(3, 4))
        query = {"watch": "true", "resourceVersion": self._version, "allowWatchBookmarks": "true"}
        query |= {"timeoutSeconds": str(seconds), **self._selectors}
        path = await self._api.path(self.kind, self._namespace)
        async with client.open("GET", path, query=query, idle_timeout=seconds + client.timeout / 2) as response:
            self._report()
            rest = b""
            try:
                async for chunk in response.content.iter_any():
                    *lines, rest = (rest + chunk).split(b"\n")
                    for line in lines:
                        self._handle_event(msgspec.json.decode(line))
                    await asyncio.sleep(0)
            finally:
                self._healthy_at = monotonic()
        await asyncio.sleep(0.05)  # A server that is shutting down ends each watch at once.

    def _handle_event(self, event: Json) -> None:
        item = event["object"]
        if event["type"] == "ERROR":
            raise ApiError(410, item.get("message", ""))
        self._version = item["metadata"]["resourceVersion"]
        if event["type"] != "BOOKMARK":
            self._apply(item, gone=event["type"] == "DELETED")

    def _apply(self, item: Json, *, gone: bool) -> None:
        uid = item["metadata"]["uid"]
        kept = self._transform(item)
        if kept is None:
            return
        if gone:
            self.items.pop(uid, None)
        elif self.items.get(uid) == kept:
            return
        else:
            self.items[uid] = kept
        self._listener(kept, gone)

    def _report(self, *, denied: ApiError | None = None, error: Exception | None = None) -> None:
        changed = not self.ready.is_set() or (bool(denied), bool(error)) != (bool(self.denied), bool(self.error))
        self.denied, self.error = denied, error
        if not error and not denied:
            self._healthy_at = monotonic()
        self.ready.set()
        if changed:
            self._listener(None, False)
