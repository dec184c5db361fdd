"""Puts a run's objects into the cluster. Each step can be repeated, and finds what an earlier try made."""

import asyncio
import base64
import os
import time

from tao_airflow.cluster.client import Json, Rejected
from tao_airflow.lifecycle.planning import minimums
from tao_airflow.lifecycle.secret_values import NOT_SECRET, secret_values
from tao_airflow.lifecycle.site import Site
from tao_airflow.model import labels
from tao_airflow.model.errors import Refused
from tao_airflow.model.ids import secret_name
from tao_airflow.model.job import TaoJob, parse_job
from tao_airflow.model.run import Run
from tao_airflow.rules.manifests import Manifests, labels_of, render
from tao_airflow.rules.secret_lint import lint
from tao_airflow.rules.versions import kubernetes_version

OLDEST_FOR_RANKS = (1, 28)


async def create_secret(site: Site, run: Run, job: TaoJob | None = None) -> Run:
    """Makes the Secret that `job`, by default the run's own, needs, if it needs one."""
    if run.secret or run.outcome:
        return run
    values = await asyncio.to_thread(secret_values, job or parse_job(run.job), site.store)
    if not values:
        return run
    api, name = site.api(run.cluster), secret_name(run.id)
    secret: Json = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, "namespace": run.namespace, "labels": labels_of(run, await site.identity())},
        "immutable": True,
        "data": {variable: base64.b64encode(os.fsencode(value)).decode() for variable, value in values.items()},
    }
    try:
        await api.create(secret)
    except Rejected as error:
        # An admission webhook may quote the object that it refuses.
        message = error.message
        for value in sorted((*values.values(), *secret["data"].values()), key=len, reverse=True):
            message = message.replace(value, "***")
        raise Refused(f"The Secret {name} was refused ({error.status}): {message}") from None
    run = await site.assign(run.id, secret=name, masked=sorted(values.keys() - set(NOT_SECRET)))
    if run.outcome:  # Cancelled meanwhile, and perhaps cleaned up already.
        await api.delete("Secret", run.namespace, name)
    return run


async def manifests_of(site: Site, run: Run) -> Manifests:
    job, store = parse_job(run.job), await site.identity()
    return await asyncio.to_thread(render, job, run, site.settings, store=store, minimums=minimums(job, site.settings))


async def submit(site: Site, run: Run) -> Run:
    if run.submitted_at or run.outcome:
        return run
    api, manifests = site.api(run.cluster), await manifests_of(site, run)
    if not run.job_uid:
        lint(manifests.job)
        if run.job.get("num_nodes", 1) > 1 and (too_old := too_old_for_ranks(await api.version())):
            raise Refused(too_old)
        try:
            await api.create(manifests.job, dry_run=True)
            await asyncio.gather(*map(api.create, manifests.companions))
            created = await api.create(manifests.job)
        except Rejected as error:
            raise Refused(f"The cluster refused job {run.id}. {error} Correct the job or its pod_overlay.") from None
        run = await _keep_uid(site, run, created) if created else await adopt(site, run)
        if not run.job_uid:
            raise Refused(
                f"Namespace {run.namespace} already has a Job named {run.id} that is not ours. It was left alone. "
                "Run the job again to get a new id."
            )
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": run.id, "uid": run.job_uid}
    owned = {"metadata": {"ownerReferences": [owner]}}
    await asyncio.gather(*(api.patch(kind, run.namespace, name, owned) for kind, name in companions_of(run)))
    if run.outcome:  # Whoever cancelled it may have looked before the Job was there.
        await api.delete("Job", run.namespace, run.id, uid=run.job_uid)
        return run
    await site.mark(run, "PENDING", f"Submitted as {run.backend_ref}.")
    return await site.assign(run.id, submitted_at=time.time())


async def adopt(site: Site, run: Run) -> Run:
    """Finds the Job of a submit whose reply, or whose process, was lost. A known UID is never replaced."""
    found = None if run.job_uid else await site.api(run.cluster).get("Job", run.namespace, run.id)
    marks = found["metadata"].get("labels", {}) if found else {}
    if found and (marks.get(labels.STORE), marks.get(labels.JOB_ID)) == (await site.identity(), run.id):
        return await _keep_uid(site, run, found)
    return run


async def _keep_uid(site: Site, run: Run, job: Json) -> Run:
    uid = job["metadata"]["uid"]
    saved = await site.update(run.id, lambda run: setattr(run, "job_uid", run.job_uid or uid))
    if saved.job_uid != uid:  # A racing submit's Job has come and gone, and this one would do the work again.
        await site.api(run.cluster).delete("Job", run.namespace, run.id, uid=uid)
    return saved


def companions_of(run: Run) -> list[tuple[str, str]]:
    companions = [("ConfigMap", run.id)]
    if run.job.get("num_nodes", 1) > 1:
        companions.append(("Service", run.id))
    if run.secret == secret_name(run.id):
        companions.append(("Secret", run.secret))
    return companions


def too_old_for_ranks(version: Json) -> str:
    if kubernetes_version(version) >= OLDEST_FOR_RANKS:
        return ""
    return (
        f"Multi-node jobs need Kubernetes 1.28 or newer, and this cluster runs {version.get('gitVersion')}. "
        "Upgrade it, or set num_nodes to 1."
    )
