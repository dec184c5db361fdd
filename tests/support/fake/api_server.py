"""Kubernetes' API as far as the provider uses it: objects, selectors, watches, preconditions and logs."""

import asyncio
import json
import re
from collections import defaultdict
from typing import NamedTuple

from tao_airflow.state.record import timestamp

_PATH = re.compile(r"/apis?(?:/[\w.]+)?/v1(?:/namespaces/([^/]+)(?=/))?/(\w+)(?:/([^/]+))?(?:/(\w+))?")


class Reply(NamedTuple):
    status: int
    body: object = None  # JSON, or an async iterator of bytes.


def failure(status, message=""):
    return Reply(status, {"kind": "Status", "message": message})


def clone(value):
    return json.loads(json.dumps(value))


def merge_patch(target, patch):
    if not isinstance(patch, dict):
        return patch
    merged = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = merge_patch(merged.get(key), value)
    return merged


class ApiServer:
    """It serves one namespace. `controllers` is told of what clients create and delete."""

    def __init__(self, now):
        self.now, self.controllers = now, None
        self.objects = defaultdict(dict)
        self.created = []
        self._changes, self._changed = [], asyncio.Event()

    def add(self, plural, item):
        item["metadata"] |= {"uid": f"uid-{len(self._changes)}", "creationTimestamp": timestamp(self.now())}
        self.objects[plural][item["metadata"]["name"]] = item
        self.created.append((plural, item["metadata"]["name"]))
        self.publish(plural, item, "ADDED")
        return item

    def remove(self, plural, item):
        if self.holds(plural, item):
            del self.objects[plural][item["metadata"]["name"]]
            self.publish(plural, item, "DELETED")

    def holds(self, plural, item):
        return self.objects[plural].get(item["metadata"]["name"]) is item

    def publish(self, plural, item, change="MODIFIED"):
        if change == "DELETED" or self.holds(plural, item):
            item["metadata"]["resourceVersion"] = str(len(self._changes) + 1)
            self._changes.append((plural, {"type": change, "object": clone(item)}))
            self.notify()

    def notify(self):
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, condition):
        while not condition():
            await self._changed.wait()

    def handle(self, method, path, query, body):
        if path in ("/version", "/readyz"):
            return Reply(200, {"gitVersion": "v1.34.3"})
        if path == "/apis/kueue.x-k8s.io":
            return failure(404, "the server could not find the requested resource")
        _, plural, name, subresource = _PATH.fullmatch(path).groups()
        if plural == "selfsubjectaccessreviews":  # Only pods/exec is asked about, and no pod here has files.
            return Reply(201, {"status": {"allowed": False}})
        if name is None:
            return self._create(plural, query, body) if method == "POST" else self._list(plural, query)
        if (item := self.objects[plural].get(name)) is None:
            return failure(404, f'{plural} "{name}" not found')
        if subresource == "log":
            return self.controllers.log(item, query)
        if subresource == "eviction":
            self.controllers.evict(item)
        elif method == "PATCH":
            return self._patch(plural, item, query, body)
        elif method == "DELETE":
            if body.get("preconditions", {}).get("uid") not in (None, item["metadata"]["uid"]):
                return failure(409, "Precondition failed: UID in precondition")
            self.controllers.delete(plural, item, body)
        return Reply(200, item)

    def _create(self, plural, query, item):
        if item["metadata"]["name"] in self.objects[plural]:
            return failure(409, "already exists")
        if "dryRun" not in query:
            self.controllers.on_create(plural, self.add(plural, item | {"status": {}}))
        return Reply(201, item)

    def _patch(self, plural, item, query, patch):
        if patch.get("metadata", {}).get("uid") not in (None, item["metadata"]["uid"]):
            return failure(422, "metadata.uid: Invalid value: field is immutable")
        if "dryRun" not in query:
            item.update(merge_patch(item, patch))
            self.publish(plural, item)
        return Reply(200, {"metadata": item["metadata"]})

    def _list(self, plural, query):
        if "watch" in query:
            return Reply(200, self._watch(plural, query))
        items = [item for item in self.objects[plural].values() if _is_selected(item, query)]
        return Reply(200, {"metadata": {"resourceVersion": str(len(self._changes))}, "items": items})

    async def _watch(self, plural, query):
        sent, end = int(query["resourceVersion"]), asyncio.get_running_loop().time() + int(query["timeoutSeconds"])
        while True:
            while sent < len(self._changes):
                (kind, change), sent = self._changes[sent], sent + 1
                if kind == plural and _is_selected(change["object"], query | {"fieldSelector": ""}):
                    has_left = {} if _is_selected(change["object"], query) else {"type": "DELETED"}
                    yield json.dumps(change | has_left).encode() + b"\n"
            try:
                async with asyncio.timeout_at(end):
                    await self._changed.wait()
            except TimeoutError:
                return


def _is_selected(item, query):
    for term in filter(None, query.get("labelSelector", "").split(",")):
        key, equals, value = term.partition("=")
        found = item["metadata"].get("labels", {}).get(key)
        if found is None or (equals and found != value):
            return False
    return f"status.phase!={item.get('status', {}).get('phase')}" not in query.get("fieldSelector", "").split(",")
