"""Tells each watcher about its own Job, from watches shared by all Jobs of a namespace."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from tao_airflow.errors import Unavailable
from tao_airflow.job.documents.nested import Json
from tao_airflow.kube.api import Api
from tao_airflow.kube.client import ApiError
from tao_airflow.kube.informer import Informer
from tao_airflow.state import labels
from tao_airflow.state.snapshot import PAST_SECONDS, JobSnapshot

# Events carry no labels. All our names hold an id's six hex digits, which spares us most of a busy namespace.
_MAYBE_OURS = re.compile(r"-[0-9a-f]{6}(-|$)")
_IGNORED_EVENTS = {"Scheduled", "SuccessfulCreate", "SuccessfulDelete", "Created", "Started", "Completed", "Killing"}
# One piece of a watch can wake hundreds of watchers, which must not all run in one turn of the event loop.
_MAX_SNAPSHOTS_PER_LOOP_ITERATION = 8
_METADATA = ("name", "uid", "creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds")


class JobFeed:
    def __init__(self, api: Api, namespace: str, selector: str) -> None:
        self._api, self._namespace, self._selector = api, namespace, selector
        self._informers: dict[str, Informer] = {}
        # Everything is filed under the UID of the Job or pod that it is about, so a name reused means nothing.
        self._about: dict[tuple[str, str], dict[str, Json]] = defaultdict(dict)
        self._job_of_pod: dict[str, str] = {}
        self._subscriptions: dict[str, list[Subscription]] = {}
        self.snapshot_slots = asyncio.Semaphore(_MAX_SNAPSHOTS_PER_LOOP_ITERATION)

    @contextmanager
    def subscribe(self, name: str, uid: str, queue_kind: str | None = None) -> Iterator["Subscription"]:
        subscription = Subscription(self, name, uid, [self.informer(kind) for kind in ("Job", "Pod", "Event")])
        subscription.include(queue_kind)
        self._subscriptions.setdefault(uid, []).append(subscription)
        try:
            yield subscription
        finally:
            self._subscriptions[uid].remove(subscription)
            if not self._subscriptions[uid]:
                del self._subscriptions[uid]

    def close(self) -> None:
        for informer in self._informers.values():
            informer.close()

    def cached_snapshot(self, uid: str) -> JobSnapshot:
        def about(kind: str, subject: str) -> list[Json]:
            return list(self._about.get((kind, subject), {}).values())

        pods = about("Pod", uid)
        events = [event for subject in (uid, *map(_uid, pods)) for event in about("Event", subject)]
        queued_as = about("Workload", uid) + about("PodGroup", uid)
        return JobSnapshot(self._informers["Job"].items.get(uid), pods, [], _in_order(events), queued_as)

    async def fetch_snapshot(
        self, name: str, uid: str, *, explain: bool = False, queue_kind: str | None = None
    ) -> JobSnapshot:
        """Ask the API server itself. `explain` adds what explains a wait."""
        job = await self._api.get("Job", self._namespace, name)
        found = await self._api.items("Pod", self._namespace, labelSelector=f"job-name={name}")
        pods = [_slim_pod(pod) for pod in found if _owner(pod) == uid]
        snapshot = JobSnapshot(_slim_job(job) if job and _uid(job) == uid else None, pods)
        if explain:
            with suppress(ApiError):
                subjects = [uid, *(_uid(pod) for pod in pods if pod["status"].get("phase") == "Pending")]
                lists = await asyncio.gather(*map(self._events, subjects))
                snapshot.events = _in_order([event for events in lists for event in events])
            queue_kind = "Workload" if job and labels.KUEUE_QUEUE in job["metadata"].get("labels", {}) else queue_kind
            with suppress(ApiError):
                queued = await self._api.items(queue_kind, self._namespace) if queue_kind else []
                snapshot.queued_as = [_slim_queued(item) for item in queued if _owner(item) == uid]
        return snapshot

    async def _events(self, uid: str) -> list[Json]:
        events = await self._api.items("Event", self._namespace, fieldSelector=f"involvedObject.uid={uid}")
        return [event for event in map(_slim_event, events) if event]

    def informer(self, kind: str) -> Informer:
        if kind not in self._informers:
            transform = {"Job": _slim_job, "Pod": _slim_pod, "Event": _slim_event}.get(kind, _slim_queued)
            selectors = {"labelSelector": self._selector} if kind in ("Job", "Pod") else {}
            self._informers[kind] = Informer(
                self._api, kind, self._namespace, partial(self._changed, kind), transform=transform, **selectors
            )
        return self._informers[kind]

    def _changed(self, kind: str, item: Json | None, gone: bool) -> None:
        if item is None:
            for subscriptions in self._subscriptions.values():
                for subscription in subscriptions:
                    subscription.wake()
            return
        uid = _uid(item)
        subject = uid if kind == "Job" else item["about"]
        if kind != "Job":
            self._index(kind, subject, item, gone)
        for subscription in self._subscriptions.get(self._job_of_pod.get(subject, subject), ()):
            if kind == "Pod" and gone:
                subscription.gone_pods[uid] = item
            subscription.wake()

    def _index(self, kind: str, subject: str, item: Json, gone: bool) -> None:
        uid, indexed = _uid(item), self._about[kind, subject]
        if gone:
            indexed.pop(uid, None)
            self._job_of_pod.pop(uid, None)
            if not indexed:
                del self._about[kind, subject]
        else:
            indexed[uid] = item
            if kind == "Pod":
                self._job_of_pod[uid] = subject


class Subscription:
    def __init__(self, feed: JobFeed, name: str, uid: str, informers: list[Informer]) -> None:
        self.gone_pods: dict[str, Json] = {}
        self._feed, self._name, self._uid, self._informers = feed, name, uid, informers
        self._changed = asyncio.Event()

    def include(self, queue_kind: str | None) -> None:
        if queue_kind and (informer := self._feed.informer(queue_kind)) not in self._informers:
            self._informers.append(informer)
            self.wake()

    def wake(self) -> None:
        self._changed.set()

    async def changed(self, within: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(within):
                await self._changed.wait()

    async def snapshot(self, *, confirm: bool = False) -> JobSnapshot:
        """From the watches, which lag and do so each by its own amount; with `confirm`, from the API server."""
        for informer in self._informers:
            await informer.ready.wait()
        async with self._feed.snapshot_slots:
            await asyncio.sleep(0)
        for informer in self._informers[:2]:  # Without events or queues a wait is only explained less well.
            if informer.error:
                raise informer.error
            if informer.denied:
                raise Unavailable(f"{informer.denied} Grant what `tao-airflow rbac` prints.")
        self._changed.clear()
        snapshot = self._feed.cached_snapshot(self._uid)
        if confirm or snapshot.job is None:
            fresh = await self._feed.fetch_snapshot(self._name, self._uid)
            present = set(map(_uid, fresh.pods))
            # The watch has yet to deliver the last state of these, which tells how they ended.
            snapshot.job = fresh.job
            snapshot.pods = fresh.pods + [pod for pod in snapshot.pods if _uid(pod) not in present]
        snapshot.pods = [pod for pod in snapshot.pods if _uid(pod) not in self.gone_pods]
        snapshot.gone_pods = list(self.gone_pods.values())
        return snapshot


def _uid(item: Json) -> str:
    return str(item["metadata"]["uid"])


def _owner(item: Json) -> str:
    """The UID of the item's Job. An orphaned pod has lost the reference, but not the label."""
    metadata = item["metadata"]
    owners = (ref["uid"] for ref in metadata.get("ownerReferences", ()) if ref["kind"] == "Job")
    return str(next(owners, metadata.get("labels", {}).get("controller-uid", "")))


