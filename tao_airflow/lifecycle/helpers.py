"""Runs helpers: the probes, staging and the log reader."""

import time
from collections.abc import Callable

from tao_airflow.lifecycle.opening import reserve
from tao_airflow.lifecycle.sealing import tail_of
from tao_airflow.lifecycle.site import Site
from tao_airflow.model.ids import mint_id
from tao_airflow.model.job import TaoJob, parse_job
from tao_airflow.model.run import Role, Run


async def open_helper(
    site: Site, parent: Run, role: Role, key: str, make: Callable[[str], TaoJob], **fields: object
) -> Run:
    """`make` gives the helper's job from its id. The same `key` opens the same helper."""
    key = f"{parent.key}/{role}/{key}"

    def draft(collisions: int) -> Run:
        job_id, now = mint_id("tao", role, key, collisions), time.time()
        run = Run(
            id=job_id,
            key=key,
            role=role,
            job=make(job_id).to_dict(),
            results_dir=parent.results_dir,
            namespace=parent.namespace,
            cluster=parent.cluster,
            cluster_marks=parent.cluster_marks,
            avoid_nodes=parent.avoid_nodes,
            must_avoid=parent.must_avoid,
            requested_at=now,
            waiting_since=now,
        )
        for name, value in fields.items():
            setattr(run, name, value)
        return run

    return await reserve(site, parse_job(parent.job), draft)


async def output_of(site: Site, helper: Run) -> list[str]:
    return [line for stream in helper.streams.values() for line in await tail_of(site, helper, stream)]
