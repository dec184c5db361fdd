"""The janitor's work on what belongs to no live job: objects, code, leases, and ends that MLflow has missed."""

import asyncio
from contextlib import suppress
from functools import partial

from tao_airflow.context import Context
from tao_airflow.engine.contact import Contact
from tao_airflow.errors import TaoError, Unavailable
from tao_airflow.job.documents.nested import Json
from tao_airflow.kube.client import ApiError
from tao_airflow.reporting.mlflow.contents import contents_of
from tao_airflow.reporting.mlflow.runs import track
from tao_airflow.state import labels
from tao_airflow.state.attempt import Phase
from tao_airflow.state.ids import is_id
from tao_airflow.state.sites import ClusterRef
from tao_airflow.supervisor.gc_actions import GcAction, guarded
from tao_airflow.supervisor.housekeeping.old_jobs import OldJobs
from tao_airflow.supervisor.late_notices import send_late_notices


class Leftovers:
    def __init__(self, ctx: Context, contact: Contact, old_jobs: OldJobs, *, dry_run: bool) -> None:
        self._ctx, self._contact, self._old_jobs, self._dry_run = ctx, contact, old_jobs, dry_run

    async def collect(self) -> list[GcAction]:
        return [
            *await guarded("places.json", self._tidy_namespaces),
            *await guarded("leases", self._delete_lapsed_leases),
            *await guarded("MLflow", self._catch_up_mlflow),
            *await guarded("notices", partial(send_late_notices, self._ctx, dry_run=self._dry_run)),
            *await guarded("old jobs", self._old_jobs.collect),
            *await guarded("code", partial(self._ctx.store.call, self._delete_unused_code)),
        ]

    async def _delete_lapsed_leases(self) -> None:
        if not self._dry_run:
            await self._ctx.store.call(self._ctx.store.blocking.leases.delete_lapsed, self._ctx.now())

    async def _catch_up_mlflow(self) -> list[GcAction]:
        """An MLflow that is down is no failure, and is asked only once."""
        ctx, actions = self._ctx, []
        down: set[str] = set()
        for either_id in await ctx.store.call(ctx.store.blocking.untracked_ids):
            found = None
            try:
                found = await ctx.store.query(contents_of, either_id, ctx.now())
                if found and found.ended and found.tracking.mlflow not in down:
                    if not self._dry_run:
                        await track(ctx, either_id)
                    actions.append(GcAction(either_id, "track", "MLflow had not learnt of its end."))
            except TaoError as error:
                down |= {found.tracking.mlflow} if found and isinstance(error, Unavailable) else set()
                actions.append(GcAction(either_id, "skip", str(error)))
        return actions

    def _delete_unused_code(self) -> list[GcAction]:
        store = self._ctx.store.blocking

        def exists(user: str) -> bool:
            is_gone = self._dry_run and user in self._old_jobs.deleted_ids
            return not is_gone and (store.has_attempt(user) or store.has_sweep(user))

        if not self._dry_run:
            store.code.finish_removals(exists)
        unused = store.code.unused(exists)
        for sha256 in () if self._dry_run else unused:
            store.code.remove(sha256, exists)
        why = "No job in the store has it."
        return [GcAction(f"code {sha256[:12]}", "delete", why, bytes=size) for sha256, size in unused.items()]

    async def _tidy_namespaces(self) -> list[GcAction]:
        places = await self._ctx.store.known_namespaces()
        tidying = (
            guarded(f"namespace {name}", partial(self._tidy_namespace, cluster, name)) for cluster, name in places
        )
        return [action for group in await asyncio.gather(*tidying) for action in group]

    async def _tidy_namespace(self, cluster: ClusterRef, namespace: str) -> list[GcAction]:
        api, selector = self._ctx.clusters[cluster], f"{labels.STORE}={await self._ctx.store.identity()}"
        # No failure, as it may be retired. Its jobs fail by themselves.
        if error := await self._contact.error(cluster):
            hint = f"If it is retired, take it out of {self._ctx.store.blocking.location}/places.json."
            return [GcAction(f"namespace {namespace}", "skip", f"{error} {hint}")]

        async def delete(kind: str, item: Json, subject: str) -> list[GcAction]:
            why = await self._why_ownerless(kind, item)
            if why and not self._dry_run:
                await api.delete(kind, namespace, item["metadata"]["name"], uid=item["metadata"]["uid"])
            return [GcAction(subject, "delete", why)] if why else []

        actions = []
        for kind in ("Job", "ConfigMap", "Service", "Secret"):
            items: list[Json] = []
            with suppress(ApiError):  # The least privileges do not list Secrets. Ours are found through their attempts.
                items = await api.items(kind, namespace, labelSelector=selector)
            for item in items:
                subject = f"{kind} {namespace}/{item['metadata']['name']}"
                actions += await guarded(subject, partial(delete, kind, item, subject))
        return actions

    async def _why_ownerless(self, kind: str, item: Json) -> str:
        metadata = item["metadata"]
        job_id = metadata["labels"].get(labels.JOB_ID)
        expires = kind == "Job" and "ttlSecondsAfterFinished" in item["spec"]
        if not is_id(job_id) or expires or metadata.get("ownerReferences") or "deletionTimestamp" in metadata:
            return ""
        attempt = await self._ctx.store.find_attempt(job_id)
        if attempt is None:
            return "The store has no such job."
        if kind == "Secret":  # It serves the later attempts too.
            attempt = await self._ctx.store.latest_attempt(job_id)
        if attempt.phase < Phase.CLEANED_UP:
            return ""
        if kind != "Job":
            return f"Job {job_id} has ended."
        # It may have been given its TTL since it was listed. One with another UID is never ours to delete.
        if attempt.cleanup.job_left and attempt.job_uid == metadata["uid"]:
            return f"Job {job_id} was closed without it."
        late = attempt.job_uid in (None, metadata["uid"]) and not attempt.submitted_at
        return "It was created after its job was stopped." if late else ""