def _pick(source: Json, *keys: str) -> Json:
    return {key: source[key] for key in keys if key in source}


def _metadata(item: Json, *annotations: str) -> Json:
    metadata = item["metadata"]
    return _pick(metadata, *_METADATA) | {"annotations": _pick(metadata.get("annotations", {}), *annotations)}


def _slim_job(job: Json) -> Json:
    return {
        "metadata": _metadata(job, labels.SUSPENDED_FOR_GANG, labels.STOPPED, labels.OUTCOME, labels.GROWING_UNTIL)
        | _pick(job["metadata"], "generation")
        | {"labels": _pick(job["metadata"].get("labels", {}), labels.KUEUE_QUEUE)},
        "spec": _pick(job["spec"], "suspend", "backoffLimit", "parallelism"),
        "status": _pick(job.get("status", {}), "conditions", "succeeded", "failed"),
    }


def _slim_pod(pod: Json) -> Json:
    status = _pick(pod["status"], "phase", "reason", "message", "startTime", "conditions")
    for key in ("initContainerStatuses", "containerStatuses"):
        status[key] = [
            _pick(each, "name", "state", "started", "imageID", "allocatedResourcesStatus")
            for each in pod["status"].get(key, ())
        ]
    spec = _pick(pod["spec"], "nodeName", "schedulingGates")
    inits = pod["spec"].get("initContainers", ())
    spec["sidecars"] = [init["name"] for init in inits if init.get("restartPolicy") == "Always"]
    spec["others"] = len(pod["spec"]["containers"]) - 1
    return {"metadata": _metadata(pod, labels.RANK), "about": _owner(pod), "spec": spec, "status": status}


def _slim_event(event: Json) -> Json | None:
    about = event["involvedObject"]
    if event.get("reason") in _IGNORED_EVENTS or not _MAYBE_OURS.search(about.get("name", "")):
        return None
    version = event["metadata"]["resourceVersion"]
    return {
        "metadata": {"uid": _uid(event)},
        "about": about.get("uid", ""),
        # Timestamps have whole seconds, within which a pull starts and fails.
        "order": (event.get("lastTimestamp") or event.get("eventTime") or "")[:19] + version.zfill(20),
        **{key: event.get(key, "") for key in ("type", "reason", "message")},
    }


def _slim_queued(item: Json) -> Json:
    return {
        "metadata": _metadata(item),
        "about": _owner(item),
        "spec": _pick(item.get("spec", {}), "active", "minMember"),
        "status": _pick(item.get("status", {}), "conditions", "phase", "requeueState", *PAST_SECONDS),
    }


def _in_order(events: list[Json]) -> list[Json]:
    return sorted(events, key=lambda event: event["order"])
